"""Each frame's sensors in one levelled scene frame, reduced to what labeling needs."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from .. import video
from ..drive import DriveLog, Frame
from ..geometry import Pose, transform
from ..kernels import kernel
from ..taxonomy import LABEL_RANGE_M
from .ground import Ground
from .views import View

# Columns of Scan.points. EMPTY and TAKEN are the shares of other sweeps that found the point's place so.
HEIGHT, OFFSET, EMPTY, TAKEN = range(3, 7)
# Columns of Scan.stereo after HEIGHT: the deviation along the ray, the index of the view it runs from, and how many
# images agree on the point.
RAY_STD, VIEW, AGREEING = range(4, 7)
# A scan keeps the points between these heights and within this range, one in each voxel.
ABOVE_GROUND_M, TALLEST_M, REACH_M, VOXEL_M = 0.22, 4.6, LABEL_RANGE_M + 10, 0.1
_EGO_HALF_M = (2.7, 1.15)  # about the highest LiDARs: returns from here are the vehicle's own


@dataclass
class Scan:
    time_s: float
    scene_from_ego: Pose
    scene_from_world: Pose
    eye_m: Float[ndarray, " 3"]  # the highest LiDAR, or else the highest camera
    has_lidar: bool
    ground: Ground
    ranges: ndarray  # see sight.range_image
    points: Float[ndarray, "n 7"]  # those above the ground, thinned, by increasing x
    views: list[View]
    # Without LiDAR: the triangulated points above the ground, by increasing x, and all of them in the scene frame.
    stereo: Float[ndarray, "k 7"] = field(default_factory=lambda: np.zeros((0, 7), np.float32))
    landmarks: video.Landmarks = field(default_factory=video.Landmarks.empty)

    def strip(self, x_m: float, radius_m: float) -> Float[ndarray, "m 7"]:
        """The points whose x is within a distance."""
        first, last = np.searchsorted(self.points[:, 0], np.array([x_m - radius_m, x_m + radius_m], np.float32))
        return self.points[first:last]


@kernel
def thin(points: ndarray, voxel_m: float) -> ndarray:
    """The index of the first point in each voxel."""
    size = 1 << int(np.log2(2 * len(points) + 1) + 1)
    table, kept, count = np.full(size, -1), np.empty(len(points), np.int64), 0
    for p in range(len(points)):
        key = 0
        for axis in range(3):
            key = (key << 20) | (int(np.floor(points[p, axis] / voxel_m)) & 0xFFFFF)
        slot = (key * 0x2545F4914F6CDD1D >> 33) & (size - 1)
        while table[slot] not in (-1, key):
            slot = (slot + 1) & (size - 1)
        if table[slot] == -1:
            table[slot], kept[count], count = key, p, count + 1
    return kept[:count]


def frame_points(
    log: DriveLog, frame: Frame, scene_from_world: Pose
) -> tuple[Float[ndarray, "n 3"], Float[ndarray, " n"]]:
    """The returns of all the frame's LiDARs but those from the ego vehicle, and their times after the frame's."""
    places, offsets = [np.zeros((0, 3))], [np.zeros(0)]
    mounts = np.array([sweep.ego_from_sensor[:3, 3] for sweep in frame.sweeps])
    for sweep in frame.sweeps:
        roof_m = mounts[mounts[:, 2] > mounts[:, 2].max() - 0.3].mean(0)
        points = log.sensors.points(sweep)
        ahead, aside, _ = np.abs(transform(sweep.ego_from_sensor, points.xyz_m) - roof_m).T
        outside = (ahead > _EGO_HALF_M[0]) | (aside > _EGO_HALF_M[1])
        places.append(transform(scene_from_world @ sweep.world_from_sensor, points.xyz_m.compress(outside, axis=0)))
        offsets.append(points.offset_s[outside] + (sweep.timestamp_ns - frame.timestamp_ns) * 1e-9)
    return np.concatenate(places), np.concatenate(offsets)
