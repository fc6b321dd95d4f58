"""Sightings of objects in single frames: lifted 2D boxes, small LiDAR clusters and a user's 3D boxes."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy import ndarray
from scipy import ndimage
from scipy.special import expit, logit

from .. import taxonomy as tax
from ..geometry import axis_of, turn
from ..table import Table
from . import lifter as lf
from .appearance import LOOK
from .frustums import candidates
from .scans import EMPTY, HEIGHT, REACH_M, TAKEN, Scan
from .slots import Slots
from .smoothing import oriented

LIFTED, CLUSTER, GIVEN, GUESSED = range(4)  # the last is lifted without LiDAR
_LEAST_LOGIT = -3.0
_CLUSTER_CELL_M = 0.3
_GIVEN_LOG_ODDS = 0.7  # of a user's box with a score of one half


@dataclass(frozen=True)
class Observations(Table):
    frame: Int[ndarray, " n"]
    kind: Int[ndarray, " n"]
    source: Int[ndarray, " n"]  # observations with one source in one frame are rival readings of the same evidence
    category: Int[ndarray, " n"]
    logit: Float[ndarray, " n"]  # that it is right
    xy_m: Float[ndarray, "n 2"]
    covariance: Float[ndarray, "n 3"]  # xx, xy, yy
    axis: Float[ndarray, "n 2"]  # cosine and sine of twice the yaw, shortened by doubt
    size_m: Float[ndarray, "n 3"]
    look: Float[ndarray, "n look"]  # zero where it is not known


@dataclass(frozen=True)
class Clusters(Table):
    """Groups of points that are connected when seen from above."""

    xy_m: Float[ndarray, "n 2"]
    span_m: Float[ndarray, " n"]
    top_m: Float[ndarray, " n"]
    count: Int[ndarray, " n"]
    transience: Float[ndarray, " n"]  # 1 if other sweeps all find the place empty, -1 if they all find it taken


def clusters(points: Float[ndarray, "n 7"], cell_m: float) -> Clusters:
    if not len(points):
        return Clusters(np.zeros((0, 2)), np.zeros(0), np.zeros(0), np.zeros(0, int), np.zeros(0))
    cells = ((points[:, :2] - points[:, :2].min(0)) / cell_m).astype(int).T
    taken = np.zeros(cells.max(1) + 1, bool)
    taken[*cells] = True
    label = ndimage.label(taken, np.ones((3, 3)))[0][*cells] - 1
    count = np.bincount(label)
    ordered, starts = points[np.argsort(label, kind="stable")], np.cumsum(count) - count
    low, high = np.minimum.reduceat(ordered, starts), np.maximum.reduceat(ordered, starts)
    mean = np.add.reduceat(ordered, starts, dtype=float) / count[:, None]
    span_m = np.hypot(*(high - low)[:, :2].T)
    return Clusters(mean[:, :2], span_m, high[:, HEIGHT], count, mean[:, EMPTY] - mean[:, TAKEN])


def _plain(
    frame: ndarray, kind: int, category: ndarray, odds: ndarray, xy_m: ndarray, std_m: ndarray, size_m: ndarray
) -> Observations:
    n = len(xy_m)
    source, covariance = -1 - kind - 3 * np.arange(n), std_m[:, None] ** 2 * [1, 0, 1]
    shape = np.zeros((n, 2)), size_m, np.zeros((n, LOOK))
    return Observations(frame, np.full(n, kind), source, category, odds, xy_m, covariance, *shape)


def _walkers(index: int, scan: Scan) -> Observations:
    """Clusters of a person's size. They carry a track through frames in which no camera finds it."""
    found = clusters(scan.points[(scan.points[:, HEIGHT] < 2.6) & scan.has_lidar], _CLUSTER_CELL_M)
    found = found[(found.span_m < 1.1) & (found.top_m > 0.5) & (found.top_m < 2.15) & (found.transience > -0.45)]
    away = found.xy_m - scan.eye_m[:2]
    centre, n = found.xy_m + 0.1 * away / np.linalg.norm(away, axis=1, keepdims=True), len(found)
    category = np.full(n, tax.PEDESTRIAN)
    odds = 2.5 * found.transience - 1.8
    return _plain(np.full(n, index), CLUSTER, category, odds, centre, np.full(n, 0.17), tax.TYPICAL_SIZE_M[category])


def _lifted(index: int, scan: Scan, lifters: lf.Lifters) -> list[Observations]:
    parts, sources, lifter = [], 0, lifters.lidar if scan.has_lidar else lifters.camera
    for number, view in enumerate(scan.views):
        if not view.detections:
            continue
        found = candidates(scan, view)
        with torch.inference_mode():
            out = lifter(torch.from_numpy(found.features)).numpy().astype(float)
        along, across = np.square(np.exp(out[:, lf.LOG_STD].clip(-3, 3)) * found.unit_m).T * 1.4
        category = view.detections.category[found.detection]
        lifted = Observations(
            np.full(len(found), index),
            np.full(len(found), LIFTED if scan.has_lidar else GUESSED),
            found.detection + sources,
            category,
            out[:, lf.RIGHT],
            found.seed_m + turn(out[:, lf.OFFSET] * found.unit_m, found.bearing_rad),
            oriented(along, across, found.bearing_rad),
            turn(out[:, lf.AXIS], 2 * found.bearing_rad),
            tax.TYPICAL_SIZE_M[category] * np.exp(out[:, lf.SIZE].clip(-1, 1)),
            np.zeros((len(found), LOOK)) if view.looks is None else view.looks[found.detection],
        )
        # A camera that sees the ego's own bonnet reports a car there.
        reach = np.linalg.norm(lifted.xy_m - scan.eye_m[:2], axis=1)
        parts.append(lifted[(lifted.logit > _LEAST_LOGIT) & (reach > 2.2) & (reach < REACH_M)])
        if not scan.has_lidar:
            fixes = np.zeros((len(view.detections), 3))
            rows = np.argsort(lifted.logit)
            rows = rows[found.num_points[rows] > 0]  # the likeliest group of each detection's points is written last
            away = np.linalg.norm(lifted.xy_m - view.eye_m[:2], axis=1)
            fixes[found.detection[rows]] = np.column_stack([away, np.sqrt(along), expit(lifted.logit)])[rows]
            scan.views[number] = replace(view, fixes=fixes)
        sources += len(view.detections)
    return parts


def observe(scans: list[Scan], given: Slots, lifters: lf.Lifters) -> Observations:
    """All observations, by frame. The views of frames without LiDAR also get their `fixes`."""
    parts = [part for i, scan in enumerate(scans) for part in (_walkers(i, scan), *_lifted(i, scan, lifters))]
    odds = logit(given.score.clip(0.02, 0.98)) * 1.5 + _GIVEN_LOG_ODDS
    std = (0.1 + 0.04 * given.size_m[:, 0]) * (1.8 - given.score)
    theirs = _plain(given.frame, GIVEN, given.category, odds, given.centre_m[:, :2], std, given.size_m)
    theirs = replace(theirs, axis=axis_of(given.yaw_rad))
    everything = Observations.concatenate([*parts, theirs[theirs.logit > _LEAST_LOGIT]])
    return everything[np.argsort(everything.frame, kind="stable")]
