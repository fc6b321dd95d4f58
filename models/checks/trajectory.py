"""The ego's path over the ground, at any time in or near a log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ..drive import Capture, Frame
from ..geometry import angle_of, pose_from, turn

_BEYOND_S, _TREND_S = 10.0, 0.4


@dataclass(frozen=True)
class Trajectory:
    start_ns: int
    times_s: Float[ndarray, " n"]
    states: Float[ndarray, "n 3"]  # x and y in the world, and the heading

    @classmethod
    def of(cls, posed: Sequence[Frame] | Sequence[Capture]) -> Self:
        """Past its ends, the path goes on as it did there."""
        times_ns, rows = np.unique([each.timestamp_ns for each in posed], return_index=True)
        poses = np.array([posed[row].world_from_ego for row in rows])
        states = np.column_stack([poses[:, :2, 3], np.unwrap(angle_of(poses[:, :2, 0]))])
        known = cls(int(times_ns[0]), (times_ns - times_ns[0]) * 1e-9, states)
        ends_s, outwards = known.times_s[[0, -1]], np.array([-1, 1])
        trend_s = np.clip(ends_s[1], 1e-3, _TREND_S)
        first, last = states[[0, -1]] + (states[[0, -1]] - known.at(ends_s - outwards * trend_s)) * _BEYOND_S / trend_s
        before_s, after_s = ends_s + outwards * _BEYOND_S
        return cls(known.start_ns, np.r_[before_s, known.times_s, after_s], np.vstack([first, states, last]))

    def at(self, times_s: Float[ndarray, "*n"]) -> Float[ndarray, "*n 3"]:
        return np.stack([np.interp(times_s, self.times_s, column) for column in self.states.T], axis=-1)

    def motion(self, timestamp_ns: int, after_s: Float[ndarray, " n"]) -> Float[ndarray, "n 4 4"]:
        """The ego's poses so much later, in its own frame at a time."""
        states = self.at((timestamp_ns - self.start_ns) * 1e-9 + np.r_[0.0, after_s])
        change = states[1:] - states[0]
        return pose_from(Rotation.from_rotvec(change * [0, 0, 1]), turn(change * [1, 1, 0], -states[0, 2]))
