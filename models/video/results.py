"""What a survey finds. Places are in the surveyed frame: the source's world, with the poses' errors taken out."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

from ..geometry import Pose
from ..table import Table


@dataclass(frozen=True)
class Landmarks(Table):
    """Triangulated points. A point on something that moves along the ego's own line may be at a wrong range."""

    place_m: Float[ndarray, "n 3"]
    std_m: Float[ndarray, " n"]  # along the ray
    image: Int[ndarray, " n"]  # the one of its frame's images in which it was picked
    views: Int[ndarray, " n"]  # how many images agree on it, at least two

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((0, 3)), np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))


@dataclass(frozen=True)
class SurveyedFrame:
    surveyed_from_world: Pose  # corrects the frame's poses: mostly a lift, and a slight turn about the ego
    landmarks: Landmarks = field(default_factory=Landmarks.empty)
    # Samples of the ground: x, y, z and the standard deviation of z. A few may be wrong.
    ground_m: Float[ndarray, "m 4"] = field(default_factory=lambda: np.zeros((0, 4)))
    # For each image, what is left to correct, in the camera's axes: `logged_from_camera`.
    mounts: Float[ndarray, "images 4 4"] | None = None


@dataclass(frozen=True)
class Survey:
    frames: dict[int, SurveyedFrame]  # by index in the log: those without sweeps, and those that border on them
    ego_height_m: float  # of the ego frame's origin over the ground
    ego_height_std_m: float
