"""The ground as a height grid around each frame, and the drift in the poses' height that it reveals."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numba import njit
from numpy import ndarray
from scipy.ndimage import uniform_filter

from ..geometry import Pose

CELL_M = 1.5
CELLS = 100
# Rounds of a fit: the width in cells over which the surface moves, how far above it a cell is still trusted, and the
# weight of leaving it where it is. Wide rounds come first, so that where only the tops of parked cars are seen, the
# ground around them outweighs them.
Rounds = tuple[tuple[int, float, float], ...]
_SWEEP_ROUNDS: Rounds = ((31, 0.75, 5e-4), (15, 0.45, 1e-3), (9, 0.25, 5e-3), (5, 0.18, 0.02), (3, 0.17, 0.06))
_POOLED_ROUNDS: Rounds = ((15, 1.0, 7e-4), (7, 0.5, 3e-3), (3, 0.27, 0.015))
# What the ground does beyond the plane that the ego stands on: at each width in cells, the deviation in metres.
_RELIEF = ((61, 0.5), (31, 0.2), (15, 0.1), (7, 0.06), (3, 0.04))
_CELL_STD_M = 0.03  # samples of one cell share this much of their error
_TILT_STD_RAD = 0.001  # of a surveyed pose
_SWEPT_STD_M = np.full((CELLS, CELLS), 0.05, np.float32)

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


def _lower_envelope(heights: Grid, measured: Grid, weights: Grid, rounds: Rounds) -> tuple[Grid, Grid]:
    """The surface, and how far each cell was trusted in the end."""
    for width, tolerance_m, inertia in rounds:
        above = measured - heights
        trust = weights * np.where(above > 0, np.exp(-((above / tolerance_m) ** 2)), 1 / (1 + (above / 0.7) ** 2))
        pull, total = uniform_filter(
            np.stack([above * trust, trust], dtype=np.float32), (1, width, width), mode="constant"
        )
        heights = heights + pull / (total + inertia)
    return heights, trust


def _plane(scene_from_ego: Pose) -> tuple[Int[ndarray, " 2"], Grid, Grid]:
    """The corner of the grid around the ego, the heights of the ego's own plane, and each cell's distance."""
    corner = np.floor(scene_from_ego[:2, 3] / CELL_M).astype(np.int64) - CELLS // 2
    x, y = ((np.arange(CELLS) + corner[:, None] + 0.5) * CELL_M - scene_from_ego[:2, [3]]).astype(np.float32)
    up = scene_from_ego[:3, 2]
    return corner, scene_from_ego[2, 3] - (up[0] * x[:, None] + up[1] * y) / up[2], np.hypot(x[:, None], y)


def _window_sums(grids: Float[ndarray, "k cells cells"], width: int) -> Float[ndarray, "k cells cells"]:
    """Sums under a tent that is `width` cells wide at half its height."""
    once = uniform_filter(grids.astype(np.float32), (1, width, width), mode="constant")
    return np.asarray(uniform_filter(once, (1, width, width), mode="constant") * width**2)


@dataclass
class Ground:
    corner: Int[ndarray, " 2"]  # the first cell's index in a grid that covers the whole scene
    heights_m: Grid
    measured_m: Grid  # the lowest points of each cell
    weights: Grid  # how far those are trusted to be ground
    std_m: Grid = field(default_factory=lambda: _SWEPT_STD_M)  # of the heights

    def at(self, xy: Float[ndarray, "n d"]) -> Float[ndarray, " n"]:
        return np.asarray(_heights_at(self.heights_m, self.corner, np.ascontiguousarray(xy, float)))

    def std_at(self, xy: Float[ndarray, "n d"]) -> Float[ndarray, " n"]:
        return np.asarray(_heights_at(self.std_m, self.corner, np.ascontiguousarray(xy, float)))

    @classmethod
    def through(cls, samples_m: Float[ndarray, "n 4"], scene_from_ego: Pose, ego_height_m: float) -> Self:
        """The surface through samples of x, y, z and the deviation of z, from its broad lines to its details."""
        corner, heights, distance = _plane(scene_from_ego)
        heights, variance = heights - ego_height_m, (_TILT_STD_RAD * distance) ** 2 + _CELL_STD_M**2
        cells = np.floor(samples_m[:, :2] / CELL_M).astype(np.int64) - corner
        inside = ((cells >= 0) & (cells < CELLS)).all(1)
        samples_m, cell = samples_m[inside], cells[inside] @ [CELLS, 1]
        for index, (width, relief_m) in enumerate(_RELIEF):
            above = samples_m[:, 2] - _heights_at(heights, corner, samples_m)
            # More is mistaken for the ground above it than below it.
            tolerance = np.hypot(2.5 * relief_m, samples_m[:, 3]) * np.where(above > 0, 1, 1.5)
            trust = 1 / (1 + (above / tolerance) ** 2) ** 2 / (samples_m[:, 3] ** 2 + 1e-6)
            total, pull = (np.bincount(cell, value, CELLS**2).reshape(CELLS, CELLS) for value in (trust, trust * above))
            finer = sum(relief**2 * (finer_width / 3) ** 2 for finer_width, relief in _RELIEF[index + 1 :])
            share = 1 / (1 + total * (_CELL_STD_M**2 + finer))
            pull, support = _window_sums(np.stack([pull, total]) * share, width)
            heights = heights + pull / (support + relief_m**-2)
            variance = variance + 1 / (support.clip(0) + relief_m**-2)
        heights, std = heights.astype(np.float32), np.sqrt(variance).astype(np.float32)
        return cls(corner, heights, heights.copy(), np.zeros_like(heights), std)

    @classmethod
    def fit(cls, points_m: Float[ndarray, "n 3"], scene_from_ego: Pose) -> Self:
        """The lower envelope of one sweep, grown from the plane that the ego stands on."""
        corner, plane, distance = _plane(scene_from_ego)
        measured, weights = _floors(points_m, corner)
        near = (measured - plane)[(weights > 0.4) & (distance < 15)]
        plane = plane + (np.percentile(near, 25) if len(near) else 0.0)
        heights, trust = _lower_envelope(plane, measured, weights, _SWEEP_ROUNDS)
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
        total, weights = self.measured_m * self.weights, self.weights.copy()
        for other in others:
            mine, theirs = self._overlap(other)
            share = 2 * other.weights[theirs] / len(others)
            total[mine] += other.measured_m[theirs] * share
            weights[mine] += share
        self.heights_m[:] = _lower_envelope(self.heights_m, total / np.maximum(weights, 1e-6), weights, _POOLED_ROUNDS)[
            0
        ]
