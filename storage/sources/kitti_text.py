"""KITTI's text files: calibration, time stamps and OXTS packets."""

import re

import numpy as np
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ...models.geometry import Pose, pose_from
from ..errors import reading
from ..store import Store

EARTH_RADIUS_M = 6378137.0
MAX_TEXT_BYTES = 16 << 20
STAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d\.\d{1,9}")


def _lines(store: Store, key: str) -> list[str]:
    return [line.strip() for line in store.read(key, MAX_TEXT_BYTES).decode("utf-8-sig").splitlines()]


class CalibrationFile:
    """Lines of `name: numbers`."""

    def __init__(self, store: Store, key: str) -> None:
        self.name = store.url(key)
        with reading(self.name):
            pairs = (line.partition(":") for line in _lines(store, key))
            self.entries = {name.strip().lower(): text for name, _, text in pairs}

    def numbers(self, entry: str, *shape: int) -> ndarray:
        with reading(f"{self.name}, {entry}"):
            values = np.array(self.entries[entry.lower()].split(), float)
            if values.size != np.prod(shape) or not np.isfinite(values).all():
                raise ValueError(f"needs {np.prod(shape)} finite numbers")
            return values.reshape(shape)

    def pose(self, rotation: str = "R", translation: str | None = "T") -> Pose:
        matrix = self.numbers(rotation, 3, 3)
        with reading(f"{self.name}, {rotation}"):
            if not np.allclose(matrix @ matrix.T, np.eye(3), atol=1e-2) or np.linalg.det(matrix) < 0:
                raise ValueError("is not a rotation")
        return pose_from(Rotation.from_matrix(matrix), self.numbers(translation, 3) if translation else np.zeros(3))


def read_times(store: Store, key: str, frames: int) -> list[int | None]:
    """Nanoseconds of each frame, read as UTC. KITTI leaves a line blank where a sensor dropped a frame."""
    with reading(store.url(key)):
        lines = _lines(store, key)
        stamps = [line for line in lines if line]
        if len(lines) < frames:
            raise ValueError(f"has {len(lines)} lines for {frames} frames")
        if len(stamps) == frames or stamps == lines[: len(stamps)]:
            lines = stamps
        elif len(stamps) > frames or any(lines[frames:]):
            raise ValueError(f"its blank lines leave open which stamp belongs to which of {frames} frames")
        for line in stamps:
            if not STAMP.fullmatch(line):
                raise ValueError(f"{line[:60]!r} is not a time like 2011-09-26 13:02:25.951199337")
        times = [int(np.datetime64(line, "ns").astype(np.int64)) if line else None for line in lines[:frames]]
        if (np.diff([time for time in times if time is not None]) <= 0).any():
            raise ValueError("its times do not increase")
        return times + [None] * (frames - len(times))


def read_oxts(store: Store, keys: list[str]) -> ndarray:
    """`world_from_ego` for each packet: Mercator metres east, north and up from the first."""
    packets = []
    for key in keys:
        with reading(store.url(key)):
            packet = np.array(" ".join(_lines(store, key)).split()[:6], float)
            if len(packet) < 6 or not np.isfinite(packet).all() or abs(packet[0]) >= 90:
                raise ValueError("does not start with latitude, longitude, altitude, roll, pitch and yaw")
            packets.append(packet)
    values = np.array(packets)
    latitude, longitude = np.radians(values[:, :2].T)
    radius_m = EARTH_RADIUS_M * np.cos(latitude[0])
    position = np.stack([radius_m * longitude, radius_m * np.log(np.tan(np.pi / 4 + latitude / 2)), values[:, 2]], 1)
    return pose_from(Rotation.from_euler("xyz", values[:, 3:]), position - position[0])
