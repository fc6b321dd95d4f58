"""Places one 2D box of a further class in 3D: by its usual height, the ground under it, and LiDAR points if any."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.special import logit, logsumexp

from ..propose.scans import ABOVE_GROUND_M, HEIGHT, REACH_M, Scan
from ..propose.sight import look
from ..propose.views import View
from . import FurtherClass

_DEPTHS_M = np.geomspace(1.5, REACH_M, 240)
_EDGE_SHARE, _EDGE_PX = 0.06, 1.5  # the error of a 2D box's edge
_PITCH_STD_RAD = 0.004
_LIDAR_STD_M = 0.12
_UNLIKELY = 2.0  # in log likelihood: points that lie two standard deviations off are those of another object
_MISFIT_LOG_ODDS = -6.0  # at most, for a box that fits no object of its class on the ground
_HIT_LOG_ODDS, _TALL_LOG_ODDS, _EMPTY_LOG_ODDS = 1.0, -2.0, -2.0


class Sighting(NamedTuple):
    log_odds: float  # that it is right
    xy_m: Float[ndarray, " 2"]
    bearing_rad: float
    along_std_m: float
    across_std_m: float
    axis: Float[ndarray, " 2"]  # as in Observations
    size_m: Float[ndarray, " 3"]


def _footing(scan: Scan, view: View, box_px: ndarray, kind: FurtherClass) -> tuple[ndarray, ndarray, ndarray]:
    """At each of the depths: the place under the box, the object's height, and the log likelihood of the box."""
    (left, top, right, bottom), image, eye_m = box_px, view.image, view.eye_m
    pixels = np.array([[(left + right) / 2, row, 1] for row in (bottom, top)])
    foot, head = pixels @ view.to_ray
    feet_m, edge_rad = eye_m + _DEPTHS_M[:, None] * foot, np.hypot(_EDGE_SHARE * (bottom - top), _EDGE_PX)
    edge_rad /= image.intrinsics[1, 1]
    ground_m = scan.ground.at(feet_m)
    std_m = np.hypot(scan.ground.std_at(feet_m), _DEPTHS_M * np.hypot(edge_rad, _PITCH_STD_RAD))
    floating = (feet_m[:, 2] - ground_m) / std_m
    height_m = _DEPTHS_M * (head[2] - foot[2])
    if bottom > image.height - 3 * _EDGE_PX:  # it goes on below the image
        floating, height_m = np.minimum(floating, 0), eye_m[2] + _DEPTHS_M * head[2] - ground_m
    height_m = np.maximum(height_m, 1e-3)
    taller = np.log(height_m / kind.size_m[2]) / np.hypot(kind.size_spread, 1.5 * edge_rad * _DEPTHS_M / height_m)
    taller = np.maximum(taller, 0) if top < 3 * _EDGE_PX else taller
    width_m = _DEPTHS_M * (right - left) / image.intrinsics[0, 0] / np.linalg.norm(foot[:2])
    wider = np.maximum(np.log(width_m / np.hypot(*kind.size_m[:2])), 0) / kind.size_spread
    return feet_m, height_m, -(floating**2 + taller**2 + wider**2) / 2


def _hit(
    scan: Scan, view: View, box_px: ndarray, kind: FurtherClass, feet_m: ndarray, fit: ndarray
) -> Float[ndarray, "m 7"]:
    """The group of LiDAR points inside the 2D box whose depth fits best."""
    likely_m = feet_m[fit > fit.max() - _UNLIKELY, 0]
    points = scan.strip(np.mean(likely_m[[0, -1]]), np.ptp(likely_m) / 2 + max(kind.size_m[:2]))
    points = points[points[:, HEIGHT] < kind.size_m[2] * np.exp(2 * kind.size_spread)]
    pixels, depth_m = view.project(points[:, :3])
    own_fit = np.interp(depth_m, _DEPTHS_M, fit, -np.inf, -np.inf)
    inside = (pixels >= box_px[:2]).all(1) & (pixels <= box_px[2:]).all(1)
    rows = np.flatnonzero(inside & (own_fit > fit.max() - _UNLIKELY))
    if not len(rows):
        return np.asarray(points[:0])
    rows = rows[np.argsort(depth_m[rows])]
    thickness_m = max(kind.size_m[:2]) + 2 * _LIDAR_STD_M
    ends = np.searchsorted(depth_m[rows], depth_m[rows] + thickness_m)
    first = int(np.argmax(np.log(ends - np.arange(len(rows))) + own_fit[rows]))
    return np.asarray(points[rows[first : ends[first]]])


def _is_under_something(scan: Scan, xy_m: ndarray, kind: FurtherClass) -> bool:
    """Whether the points go on upwards, as those of a pole, a wall or a person do."""
    reach_m, top_m = min(kind.size_m[:2]) / 2, kind.size_m[2] * np.exp(2 * kind.size_spread)
    near = scan.strip(xy_m[0], reach_m)
    above_m = near[np.abs(near[:, 1] - xy_m[1]) < reach_m, HEIGHT] - top_m
    return bool(((above_m > 0) & (above_m < 0.8)).sum() >= 2)


def _is_seen_through(scan: Scan, xy_m: ndarray, kind: FurtherClass) -> bool:
    floor_m, radius_m = scan.ground.at(xy_m[None])[0], min(kind.size_m[:2]) / 2
    low_m, high_m = floor_m + ABOVE_GROUND_M, floor_m + 0.7 * kind.size_m[2]
    return bool(look(scan.ranges, scan.eye_m, xy_m[0], xy_m[1], low_m, high_m, radius_m)[2] >= 6)


def _axis(scan: Scan, hit_m: ndarray, kind: FurtherClass) -> Float[ndarray, " 2"]:
    """The long side lies along the points if they are spread out, and else along the road."""
    length_m, width_m, _ = kind.size_m
    along = complex(*scan.scene_from_ego[:2, 0]) ** 2 * 0.1
    if len(hit_m) > 3 and np.ptp(hit_m, axis=0).max() > 1.5 * min(length_m, width_m):
        doubled = ((hit_m - hit_m.mean(0)) @ [1, 1j]) ** 2
        along = doubled.sum() / np.abs(doubled).sum()
    return np.array([along.real, along.imag] if length_m >= width_m else [-along.real, -along.imag])


def lift(scan: Scan, view: View, box_px: Float[ndarray, " 4"], score: float, kind: FurtherClass) -> Sighting:
    feet_m, height_m, fit = _footing(scan, view, box_px, kind)
    log_odds = logit(np.clip(score, 1e-3, 0.98)) - logit(kind.even_score) + max(fit.max(), _MISFIT_LOG_ODDS)
    weight, away_m = np.exp(fit - logsumexp(fit)), feet_m[:, :2] - view.eye_m[:2]
    ranges_m, half_m = np.hypot(*away_m.T), np.mean(kind.size_m[:2]) / 2
    range_m, direction = weight @ ranges_m, away_m[0] / ranges_m[0]
    along_m = np.sqrt(weight @ (ranges_m - range_m) ** 2 + (0.02 * range_m) ** 2 + (half_m / 2) ** 2)
    across_m = np.hypot(0.006 * range_m, half_m / 4)
    xy_m = view.eye_m[:2] + (range_m + half_m) * direction  # the box's lower edge is the object's nearest
    hit_m = _hit(scan, view, box_px, kind, feet_m, fit)[:, :2].astype(float) if scan.has_lidar else np.zeros((0, 2))
    if len(hit_m):
        range_m = np.median((hit_m - view.eye_m[:2]) @ direction)
        xy_m = view.eye_m[:2] + (range_m + min(kind.size_m[:2]) / 3) * direction
        along_m = np.hypot(_LIDAR_STD_M, half_m / 3)
        log_odds += _TALL_LOG_ODDS if _is_under_something(scan, hit_m.mean(0), kind) else _HIT_LOG_ODDS
    elif scan.has_lidar and _is_seen_through(scan, xy_m, kind):
        log_odds += _EMPTY_LOG_ODDS
    # Half of what one view says of the size is believed.
    most = np.exp(3 * kind.size_spread)
    scale = np.clip(np.interp(range_m, ranges_m, height_m) / kind.size_m[2], 1 / most, most)
    size_m = np.multiply(kind.size_m, np.sqrt(scale))
    bearing_rad = np.arctan2(direction[1], direction[0])
    return Sighting(log_odds, xy_m, bearing_rad, along_m, across_m, _axis(scan, hit_m, kind), size_m)
