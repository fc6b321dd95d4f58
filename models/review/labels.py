"""A log's published boxes, and the frames that they lie in."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy import ndarray

from ..drive import DriveLog
from ..geometry import transform, turn_yaw, wrap
from ..scene import Boxes

SAME_FRAME_NS = 1_000_000  # some formats keep only microseconds, or seconds in a float64


@dataclass(frozen=True)
class Labels(Boxes):
    """Tracks are told apart by `uuid`, and not by `track`."""

    uuid: Shaped[ndarray, " n"]  # str
    accepted: Bool[ndarray, " n"]
    corrected: Bool[ndarray, " n"]

    @classmethod
    def certain(cls, boxes: Boxes, uuid: ndarray) -> Self:
        """As a reviewer vouches for them."""
        n = len(boxes)
        exact = {name: np.zeros(n) for name in ("centre_std_m", "size_std_m", "yaw_std_rad")}
        flags = {name: np.ones(n, bool) for name in ("accepted", "corrected")}
        return cls(**boxes.columns() | exact | flags | {"score": np.ones(n), "uuid": np.asarray(uuid, str)})

    def filled(self, **values: Any) -> Self:
        """With one value for a whole column."""
        return replace(self, **{name: np.full((len(self), *np.shape(value)), value) for name, value in values.items()})

    def in_order(self) -> Self:
        return self[np.lexsort((self.frame, self.uuid))]

    def tracks(self) -> dict[str, Self]:
        """Each in the order of time."""
        ordered = self.in_order()
        uuids, starts, counts = np.unique(ordered.uuid, return_index=True, return_counts=True)
        return {str(u): ordered[start : start + n] for u, start, n in zip(uuids, starts, counts, strict=True)}


@dataclass(frozen=True)
class Timeline:
    times_ns: Int[ndarray, " frames"]
    world_from_ego: Float[ndarray, "frames 4 4"]

    @classmethod
    def of(cls, log: DriveLog) -> Self:
        return cls(np.array([f.timestamp_ns for f in log.frames]), np.array([f.world_from_ego for f in log.frames]))

    def frames_at(self, times_ns: Int[ndarray, " n"]) -> Int[ndarray, " n"]:
        """The index of the frame at each time, or -1."""
        index = np.minimum(np.searchsorted(self.times_ns, times_ns - SAME_FRAME_NS), len(self.times_ns) - 1)
        return np.where(np.abs(self.times_ns[index] - times_ns) <= SAME_FRAME_NS, index, -1)

    def places_m(self, boxes: Boxes) -> Float[ndarray, "n 3"]:
        return transform(self.world_from_ego[boxes.frame], boxes.centre_m)

    def headings_rad(self, boxes: Boxes) -> Float[ndarray, " n"]:
        return turn_yaw(self.world_from_ego[boxes.frame], boxes.yaw_rad)


def between(first: Labels, second: Labels, timeline: Timeline, frame: ndarray, onto: Timeline) -> Labels:
    """For each pair of boxes of `timeline`, one on the straight way between them, at a frame of `onto`."""
    start_ns, end_ns = timeline.times_ns[first.frame], timeline.times_ns[second.frame]
    share = (onto.times_ns[frame] - start_ns) / (end_ns - start_ns)
    start_m, start_rad = timeline.places_m(first), timeline.headings_rad(first)
    way_m, turn_rad = timeline.places_m(second) - start_m, wrap(timeline.headings_rad(second) - start_rad)
    ego_from_world = np.linalg.inv(onto.world_from_ego[frame])
    velocity_mps = np.einsum("nij,nj->ni", ego_from_world[:, :2, :3], way_m) / ((end_ns - start_ns) * 1e-9)[:, None]
    return replace(
        first,
        frame=frame,
        centre_m=transform(ego_from_world, start_m + share[:, None] * way_m),
        yaw_rad=turn_yaw(ego_from_world, start_rad + share * turn_rad),
        velocity_mps=velocity_mps,
    ).filled(num_points=-1, observed=False)


def retimed(boxes: Labels, then: Timeline, now: Timeline) -> Labels:
    """The boxes on another labeling's frames. They keep their place beside the vehicle, even if its poses changed."""
    index = now.frames_at(then.times_ns)
    kept = replace(boxes, frame=index[boxes.frame])[index[boxes.frame] >= 0]
    is_inside = (now.times_ns > then.times_ns[0]) & (now.times_ns < then.times_ns[-1])
    if not len(fresh := np.setdiff1d(np.flatnonzero(is_inside), index)):
        return kept
    if len(shared := np.flatnonzero(index >= 0)):
        nearest = shared[np.searchsorted(then.times_ns[shared], now.times_ns).clip(max=len(shared) - 1)]
        old_from_new = then.world_from_ego[nearest] @ np.linalg.inv(now.world_from_ego[index[nearest]])
        now = Timeline(now.times_ns, old_from_new @ now.world_from_ego)
    boxes = boxes.in_order()
    starts = np.flatnonzero((boxes.uuid[1:] == boxes.uuid[:-1]) & (np.diff(boxes.frame) == 1))
    rows, columns = np.nonzero(boxes.frame[starts, None] == np.searchsorted(then.times_ns, now.times_ns[fresh]) - 1)
    return Labels.concatenate([kept, between(boxes[starts[rows]], boxes[starts[rows] + 1], then, fresh[columns], now)])
