"""Timed poses, and the poses between them."""

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

from ...models.geometry import Pose, interpolate_poses


class Trajectory:
    def __init__(self, times_ns: Int[ndarray, " n"], poses: Float[ndarray, "n 4 4"], reach_ns: int = 1) -> None:
        """The first and last motions go on for a step of at least `reach_ns`, as sweeps begin before the first pose."""
        if len(poses) > 1:
            second = min(int(np.searchsorted(times_ns, times_ns[0] + reach_ns)), len(poses) - 1)
            last_but_one = max(int(np.searchsorted(times_ns, times_ns[-1] - reach_ns, "right")) - 1, 0)
            ends = (0, second), (-1, last_but_one)
            before, after = (poses[a] @ np.linalg.inv(poses[b]) @ poses[a] for a, b in ends)
            start_ns, end_ns = (times_ns[a] + (times_ns[a] - times_ns[b]) for a, b in ends)
            poses, times_ns = np.concatenate([[before], poses, [after]]), np.r_[start_ns, times_ns, end_ns]
        self.times_ns, self.poses = times_ns, poses

    def at(self, time_ns: int) -> Pose:
        return np.asarray(self.at_each(np.array([time_ns]))[0])

    def at_each(self, times_ns: Int[ndarray, " m"]) -> Float[ndarray, "m 4 4"]:
        after = np.searchsorted(self.times_ns, times_ns)
        near = np.unique(np.r_[after - 1, after].clip(0, len(self.times_ns) - 1))
        return interpolate_poses(self.times_ns[near], self.poses[near], times_ns)
