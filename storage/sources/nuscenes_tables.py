"""One version folder of nuScenes tables. Each table is parsed when first needed, and once."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ...models.geometry import Pose, pose_from
from ..errors import BadInput, reading
from ..store import Store

Row = dict[str, Any]


class Record(NamedTuple):
    """The part of a `sample_data` row that we use. The full archive has millions."""

    timestamp_ns: int
    is_key: bool
    path: str
    calibration: str
    ego_pose: str
    width: int
    height: int


def nanoseconds(microseconds: float) -> int:
    return int(microseconds) * 1000


def pose_of(translation: Any, rotation_wxyz: Any) -> Pose:
    position, quaternion = np.array(translation, float), np.array(rotation_wxyz, float)
    if position.shape != (3,) or not np.isfinite(position).all():
        raise ValueError(f"translation {translation} is not three finite numbers")
    if quaternion.shape != (4,) or not abs(np.linalg.norm(quaternion) - 1) < 0.01:
        raise ValueError(f"rotation {rotation_wxyz} is not a unit quaternion")
    return pose_from(Rotation.from_quat(quaternion, scalar_first=True), position)


class Tables:
    def __init__(self, store: Store, version: str) -> None:
        self.store, self.version = store, version
        self._by_token: dict[str, dict[str, Row]] = {}
        self._sensors: dict[str, tuple[str, str]] = {}
        self._broken: dict[str, BadInput] = {}

    def name(self, table: str) -> str:
        return self.store.url(f"{self.version}/{table}.json")

    def scan(self, table: str, visit: Callable[[Row], None]) -> None:
        """Hand each row over as it is parsed, so that only what `visit` keeps stays in memory."""
        if table in self._broken:
            raise self._broken[table]

        def hook(row: Row) -> None:
            if "token" in row:
                visit(row)

        try:
            with reading(self.name(table)):
                if not isinstance(json.loads(self.store.read(f"{self.version}/{table}.json"), object_hook=hook), list):
                    raise ValueError("not a list of rows")
        except BadInput as error:
            self._broken[table] = error
            raise

    def rows(self, table: str) -> dict[str, Row]:
        if table not in self._by_token:
            rows: dict[str, Row] = {}
            self.scan(table, lambda row: rows.update({row["token"]: row}))
            self._by_token[table] = rows
        return self._by_token[table]

    def row(self, table: str, token: str) -> Row:
        with reading(self.name(table)):
            return self.rows(table)[token]

    def grouped(self, table: str, column: str) -> dict[str, list[Row]]:
        groups = defaultdict(list)
        with reading(self.name(table)):
            for row in self.rows(table).values():
                groups[row[column]].append(row)
        return dict(groups)

    @cached_property
    def samples(self) -> dict[str, list[Row]]:
        """By scene token."""
        return self.grouped("sample", "scene_token")

    @cached_property
    def annotations(self) -> dict[str, list[Row]]:
        """By sample token."""
        return self.grouped("sample_annotation", "sample_token")

    def sensor(self, calibration: str) -> tuple[str, str]:
        """Channel and modality."""
        if calibration not in self._sensors:
            with reading(self.name("calibrated_sensor")):
                sensor = self.row("sensor", self.row("calibrated_sensor", calibration)["sensor_token"])
            with reading(self.name("sensor")):
                self._sensors[calibration] = sensor["channel"], sensor["modality"].lower()
        return self._sensors[calibration]

    @cached_property
    def records(self) -> dict[str, list[Record]]:
        """By sample token, without radar's."""
        records = defaultdict(list)

        def keep(row: Row) -> None:
            if not row["filename"].endswith(".pcd"):
                size = int(row.get("width") or 0), int(row.get("height") or 0)
                tokens = row["calibrated_sensor_token"], row.get("ego_pose_token") or ""
                record = Record(nanoseconds(row["timestamp"]), row["is_key_frame"], row["filename"], *tokens, *size)
                records[row["sample_token"]].append(record)

        self.scan("sample_data", keep)
        return dict(records)

    @cached_property
    def _ego_poses(self) -> dict[str, tuple[Any, Any]]:
        poses: dict[str, tuple[Any, Any]] = {}
        used = {record.ego_pose for records in self.records.values() for record in records}

        def keep(row: Row) -> None:
            if row["token"] in used:
                poses[row["token"]] = row.get("translation"), row.get("rotation")

        self.scan("ego_pose", keep)
        return poses

    def geometry(self, records: list[Record]) -> str:
        """The records' poses, calibrations and sensors as text, which changes when any of them does."""
        try:
            poses = [self._ego_poses.get(record.ego_pose) for record in records]
        except BadInput as error:
            return str(error)
        tokens = sorted({record.calibration for record in records})
        return repr((poses, [(self.rows("calibrated_sensor")[token], self.sensor(token)) for token in tokens]))

    def world_from_ego(self, record: Record) -> Pose:
        with reading(f"{self.name('ego_pose')}, for {record.path}"):
            if record.ego_pose not in self._ego_poses:
                raise ValueError(f"no row has its ego_pose_token {record.ego_pose!r}")
            return pose_of(*self._ego_poses[record.ego_pose])
