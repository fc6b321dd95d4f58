"""Changes to a camera rig: by offsets, by name, or at random."""

from dataclasses import astuple, dataclass

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial.transform import Rotation

EGO_FROM_OPENCV = Rotation.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])


def looking(yaw_deg: float, pitch_deg: float = 0.0, roll_deg: float = 0.0) -> Rotation:
    """A camera's axes in the ego frame. It turns to the left, then up, and then clockwise as seen from behind."""
    return Rotation.from_euler("ZYX", [yaw_deg, -pitch_deg, roll_deg], degrees=True) * EGO_FROM_OPENCV


@dataclass(frozen=True)
class RigCamera:
    name: str
    ego_from_camera: Float[ndarray, "4 4"]
    intrinsics: Float[ndarray, "3 3"]
    width: int
    height: int


@dataclass(frozen=True)
class RigChange:
    """Every camera turns about its own centre, and then all move together. The ego frame stays where it is."""

    pitch_deg: float = 0.0  # up, about the camera's own x axis
    up_m: float = 0.0
    forward_m: float = 0.0
    left_m: float = 0.0
    yaw_deg: float = 0.0  # to the left, about the ego's z axis

    def apply(self, ego_from_camera: Float[ndarray, "*n 4 4"]) -> Float[ndarray, "*n 4 4"]:
        moved = np.array(ego_from_camera, float)
        pitch = Rotation.from_euler("x", self.pitch_deg, degrees=True).as_matrix()
        yaw = Rotation.from_euler("z", self.yaw_deg, degrees=True).as_matrix()
        moved[..., :3, :3] = yaw @ moved[..., :3, :3] @ pitch
        moved[..., :3, 3] += self.forward_m, self.left_m, self.up_m
        return moved


LANE_M = 3.0
VR_DRIVE = {
    "pitch+5": RigChange(pitch_deg=5.0),
    "pitch-10": RigChange(pitch_deg=-10.0),
    "up+1": RigChange(up_m=1.0),
    "down-0.7": RigChange(up_m=-0.7),
    "forward+1": RigChange(forward_m=1.0),
}
LANE_SHIFTS = {"lane-left": RigChange(left_m=LANE_M), "lane-right": RigChange(left_m=-LANE_M)}
PRESETS = VR_DRIVE | LANE_SHIFTS


@dataclass(frozen=True)
class RigRange:
    """Each offset is uniform between its bounds. By default they reach a little beyond VR-Drive's test rigs."""

    low: RigChange = RigChange(pitch_deg=-11.0, up_m=-0.8, forward_m=-0.2)
    high: RigChange = RigChange(pitch_deg=6.0, up_m=1.1, forward_m=1.1)

    def draw(self, rng: np.random.Generator) -> RigChange:
        return RigChange(*rng.uniform(astuple(self.low), astuple(self.high)).tolist())
