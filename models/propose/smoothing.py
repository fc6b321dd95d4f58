"""Paths through noisy positions. A covariance, or its inverse the information, is held as xx, xy, yy."""

from typing import Any

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.linalg import solveh_banded

from ..kernels import kernel, subroutine

# Of one step under random acceleration, over the place and velocity at both its ends. Velocities are per step.
_STIFFNESS = np.array([[12.0, 6, -12, 6], [6, 4, -6, 2], [-12, -6, 12, -6], [6, 2, -6, 4]])


def oriented(along: ndarray, across: ndarray, yaw_rad: Float[ndarray, " n"]) -> Float[ndarray, "n 3"]:
    """The covariance or information that has these values along a heading and across it."""
    cos, sin = np.cos(yaw_rad), np.sin(yaw_rad)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return np.stack([xx, (along - across) * cos * sin, yy], 1)


def squared_distance(offset_m: Float[ndarray, "n 2"], information: Float[ndarray, "*n 3"]) -> Float[ndarray, " n"]:
    """Mahalanobis'."""
    (x, y), (a, b, c) = offset_m.T, information.T
    return np.asarray(a * x * x + 2 * b * x * y + c * y * y)


@kernel
def normal_equations(
    times: ndarray, xy: ndarray, information: ndarray, acceleration: float, slowness: ndarray
) -> tuple[ndarray, ndarray]:
    """In lower banded form, over (x, y, vx, vy) of each time. `slowness` is the information that it is at rest."""
    bands, right = np.zeros((7, 4 * len(times))), np.zeros(4 * len(times))
    for i in range(len(times)):
        a, b, c, x, y = information[i, 0] + 1e-6, information[i, 1], information[i, 2] + 1e-6, xy[i, 0], xy[i, 1]
        for unknown, own in enumerate((a, c, slowness[i], slowness[i])):
            bands[0, 4 * i + unknown] += own
        bands[1, 4 * i] += b
        right[4 * i], right[4 * i + 1] = a * x + b * y, b * x + c * y
        if i + 1 < len(times):
            dt = max(times[i + 1] - times[i], 0.01)
            for row in range(4):
                for column in range(row, 4):
                    stiffness = _STIFFNESS[row, column] / (acceleration * dt ** (3 - row % 2 - column % 2))
                    for axis in range(2):
                        bands[2 * (column - row), 4 * i + 2 * row + axis] += stiffness
    return bands, right


def roughness(
    times_s: Float[ndarray, " n"], xy_m: Float[ndarray, "n 2"], velocity_mps: Float[ndarray, "n 2"], acceleration: float
) -> Float[ndarray, " n"]:
    """The negative log likelihood of each step of a path under random acceleration."""
    dt = np.maximum(np.diff(times_s), 0.01)[:, None]
    slip = np.diff(xy_m, axis=0) - dt * (velocity_mps[1:] + velocity_mps[:-1]) / 2
    return np.append((12 * slip**2 / dt**3 + np.diff(velocity_mps, axis=0) ** 2 / dt).sum(1) / (2 * acceleration), 0)


@subroutine
def _trust(squared: Any) -> Any:
    """The Student-t weight at one squared distance or many. It all but ignores wild positions."""
    return 1 / (1 + squared / 5)


def invert(symmetric: Float[ndarray, "*n 3"]) -> Float[ndarray, "*n 3"]:
    determinant = symmetric[..., 0] * symmetric[..., 2] - symmetric[..., 1] ** 2
    return np.asarray(symmetric[..., ::-1] * [1, -1, 1] / determinant[..., None])


def smooth_path(
    times_s: Float[ndarray, " n"],
    xy_m: Float[ndarray, "n 2"],
    information: Float[ndarray, "n 3"],
    acceleration: float,
    velocity: Float[ndarray, "n 3"] | None = None,
) -> tuple[Float[ndarray, "n 2"], Float[ndarray, "n 2"]]:
    """Positions and velocities under random acceleration. A time without a position has zero information.

    `velocity` holds measured velocities and their information, where there are some.
    """
    middle, trust, slowness = xy_m.mean(0), np.ones(len(xy_m)), np.full(len(xy_m), 4e-3)
    xy_m = xy_m - middle
    for _ in range(3):
        bands, right = normal_equations(times_s, xy_m, information * trust[:, None], acceleration, slowness)
        if velocity is not None:
            bands[0].reshape(-1, 4)[:, 2:] += velocity[:, 2:]
            right.reshape(-1, 4)[:, 2:] += velocity[:, :2] * velocity[:, 2:]
        state = solveh_banded(bands, right, lower=True, check_finite=False).reshape(-1, 4)
        trust = _trust(squared_distance(state[:, :2] - xy_m, information))
    return state[:, :2] + middle, state[:, 2:]


def resting_place(xy_m: Float[ndarray, "n 2"], information: Float[ndarray, "n 3"]) -> Float[ndarray, " 2"]:
    """The robust mean of positions."""
    weights = information[:, 0] + information[:, 2] + 1e-9
    x, y = weights @ xy_m / weights.sum()
    return np.array(_settle(xy_m, information, x, y))


@kernel
def _settle(xy: ndarray, information: ndarray, x: float, y: float) -> tuple[float, float]:
    for _ in range(4):
        xx = shared = yy = pull_x = pull_y = 0.0
        for i in range(len(xy)):
            a, b, c, dx, dy = information[i, 0], information[i, 1], information[i, 2], xy[i, 0] - x, xy[i, 1] - y
            trust = _trust(a * dx * dx + 2 * b * dx * dy + c * dy * dy)
            a, b, c = a * trust + 1e-9, b * trust, c * trust + 1e-9
            xx, shared, yy = xx + a, shared + b, yy + c
            pull_x, pull_y = pull_x + a * dx + b * dy, pull_y + b * dx + c * dy
        determinant = xx * yy - shared**2
        x, y = x + (yy * pull_x - shared * pull_y) / determinant, y + (xx * pull_y - shared * pull_x) / determinant
    return x, y


def blur(times_s: Float[ndarray, " n"], values: Float[ndarray, "n d"], width_s: float) -> Float[ndarray, "n d"]:
    """Sums of values, weighted by exp(-|time difference| / width)."""
    return np.asarray(_blur(times_s, np.ascontiguousarray(values, float), width_s))


@kernel
def _blur(times: ndarray, values: ndarray, width: float) -> ndarray:
    forward, backward = values.copy(), values.copy()
    for i in range(1, len(times)):
        j = len(times) - 1 - i
        since, until = np.exp((times[i - 1] - times[i]) / width), np.exp((times[j] - times[j + 1]) / width)
        for column in range(values.shape[1]):
            forward[i, column] += forward[i - 1, column] * since
            backward[j, column] += backward[j + 1, column] * until
    return np.asarray(forward + backward - values)
