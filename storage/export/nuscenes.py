"""A whole data set in the nuScenes layout, from any source."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ...models.drive import DriveLog, Frame, Image, Sweep
from ...models.geometry import pose_from, transform
from ...models.rig import looking
from ...models.views.visibility import PROBES
from ..errors import BadInput
from ..images import encode_image
from ..published import LabelledLog, is_plain_file
from ..records import Version
from ..sources.base import day_of
from ..sources.nuscenes import NuScenesSource
from ..sources.nuscenes_boxes import rows_from_boxes
from ..store import open_store
from .base import Format, in_turn, merged_points, named_boxes, original, sightings
from .destination import File, Record
from .nuscenes_writer import (
    BLANK_MAP,
    CATEGORY_NAMES,
    TABLES,
    VISIBILITY_PERCENT,
    Row,
    SceneRows,
    blank_map,
    encode_sweep,
    map_row,
    placed,
)
from .results import check_tokens
from .stock_names import CAMERA_YAWS_DEG, LIDAR, channels, plain, scene_names

SWEEP_RATE_HZ = 20.0  # nuScenes' own
IGNORED, POSES = "ignore_annotation", "can_bus"
SHARED_ROWS = ("attribute", "calibrated_sensor", "category", "log", "scene", "sensor", "visibility")


@dataclass
class Pictures:
    """What one frame's cameras give."""

    visible: Float[ndarray, " boxes"]  # the share of each of the frame's boxes that some image shows
    images: list[Image] = field(default_factory=list)  # laid out
    files: list[File] = field(default_factory=list)
    columns: dict[str, Row] = field(default_factory=dict)  # further ones for `sample_data`, by file name


def file_key(log_id: str, frame: Frame, channel: str, suffix: str) -> str:
    """mmdetection3d keeps only a file's name, and looks for it in its channel's folder."""
    name = f"{plain(log_id, 100)}__{channel}__{frame.timestamp_ns // 1000}{suffix}"
    return f"{'samples' if frame.is_key else 'sweeps'}/{channel}/{name}"


def _pose_messages(log: DriveLog) -> list[Row]:
    """As in nuScenes' CAN bus expansion, but derived from the poses."""
    poses = np.stack([frame.world_from_ego for frame in log.frames])
    times_s = np.array([frame.timestamp_ns - log.frames[0].timestamp_ns for frame in log.frames]) / 1e9

    def rate(values: ndarray) -> ndarray:
        return np.asarray(np.gradient(values, times_s, axis=0) if len(times_s) > 1 else 0 * values)

    ego_from_world, velocity = poses[:, :3, :3].transpose(0, 2, 1), rate(poses[:, :3, 3])
    vectors = {
        "accel": np.einsum("nij,nj->ni", ego_from_world, rate(velocity) + np.array([0, 0, 9.81])),
        "rotation_rate": (ego_from_world @ rate(poses[:, :3, :3]))[:, [2, 0, 1], [1, 2, 0]],
        "vel": np.einsum("nij,nj->ni", ego_from_world, velocity),
    }
    return [
        {"utime": frame.timestamp_ns // 1000, "pos": where["translation"], "orientation": where["rotation"]}
        | {name: values[i].tolist() for name, values in vectors.items()}
        for i, (frame, where) in enumerate(zip(log.frames, map(placed, poses), strict=True))
    ]


class NuScenes(Format):
    name = "nuscenes"

    def rig(self, labelled: LabelledLog) -> Mapping[str, Image]:
        """An image of each camera."""
        return {image.sensor: image for frame in labelled.log.frames for image in frame.images}

    def pictures(self, labelled: LabelledLog, index: int, named: Mapping[str, str], points_m: ndarray) -> Pictures:
        """`points_m` are the frame's, in its ego frame, and `named` has each camera's channel."""
        log, frame = labelled.log, labelled.log.frames[index]
        boxes = labelled.boxes[labelled.boxes.frame == index]
        visible = np.zeros((len(boxes), PROBES), bool)
        for _, is_visible in sightings(frame, frame.images, boxes, points_m):
            visible |= is_visible
        made = Pictures(visible.mean(axis=1))
        for image in frame.images:
            is_file = is_plain_file(log, image)
            key = file_key(
                log.log_id, frame, named[image.sensor], PurePosixPath(image.path).suffix if is_file else ".jpg"
            )
            if is_file:
                made.files.append(original(log, image, key, self.options.copy))
            else:
                made.files.append(File(key, encode_image(log.sensors.pixels(image), key)))
            made.images.append(replace(image, sensor=named[image.sensor], path=key))
        return made

    def each_frame[Item, Result](self, work: Callable[[Item], Result], indices: Sequence[Item]) -> Iterator[Result]:
        return in_turn(work, indices)

    def laid_out(self, log: DriveLog) -> DriveLog:
        """A last change to the log, before its tables are made."""
        return log

    def _sweep(self, log: DriveLog, frame: Frame, lead: Sweep | None) -> tuple[Sweep, File, ndarray]:
        """All LiDARs as one, in the frame of the first. Without any it is empty: the devkit needs its pose."""
        key = file_key(log.log_id, frame, LIDAR, ".pcd.bin")
        own = next((sweep for sweep in frame.sweeps if lead and sweep.sensor == lead.sensor), None)
        when, mount = own or frame, (own or lead).ego_from_sensor if lead else np.eye(4)
        sweep = Sweep(LIDAR, key, when.timestamp_ns, when.world_from_ego, mount)
        points = merged_points(log, frame, sweep.world_from_sensor)
        if own and len(frame.sweeps) == 1 and is_plain_file(log, own):
            file = original(log, own, key, self.options.copy)
        else:
            file = File(key, encode_sweep(points))
        return sweep, file, transform(frame.ego_from(sweep), points.xyz_m)

    def _padding(self, log_id: str, frame: Frame, rig: Mapping[str, Image], made: Pictures) -> None:
        """`rig` is by channel. A camera that it lacks is like the others, and looks where nuScenes' does."""
        for channel in sorted(CAMERA_YAWS_DEG.keys() - {image.sensor for image in made.images}) if rig else ():
            like = rig.get(channel) or next(iter(rig.values()))
            turned = pose_from(looking(CAMERA_YAWS_DEG[channel]), like.ego_from_sensor[:3, 3])
            key, mount = file_key(log_id, frame, channel, ".jpg"), like.ego_from_sensor if channel in rig else turned
            optics = like.intrinsics, like.width, like.height
            made.images.append(Image(channel, key, frame.timestamp_ns, frame.world_from_ego, mount, *optics))
            made.files.append(File(key, encode_image(np.zeros((like.height, like.width, 3), np.uint8), key)))
            made.columns[key] = {"is_padding": True}

    def log_files(self, version: Version, facts: dict[str, Any]) -> Iterator[File]:
        recorded = self.published.recorded(version, frame_rate_hz=SWEEP_RATE_HZ, image_rate_hz=0)
        labelled = self.published.log(version, recorded)
        log, rig = labelled.log, self.rig(labelled)
        named = channels({name: image.ego_from_sensor for name, image in rig.items()}, self.options.own_names)
        lead = next((frame.sweeps[0] for frame in log.frames if frame.sweeps), None)
        # A frame of which nothing is claimed would teach that the street is empty, so it is no sample.
        has_boxes = np.bincount(labelled.boxes.frame[labelled.accepted], minlength=len(log.frames))
        keys = [index for index, claim in enumerate(labelled.claims) if claim.classes or has_boxes[index]]
        if not keys:
            raise BadInput(f"{log.log_id}: none of its frames has labels")

        def keyframe(index: int) -> tuple[Frame, Pictures]:
            sweep, file, points_m = self._sweep(log, log.frames[index], lead)
            made = self.pictures(labelled, index, named, points_m)
            made.files.append(file)
            if self.options.pad_cameras:
                self._padding(log.log_id, log.frames[index], {named[name]: rig[name] for name in rig}, made)
            return replace(log.frames[index], sweeps=(sweep,), images=tuple(made.images)), made

        def between(frame: Frame) -> tuple[Frame, File] | None:
            with suppress(BadInput):  # many archives list sweeps that were never downloaded
                sweep, file, _ = self._sweep(log, frame, lead)
                return replace(frame, sweeps=(sweep,), images=()), file
            return None

        frames, visible = [], np.zeros(len(labelled.boxes))
        columns: dict[str, Row] = {}
        for index, (frame, made) in zip(keys, self.each_frame(keyframe, keys), strict=True):
            yield from made.files
            frames.append(frame)
            columns |= made.columns
            visible[labelled.boxes.frame == index] = made.visible
        span = range(frames[0].timestamp_ns + 1, frames[-1].timestamp_ns)
        others = [f for f in recorded.frames if lead and f.sweeps and not f.is_key and f.timestamp_ns in span]
        for frame, file in filter(None, in_turn(between, others)):
            yield file
            frames.append(frame)
        whole = self.laid_out(replace(log, frames=tuple(sorted(frames, key=lambda frame: frame.timestamp_ns))))
        rows = SceneRows(whole)
        for key, more in columns.items():
            rows.captures[key].update(more)
        tables: dict[str, list[Row]] = {POSES: _pose_messages(whole)}
        tables[IGNORED] = self._annotate(rows, labelled, keys, visible)
        self._describe(rows, version, facts)
        tables |= {name: list(table.values()) for name, table in rows.tables.items()}
        lacking = sum(not {image.sensor for image in f.images} >= CAMERA_YAWS_DEG.keys() for f in frames if f.is_key)
        facts.update(frames=len(keys), boxes=int(has_boxes.sum()), tokens=list(rows.tables["sample"]), lacking=lacking)
        facts.update(unswept=sum(not log.frames[index].sweeps for index in keys))
        lines = (f"{name} {json.dumps(table)[1:-1]}" for name, table in tables.items())
        yield File(self.to.part_key(log.log_id), "\n".join(lines).encode())

    def _annotate(self, rows: SceneRows, labelled: LabelledLog, keys: list[int], visible: ndarray) -> list[Row]:
        """Returns the rows of the doubtful boxes, for which nuScenes has no table."""
        boxes, place = named_boxes(labelled, self.options.own_names), np.full(len(labelled.log.frames), -1)
        place[keys] = list(rows.samples)
        # The laid-out log may have another ego frame.
        world = rows_from_boxes(labelled.log, boxes)
        boxes, names = replace(boxes, frame=place[boxes.frame]), {} if self.options.own_names else CATEGORY_NAMES
        if names:
            rows.list_standard_names()
        levels, kept = np.digitize(100 * visible, VISIBILITY_PERCENT[1:-1]) + 1, np.flatnonzero(labelled.accepted)
        for i, row in zip(kept, rows.annotate(boxes[kept], names), strict=True):
            row.update(world[i], visibility_token=str(levels[i]), score=float(boxes.score[i]))
            instance = rows.tables["instance"][row["instance_token"]]
            instance.update(track_uuid=labelled.track_uuids[boxes.track[i]], label=str(labelled.boxes.category[i]))
        return [
            {"sample_token": rows.samples[boxes.frame[i]]["token"], "track_uuid": labelled.track_uuids[boxes.track[i]]}
            | {"category_name": names.get(name := str(boxes.category[i]), name), "score": float(boxes.score[i])}
            | world[i]
            for i in np.flatnonzero(~labelled.accepted & (boxes.frame >= 0))
        ]

    def _describe(self, rows: SceneRows, version: Version, facts: dict[str, Any]) -> None:
        """A nuScenes source has more to say of the log, and a map."""
        rows.log.update(date_captured=str(day_of(rows.drive.frames[0].timestamp_ns) or ""))
        rows.scene.update(description=f"{version.log_id}, model-labelled", log_id=version.log_id)
        rows.scene.update(version_id=version.version_id)
        facts.update(map=None, mini=False)
        source = self.published.source(version, frame_rate_hz=SWEEP_RATE_HZ, image_rate_hz=0)
        if isinstance(source, NuScenesSource):
            tables, samples = source.scene(version.origin.log_id)
            facts.update(mini=tables.version == "v1.0-mini")
            with suppress(BadInput, KeyError):
                scene = tables.row("scene", samples[0]["scene_token"])
                rows.scene["description"] = "; ".join(filter(None, (rows.scene["description"], scene["description"])))
                known = tables.row("log", scene["log_token"])
                rows.log.update({name: known[name] for name in rows.log if name != "token" and known.get(name)})
                for each in tables.rows("map").values():
                    if known["token"] in each["log_tokens"] and source.store.stamp(each["filename"]):
                        rows.log["map"] = key = f"maps/{plain(PurePosixPath(each['filename']).name, 100)}"
                        facts.update(map=[key, source.address, each["filename"]])

    def shared_files(self, records: Sequence[Record], val: Sequence[str]) -> Iterator[File]:
        check_tokens(records)
        log_ids, own_names = [record.log_id for record in records], self.options.own_names
        folder, names, held = scene_names(log_ids, val, own_names, all(record.facts["mini"] for record in records))
        parts: dict[str, list[bytes]] = defaultdict(list)
        for log_id, data in zip(log_ids, in_turn(self.to.store.read, [*map(self.to.part_key, log_ids)]), strict=True):
            own = {name.decode(): body for name, _, body in (line.partition(b" ") for line in data.split(b"\n"))}
            yield File(f"{POSES}/{plain(names[log_id], 200)}_pose.json", b"[%s]" % own.pop(POSES))
            for name, body in own.items():
                if body:
                    parts[name].append(body)
        rows = {
            name: list({row["token"]: row for row in json.loads(b"[%s]" % b",".join(parts.pop(name, [])))}.values())
            for name in SHARED_ROWS
        }
        maps = defaultdict(list)
        for scene, log in zip(rows["scene"], rows["log"], strict=True):
            scene["name"] = names[scene["log_id"]]
            maps[log.pop("map", BLANK_MAP)].append(log["token"])
        rows["map"] = [map_row(*item) for item in maps.items()]
        sources = {record.facts["map"][0]: record.facts["map"][1:] for record in records if record.facts["map"]}
        for key in maps:
            yield File(key, self._map(key, *sources[key]) if key in sources else blank_map())
        sides = {side: [names[i] for i in log_ids if (i in held) == (side == "val")] for side in ("train", "val")}
        splits = {f"splatlabel_{side}": listed for side, listed in (sides | {"all": [*names.values()]}).items()}
        yield File(f"{folder}/splits.json", json.dumps(splits, indent=1).encode())
        for name in (IGNORED, *TABLES):
            data = json.dumps(rows[name]).encode() if name in rows else b"[%s]" % b",".join(parts.pop(name, []))
            yield File(f"{folder}/{name}.json", data)
        self.notes.append(f"Tables: {folder}; scenes to train on: {len(sides['train'])}, to validate on: {len(held)}")
        if borrowed := sum(name != log_id for log_id, name in names.items()):
            self.notes.append(f"Scenes that borrow a name from nuScenes' splits: {borrowed}; see log_id in scene.json")
        if lacking := sum(record.facts["lacking"] for record in records):
            self.notes.append(f"{lacking} samples lack one of nuScenes' six cameras; mmdetection3d needs --pad-cameras")
        if unswept := sum(record.facts["unswept"] for record in records):
            self.notes.append(f"{unswept} samples have no LiDAR; their sweeps are empty files")

    def _map(self, key: str, address: str, path: str) -> bytes:
        """The copy from an earlier run will do, if the source has gone."""
        with suppress(FileNotFoundError):
            return open_store(address).read(path)
        return self.to.store.read(key)
