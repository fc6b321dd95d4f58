"""Write logs and their boxes as an archive in the nuScenes layout, which the devkit opens."""

import io
import json
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import PIL.Image
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ..models.drive import Capture, DriveLog, Image, Sweep
from ..models.geometry import Pose
from ..models.scene import Boxes
from .digest import digest as token
from .sources.nuscenes import FLOATS_PER_POINT
from .sources.nuscenes_boxes import rows_from_boxes
from .store import Store

Row = dict[str, Any]

TABLES = (
    *("attribute", "calibrated_sensor", "category", "ego_pose", "instance", "log", "map", "sample"),
    *("sample_annotation", "sample_data", "scene", "sensor", "visibility"),
)
CATEGORY_NAMES = {
    "car": "vehicle.car",
    "truck": "vehicle.truck",
    "bus": "vehicle.bus.rigid",
    "pedestrian": "human.pedestrian.adult",
    "bicycle": "vehicle.bicycle",
    "motorcycle": "vehicle.motorcycle",
}
BLANK_MAP = "maps/blank.png"


def encode_image(pixels: ndarray, path: str) -> bytes:
    buffer, kind = io.BytesIO(), PIL.Image.registered_extensions()[PurePosixPath(path).suffix.lower()]
    PIL.Image.fromarray(pixels).save(buffer, kind, quality=92)
    return buffer.getvalue()


def write_tables(store: Store, version: str, tables: dict[str, dict[str, Row]]) -> None:
    """Rows are by token. The devkit insists on a map, so every log gets a blank one."""
    store.write(BLANK_MAP, encode_image(np.zeros((1, 1), np.uint8), BLANK_MAP))
    blank = {"token": token("map"), "category": "semantic_prior", "filename": BLANK_MAP}
    tables = tables | {"map": {"": blank | {"log_tokens": list(tables["log"])}}}
    for name in sorted(TABLES, key=lambda name: name == "scene"):  # readers recognise an archive by its scenes
        store.write(f"{version}/{name}.json", json.dumps(list(tables.get(name, {}).values())).encode())


def _placed(pose: Pose) -> Row:
    rotation = Rotation.from_matrix(pose[:3, :3]).as_quat()[[3, 0, 1, 2]]
    return {"translation": pose[:3, 3].tolist(), "rotation": rotation.tolist()}


def _link(rows: list[Row]) -> None:
    tokens = ["", *(row["token"] for row in rows), ""]
    for row, before, after in zip(rows, tokens, tokens[2:], strict=False):
        row.update(prev=before, next=after)


class NuScenesWriter:
    """Call `add` for each log and then `finish`. Sensor files go to `samples/LOG/` and `sweeps/LOG/`."""

    def __init__(self, store: Store, version: str = "v1.0-mini") -> None:
        self.store, self.version = store, version
        self.tables: dict[str, dict[str, Row]] = defaultdict(dict)

    def _put(self, table: str, key: object, **columns: Any) -> Row:
        row = {"token": token(table, key), **columns}
        return self.tables[table].setdefault(row["token"], row)

    def add(self, log: DriveLog, boxes: Boxes | None = None) -> dict[str, str]:
        """Returns the new path of each capture, by its old one."""
        name, paths = log.log_id, {}
        log_row = self._put("log", name, logfile=name, vehicle="", date_captured="", location="")
        scene = self._put("scene", name, name=name, description="", log_token=log_row["token"])
        samples = {
            index: self._put("sample", (name, index), timestamp=f.timestamp_ns // 1000, scene_token=scene["token"])
            for index, f in enumerate(log.frames)
            if f.is_key
        }
        ordered = list(samples.values())
        _link(ordered)
        scene.update(nbr_samples=len(ordered), first_sample_token=ordered[0]["token"])
        scene.update(last_sample_token=ordered[-1]["token"])
        channels = defaultdict(list)
        for index, frame in enumerate(log.frames):
            sample = next((sample for key, sample in samples.items() if key >= index), ordered[-1])
            for capture in (*frame.sweeps, *frame.images):
                folder = f"{'samples' if frame.is_key else 'sweeps'}/{name}/{capture.sensor}"
                paths[capture.path] = f"{folder}/{PurePosixPath(capture.path).name}"
                row = self._capture(log, capture, paths[capture.path])
                row.update(sample_token=sample["token"], is_key_frame=frame.is_key)
                channels[capture.sensor].append(row)
        for rows in channels.values():
            _link(rows)
        if boxes is not None:
            self._annotate(log, boxes[np.isin(boxes.frame, list(samples))], samples)
        return paths

    def finish(self) -> None:
        write_tables(self.store, self.version, self.tables)

    def _capture(self, log: DriveLog, capture: Capture, path: str) -> Row:
        if isinstance(capture, Image):
            data, modality = encode_image(log.sensors.pixels(capture), path), "camera"
            intrinsics, width, height = capture.intrinsics.tolist(), capture.width, capture.height
        else:
            assert isinstance(capture, Sweep)
            points = np.pad(log.sensors.points(capture).xyz_m, ((0, 0), (0, FLOATS_PER_POINT - 3)))
            data, modality, intrinsics, width, height = points.astype("<f4").tobytes(), "lidar", [], 0, 0
        self.store.write(path, data)
        sensor = self._put("sensor", capture.sensor, channel=capture.sensor, modality=modality)
        mount = {"sensor_token": sensor["token"], "camera_intrinsic": intrinsics, **_placed(capture.ego_from_sensor)}
        time_us = capture.timestamp_ns // 1000
        return self._put(
            "sample_data",
            path,
            ego_pose_token=self._put("ego_pose", path, timestamp=time_us, **_placed(capture.world_from_ego))["token"],
            calibrated_sensor_token=self._put("calibrated_sensor", mount, **mount)["token"],
            timestamp=time_us,
            fileformat=PurePosixPath(path).suffix[1:] if width else "pcd",
            filename=path,
            width=int(width),
            height=int(height),
        )

    def _named(self, table: str, name: str) -> str:
        return str(self._put(table, name, name=name, description="")["token"])

    def _annotate(self, log: DriveLog, boxes: Boxes, samples: dict[int, Row]) -> None:
        for track in np.unique(boxes.track).tolist():
            own = boxes[boxes.track == track]
            own = own[np.argsort(own.frame)]
            category = self._named("category", CATEGORY_NAMES.get(own.category[0], str(own.category[0])))
            instance = self._put("instance", (log.log_id, track), category_token=category, nbr_annotations=len(own))
            rows = [
                self._put(
                    "sample_annotation",
                    (log.log_id, track, own.frame[i]),
                    sample_token=samples[own.frame[i]]["token"],
                    instance_token=instance["token"],
                    visibility_token="",
                    attribute_tokens=[self._named("attribute", str(own.attribute[i]))] if own.attribute[i] else [],
                    num_lidar_pts=int(own.num_points[i]),
                    num_radar_pts=0,
                    **{column: placed[column] for column in ("translation", "size", "rotation")},
                )
                for i, placed in enumerate(rows_from_boxes(log, own))
            ]
            _link(rows)
            instance.update(first_annotation_token=rows[0]["token"], last_annotation_token=rows[-1]["token"])
