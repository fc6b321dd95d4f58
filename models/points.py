"""Which points lie in which boxes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numba import njit
from numpy import ndarray


@njit(cache=True, fastmath=True)
def _inside(
    order: ndarray, points: ndarray, centre: ndarray, size: ndarray, yaw: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    sorted_x, counts = points[:, 0][order], np.zeros(len(centre), np.int64)
    owner, claims = np.full(len(points), -1), np.zeros(len(points), np.int64)
    for box in range(len(centre) - 1, -1, -1):
        cos, sin, radius = np.cos(yaw[box]), np.sin(yaw[box]), np.hypot(size[box, 0], size[box, 1]) / 2
        for i in order[
            np.searchsorted(sorted_x, centre[box, 0] - radius) : np.searchsorted(sorted_x, centre[box, 0] + radius)
        ]:
            x, y, z = points[i, 0] - centre[box, 0], points[i, 1] - centre[box, 1], points[i, 2] - centre[box, 2]
            if (
                2 * abs(cos * x + sin * y) <= size[box, 0]
                and 2 * abs(cos * y - sin * x) <= size[box, 1]
                and 2 * abs(z) <= size[box, 2]
            ):
                counts[box] += 1
                claims[i] += 1
                owner[i] = box
    return counts, owner, claims


class Containment(NamedTuple):
    counts: Int[ndarray, " b"]  # the points in each box
    owner: Int[ndarray, " n"]  # the first box that holds each point, or -1
    claims: Int[ndarray, " n"]  # the boxes that hold each point


def containment(
    points_m: Float[ndarray, "n 3"],
    centre_m: Float[ndarray, "b 3"],
    size_m: Float[ndarray, "b 3"],
    yaw_rad: Float[ndarray, " b"],
) -> Containment:
    arrays = [np.ascontiguousarray(array, float) for array in (points_m, centre_m, size_m, yaw_rad)]
    return Containment(*_inside(np.argsort(points_m[:, 0]), *arrays))


def count_inside(
    points_m: Float[ndarray, "n 3"],
    centre_m: Float[ndarray, "b 3"],
    size_m: Float[ndarray, "b 3"],
    yaw_rad: Float[ndarray, " b"],
) -> Int[ndarray, " b"]:
    return containment(points_m, centre_m, size_m, yaw_rad).counts
