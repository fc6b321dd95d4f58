"""Which points lie in which boxes."""

import numpy as np
from jaxtyping import Float, Int
from numba import njit
from numpy import ndarray


@njit(cache=True, fastmath=True)
def _inside(points: ndarray, centre: ndarray, size: ndarray, yaw: ndarray) -> tuple[ndarray, ndarray]:
    order = np.argsort(points[:, 0])
    sorted_x, counts, owner = points[order, 0], np.zeros(len(centre), np.int64), np.full(len(points), -1)
    for box in range(len(centre) - 1, -1, -1):
        cos, sin, radius = np.cos(yaw[box]), np.sin(yaw[box]), np.hypot(size[box, 0], size[box, 1]) / 2
        for i in order[np.searchsorted(sorted_x, centre[box, 0] - radius) : np.searchsorted(sorted_x, centre[box, 0] + radius)]:
            x, y, z = points[i, 0] - centre[box, 0], points[i, 1] - centre[box, 1], points[i, 2] - centre[box, 2]
            if 2 * abs(cos * x + sin * y) <= size[box, 0] and 2 * abs(cos * y - sin * x) <= size[box, 1] and 2 * abs(z) <= size[box, 2]:
                counts[box] += 1
                owner[i] = box
    return counts, owner


def count_inside(
    points_m: Float[ndarray, "n 3"], centre_m: Float[ndarray, "b 3"], size_m: Float[ndarray, "b 3"], yaw_rad: Float[ndarray, " b"]
) -> Int[ndarray, " b"]:
    return _inside(*(np.ascontiguousarray(a, float) for a in (points_m, centre_m, size_m, yaw_rad)))[0]


def owners(
    points_m: Float[ndarray, "n 3"], centre_m: Float[ndarray, "b 3"], size_m: Float[ndarray, "b 3"], yaw_rad: Float[ndarray, " b"]
) -> Int[ndarray, " n"]:
    """The first box that holds each point, or -1."""
    return _inside(*(np.ascontiguousarray(a, float) for a in (points_m, centre_m, size_m, yaw_rad)))[1]
