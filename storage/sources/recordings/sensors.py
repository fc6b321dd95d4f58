"""Reads a recording's images and sweeps on demand, in any order."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8
from numpy import ndarray

from ....models.drive import Capture, Image, Points, Sweep
from ....models.geometry import Pose, transform
from ...errors import BadInput, reading
from ..captures import EncodedSensors
from ..lens import undistort
from ..trajectory import Trajectory
from .clouds import cloud_table, measured_points
from .containers import Container, Place, Topic, open_container
from .images import rgb_pixels
from .messages import decode, peek_header

MAX_OPEN_PARTS = 16
DESKEW_STEPS = 512  # the ego moves 6 mm in one at 30 m/s


class Address(NamedTuple):
    topic: Topic
    part: int
    place: Place
    arrival_ns: int


@dataclass(frozen=True, eq=False)
class RecordedSweep(Sweep):
    cloud_from_sensor: Pose  # not the identity if the cloud is in the vehicle's frame
    deskew: bool
    time_field: str | None
    is_timed_by_arrival: bool


def _close(containers: dict[int, Container]) -> None:
    for container in containers.values():
        container.close()


class RecordedSensors(EncodedSensors):
    def __init__(self, parts: Sequence[tuple[Path, str]], addresses: dict[str, Address], path: Trajectory) -> None:
        """Each part is a local file and its name in the source."""
        self._parts, self._addresses, self._path = parts, addresses, path
        self._lock = threading.Lock()
        self._open: dict[int, Container] = {}  # the last used comes last
        weakref.finalize(self, _close, self._open)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordedSensors, (self._parts, self._addresses, self._path)

    def content(self, capture: Capture) -> bytes:
        address = self._addresses[capture.path]
        with self._lock:
            try:
                container = self._open.pop(address.part, None) or open_container(*self._parts[address.part])
                self._open[address.part] = container
                if len(self._open) > MAX_OPEN_PARTS:
                    self._open.pop(next(iter(self._open))).close()
                return container.fetch(address.place, address.arrival_ns)
            except BadInput as error:  # it was whole when it was scanned, so more is wrong than one capture
                raise OSError(f"the recording changed while it was read: {error}") from error

    def _recorded_pixels(self, image: Image, data: bytes) -> UInt8[ndarray, "h w 3"]:
        size = image.lens or image
        with reading(image.path):
            return rgb_pixels(image.path, decode(self._addresses[image.path].topic, data), size.width, size.height)

    def _measured_points(self, sweep: Sweep, data: bytes) -> Points:
        assert isinstance(sweep, RecordedSweep)
        topic = self._addresses[sweep.path].topic
        with reading(sweep.path):
            stamp_ns = peek_header(topic, data)[0]
            points = measured_points(cloud_table(topic, data), stamp_ns, sweep.time_field, not sweep.deskew)
        if sweep.is_timed_by_arrival or not stamp_ns:  # a cloud arrives when its last point has been measured
            return replace(points, offset_s=points.offset_s - points.offset_s.max())
        return points

    def verify(self, capture: Capture, data: bytes) -> None:
        if isinstance(capture, Image):
            self._recorded_pixels(capture, data)
        elif isinstance(capture, Sweep):
            self._measured_points(capture, data)

    def decode_image(self, image: Image, data: bytes) -> UInt8[ndarray, "height width 3"]:
        pixels = self._recorded_pixels(image, data)
        return undistort(image.lens, pixels) if image.lens else pixels

    def decode_sweep(self, sweep: Sweep, data: bytes) -> Points:
        assert isinstance(sweep, RecordedSweep)
        points = self._measured_points(sweep, data)
        sensor_from_cloud = np.linalg.inv(sweep.cloud_from_sensor)
        first_s, last_s = float(points.offset_s.min()), float(points.offset_s.max())
        if not sweep.deskew or first_s == last_s:
            return replace(points, xyz_m=transform(sensor_from_cloud.astype(np.float32), points.xyz_m))
        times_ns = sweep.timestamp_ns + np.rint(np.linspace(first_s, last_s, DESKEW_STEPS + 1) * 1e9).astype(np.int64)
        world_from_cloud = self._path.at_each(times_ns) @ sweep.ego_from_sensor @ sensor_from_cloud
        poses = (np.linalg.inv(sweep.world_from_sensor) @ world_from_cloud).astype(np.float32)
        step = np.rint((points.offset_s - first_s) / (last_s - first_s) * DESKEW_STEPS).astype(int)
        return replace(points, xyz_m=transform(poses[step], points.xyz_m))
