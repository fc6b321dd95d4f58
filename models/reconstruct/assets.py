"""A scene as it is stored: pieces that each show one stretch of time."""

from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float, Int, UInt8
from numpy import ndarray

from ..geometry import Pose, interpolate_poses
from ..scene import Gaussians
from ..views.pictures import resized_intrinsics, size_with

# A camera's state at one time: a twist of its pose, a 3 x 4 colour matrix less the identity, and the gain of the body.
TWIST, COLOUR, BODY, STATE = slice(0, 6), slice(6, 18), slice(18, 21), 21


@dataclass(frozen=True)
class Route:
    """The frames of a log."""

    times_ns: Int[ndarray, " frames"]
    scene_from_ego: Float[ndarray, "frames 4 4"]
    # The scene's origin in the source's world. It moves up and down where the source's heights drift.
    origin_m: Float[ndarray, "frames 3"]

    def scene_from_world(self, time_ns: int) -> Pose:
        pose, known = np.eye(4), self.times_ns - self.times_ns[0]
        pose[:3, 3] = [-np.interp(time_ns - self.times_ns[0], known, column) for column in self.origin_m.T]
        return pose

    def ego_at(self, time_ns: int) -> Pose:
        return np.asarray(interpolate_poses(self.times_ns, self.scene_from_ego, np.array([time_ns]))[0])


@dataclass(frozen=True)
class Track:
    category: str
    frame: Int[ndarray, " n"]  # increasing indices into the route
    scene_from_box: Float[ndarray, "n 4 4"]
    size_m: Float[ndarray, "n 3"]
    score: Float[ndarray, " n"]


@dataclass(frozen=True)
class CameraLook:
    """What the fit learnt of one camera. See `cameras.develop`."""

    ego_from_camera: Pose
    intrinsics: Float[ndarray, "3 3"]  # for an image one unit wide and high
    focal_px: float  # of the photos as they were fitted
    times_ns: Int[ndarray, " n"]
    states: Float[ndarray, "n state"]
    shading: Float[ndarray, "3 rows columns"]
    ego: UInt8[ndarray, "height width 4"] | None  # the vehicle's own body, as RGBA


@dataclass(frozen=True)
class Piece:
    """The scene that labeling made is one piece, without a sky or cameras."""

    route: Route
    ground: Gaussians
    background: Gaussians
    sky: Gaussians
    objects: dict[str, Gaussians]  # by track id, in the box's frame
    tracks: dict[str, Track]
    cameras: dict[str, CameraLook] = field(default_factory=dict)
    deformation: dict[str, ndarray] = field(default_factory=dict)  # the weights of an NTDNet, if one was trained


@dataclass(frozen=True)
class View:
    """A picture to take. The camera's name chooses its exposure and pose correction."""

    camera: str
    time_ns: int
    scene_from_camera: Pose
    intrinsics: Float[ndarray, "3 3"]
    width: int
    height: int

    def resized(self, width: int, height: int) -> "View":
        intrinsics = resized_intrinsics(self.intrinsics, (self.width, self.height), (width, height))
        return replace(self, intrinsics=intrinsics, width=width, height=height)

    def within(self, pixels: float) -> "View":
        return self.resized(*size_with(pixels, (self.width, self.height)))

    def moved(self, offset_m: Float[ndarray, " 3"]) -> "View":
        pose = self.scene_from_camera.copy()
        pose[:3, 3] += offset_m
        return replace(self, scene_from_camera=pose)
