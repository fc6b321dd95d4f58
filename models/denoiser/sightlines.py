"""The denoiser's condition where there is no LiDAR: what a fit to the track's 2D boxes says, in each slot's axes."""

from itertools import pairwise

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ..geometry import turn
from ..propose.adjustment import Fit
from ..propose.appearance import likeness
from ..propose.matching import Matches
from ..propose.ranging import measure_ranges
from ..propose.scans import Scan
from ..propose.silhouettes import GROUND_STD_M, LENGTH, LIFT, YAW
from ..propose.slots import Slots

_EDGES = ".m.."
_FIT = "xy..m.m....." + _EDGES
PARITY = ".........." + _EDGES + _FIT + _FIT + "xy"  # see evidence.PARITY


def edge_features(values: Float[ndarray, "n 4"]) -> Float[ndarray, "n 4"]:
    """From a value for each edge of a 2D box to four of which a mirror changes only one sign."""
    left, top, right, bottom = values.T
    return np.stack([left + right, left - right, top, bottom], 1)


def _fit(slots: Slots, fit: Fit) -> Float[ndarray, "n 16"]:
    (xx, xy, yy), turned = fit.covariance.T, 2 * (fit.state[:, YAW] - slots.yaw_rad)
    unequal, shared = turn(np.stack([(xx - yy) / 2, xy], 1), -2 * slots.yaw_rad).T
    std = np.sqrt(np.stack([unequal, -unequal], 1) + (xx + yy)[:, None] / 2 + 0.01)
    return np.column_stack(
        [
            np.arcsinh(2 * turn(fit.state[:, :2] - slots.centre_m[:, :2], -slots.yaw_rad)),
            np.log(2 * std),
            shared / std.prod(1),
            np.cos(turned),
            np.sin(turned),
            np.log(3 * fit.yaw_std_rad + 0.1),
            5 * (fit.state[:, LENGTH:YAW] - np.log(slots.size_m)),
            np.arcsinh(5 * fit.state[:, LIFT]),
            edge_features(np.tanh(fit.excess / 3)),
        ]
    )


def _sameness(slots: Slots, matches: Matches, scans: list[Scan]) -> Float[ndarray, "n 2"]:
    """How much each sighting looks like those before and after it, and the mean of that over its track."""
    looks = {
        row: found[matches.detection[row]]
        for row in np.flatnonzero(matches.detection >= 0)
        if (found := scans[slots.frame[row]].views[matches.view[row]].looks) is not None
    }
    total, count = np.zeros((2, len(slots)))
    for a, b in pairwise(looks):
        if slots.track[a] == slots.track[b]:
            ratio = likeness(looks[a], looks[b], scans[slots.frame[b]].time_s - scans[slots.frame[a]].time_s)
            total[a], total[b], count[a], count[b] = total[a] + ratio, ratio, count[a] + 1, 1
    whole = np.bincount(slots.track, total) / (np.bincount(slots.track, count) + 2)
    return np.column_stack([total / (count + 1), whole[slots.track]])


def sightline_features(slots: Slots, matches: Matches, scans: list[Scan]) -> Float[ndarray, "n features"]:
    """Zero for a track that has LiDAR in all its frames."""
    ranges = measure_ranges(slots, matches, scans)
    features = np.column_stack(
        [
            np.ones(len(slots)),
            np.log1p(ranges.sightings) - 1.5,
            np.log1p(ranges.fixes),
            np.log(ranges.ground_std_m.clip(*GROUND_STD_M) / 0.2),
            np.arcsinh((ranges.moving.cost - ranges.still.cost) / 3),
            ranges.is_still,
            *(np.arcsinh(fit.cost / (ranges.sightings + 1) / 2 - 1) for fit in (ranges.still, ranges.moving)),
            _sameness(slots, matches, scans),
            edge_features(ranges.is_open),
            _fit(slots, ranges.still),
            _fit(slots, ranges.moving),
            np.arcsinh(turn(ranges.moving.velocity_mps - slots.velocity_mps, -slots.yaw_rad)),
        ]
    )
    return np.asarray(features * (ranges.sightings > 0)[:, None])
