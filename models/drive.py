"""One drive, in the same conventions whatever format it came from.

Ego axes are x forward, y left, z up; camera axes are OpenCV's; the world's z points up. Images are pinhole images.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Protocol, Self

import numpy as np
from jaxtyping import Float, UInt8
from numpy import ndarray

from .geometry import Pose
from .table import Table


@dataclass(frozen=True, eq=False)
class Capture:
    """One file or message from one sensor, with the time and the ego pose at which that sensor took it."""

    sensor: str
    path: str  # relative to the source, and unique within the log
    timestamp_ns: int
    world_from_ego: Pose
    ego_from_sensor: Pose

    @property
    def world_from_sensor(self) -> Pose:
        return np.asarray(self.world_from_ego @ self.ego_from_sensor)


@dataclass(frozen=True, eq=False)
class Lens:
    """A camera as it recorded, before its distortion was removed. Models and coefficients are those of ROS."""

    model: str  # plumb_bob, rational_polynomial or equidistant
    coefficients: tuple[float, ...]
    intrinsics: Float[ndarray, "3 3"]
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class Image(Capture):
    intrinsics: Float[ndarray, "3 3"]
    width: int
    height: int
    lens: Lens | None = field(default=None, kw_only=True)  # None if it was recorded as a pinhole image


@dataclass(frozen=True, eq=False)
class Sweep(Capture):
    """One turn of one LiDAR."""


@dataclass(frozen=True)
class Points(Table):
    """A sweep's returns, corrected for the ego's motion, in the sensor's frame at the sweep's timestamp."""

    xyz_m: Float[ndarray, "n 3"]
    offset_s: Float[ndarray, " n"]  # when each was measured, after that timestamp; zero where the source does not say
    intensity: Float[ndarray, " n"] = None  # type: ignore[assignment]  # in [0, 1]; likewise zero

    def __post_init__(self) -> None:
        if self.intensity is None:
            object.__setattr__(self, "intensity", np.zeros(len(self.xyz_m), np.float32))
        super().__post_init__()


@dataclass(frozen=True, eq=False)
class Frame:
    """The captures nearest to one moment. Keyframes are labelled; the frames between them are only evidence."""

    frame_id: str  # the source's own name for it
    timestamp_ns: int
    world_from_ego: Pose
    is_key: bool
    images: tuple[Image, ...]
    sweeps: tuple[Sweep, ...]

    def ego_from(self, capture: Capture) -> Pose:
        """Where the sensor was when it took the capture, in this frame's ego frame."""
        return np.asarray(np.linalg.inv(self.world_from_ego) @ capture.world_from_sensor)


class Sensors(Protocol):
    """Gives the content of a log's captures on demand, so that a log is never in memory as a whole.

    Several threads may ask at once.
    """

    def pixels(self, image: Image) -> UInt8[ndarray, "height width 3"]: ...

    def points(self, sweep: Sweep) -> Points: ...


@dataclass(frozen=True, eq=False)
class DriveLog:
    log_id: str
    frames: tuple[Frame, ...]  # by increasing time
    sensors: Sensors
    identity: str | None = None  # tells it from another log of its name, where the first frame cannot

    @property
    def lidar_share(self) -> float:
        """Of the keyframes, those that have a sweep."""
        return fmean(bool(frame.sweeps) for frame in self.frames if frame.is_key)

    def only(self, keep: Callable[[Capture], bool]) -> Self:
        """Without the other captures. A keyframe stays even if it has none left."""
        frames = (
            replace(frame, images=tuple(filter(keep, frame.images)), sweeps=tuple(filter(keep, frame.sweeps)))
            for frame in self.frames
        )
        return replace(self, frames=tuple(frame for frame in frames if frame.is_key or frame.images or frame.sweeps))
