"""The ground as a height grid around each frame, and the drift in the poses' height that it reveals."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from scipy.ndimage import uniform_filter

from ..geometry import Pose
from ..kernels import kernel

CELL_M = 1.5
CELLS = 100
# Rounds of a fit: the width in cells over which the surface moves, how far above it a cell is still trusted, and the
# weight of leaving it where it is. Wide rounds come first, so that where only the tops of parked cars are seen, the
# ground around them outweighs them.
Rounds = tuple[tuple[int, float, float], ...]
_SWEEP_ROUNDS: Rounds = ((31, 0.75, 5e-4), (15, 0.45, 1e-3), (9, 0.25, 5e-3), (5, 0.18, 0.02), (3, 0.17, 0.06))
_POOLED_ROUNDS: Rounds = ((15, 1.0, 7e-4), (7, 0.5, 3e-3), (3, 0.27, 0.015))
# How the ground departs from the driven road: at each width in cells, the deviation in metres.
_RELIEF = ((31, 0.3), (15, 0.2), (7, 0.15), (3, 0.1), (1, 0.05))
_CELL_STD_M = 0.03  # samples of one cell share at least this much of their error
_TILT_STD_RAD = 0.0015  # of a surveyed pose
_GRADE_STD = 0.02  # of ground that nothing has measured
_CAMBER = 0.025  # a road leans this much sideways without the land doing so
_GRADE_REACH_M = 20.0  # a grade is taken to go on for about this far
_SWEPT_STD_M = np.full((CELLS, CELLS), 0.05, np.float32)

Grid = Float[ndarray, "cells cells"]


@kernel(fastmath=True)
def _heights_at(heights: Grid, corner: Int[ndarray, " 2"], xy: Float[ndarray, "n d"]) -> Float[ndarray, " n"]:
    result = np.empty(len(xy))
    for p in range(len(xy)):
        u = min(max(xy[p, 0] / CELL_M - corner[0] - 0.5, 0.0), CELLS - 1.001)
        v = min(max(xy[p, 1] / CELL_M - corner[1] - 0.5, 0.0), CELLS - 1.001)
        i, j = int(u), int(v)
        u, v = u - i, v - j
        near = heights[i, j] * (1 - v) + heights[i, j + 1] * v
        result[p] = near * (1 - u) + (heights[i + 1, j] * (1 - v) + heights[i + 1, j + 1] * v) * u
    return result


@kernel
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


@kernel(fastmath=True)
def _along_path(path: Float[ndarray, "n 4 4"], corner: ndarray) -> Grid:
    """The heights that the nearest poses of the ego suggest, each with the grade that it stood on."""
    total, weights = np.zeros((CELLS, CELLS), np.float32), np.zeros((CELLS, CELLS), np.float32)
    for pose in path:
        cos, sin, pitch = np.float32(pose[0, 0]), np.float32(pose[1, 0]), np.float32(pose[2, 0])
        roll, z = np.float32(pose[2, 1] - min(max(pose[2, 1], -_CAMBER), _CAMBER)), np.float32(pose[2, 3])
        first_y = np.float32((corner[1] + 0.5) * CELL_M - pose[1, 3])
        for i in range(CELLS):
            x = np.float32((corner[0] + i + 0.5) * CELL_M - pose[0, 3])
            for j in range(CELLS):
                y = first_y + np.float32(j) * np.float32(CELL_M)
                square = x * x + y * y
                rise = pitch * (cos * x + sin * y) + roll * (cos * y - sin * x)
                weight = (np.float32(100) / (square + np.float32(9))) ** 4
                total[i, j] += weight * (z + rise / np.sqrt(np.float32(1) + square * np.float32(_GRADE_REACH_M**-2)))
                weights[i, j] += weight
    return total / weights


@kernel(fastmath=True)
def _spread(variance: Grid) -> Grid:
    """Along the first axis: the least variance that any cell gives another, with the unknown grade between them."""
    result = variance.copy()
    for i in range(CELLS):
        for k in range(CELLS):
            more = np.float32((_GRADE_STD * CELL_M * (i - k)) ** 2)
            for j in range(CELLS):
                result[i, j] = min(result[i, j], variance[k, j] + more)
    return result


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
    def through(cls, samples_m: Float[ndarray, "n 4"], scene_from_ego: Pose, path: Float[ndarray, "p 4 4"]) -> Self:
        """The surface through samples of x, y, z and the deviation of z, from its broad lines to its details.

        `path` holds poses of the ego, lowered to the ground.
        """
        corner, _, distance = _plane(scene_from_ego)
        heights, cells = _along_path(path, corner), np.floor(samples_m[:, :2] / CELL_M).astype(np.int64) - corner
        inside = ((cells >= 0) & (cells < CELLS)).all(1)
        samples_m, cell = samples_m[inside], cells[inside] @ [CELLS, 1]
        precision = 1 / (samples_m[:, 3] ** 2 + _CELL_STD_M**2)
        for width, relief_m in _RELIEF:
            above = samples_m[:, 2] - _heights_at(heights, corner, samples_m)
            # Low walls and bonnets are mistaken for the ground; little lies below it.
            tolerance = np.where(above > 0, 1.5 * relief_m + 0.15, 2 * relief_m + 0.15) ** 2 + 4 * samples_m[:, 3] ** 2
            trust = 1 / (1 + above**2 / tolerance) ** 2
            count, total, pull = (
                np.bincount(cell, value, CELLS**2).reshape(CELLS, CELLS)
                for value in (trust, trust * precision, trust * precision * above)
            )
            # A cell is worth two of its samples at most, and over a wide window less: they share the local relief.
            share = 1 / (1 + count / 2 + total * (relief_m / 2) ** 2)
            pull, support = _window_sums(np.stack([pull, total]) * share, width)
            heights = heights + pull / (support + relief_m**-2)
        known = (1 / (_window_sums((total * share)[None], 3)[0].clip(0) + 1e-3)).astype(np.float32)
        variance = _spread(np.ascontiguousarray(_spread(known).T)).T + (_TILT_STD_RAD * distance) ** 2 + _CELL_STD_M**2
        heights, std = heights.astype(np.float32), np.sqrt(variance).astype(np.float32, order="C")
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

    def step_to(self, other: "Ground") -> float:
        """How much higher `other` finds the ground that both have seen; zero if that is too little to tell."""
        mine, theirs = self._overlap(other)
        shared = (self.weights[mine] > 0.3) & (other.weights[theirs] > 0.3)
        steps_m = (other.measured_m[theirs] - self.measured_m[mine])[shared]
        return float(np.median(steps_m)) if len(steps_m) > 9 else 0.0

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
        measured = total / np.maximum(weights, 1e-6)
        self.heights_m[:], _ = _lower_envelope(self.heights_m, measured, weights, _POOLED_ROUNDS)
