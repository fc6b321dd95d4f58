"""A nuScenes data set whose images are drawn from the fitted scenes, through the cameras of another rig."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy import ndarray

from ...models.drive import DriveLog, Frame, Image
from ...models.geometry import turn
from ...models.reconstruct.assets import View
from ...models.reconstruct.painter import Painter
from ...models.reconstruct.seen import Photographer, Shot
from ...models.rig import RigCamera, RigChange
from ...models.scene import Boxes
from ...models.views.lidar_depth import ground_plane
from ...models.views.pictures import resized_intrinsics, size_across
from ...models.views.visibility import PROBES, probe, sevens
from ..digest import digest
from ..errors import BadInput
from ..images import encode_image
from ..published import LabelledLog, Published
from ..records import Version
from ..scenes.stored import StoredScene
from .base import Options
from .destination import File, Record
from .nuscenes import NuScenes, Pictures, file_key

MAX_UNSEEN = 0.5


@dataclass(frozen=True)
class NewRig(Options):
    change: RigChange = RigChange()  # noqa: RUF009  it is frozen
    moves_vehicle: bool = False  # whether the ego frame goes with the cameras, as in a lane shift
    mounted: tuple[RigCamera, ...] = ()  # in place of the log's own cameras
    width: int | None = None  # of the images; by default each camera's own
    max_unseen: float = MAX_UNSEEN

    @property
    def name(self) -> str:
        return digest(self.change, self.moves_vehicle, self.mounted, self.width)


def fitted_scene(published: Published, version: Version) -> StoredScene:
    scene = StoredScene(published.output, version)
    if not scene.document.fitted:
        raise BadInput(
            f"has no fitted scene; run `splatlabel reconstruct {published.output.store.address} "
            f"--log {version.log_id}` first"
        )
    return scene


def _blocked(eye_m: ndarray, boxes: Boxes, points_m: ndarray) -> str:
    """From there a camera would see the backs of surfaces, which pass for seen."""
    if len(points_m) and ground_plane(points_m) @ np.append(eye_m, 1) < 0:
        return "under the ground"
    is_within = np.abs(turn(eye_m - boxes.centre_m, -boxes.yaw_rad)) < boxes.size_m / 2
    return "inside an object" if is_within.all(axis=1).any() else ""


class Rerig(NuScenes):
    name = "rerig"
    options: NewRig

    def __init__(
        self, published: Published, to: str | Path, options: NewRig, device: torch.device | None = None
    ) -> None:
        super().__init__(published, to, options)
        self.device = device or torch.device("cpu")
        self._photographers: dict[str, Photographer] = {}  # of one piece at a time
        self._withheld: list[dict[str, Any]] = []
        self._views = 0

    def open(self, version: Version) -> None:
        self.scene, self._photographers, self._withheld, self._views = fitted_scene(self.published, version), {}, [], 0

    def rig(self, labelled: LabelledLog) -> Mapping[str, Image]:
        first, options = labelled.log.frames[0], self.options
        mounted = {
            c.name: Image(c.name, "", 0, first.world_from_ego, c.ego_from_camera, c.intrinsics, c.width, c.height)
            for c in options.mounted
        }
        return {name: self._changed(image) for name, image in (mounted or super().rig(labelled)).items()}

    def _changed(self, image: Image) -> Image:
        size = image.width, image.height
        width, height = size_across(self.options.width or image.width, size)
        intrinsics = resized_intrinsics(image.intrinsics, size, (width, height))
        mount = self.options.change.apply(image.ego_from_sensor)
        return replace(image, ego_from_sensor=mount, intrinsics=intrinsics, width=width, height=height, lens=None)

    def images(self, labelled: LabelledLog, frame: Frame) -> list[Image]:
        """The log's own cameras keep their times. New ones, and those that lost their image, take the frame's."""
        taken = {} if self.options.mounted else {image.sensor: self._changed(image) for image in frame.images}
        now: dict[str, Any] = {"timestamp_ns": frame.timestamp_ns, "world_from_ego": frame.world_from_ego}
        return [taken.get(name) or replace(usual, **now) for name, usual in self.rig(labelled).items()]

    def photographer(self, frame: Frame) -> Photographer:
        if (piece := self.scene.piece_name(frame.timestamp_ns)) not in self._photographers:
            self._photographers.clear()
            self._photographers[piece] = Photographer(Painter(self.scene.piece(piece), self.device))
        return self._photographers[piece]

    def shoot(self, frame: Frame, image: Image) -> Shot:
        """A new camera takes the exposure of the real one that looks most nearly its way."""
        painter, name = self.photographer(frame).painter, image.sensor
        is_own = not self.options.mounted and name in painter.piece.cameras
        if not is_own:
            looks = painter.piece.cameras
            name = max(looks, key=lambda each: looks[each].ego_from_camera[:3, 2] @ image.ego_from_sensor[:3, 2])
        pose = painter.route.scene_from_world(image.timestamp_ns) @ image.world_from_sensor
        view = View(name, image.timestamp_ns, pose, image.intrinsics, image.width, image.height)
        return self.photographer(frame).shoot(view, is_own)

    def each_frame[Item, Result](self, work: Callable[[Item], Result], indices: Sequence[Item]) -> Iterator[Result]:
        return map(work, indices)

    def pictures(self, labelled: LabelledLog, index: int, named: Mapping[str, str], points_m: ndarray) -> Pictures:
        frame, here = labelled.log.frames[index], labelled.boxes.frame == index
        boxes, made = labelled.boxes[here], Pictures(np.zeros(0))
        visible = np.zeros((len(boxes), PROBES), bool)
        for image in self.images(labelled, frame):
            pose, channel = frame.ego_from(image), named[image.sensor]
            cause = _blocked(pose[:3, 3], boxes[labelled.accepted[here]], points_m)
            shot = None if cause else self.shoot(frame, image)
            share = round(float(shot.unseen.mean()), 4) if shot else 1.0
            if not shot or share > self.options.max_unseen:
                where = {"log_id": labelled.log.log_id, "sample_token": frame.frame_id, "channel": channel}
                self._withheld.append(where | {"unseen_share": share, "cause": cause or "unseen"})
                continue
            # Where nothing was seen, no object is visible.
            disparity = np.where(shot.unseen, np.float32(1e3), shot.disparity)
            visible |= probe(sevens(boxes), image.intrinsics, pose, (image.width, image.height), disparity)[1]
            key = file_key(labelled.log.log_id, frame, channel, ".jpg")
            mask = f"masks/{key.partition('/')[2].removesuffix('.jpg')}.png"
            made.files.append(File(key, encode_image(shot.pixels, key)))
            made.files.append(File(mask, cv2.imencode(".png", shot.unseen.astype(np.uint8) * 255)[1].tobytes()))
            made.images.append(replace(image, sensor=channel, path=key))
            made.columns[key] = {"unseen_filename": mask, "unseen_share": share}
            self._views += 1
        return replace(made, visible=visible.mean(axis=1))

    def laid_out(self, log: DriveLog) -> DriveLog:
        """In a lane shift the cameras keep their mounts, and the LiDAR stays behind on the driven path."""
        if not self.options.moves_vehicle:
            return log
        shift = self.options.change.apply(np.eye(4))

        def moved(capture: Any) -> Any:
            mount = np.linalg.inv(shift) @ capture.ego_from_sensor
            return replace(capture, world_from_ego=capture.world_from_ego @ shift, ego_from_sensor=mount)

        def shifted(frame: Frame) -> Frame:
            images, sweeps = tuple(map(moved, frame.images)), tuple(map(moved, frame.sweeps))
            return replace(frame, world_from_ego=frame.world_from_ego @ shift, images=images, sweeps=sweeps)

        return replace(log, frames=tuple(map(shifted, log.frames)))

    def log_files(self, version: Version, facts: dict[str, Any]) -> Iterator[File]:
        self.open(version)
        facts.update(rig=self.options.name)
        yield from super().log_files(version, facts)
        if not self._views:
            causes = " or ".join(sorted({view["cause"] for view in self._withheld}))
            raise BadInput(f"every view is {causes}; check the rig: x is forward and z up, from the ego frame's origin")
        facts.update(views=self._views, withheld=len(self._withheld), withheld_views=self._withheld)

    def shared_files(self, records: Sequence[Record], val: Sequence[str]) -> Iterator[File]:
        records = [record for record in records if record.facts["rig"] == self.options.name]
        if not records:
            return
        yield from super().shared_files(records, val)
        withheld = [view for record in records for view in record.facts["withheld_views"]]
        report = {
            "format_version": 1,
            "change": asdict(self.options.change),
            "moves_vehicle": self.options.moves_vehicle,
            "views": sum(record.facts["views"] for record in records),
            "withheld": withheld,
        }
        yield File("rerig.json", json.dumps(report, indent=1).encode())
        if withheld:
            self.notes.append("rerig.json lists the withheld views")
