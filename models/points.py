"""Which points lie in which boxes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

from .kernels import kernel


@kernel(fastmath=True)
def _inside(
    order: ndarray, strips: ndarray, points: ndarray, centre: ndarray, size: ndarray, yaw: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    """`order` sorts the points by x, and `strips` holds the part of it that each box may reach."""
    counts, owner, claims = np.zeros(len(centre), np.int64), np.full(len(points), -1), np.zeros(len(points), np.int64)
    for box in range(len(centre) - 1, -1, -1):
        cos, sin = np.cos(yaw[box]), np.sin(yaw[box])
        for i in order[strips[box, 0] : strips[box, 1]]:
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
    order, reach = np.argsort(points_m[:, 0]), np.hypot(size_m[:, :1], size_m[:, 1:2]) / 2
    strips = np.searchsorted(points_m[order, 0], centre_m[:, :1] + reach * [-1, 1])
    return Containment(*_inside(order, strips, *arrays))


def count_inside(
    points_m: Float[ndarray, "n 3"],
    centre_m: Float[ndarray, "b 3"],
    size_m: Float[ndarray, "b 3"],
    yaw_rad: Float[ndarray, " b"],
) -> Int[ndarray, " b"]:
    return containment(points_m, centre_m, size_m, yaw_rad).counts
