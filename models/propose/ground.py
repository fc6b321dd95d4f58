"""The ground as a height grid around each frame, and the drift in the poses' height that it reveals."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numba import njit
from numpy import ndarray
from scipy.ndimage import uniform_filter

from ..geometry import Pose

CELL_M = 1.5
CELLS = 100
# Each round of the fit trusts a cell less the further it lies above the surface, on this scale.
_TOLERANCES_M = (0.7, 0.45, 0.3, 0.2, 0.15)
_BLURS = ((3, 1.0), (7, 0.25), (21, 0.05))  # width in cells, and weight

Grid = Float[ndarray, "cells cells"]


@njit(cache=True, fastmath=True)
def height_at(heights: Grid, corner: Int[ndarray, " 2"], x: float, y: float) -> float:
    u = min(max(x / CELL_M - corner[0] - 0.5, 0.0), CELLS - 1.001)
    v = min(max(y / CELL_M - corner[1] - 0.5, 0.0), CELLS - 1.001)
    i, j = int(u), int(v)
    u, v = u - i, v - j
    near = heights[i, j] * (1 - v) + heights[i, j + 1] * v
    return float(near * (1 - u) + (heights[i + 1, j] * (1 - v) + heights[i + 1, j + 1] * v) * u)


@njit(cache=True)
def _heights_at(heights: Grid, corner: ndarray, xy: ndarray) -> ndarray:
    return np.array([height_at(heights, corner, xy[i, 0], xy[i, 1]) for i in range(len(xy))])


@njit(cache=True)
def _floors(points: ndarray, corner: ndarray) -> tuple[Grid, Grid]:
    """The mean height of each cell's lowest layer of points, and whether something stands on it."""
    low, total, count = np.full((CELLS, CELLS), np.inf), np.zeros((CELLS, CELLS)), np.zeros((CELLS, CELLS))
    covered = np.zeros((CELLS, CELLS))
    for sweep in range(2):
        for p in range(len(points)):
            i, j = int(np.floor(points[p, 0] / CELL_M)) - corner[0], int(np.floor(points[p, 1] / CELL_M)) - corner[1]
            if not (0 <= i < CELLS and 0 <= j < CELLS):
                continue
            if sweep == 0:
                low[i, j] = min(low[i, j], points[p, 2])
            elif points[p, 2] < low[i, j] + 0.12:
                total[i, j] += points[p, 2]
                count[i, j] += 1
            elif low[i, j] + 0.25 < points[p, 2] < low[i, j] + 2.0:
                covered[i, j] = 1.0
    return total / np.maximum(count, 1), np.minimum(count, 2) / 2 * (1 - 0.85 * covered)


def _spread(values: Grid, weights: Grid) -> Grid:
    """A weighted local mean that widens where there is little data."""
    pair = np.stack([values * weights, weights]).astype(np.float32)
    total = sum(share * uniform_filter(pair, (1, width, width), mode="constant") for width, share in _BLURS)
    return np.asarray(total[0] / (total[1] + 2e-4))  # type: ignore[index]


@dataclass
class Ground:
    corner: Int[ndarray, " 2"]  # the first cell's index in a grid that covers the whole scene
    heights_m: Grid
    measured_m: Grid  # the lowest points of each cell
    weights: Grid  # how far those are trusted to be ground

    def at(self, xy: Float[ndarray, "n d"]) -> Float[ndarray, " n"]:
        return np.asarray(_heights_at(self.heights_m, self.corner, np.ascontiguousarray(xy, float)))

    @classmethod
    def fit(cls, points_m: Float[ndarray, "n 3"], scene_from_ego: Pose) -> Self:
        """The lower envelope of one sweep, grown from the plane that the ego stands on."""
        corner = np.floor(scene_from_ego[:2, 3] / CELL_M).astype(np.int64) - CELLS // 2
        x, y = ((np.arange(CELLS) + corner[:, None] + 0.5) * CELL_M - scene_from_ego[:2, [3]]).astype(np.float32)
        up, distance = scene_from_ego[:3, 2], np.hypot(x[:, None], y)
        plane = scene_from_ego[2, 3] - (up[0] * x[:, None] + up[1] * y) / up[2]
        measured, weights = _floors(points_m, corner)
        near = (measured - plane)[(weights > 0.4) & (distance < 15)]
        heights = plane + (np.percentile(near, 35) if len(near) else 0.0)
        for tolerance in _TOLERANCES_M:
            above = measured - heights
            trust = weights * np.where(above > 0, np.exp(-((above / tolerance) ** 2)), 1 / (1 + (above / 0.7) ** 2))
            heights = heights + _spread(above, trust)
        # Far from the sensor, the lowest return may well be a bumper, and an error in pitch weighs more.
        trust = trust / (1 + (distance / 22) ** 4)
        return cls(corner, *(grid.astype(np.float32) for grid in (heights, measured, trust)))

    def _overlap(self, other: "Ground") -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        shift = np.clip(other.corner - self.corner, -CELLS, CELLS)
        mine = tuple(slice(max(s, 0), CELLS + min(s, 0)) for s in shift)
        return mine, tuple(slice(max(-s, 0), CELLS + min(-s, 0)) for s in shift)

    def step_to(self, other: "Ground") -> float | None:
        """How much higher `other` finds the ground that both have seen."""
        mine, theirs = self._overlap(other)
        shared = (self.weights[mine] > 0.3) & (other.weights[theirs] > 0.3)
        return (
            float(np.median((other.measured_m[theirs] - self.measured_m[mine])[shared])) if shared.sum() > 9 else None
        )

    def lift(self, by_m: float) -> None:
        self.heights_m += by_m
        self.measured_m += by_m

    def pool(self, others: list["Ground"]) -> None:
        """Fill in what this sweep saw badly from those that passed closer."""
        total, weights = (self.measured_m - self.heights_m) * self.weights, self.weights.copy()
        for other in others:
            mine, theirs = self._overlap(other)
            share = other.weights[theirs] / len(others)
            total[mine] += (other.measured_m[theirs] - self.heights_m[mine]) * share
            weights[mine] += share
        self.heights_m += _spread(total / np.maximum(weights, 1e-6), weights)
