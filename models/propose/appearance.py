"""The colours of what a 2D box holds. Without LiDAR they tell neighbours apart from one frame to the next."""

from collections.abc import Mapping
from dataclasses import replace

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from numpy import ndarray

from ..drive import DriveLog
from ..kernels import kernel
from ..threads import in_threads
from .scans import Scan

# For each of three bands from top to bottom: the log brightness, red over blue, and green over the mean.
LOOK = 9
# How much each differs between two sightings of one object, half a second apart, and between two objects.
SAME = np.repeat([0.14, 0.032, 0.009], 3)
OTHER = np.repeat([0.31, 0.055, 0.014], 3)
_BLACK = 12.0  # sensor noise rules below this
_INDEPENDENCE = 0.6  # of the nine
_MISLED = 0.12  # the share of sightings whose colours are those of something in front, or of a shadow


def look_of(pixels: UInt8[ndarray, "height width 3"], xyxy_px: Float[ndarray, "d 4"]) -> Float[ndarray, "d look"]:
    low, extent = xyxy_px[:, :2], xyxy_px[:, 2:] - xyxy_px[:, :2]
    middles = np.hstack([low + extent * [0.25, 0.12], low + extent * [0.75, 0.87]]).astype(int)
    middles = middles.clip(0, np.tile(pixels.shape[1::-1], 2) - 1)
    crops = (pixels[top : bottom + 1, left : right + 1] for left, top, right, bottom in middles)
    bands = np.array([cv2.resize(crop, (1, 3), interpolation=cv2.INTER_AREA)[:, 0] for crop in crops])
    colours = np.log(bands + _BLACK)
    grey = colours.mean(2)
    return np.hstack([grey, colours[..., 0] - colours[..., 2], colours[..., 1] - grey])


@kernel(fastmath=True, forceinline=True)
def likeness(a: Float[ndarray, " look"], b: Float[ndarray, " look"], gap_s: float) -> float:
    """The log likelihood ratio of two looks being one object's. Light and aspect change, so it fades with time."""
    ratio, fade = 0.0, gap_s / (gap_s + 3.0)
    for k in range(LOOK):
        same = SAME[k] + fade * (OTHER[k] - SAME[k])
        ratio += np.log(OTHER[k] / same) - abs(a[k] - b[k]) * (1 / same - 1 / OTHER[k])
    return float(np.log(_MISLED + (1 - _MISLED) * np.exp(_INDEPENDENCE * ratio)))


def add_looks(log: DriveLog, scans: list[Scan], known: Mapping[str, ndarray] | None) -> None:
    """To the views of frames without LiDAR. They are taken from the images unless they are `known`, by path."""

    def add(scan: Scan) -> None:
        for index, view in enumerate(scan.views):
            if view.detections:
                image = view.image
                looks = known[image.path] if known else look_of(log.sensors.pixels(image), view.detections.xyxy_px)
                scan.views[index] = replace(view, looks=looks)

    list(in_threads(add, (scan for scan in scans if not scan.has_lidar)))
