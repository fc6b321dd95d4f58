"""Logs and their boxes as tables in the nuScenes layout, which the devkit opens."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from ...models.drive import Capture, DriveLog, Frame, Image, Points
from ...models.geometry import Pose
from ...models.scene import Boxes
from ...models.taxonomy import ATTRIBUTES
from ..digest import digest as token
from ..images import encode_image
from ..sources.nuscenes_boxes import rows_from_boxes
from ..store import Store

Row = dict[str, Any]

TABLES = (  # readers recognise an archive by its scenes, so those come last
    *("attribute", "calibrated_sensor", "category", "ego_pose", "instance", "log", "map", "sample"),
    *("sample_annotation", "sample_data", "sensor", "visibility", "scene"),
)
CATEGORY_NAMES = {
    "car": "vehicle.car",
    "truck": "vehicle.truck",
    "bus": "vehicle.bus.rigid",
    "pedestrian": "human.pedestrian.adult",
    "bicycle": "vehicle.bicycle",
    "motorcycle": "vehicle.motorcycle",
    "trailer": "vehicle.trailer",
    "construction_vehicle": "vehicle.construction",
    "traffic_cone": "movable_object.trafficcone",
    "barrier": "movable_object.barrier",
}
VISIBILITY_PERCENT = (0, 40, 60, 80, 100)  # the bounds of the levels "1" to "4"
BLANK_MAP = "maps/blank.png"


def encode_sweep(points: Points) -> bytes:
    """The last of the five columns is the beam, which is not known."""
    return np.column_stack([points.xyz_m, 255 * points.intensity, np.zeros(len(points))]).astype("<f4").tobytes()


def blank_map() -> bytes:
    return encode_image(np.zeros((1, 1), np.uint8), BLANK_MAP)


def map_row(filename: str, log_tokens: Iterable[str]) -> Row:
    return {"token": token(filename), "category": "semantic_prior", "filename": filename, "log_tokens": [*log_tokens]}


def write_tables(store: Store, version: str, tables: dict[str, dict[str, Row]]) -> None:
    """Rows are by token. The devkit insists on a map, so every log gets a blank one."""
    store.write(BLANK_MAP, blank_map())
    tables = tables | {"map": {"": map_row(BLANK_MAP, tables["log"])}}
    for name in TABLES:
        store.write(f"{version}/{name}.json", json.dumps(list(tables.get(name, {}).values())).encode())


def placed(pose: Pose) -> Row:
    rotation = Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True)
    return {"translation": pose[:3, 3].tolist(), "rotation": rotation.tolist()}


def _link(rows: Sequence[Row]) -> None:
    tokens = ["", *(row["token"] for row in rows), ""]
    for row, before, after in zip(rows, tokens, tokens[2:], strict=False):
        row.update(prev=before, next=after)


class SceneRows:
    """The tables of one log, each by token.

    The log is laid out already: its frames' ids are sample tokens, its sensors channels and its paths file names.
    """

    def __init__(self, log: DriveLog) -> None:
        self.drive, name = log, log.log_id
        self.tables: dict[str, dict[str, Row]] = defaultdict(dict)
        self.log = self._put("log", name, logfile=name, vehicle="", date_captured="", location="")
        self.scene = self._put("scene", name, name=name, description="", log_token=self.log["token"])
        self.samples = {
            index: self._put("sample", "", token=f.frame_id, timestamp=f.timestamp_ns // 1000)
            for index, f in enumerate(log.frames)
            if f.is_key
        }
        ordered, keys = list(self.samples.values()), np.array(list(self.samples))
        for sample in ordered:
            sample["scene_token"] = self.scene["token"]
        _link(ordered)
        self.scene.update(nbr_samples=len(ordered), first_sample_token=ordered[0]["token"])
        self.scene.update(last_sample_token=ordered[-1]["token"])
        channels = defaultdict(list)
        self.captures: dict[str, Row] = {}  # by file name
        for index, frame in enumerate(log.frames):
            sample = ordered[min(int(np.searchsorted(keys, index)), len(keys) - 1)]
            for capture in (*frame.sweeps, *frame.images):
                row = self.captures[capture.path] = self._capture(capture)
                row.update(sample_token=sample["token"], is_key_frame=frame.is_key)
                channels[capture.sensor].append(row)
        for rows in channels.values():
            _link(rows)
        for level, (low, high) in enumerate(pairwise(VISIBILITY_PERCENT), 1):
            text = f"{low} to {high}% of the object is in plain view"
            self._put("visibility", "", token=str(level), level=f"v{low}-{high}", description=text)

    def _put(self, table: str, key: object, **columns: Any) -> Row:
        row = {"token": token(table, key), **columns}
        return self.tables[table].setdefault(row["token"], row)

    def _capture(self, capture: Capture) -> Row:
        modality, intrinsics, width, height = "lidar", [], 0, 0
        if isinstance(capture, Image):
            modality, intrinsics, width, height = "camera", capture.intrinsics.tolist(), capture.width, capture.height
        sensor = self._put("sensor", capture.sensor, channel=capture.sensor, modality=modality)
        mount = {"sensor_token": sensor["token"], "camera_intrinsic": intrinsics, **placed(capture.ego_from_sensor)}
        path, time_us = capture.path, capture.timestamp_ns // 1000
        return self._put(
            "sample_data",
            path,
            ego_pose_token=self._put("ego_pose", path, timestamp=time_us, **placed(capture.world_from_ego))["token"],
            calibrated_sensor_token=self._put("calibrated_sensor", mount, **mount)["token"],
            timestamp=time_us,
            fileformat=PurePosixPath(path).suffix[1:] if width else "pcd",
            filename=path,
            width=int(width),
            height=int(height),
        )

    def _named(self, table: str, name: str) -> str:
        return str(self._put(table, name, name=name, description="")["token"])

    def list_standard_names(self) -> None:
        for table, names in (("category", CATEGORY_NAMES.values()), ("attribute", ATTRIBUTES)):
            for name in names:
                self._named(table, name)

    def annotate(self, boxes: Boxes, names: Mapping[str, str] = CATEGORY_NAMES) -> list[Row]:
        """Boxes of keyframes. Returns the row of each, in their order."""
        log_id, tracks = self.drive.log_id, defaultdict(list)
        rows = [
            self._put(
                "sample_annotation",
                (log_id, boxes.track[i], boxes.frame[i]),
                sample_token=self.samples[boxes.frame[i]]["token"],
                visibility_token="",
                attribute_tokens=[self._named("attribute", str(boxes.attribute[i]))] if boxes.attribute[i] else [],
                # Tools drop a box without points, so one that no LiDAR looked at gets one.
                num_lidar_pts=int(boxes.num_points[i]) if boxes.num_points[i] >= 0 else 1,
                num_radar_pts=0,
                **{column: world[column] for column in ("translation", "size", "rotation")},
            )
            for i, world in enumerate(rows_from_boxes(self.drive, boxes))
        ]
        for i in np.lexsort((boxes.frame, boxes.track)):
            tracks[int(boxes.track[i]), str(boxes.category[i])].append(rows[i])
        for (track, name), own in tracks.items():
            category = self._named("category", names.get(name, name))
            instance = self._put("instance", (log_id, track, name), category_token=category, nbr_annotations=len(own))
            instance.update(first_annotation_token=own[0]["token"], last_annotation_token=own[-1]["token"])
            _link(own)
            for row in own:
                row["instance_token"] = instance["token"]
        return rows


class NuScenesWriter:
    """For logs in memory. Call `add` for each and then `finish`. Files go to `samples/LOG/` and `sweeps/LOG/`."""

    def __init__(self, store: Store, version: str = "v1.0-mini") -> None:
        self.store, self.version = store, version
        self.tables: dict[str, dict[str, Row]] = defaultdict(dict)

    def add(self, log: DriveLog, boxes: Boxes | None = None) -> dict[str, str]:
        """Returns the new path of each capture, by its old one."""
        paths = {}

        def written(frame: Frame, capture: Any) -> Any:
            folder = f"{'samples' if frame.is_key else 'sweeps'}/{log.log_id}/{capture.sensor}"
            path = paths[capture.path] = f"{folder}/{PurePosixPath(capture.path).name}"
            if isinstance(capture, Image):
                self.store.write(path, encode_image(log.sensors.pixels(capture), path))
            else:
                self.store.write(path, encode_sweep(log.sensors.points(capture)))
            return replace(capture, path=path)

        frames = (
            replace(
                frame,
                frame_id=token("sample", (log.log_id, index)),
                sweeps=tuple(written(frame, sweep) for sweep in frame.sweeps),
                images=tuple(written(frame, image) for image in frame.images),
            )
            for index, frame in enumerate(log.frames)
        )
        rows = SceneRows(replace(log, frames=tuple(frames)))
        if boxes is not None:
            keyed = boxes[np.isin(boxes.frame, list(rows.samples))]
            rows.annotate(keyed[np.lexsort((keyed.frame, keyed.track))])
        for name, table in rows.tables.items():
            self.tables[name] |= table
        return paths

    def finish(self) -> None:
        write_tables(self.store, self.version, self.tables)
