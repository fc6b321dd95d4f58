"""KITTI's object and tracking layouts. Each camera of a log is a sequence."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ...models.drive import Image
from ...models.geometry import Pose, pose_from, project, transform, turn, wrap
from ...models.rig import looking
from ...models.scene import Boxes
from ...models.views.lidar_depth import ground_plane
from ...models.views.visibility import outlines, sevens
from ..errors import BadInput
from ..images import encode_image
from ..published import LabelledLog, is_plain_file
from ..records import Version
from ..sources.kitti_text import EARTH_RADIUS_M
from .base import Format, held_out, in_turn, merged_points, named_boxes, original, sightings
from .destination import File, Record

TYPES = {"car": "Car", "truck": "Truck", "pedestrian": "Pedestrian", "bicycle": "Cyclist"}
TYPES_BY_ATTRIBUTE = {"pedestrian.sitting_lying_down": "Person_sitting", "cycle.without_rider": "Misc"}
MAX_TILT_DEG = 2.0  # KITTI's boxes turn about the camera's y axis only, so a camera that tilts more is levelled
MAX_LEVELLED_DEG = 45.0
DONT_CARE = "DontCare -1 -1 -10 {} -1 -1 -1 -1000 -1000 -1000 -10"
OCCLUSION_SHARES = (0.8, 0.4)  # less of the part in the image is visible at level 1, and at level 2
OBJECT_NAMES = ("R0_rect:", "Tr_velo_to_cam:", "Tr_imu_to_velo:")  # of a calibration's last three lines
TRACKING_NAMES = ("R_rect", "Tr_velo_cam", "Tr_imu_velo")
SENSOR_FILES = {"image_2": "png", "velodyne": "bin", "calib": "txt"}


def _numbers(values: Any, form: str) -> str:
    return " ".join(format(value, form) for value in np.ravel(values))


@dataclass(frozen=True)
class Eye:
    """One image's geometry, as KITTI needs it. The velodyne frame is level, and looks where the camera does."""

    taken: Image
    lidar_m: ndarray  # in the ego frame

    @cached_property
    def yaw_deg(self) -> float:
        return float(np.degrees(np.arctan2(*self.taken.ego_from_sensor[[1, 0], 2])))

    @cached_property
    def tilt_deg(self) -> float:
        return float(np.degrees(np.arccos(np.clip(-self.taken.ego_from_sensor[2, 1], -1, 1))))

    @cached_property
    def image(self) -> Image:
        """A levelled one has the same middle."""
        taken = self.taken
        if self.tilt_deg <= MAX_TILT_DEG:
            return taken
        mount = pose_from(looking(self.yaw_deg), taken.ego_from_sensor[:3, 3])
        middle = [taken.width / 2, taken.height / 2]
        ray = mount[:3, :3].T @ taken.ego_from_sensor[:3, :3] @ np.linalg.solve(taken.intrinsics, [*middle, 1])
        intrinsics = taken.intrinsics.copy()
        intrinsics[:2, 2] += middle - project(taken.intrinsics, ray)[0]
        return replace(taken, ego_from_sensor=mount, intrinsics=intrinsics)

    @cached_property
    def ego_from_velodyne(self) -> Pose:
        return pose_from(Rotation.from_euler("z", self.yaw_deg, degrees=True), self.lidar_m)

    def levelled(self, pixels: ndarray) -> ndarray:
        old, new = (each.intrinsics @ each.ego_from_sensor[:3, :3].T for each in (self.taken, self.image))
        return cv2.warpPerspective(pixels, new @ np.linalg.inv(old), pixels.shape[1::-1], flags=cv2.INTER_CUBIC)

    def calibration(self, is_tracking: bool) -> bytes:
        """Readers go by the order of the lines."""
        names = TRACKING_NAMES if is_tracking else OBJECT_NAMES
        camera_from_velodyne = np.linalg.inv(self.image.ego_from_sensor) @ self.ego_from_velodyne
        lines = [(f"P{number}:", self.image.intrinsics @ np.eye(3, 4)) for number in range(4)]
        lines += zip(
            names, (np.eye(3), camera_from_velodyne[:3], np.linalg.inv(self.ego_from_velodyne)[:3]), strict=True
        )
        return "".join(f"{name} {_numbers(matrix, '.12e')}\n" for name, matrix in lines).encode()


def _oxts(first_from_ego: Pose) -> str:
    """Poses only, as if the drive began at latitude and longitude 0."""
    east, north, up = first_from_ego[:3, 3] / [EARTH_RADIUS_M, EARTH_RADIUS_M, 1]
    place = np.degrees(2 * np.arctan(np.exp(north)) - np.pi / 2), np.degrees(east), up
    return _numbers([*place, *Rotation.from_matrix(first_from_ego[:3, :3]).as_euler("xyz")], ".13f") + " 0" * 24 + "\n"


class Kitti(Format):
    name = "kitti"

    @cached_property
    def _blocks(self) -> dict[str, list[int]]:
        """By log: its first number and how many it has, and the same of its sequences."""
        return {record.log_id: record.facts["block"] for record in self.to.records()}

    def _block(self, log_id: str, numbers: int, sequences: int) -> list[int]:
        """A log keeps its numbers while it fits them. Otherwise it gets new ones, after all others."""
        block = self._blocks.get(log_id, [0] * 4)
        if block[1] < numbers or block[3] < sequences:
            ends = (max((each[i] + each[i + 1] for each in self._blocks.values()), default=0) for i in (0, 2))
            block = self._blocks[log_id] = [next(ends), numbers, next(ends), sequences]
        return block

    def _cameras(self, labelled: LabelledLog) -> list[str]:
        rig = {image.sensor: image.ego_from_sensor for frame in labelled.log.frames for image in frame.images}
        if not rig or (self.options.cameras and not rig.keys() >= set(self.options.cameras)):
            wanted = " and ".join(self.options.cameras) or "a camera"
            raise BadInput(f"KITTI's layout needs {wanted}, and the rig has {', '.join(sorted(rig)) or 'none'}")
        return list(dict.fromkeys(self.options.cameras)) or [max(sorted(rig), key=lambda name: rig[name][0, 2])]

    def log_files(self, version: Version, facts: dict[str, Any]) -> Iterator[File]:
        labelled = self.published.log(version)
        labelled = replace(labelled, boxes=named_boxes(labelled, self.options.own_names))
        log, cameras, boxes = labelled.log, self._cameras(labelled), labelled.boxes
        shots = [
            [
                (index, image)
                for index, frame in enumerate(log.frames)
                for image in frame.images
                if image.sensor == camera and (labelled.claims[index].classes or index in boxes.frame)
            ]
            for camera in cameras
        ]
        block = self._block(log.log_id, sum(map(len, shots)), len(cameras))
        facts.update(block=block, listed=[], frames=0, boxes=0)
        lidar = next((frame.sweeps[0] for frame in log.frames if frame.sweeps), None)
        for sequence, own in enumerate(shots, block[2]):
            eyes = [(index, Eye(image, (lidar or image).ego_from_sensor[:3, 3])) for index, image in own]
            if any(eye.tilt_deg > MAX_LEVELLED_DEG for _, eye in eyes):
                raise BadInput(f"{own[0][1].sensor} is tilted by over {MAX_LEVELLED_DEG:.0f} degrees; choose another")
            tracked, path, root, name = [], [], "tracking/training", f"{sequence:04}"
            made = in_turn(lambda shot: self._frame(labelled, *shot), eyes)
            for step, ((index, eye), (files, rows)) in enumerate(zip(eyes, made, strict=True)):
                number = f"{block[0] + facts['frames']:06}"
                for file in files:
                    folder, suffix = file.key.split(".")
                    yield file._replace(key=(key := f"training/{folder}/{number}.{suffix}"))
                    if folder in ("image_2", "velodyne"):
                        twin = f"{root}/{folder.replace('_2', '_02')}/{name}/{step:06}.{suffix}"
                        yield File(twin, file.data, f"../../../../{key}")
                tracked += [f"{step} {track} {text}\n" for track, text in rows]
                path.append(eye.taken.world_from_ego - np.outer([*own[0][1].world_from_ego[:3, 3], 0], [0, 0, 0, 1]))
                facts["listed"].append([number, name, step, log.frames[index].frame_id, eye.taken.sensor])
                facts.update(frames=facts["frames"] + 1, boxes=facts["boxes"] + sum(track >= 0 for track, _ in rows))
            if eyes:
                yield File(f"{root}/calib/{name}.txt", eyes[0][1].calibration(is_tracking=True))
                yield File(f"{root}/label_02/{name}.txt", "".join(tracked).encode())
                yield File(f"{root}/oxts/{name}.txt", "".join(map(_oxts, path)).encode())

    def _frame(self, labelled: LabelledLog, index: int, eye: Eye) -> tuple[list[File], list[tuple[int, str]]]:
        """The files, whose keys are a folder and a suffix, and the tracking labels with their tracks."""
        log, frame, image, here = labelled.log, labelled.log.frames[index], eye.image, labelled.boxes.frame == index
        if image is eye.taken and is_plain_file(log, image) and image.path.lower().endswith(".png"):
            picture = original(log, image, "image_2.png", self.options.copy)
        else:
            pixels = log.sensors.pixels(eye.taken)
            picture = File(
                "image_2.png", encode_image(pixels if image is eye.taken else eye.levelled(pixels), "image_2.png")
            )
        points, ego_from_world = merged_points(log, frame, frame.world_from_ego), np.linalg.inv(frame.world_from_ego)
        xyz_m = transform(np.linalg.inv(ego_from_world @ image.world_from_ego @ eye.ego_from_velodyne), points.xyz_m)
        plane, pose = ground_plane(points.xyz_m), frame.ego_from(image)
        if not len(points) and len(boxes := labelled.boxes):
            plane[3] = -np.median(boxes.centre_m[:, 2] - boxes.size_m[:, 2] / 2)
        ((is_inside, is_visible),) = sightings(frame, [image], labelled.boxes[here], points.xyz_m)
        visible = is_visible.sum(axis=1) / np.maximum(is_inside.sum(axis=1), 1)
        rows = self._rows(labelled.boxes[here], labelled.accepted[here], visible, image, pose)
        # OpenPCDet cannot read a file without rows.
        labels = [row[1] for row in rows] or [DONT_CARE.format("0.00 0.00 0.00 0.00")]
        files = [
            picture,
            File("velodyne.bin", np.column_stack([xyz_m, points.intensity]).astype("<f4").tobytes()),
            File("calib.txt", eye.calibration(is_tracking=False)),
            File("label_2.txt", "".join(f"{line}\n" for line in labels).encode()),
            File(
                "planes.txt",
                f"# Plane\nWidth 4\nHeight 1\n{_numbers(plane @ pose / np.linalg.norm(plane[:3]), '.6e')}\n".encode(),
            ),
        ]
        return files, [(track, text) for track, _, text in rows]

    def _type(self, boxes: Boxes, i: int) -> str:
        if self.options.own_names:
            return "_".join(boxes.category[i].split())
        return TYPES_BY_ATTRIBUTE.get(boxes.attribute[i], TYPES.get(boxes.category[i], "Misc"))

    def _rows(
        self, boxes: Boxes, accepted: ndarray, visible: ndarray, image: Image, ego_from_camera: Pose
    ) -> list[tuple[int, str, str]]:
        """The track, the object label and the tracking label of each box in the image. Readers want DontCare last."""
        whole = outlines(sevens(boxes), image.intrinsics, ego_from_camera)
        camera_from_ego = np.linalg.inv(ego_from_camera)
        clipped = whole.clip(0, [image.width - 1, image.height - 1] * 2)
        areas, whole_areas = ((box[:, 2:] - box[:, :2]).prod(axis=1) for box in (clipped, whole))
        centre_m = transform(camera_from_ego, boxes.centre_m)
        heading = turn(np.tile([1.0, 0, 0], (len(boxes), 1)), boxes.yaw_rad) @ camera_from_ego[:3, :3].T
        rotation = np.arctan2(-heading[:, 2], heading[:, 0])
        alpha = wrap(rotation - np.arctan2(centre_m[:, 0], centre_m[:, 2]))
        rows, ignored = [], []
        for i in np.flatnonzero(areas > 0):
            outline, (length, width, height) = _numbers(clipped[i], ".2f"), boxes.size_m[i]
            if not accepted[i] or centre_m[i, 2] <= 0:
                ignored.append((-1, DONT_CARE.format(outline), DONT_CARE.format(outline)))
                continue
            cut, occluded = 1 - areas[i] / whole_areas[i], sum(visible[i] < share for share in OCCLUSION_SHARES)
            bottom_m, kind = centre_m[i] + [0, height / 2, 0], self._type(boxes, int(i))
            box = _numbers([height, width, length, *bottom_m, rotation[i]], ".4f")
            rest = f"{occluded} {alpha[i]:.4f} {outline} {box}"
            level = int(cut > 0.005) + int(cut > 0.5)
            rows.append(
                (int(boxes.track[i]), f"{kind} {cut:.2f} {rest}", f"{kind.removesuffix('_sitting')} {level} {rest}")
            )
        return rows + ignored

    def shared_files(self, records: Sequence[Record], val: Sequence[str]) -> Iterator[File]:
        held = held_out([record.log_id for record in records], val)
        listed: list[list[Any]] = sorted([*row, record.log_id] for record in records for row in record.facts["listed"])
        sides = {"train": [row for row in listed if row[-1] not in held], "trainval": listed, "test": listed[:1]}
        sides["val"] = [row for row in listed if row[-1] in held]
        for side, rows in sides.items():
            yield File(f"ImageSets/{side}.txt", "".join(f"{row[0]}\n" for row in rows).encode())
        for row in listed[:1]:  # mmdetection3d fails on a split without frames
            for folder, suffix in SENSOR_FILES.items():
                key = f"{folder}/{row[0]}.{suffix}"
                yield File(f"testing/{key}", self.to.store.read(f"training/{key}"), f"../../training/{key}")
        for side in ("train", "val"):
            lengths = {row[1]: row[2] + 1 for row in sides[side]}
            lines = (f"{name} empty 000000 {length:06}\n" for name, length in lengths.items())
            yield File(f"tracking/evaluate_tracking.seqmap.{side}", "".join(lines).encode())
        csv.writer(text := io.StringIO()).writerows(
            [["number", "sequence", "step", "frame_id", "camera", "log_id"], *listed]
        )
        yield File("frames.csv", text.getvalue().encode())
        self.notes.append(f"ImageSets: {len(sides['train'])} frames to train and {len(sides['val'])} to validate")
