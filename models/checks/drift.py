"""A few statistics of a log's labels, and whether they are like those of earlier logs."""

from collections.abc import Sequence

import numpy as np

from ..scene import Boxes
from .result import Check

Profile = dict[str, float]
FEWEST_LOGS = 8
DRIFT_SIGMAS = 5.0
# Each statistic's least spread between logs, so that a run of like logs does not make a small change look large.
# Counts are compared by their logarithms.
_SPREAD = {
    "accepted_share": 0.07,
    "mean_score": 0.04,
    "lidar_share": 0.05,
    "observed_share": 0.05,
    "car_length_m": 0.12,
    "car_height_m": 0.07,
    "car_ground_m": 0.08,
}
_COUNT_SPREAD = {"boxes_per_frame": 0.5, "car_points_at_20_m": 0.2}
_FEWEST_TRACKS, _NEAR_M = 5, 30.0


def profile_of(accepted: Boxes, reviewed: int, has_lidar: Sequence[bool]) -> Profile:
    """`has_lidar` is of each frame. A statistic that would rest on only a few objects is left out."""
    frames = max(len(has_lidar), 1)
    found = {"boxes_per_frame": len(accepted) / frames, "lidar_share": sum(has_lidar) / frames}
    if len(np.unique(accepted.track)) >= _FEWEST_TRACKS:
        found["accepted_share"] = len(accepted) / (len(accepted) + reviewed)
        found |= {"mean_score": accepted.score.mean(), "observed_share": accepted.observed.mean()}
    cars = accepted[(accepted.category == "car") & (np.hypot(*accepted.centre_m[:, :2].T) < _NEAR_M)]
    if len(np.unique(cars.track)) >= _FEWEST_TRACKS:
        found["car_length_m"], _, found["car_height_m"] = np.median(cars.size_m, axis=0)
        found["car_ground_m"] = np.median(cars.centre_m[:, 2] - cars.size_m[:, 2] / 2)
        if (cars.num_points >= 0).all():
            found["car_points_at_20_m"] = np.median(cars.num_points * (np.hypot(*cars.centre_m[:, :2].T) / 20) ** 2)
    return {name: round(float(value), 3) for name, value in found.items()}


def lidar_share_of(profile: Profile) -> float:
    """Releases that did not record it labelled only with LiDAR."""
    return profile.get("lidar_share", 1.0)


def check_drift(own: Profile, earlier: Sequence[Profile]) -> Check:
    """This only warns: a new city or vehicle drifts as well."""
    sigmas, drifted = {}, []
    for name, least in (_SPREAD | _COUNT_SPREAD).items():
        values = np.array([each[name] for each in (own, *earlier) if name in each])
        if name not in own or len(values) <= FEWEST_LOGS:
            continue
        value, *others = np.log1p(values) if name in _COUNT_SPREAD else values
        spread = max(1.4826 * np.median(np.abs(others - np.median(others))), least)
        sigmas[f"{name}_sigmas"] = sigma = round(float((value - np.median(others)) / spread), 2)
        # A fleet of two kinds of vehicle has two usual values, so the log must also be far from nearly all others.
        if abs(sigma) > DRIFT_SIGMAS and np.mean(np.abs(np.subtract(others, value)) < 2 * least) < 0.05:
            drifted.append(f"{name} is {own[name]:.3g}, where earlier logs have {np.median(values[1:]):.3g}")
    if not sigmas:
        return Check("drift", True, False, f"not enough evidence: under {FEWEST_LOGS} earlier logs", conclusive=False)
    return Check("drift", not drifted, False, "; ".join(drifted) or f"like the {len(earlier)} earlier logs", sigmas)
