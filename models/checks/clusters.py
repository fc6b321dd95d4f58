"""Object-sized groups of a sweep's points. No camera has a say in them, so they can be held against the cameras."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy import ndimage

from ..kernels import kernel
from ..propose.scans import EMPTY, HEIGHT, OFFSET, Scan
from ..propose.slots import Slots
from ..table import Table

REACH_M = 50.0
# No one distance both parts two people and keeps a sparsely hit car whole, so points are grouped at several.
_CELLS_M = (0.25, 0.5, 1.0)
_BODY_M = 2.0  # only points below this link a group: crowns and awnings reach over objects
_OVERHEAD_M = (2.3, 2.7)  # what has no point between these heights ends below them
_LONGEST_M, _LOWEST_M, _FEWEST_POINTS = 16.0, 0.6, 4
_AROUND = np.arange(12) * np.pi / 6
SIDES = len(_AROUND)
# A group's outline is its furthest point in each of these directions: all around, then nearly upwards.
_DIRECTIONS = np.array(
    [[np.cos(a), np.sin(a), 0.0] for a in _AROUND] + [[0.1 * np.cos(a), 0.1 * np.sin(a), 1.0] for a in _AROUND[::3]]
)
_TRACKED_SCORE, _TRACK_MARGIN_M = 0.2, 0.5


@dataclass(frozen=True)
class Clusters(Table):
    outline_m: Float[ndarray, "n directions 3"]  # in the scene, at the frame's time
    ground_m: Float[ndarray, " n"]
    span_m: Float[ndarray, " n"]  # the longest horizontal extent
    velocity_mps: Float[ndarray, "n 2"]  # of the track that it lies in, else zero
    adrift: Float[ndarray, " n"]  # for one in no track: the share of other sweeps that found its place empty


@kernel(fastmath=True)
def _outlines(points: ndarray, group: ndarray, count: int) -> tuple[ndarray, ndarray]:
    """Each group's outline, and its sums of points, their times and their EMPTY. Group 0 is left out."""
    is_tall = np.zeros(count, np.bool_)
    for p in range(len(points)):
        is_tall[group[p]] |= _OVERHEAD_M[0] < points[p, HEIGHT] < _OVERHEAD_M[1]
    furthest = np.full((count, len(_DIRECTIONS)), -np.inf)
    outline, sums = np.zeros((count, len(_DIRECTIONS), 3)), np.zeros((count, 3))
    for p in range(len(points)):
        g = group[p]
        if g == 0 or (points[p, HEIGHT] > _OVERHEAD_M[1] and not is_tall[g]):
            continue
        sums[g, 0] += 1
        sums[g, 1] += points[p, OFFSET]
        sums[g, 2] += points[p, EMPTY]
        for d in range(len(_DIRECTIONS)):
            along = _DIRECTIONS[d, 0] * points[p, 0] + _DIRECTIONS[d, 1] * points[p, 1]
            along += _DIRECTIONS[d, 2] * points[p, 2]
            if along > furthest[g, d]:
                furthest[g, d] = along
                for axis in range(3):
                    outline[g, d, axis] = points[p, axis]
    return outline, sums


def find_clusters(scan: Scan, tracked: Slots) -> Clusters:
    """`tracked` holds this frame's boxes, which lend their velocities and nothing else."""
    points = scan.points[np.hypot(*(scan.points[:, :2] - scan.eye_m[:2]).T) < REACH_M]
    found = []
    for cell_m in _CELLS_M:
        cells = ((points[:, :2] - scan.eye_m[:2] + REACH_M) / cell_m).astype(int)
        taken = np.zeros((int(2 * REACH_M / cell_m) + 1,) * 2, bool)
        taken[*cells[points[:, HEIGHT] < _BODY_M].T] = True
        labels, count = ndimage.label(taken, np.ones((3, 3)))
        found.append(_outlines(points, labels[*cells.T], count + 1))
    outline, sums = (np.concatenate(parts) for parts in zip(*found, strict=True))
    centre = outline[:, :SIDES, :2].mean(1)
    ground = scan.ground.at(centre)
    span = np.linalg.norm(outline[:, : SIDES // 2, :2] - outline[:, SIDES // 2 : SIDES, :2], axis=2).max(1)
    fits = (sums[:, 0] >= _FEWEST_POINTS) & (span < _LONGEST_M) & (outline[:, :, 2].max(1) - ground > _LOWEST_M)
    rows = np.flatnonzero(fits)
    rows = rows[np.unique(outline[rows].sum((1, 2)), return_index=True)[1]]  # most groups are the same at two distances
    velocity, is_tracked = _velocities(centre[rows], tracked[tracked.score > _TRACKED_SCORE])
    offset_s, empty = (sums[rows, 1:] / sums[rows, :1]).T
    outline = outline[rows]
    outline[:, :, :2] -= (velocity * offset_s[:, None])[:, None]
    return Clusters(outline, ground[rows], span[rows], velocity, empty * ~is_tracked)


def _velocities(places_m: Float[ndarray, "n 2"], tracked: Slots) -> tuple[Float[ndarray, "n 2"], ndarray]:
    if not len(tracked):
        return np.zeros_like(places_m), np.zeros(len(places_m), bool)
    beyond = np.linalg.norm(places_m[:, None] - tracked.centre_m[:, :2], axis=2) - tracked.size_m[:, 0] / 2
    is_tracked = beyond.min(1) < _TRACK_MARGIN_M
    return tracked.velocity_mps[beyond.argmin(1)] * is_tracked[:, None], is_tracked
