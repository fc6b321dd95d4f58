"""What a sweep tells about a place: that rays ended there, went through it, or were stopped before it."""

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ..geometry import angle_of
from ..kernels import kernel, subroutine

_BEARINGS, _SLOPES = 900, 100
_LOWEST_SLOPE, _SLOPE_STEP = -0.45, 0.007
_STEPS_PER_M = 200
_AROUND_COLUMNS = 10


@subroutine
def _column(dx: float, dy: float) -> int:
    return int((np.arctan2(dy, dx) + np.pi) * _BEARINGS / (2 * np.pi)) % _BEARINGS


@kernel(fastmath=True)
def range_image(points: Float[ndarray, "n 3"], eye: Float[ndarray, " 3"]) -> ndarray:
    """The nearest horizontal range in each direction from the eye; zero where no ray returned."""
    image = np.zeros((_BEARINGS, _SLOPES), np.uint16)
    for p in range(len(points)):
        dx, dy = points[p, 0] - eye[0], points[p, 1] - eye[1]
        reach = np.sqrt(dx * dx + dy * dy) + 1e-3
        row = int(np.floor(((points[p, 2] - eye[2]) / reach - _LOWEST_SLOPE) / _SLOPE_STEP))
        if 0 <= row < _SLOPES:
            column, steps = _column(dx, dy), int(min(reach, 300.0) * _STEPS_PER_M)
            if image[column, row] == 0 or steps < image[column, row]:
                image[column, row] = steps
    return image


@kernel(fastmath=True, forceinline=True)
def look(
    image: ndarray, eye: ndarray, x: float, y: float, low: float, high: float, radius: float
) -> tuple[int, int, int]:
    """Count the rays towards an upright cylinder that ended before it, in it and behind it."""
    dx, dy = x - eye[0], y - eye[1]
    reach = np.sqrt(dx * dx + dy * dy) + 1e-3
    first = max(int(((low - eye[2]) / reach - _LOWEST_SLOPE) / _SLOPE_STEP), 0)
    last = min(int(((high - eye[2]) / reach - _LOWEST_SLOPE) / _SLOPE_STEP), _SLOPES - 1)
    middle, half = _column(dx, dy), min(int(radius / reach * _BEARINGS / (2 * np.pi) + 0.5), 4)
    before = inside = behind = 0
    for column in range(middle - half + _BEARINGS, middle + half + _BEARINGS + 1):
        for row in range(first, last + 1):
            steps = image[column % _BEARINGS, row]
            if steps:
                beyond = steps / _STEPS_PER_M - reach
                before, behind = before + (beyond < -radius - 0.1), behind + (beyond > radius + 0.1)
                inside += abs(beyond) <= radius + 0.1
    return before, inside, behind


@kernel
def recurrence(points: ndarray, image: ndarray, eye: ndarray) -> Float[ndarray, "n 2"]:
    """For each point, whether another sweep found its place empty, and whether it found it taken."""
    result = np.zeros((len(points), 2), np.float32)
    for p in range(len(points)):
        _, inside, behind = look(image, eye, points[p, 0], points[p, 1], points[p, 2] - 0.4, points[p, 2] + 0.4, 0.25)
        result[p, 0], result[p, 1] = behind > 0 and inside == 0, inside > 0
    return result


def beam_gap(image: ndarray) -> float:
    """The angle between the LiDAR's beams just below the horizon, where the tops of objects are."""
    slopes = _LOWEST_SLOPE + _SLOPE_STEP * np.arange(_SLOPES)
    filled = (image[:, (slopes > -0.12) & (slopes < 0.02)] > 0).mean(1)
    return float(_SLOPE_STEP / np.quantile(filled[filled > 0], 0.75)) if filled.any() else 0.0


def furthest_m(image: ndarray, rays: Float[ndarray, "n 3"]) -> Float[ndarray, " n"]:
    """The furthest return about each ray's bearing. It is short in fog, and zero where the LiDAR does not look."""
    columns = ((angle_of(rays) / np.pi + 1) / 2 * _BEARINGS).astype(int)
    around = (columns[:, None] + np.arange(-_AROUND_COLUMNS, _AROUND_COLUMNS + 1)) % _BEARINGS
    return np.asarray(image[around].max((1, 2)) / _STEPS_PER_M)
