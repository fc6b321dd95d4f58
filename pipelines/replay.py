"""The images and sweeps of a published log, from its source."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
import PIL.Image
from jaxtyping import Float
from numpy import ndarray

from ..models.drive import Capture, DriveLog, Image, Sensors
from ..models.geometry import transform
from ..models.review.labels import Labels
from ..storage.errors import BadInput
from ..storage.records import Origin, Version
from ..storage.sources import reopen_source
from ..storage.sources.base import StoredSensors
from ..storage.sources.nuscenes import NuScenesSource

READERS = 8
KEPT_PICTURES, KEPT_SWEEPS = 48, 64


class Replay:
    """The source is opened when it is first needed. Whatever cannot be read raises BadInput."""

    def __init__(self, version: Version, origin: Origin, log: DriveLog, moved_to: str | None = None) -> None:
        """`log` is the one that the frames table describes."""
        self.log, self._source = log, lambda: reopen_source(origin, version.settings, moved_to)
        self._log_id, self._lock = origin.log_id, threading.Lock()
        self._opened: tuple[Sensors, dict[str, Capture]] | BadInput | None = None
        self.picture = lru_cache(KEPT_PICTURES)(self._picture)
        self.points = lru_cache(KEPT_SWEEPS)(self._points)

    def _open(self) -> tuple[Sensors, dict[str, Capture]]:
        source, log = self._source(), self.log
        if isinstance(source, NuScenesSource):  # the full archive's tables take a minute to parse
            sensors: Sensors = source.sensors({each.sensor for f in log.frames for each in (*f.images, *f.sweeps)})
        else:
            log = source.read(self._log_id)
            sensors = log.sensors
        return sensors, {each.path: each for frame in log.frames for each in (*frame.images, *frame.sweeps)}

    def _find(self, capture: Capture) -> tuple[Sensors, Capture]:
        with self._lock:
            try:
                self._opened = self._opened or self._open()
            except (BadInput, OSError) as error:
                self._opened = BadInput(error)
        if isinstance(self._opened, BadInput):
            raise BadInput(self._opened)
        if capture.path not in self._opened[1]:
            raise BadInput(f"{capture.path}: the source no longer has it")
        return self._opened[0], self._opened[1][capture.path]

    def _picture(self, image: Image, width: int) -> PIL.Image.Image:
        """A JPEG is decoded at no more than the size that is needed."""
        sensors, own = self._find(image)
        assert isinstance(own, Image)
        size = width, max(1, round(width * image.height / image.width))
        if isinstance(sensors, StoredSensors) and not own.lens:
            with suppress(OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError):  # `pixels` says why
                picture = PIL.Image.open(io.BytesIO(sensors.content(own)), formats=["JPEG"])
                if picture.size == (image.width, image.height):
                    picture.draft("RGB", size)
                    return picture.convert("RGB").resize(size, PIL.Image.Resampling.BILINEAR)
        return PIL.Image.fromarray(sensors.pixels(own)).resize(size, PIL.Image.Resampling.BILINEAR)

    def _points(self, index: int) -> Float[ndarray, "n 3"]:
        """In that frame's ego frame."""
        frame, parts = self.log.frames[index], [np.zeros((0, 3), np.float32)]
        for sweep in frame.sweeps:
            sensors, own = self._find(sweep)
            ego_from_sensor = np.linalg.inv(frame.world_from_ego) @ sweep.world_from_sensor
            parts.append(transform(ego_from_sensor.astype(np.float32), sensors.points(own).xyz_m))  # type: ignore[arg-type]
        return np.concatenate(parts)

    def counted(self, boxes: Labels) -> Labels:
        """With the number of points in each box that lacks it, where the sweep can be read."""
        counts, lacking = boxes.num_points.copy(), np.unique(boxes.frame[boxes.num_points < 0]).tolist()

        def count(index: int) -> None:
            from ..models.points import count_inside  # numba is slow to import

            rows = np.flatnonzero((boxes.frame == index) & (boxes.num_points < 0))
            with suppress(BadInput, OSError):
                own = boxes[rows]
                counts[rows] = count_inside(self.points(index), own.centre_m, own.size_m, own.yaw_rad)

        with ThreadPoolExecutor(READERS) as pool:
            list(pool.map(count, (index for index in lacking if self.log.frames[index].sweeps)))
        return replace(boxes, num_points=counts)
