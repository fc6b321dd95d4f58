"""Paths through noisy positions."""

import numpy as np
from jaxtyping import Float
from numba import njit
from numpy import ndarray
from scipy.linalg import solveh_banded


@njit(cache=True)
def normal_equations(
    times: ndarray, xy: ndarray, information: ndarray, acceleration: float, slowness: ndarray
) -> tuple[ndarray, ndarray]:
    """In lower banded form, over (x, y, vx, vy) of each time. `slowness` is the information that it is at rest."""
    bands, right = np.zeros((7, 4 * len(times))), np.zeros(4 * len(times))
    for i in range(len(times)):
        a, b, c = information[i]
        bands[0, 4 * i : 4 * i + 4] += np.array([a + 1e-6, c + 1e-6, slowness[i], slowness[i]])
        bands[1, 4 * i] += b
        right[4 * i], right[4 * i + 1] = (a + 1e-6) * xy[i, 0] + b * xy[i, 1], b * xy[i, 0] + (c + 1e-6) * xy[i, 1]
        if i + 1 < len(times):
            dt = max(times[i + 1] - times[i], 0.01)
            stiffness = np.array(
                [
                    [12, 6 * dt, -12, 6 * dt],
                    [0, 4 * dt * dt, -6 * dt, 2 * dt * dt],
                    [0, 0, 12, -6 * dt],
                    [0, 0, 0, 4 * dt * dt],
                ]
            )
            for axis in range(2):
                for row in range(4):
                    for column in range(row, 4):
                        bands[2 * (column - row), 4 * i + 2 * row + axis] += stiffness[row, column] / (
                            acceleration * dt**3
                        )
    return bands, right


def roughness(
    times_s: Float[ndarray, " n"], xy_m: Float[ndarray, "n 2"], velocity_mps: Float[ndarray, "n 2"], acceleration: float
) -> Float[ndarray, " n"]:
    """The negative log likelihood of each step of a path under random acceleration."""
    dt = np.maximum(np.diff(times_s), 0.01)[:, None]
    slip = np.diff(xy_m, axis=0) - dt * (velocity_mps[1:] + velocity_mps[:-1]) / 2
    return np.append((12 * slip**2 / dt**3 + np.diff(velocity_mps, axis=0) ** 2 / dt).sum(1) / (2 * acceleration), 0)


def _trust(residual: Float[ndarray, "n 2"], information: Float[ndarray, "n 3"]) -> Float[ndarray, "n 1"]:
    """Student-t weights, which all but ignore wild positions."""
    x, y = residual.T
    return np.asarray(
        1 / (1 + (information[:, 0] * x * x + 2 * information[:, 1] * x * y + information[:, 2] * y * y) / 5)
    )[:, None]


def invert(symmetric: Float[ndarray, "*n 3"]) -> Float[ndarray, "*n 3"]:
    """Invert 2x2 matrices given as xx, xy, yy."""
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
    middle, trust = xy_m.mean(0), np.ones((len(xy_m), 1))
    for _ in range(3):
        bands, right = normal_equations(
            times_s, xy_m - middle, information * trust, acceleration, np.full(len(xy_m), 4e-3)
        )
        if velocity is not None:
            bands[0].reshape(-1, 4)[:, 2:] += velocity[:, 2:]
            right.reshape(-1, 4)[:, 2:] += velocity[:, :2] * velocity[:, 2:]
        state = solveh_banded(bands, right, lower=True, check_finite=False).reshape(-1, 4)
        trust = _trust(state[:, :2] + middle - xy_m, information)
    return state[:, :2] + middle, state[:, 2:]


def resting_place(xy_m: Float[ndarray, "n 2"], information: Float[ndarray, "n 3"]) -> Float[ndarray, " 2"]:
    """The robust mean of positions."""
    place = np.average(xy_m, axis=0, weights=information[:, 0] + information[:, 2] + 1e-9)
    for _ in range(4):
        weighted = information * _trust(xy_m - place, information) + [1e-9, 0, 1e-9]
        (x, y), (a, b, c) = (xy_m - place).T, invert(weighted.sum(0))
        pull = (weighted[:, 0] * x + weighted[:, 1] * y).sum(), (weighted[:, 1] * x + weighted[:, 2] * y).sum()
        place = place + np.array([[a, b], [b, c]]) @ pull
    return np.asarray(place)


def blur(times_s: Float[ndarray, " n"], values: Float[ndarray, "n d"], width_s: float) -> Float[ndarray, "n d"]:
    """Sums of values, weighted by exp(-|time difference| / width)."""
    return np.asarray(_blur(times_s, np.ascontiguousarray(values, float), width_s))


@njit(cache=True)
def _blur(times: ndarray, values: ndarray, width: float) -> ndarray:
    forward, backward = values.copy(), values.copy()
    for i in range(1, len(times)):
        j = len(times) - 1 - i
        forward[i] += forward[i - 1] * np.exp((times[i - 1] - times[i]) / width)
        backward[j] += backward[j + 1] * np.exp((times[j] - times[j + 1]) / width)
    return np.asarray(forward + backward - values)
