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

from ..models.drive import DriveLog
from ..models.geometry import transform
from ..models.review.labels import Labels
from ..models.views.pictures import size_across
from ..storage.errors import BadInput
from ..storage.published import Published, stored_files
from ..storage.sources.captures import EncodedSensors
from .review import Review

READERS = 8
KEPT_PICTURES, KEPT_SWEEPS = 48, 64


class Replay:
    """The source is opened when it is first needed. What cannot be read raises BadInput or OSError."""

    def __init__(self, review: Review, moved_to: str | None) -> None:
        self.log = review.base.log  # which needs no source
        self.version = review.base.version.model_copy(update={"origin": review.origin})
        self._published, self._lock = Published(review.output.store.address, moved_to), threading.Lock()
        self._opened: DriveLog | BadInput | None = None
        self.picture = lru_cache(KEPT_PICTURES)(self._picture)
        self.points = lru_cache(KEPT_SWEEPS)(self._points)

    def _readable(self) -> DriveLog:
        with self._lock:
            try:
                self._opened = self._opened or self._published.log(self.version).log
            except BadInput as error:
                self._opened = error
        if isinstance(self._opened, BadInput):
            raise BadInput(self._opened)
        return self._opened

    def _picture(self, index: int, sensor: str, width: int) -> PIL.Image.Image:
        """A JPEG is decoded at no more than the size that is needed."""
        log = self._readable()
        image = next(image for image in log.frames[index].images if image.sensor == sensor)
        size = size_across(width, (image.width, image.height))
        if stored_files(log) and isinstance(log.sensors, EncodedSensors) and not image.lens:
            data = log.sensors.content(image)
            with suppress(PIL.UnidentifiedImageError):
                picture = PIL.Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
                picture.draft("RGB", size)
                return picture.convert("RGB").resize(size, PIL.Image.Resampling.BILINEAR)
        return PIL.Image.fromarray(log.sensors.pixels(image)).resize(size, PIL.Image.Resampling.BILINEAR)

    def _points(self, index: int) -> Float[ndarray, "n 3"]:
        """In that frame's ego frame."""
        log, parts = self._readable(), [np.zeros((0, 3), np.float32)]
        for sweep in log.frames[index].sweeps:
            ego_from_sensor = log.frames[index].ego_from(sweep)
            parts.append(transform(ego_from_sensor.astype(np.float32), log.sensors.points(sweep).xyz_m))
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
