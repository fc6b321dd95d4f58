"""Places tracks by their 2D boxes alone, in the frames that have no LiDAR."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy import ndarray

from .. import taxonomy as tax
from ..geometry import angle_of, turn
from .adjustment import Fit, Problem, fit_moving, fit_still
from .association import motions_of
from .fitting import attributes
from .matching import Matches, by_view
from .scans import Scan
from .silhouettes import LENGTH, LIFT, YAW, sightings
from .slots import Slots, family_of, groups
from .traffic import lanes_near

_AGAIN_S = 0.4  # a detector repeats its error for about this long
_SIZE_CORRELATION = np.array([[1, 0.6, 0.5], [0.6, 1, 0.6], [0.5, 0.6, 1]])
_SIZE_SPREAD = tax.SIZE_SPREAD * np.where(tax.FAMILY[:, None] == tax.PERSON, 0.75, 1.0)
# Headings of a parked vehicle from the road's, each with its spread and its cost.
_PARKED = np.array([[0, 0.1, 0], [np.pi / 2, 0.12, 0.7], [np.pi / 4, 0.3, 2.5], [-np.pi / 4, 0.3, 2.5]])
_ACCELERATION = (0.5, 0.03, 0.3)  # by family, m^2/s^3
_MOTION_COST = (10.0, 1.0, 4.0)  # by family: a path explains anything that a place does, so it must do so better
_GUESS_STD_M, _LIDAR_STD_M = 0.9, 0.15
_PLACING_FIXES = 0.7
_FLOOR_STD_M, _LEAST_STD_M = 0.04, 0.2  # of a label about the body that it stands for


@dataclass(frozen=True)
class Ranges:
    """What the 2D boxes say of each row of the slots. All is zero for a track that they were not asked about."""

    sightings: Float[ndarray, " n"]  # of the track, less those that repeat another
    fixes: Float[ndarray, " n"]  # how many of those have triangulated points
    is_open: Float[ndarray, "n 4"]  # see View.open_edges
    ground_std_m: Float[ndarray, " n"]
    still: Fit
    moving: Fit

    @cached_property
    def is_still(self) -> Bool[ndarray, " n"]:
        return self.still.cost < self.moving.cost

    @cached_property
    def best(self) -> Fit:
        return self.still.where(self.is_still, self.moving)


def _grounds(slots: Slots, scans: list[Scan]) -> Float[ndarray, "n 4"]:
    """The plane under each row, and the error of its height."""
    planes, around = np.zeros((len(slots), 4)), 2.0 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    for rows in groups(slots.frame):
        ground, xy = scans[slots.frame[rows[0]]].ground, slots.centre_m[rows, :2]
        here, east, west, north, south = ground.at((around[:, None] + xy).reshape(-1, 2)).reshape(5, -1)
        slope = np.stack([east - west, north - south], 1) / 4
        planes[rows] = np.column_stack([here - (slope * xy).sum(1), slope, ground.std_at(xy)])
    return planes


def _sighted(slots: Slots, matches: Matches, scans: list[Scan]) -> tuple[ndarray, ndarray, ndarray]:
    """Each row's sighting, the delay of its image, and its fix with the place of the camera."""
    seen, delays_s, fixes = np.zeros((len(slots), 24)), np.zeros(len(slots)), np.zeros((len(slots), 5))
    for view, in_view in by_view(slots, matches, scans):
        rows = in_view[matches.detection[in_view] >= 0]
        if not len(rows):
            continue
        is_open = view.open_edges[matches.detection[rows]]
        seen[rows] = sightings(view, matches.detected_px[rows], is_open, matches.score[rows], slots.category[rows])
        delays_s[rows], fixes[rows, 3:] = view.delay_s, view.eye_m[:2]
        if view.fixes is not None:
            fixes[rows, :3] = view.fixes[matches.detection[rows]]
    return seen, delays_s, fixes


def _fresh(
    track: Int[ndarray, " n"], times_s: Float[ndarray, " n"], trust: Float[ndarray, " n"]
) -> Float[ndarray, " n"]:
    """The trust in each row's evidence, less so soon after the last."""
    weights, used = trust.astype(float), trust > 0
    weights[used] *= np.minimum(np.diff(times_s[used] + 1e7 * track[used], prepend=-np.inf) / _AGAIN_S, 1)
    return weights


def _problem(slots: Slots, matches: Matches, scans: list[Scan]) -> Problem:
    _, first, track = np.unique(slots.track, return_index=True, return_inverse=True)
    times_s, has_lidar = np.array([(scan.time_s, scan.has_lidar) for scan in scans])[slots.frame].T
    (seen, delays_s, fixes), grounds = _sighted(slots, matches, scans), _grounds(slots, scans)
    weights, measured = _fresh(track, times_s, matches.score), _fresh(track, times_s, has_lidar * slots.score)
    # Where a LiDAR has measured the object in some frames, its size holds in the others.
    is_sized, category = np.bincount(track, measured)[:, None] > 1, slots.category[first]
    spread, covariance = _SIZE_SPREAD[category] * np.where(is_sized, 0.3, 1), np.zeros((len(first), 4, 4))
    covariance[:, 1:, 1:] = _SIZE_CORRELATION * spread[:, None] * spread[..., None]
    ground_variance = np.bincount(track, weights) / np.bincount(track, weights / grounds[:, 3] ** 2)
    covariance[:, 0, 0] = _FLOOR_STD_M**2 + ground_variance
    usual = np.log(np.where(is_sized, slots.size_m[first], tax.TYPICAL_SIZE_M[category]))
    return Problem(
        track,
        slots.category,
        times_s,
        delays_s,
        seen,
        fixes,
        weights,
        grounds,
        np.column_stack([slots.centre_m[:, :2], np.zeros(len(slots)), np.log(slots.size_m), slots.yaw_rad]),
        measured / _LIDAR_STD_M**2,
        weights / np.bincount(track, weights)[track] / _GUESS_STD_M**2,
        np.pad(usual, ((0, 0), (1, 0))),
        np.linalg.inv(covariance),
    )


def is_swept(slots: Slots, scans: list[Scan]) -> Bool[ndarray, " n"]:
    """Whether a LiDAR has measured each row's track in some frames."""
    has_lidar = np.array([scan.has_lidar for scan in scans])[slots.frame]
    return np.asarray(np.bincount(slots.track, has_lidar * slots.score)[slots.track] > 1)


def measure_ranges(slots: Slots, matches: Matches, scans: list[Scan]) -> Ranges:
    n, has_lidar = len(slots), np.array([scan.has_lidar for scan in scans])[slots.frame]
    fits = [Fit(*(np.zeros((n, *shape)) for shape in ((), (7,), (2,), (3,), (), (4,)))) for _ in range(2)]
    result = Ranges(np.zeros(n), np.zeros(n), np.zeros((n, 4)), np.zeros(n), *fits)
    asked = np.isin(slots.track, np.intersect1d(slots.track[~has_lidar], slots.track[matches.score > 0]))
    for family in (tax.VEHICLE, tax.PERSON, tax.CYCLE):
        if not len(rows := np.flatnonzero(asked & (family_of(slots.category) == family))):
            continue
        problem = _problem(slots[rows], matches[rows], scans)
        road = lanes_near(slots[rows[problem.firsts]], scans)[0]
        still = fit_still(problem, angle_of(road), _PARKED[: 1 if family == tax.PERSON else None])
        speed_mps = motions_of(family)[1].speed_std_mps
        moving = fit_moving(problem, slots.velocity_mps[rows], _ACCELERATION[family], speed_mps)
        moving.cost[:] += _MOTION_COST[family]
        result.still.put(rows, still)
        result.moving.put(rows, moving)
        result.sightings[rows] = problem.total(problem.weights)[problem.track]
        result.fixes[rows] = problem.total(problem.weights * problem.fixes[:, 2])[problem.track]
        result.is_open[rows], result.ground_std_m[rows] = problem.seen[:, 20:24], problem.grounds[:, 3]
    return result


def ranged(slots: Slots, ranges: Ranges, scans: list[Scan]) -> Slots:
    """The slots moved to the better hypothesis. What points have placed at rest stays where it is."""
    has_points = (ranges.fixes > _PLACING_FIXES) & (family_of(slots.category) == tax.VEHICLE)
    is_placed = slots.still & (has_points | is_swept(slots, scans))
    fit, still, is_asked = ranges.best, ranges.is_still, (ranges.sightings > 0) & ~is_placed
    size, chosen = np.exp(fit.state[:, LENGTH:YAW]), np.flatnonzero(is_asked)
    centre = np.column_stack([fit.state[:, :2], fit.state[:, LIFT] + size[:, 2] / 2])
    for group in groups(slots.frame[chosen]):
        centre[chosen[group], 2] += scans[slots.frame[chosen[group[0]]]].ground.at(centre[chosen[group]])
    attribute, yaw = slots.attribute.copy(), fit.state[:, YAW].copy()
    for group in groups(slots.track[chosen]):
        rows = chosen[group]
        attribute[rows] = attributes(slots.category[rows[0]], np.hypot(*fit.velocity_mps[rows].T), still[rows[0]])
        # An outline is the same from both ends, so a parked one keeps the front that it had.
        ahead = np.cos(slots.yaw_rad - yaw)[rows] if still[rows[0]] else turn(fit.velocity_mps[rows], -yaw[rows])[:, 0]
        yaw[rows] += np.pi * (ahead.sum() < 0)
    centre_std = np.sqrt(fit.covariance[:, ::2].sum(1) + _LEAST_STD_M**2)
    std = np.column_stack([centre_std, 0.08 * size[:, 0], fit.yaw_std_rad])
    moved = replace(slots, centre_m=centre, size_m=size, yaw_rad=yaw, velocity_mps=fit.velocity_mps, std=std)
    return replace(moved, attribute=attribute, still=still).where(is_asked, slots)
