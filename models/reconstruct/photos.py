"""The images that a piece is fitted to, reduced in size, each with the depths that the LiDAR measured in it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch
from jaxtyping import Float, Int, UInt8
from numba import njit
from numpy import ndarray
from scipy.ndimage import minimum_filter
from torch import Tensor

from ..drive import DriveLog, Frame, Image
from ..geometry import Pose, transform
from ..propose import sight
from ..propose.scans import frame_points
from ..video import unswept_runs
from .assets import Route, View

_NEAREST_M = 1.0
_MOST_SWEEPS = 48
_HIDING_CELLS = 100  # across an image


@dataclass(frozen=True)
class Depths:
    pixel: Int[Tensor, " n"]  # row * width + column
    depth_m: Float[Tensor, " n"]


@dataclass(frozen=True)
class Dense:
    """What a depth model made of a photo, on a coarse grid."""

    disparity: Float[Tensor, "rows columns"]
    # If it predicts Gaussians: their scales in cells, their rotations in the scene, and their opacities.
    shapes: Float[Tensor, "8 rows columns"] | None


@dataclass(frozen=True)
class Photo:
    view: View
    ego_from_camera: Pose
    pixels: UInt8[Tensor, "3 height width"]
    depths: Depths
    swept: bool = True  # a LiDAR worked at the time
    dense: Dense | None = None

    @property
    def colour(self) -> Float[Tensor, "3 height width"]:
        return self.pixels / 255


@njit(cache=True, fastmath=True)
def _nearest(points: ndarray, width: int, height: int) -> Float[ndarray, "height width"]:
    depth = np.full((height, width), np.inf, np.float32)
    for u, v, w in points:
        if w > _NEAREST_M and 0 <= u < width * w and 0 <= v < height * w:
            row, column = min(int(v / w), height - 1), min(int(u / w), width - 1)
            depth[row, column] = min(depth[row, column], w)
    return depth


def depths_in(view: View, points: Float[ndarray, "n 3"], device: torch.device, unhidden: bool = True) -> Depths:
    """With `unhidden`, points that a much nearer one beside them may hide from this camera are left out."""
    depth = _nearest(
        transform(view.intrinsics @ np.linalg.inv(view.scene_from_camera)[:3], points), view.width, view.height
    )
    limit = 1.25 * minimum_filter(depth, max(2 * view.width // _HIDING_CELLS, 3)) + 0.5 if unhidden else np.inf
    pixel = np.flatnonzero(depth < limit)
    return Depths(torch.from_numpy(pixel).to(device), torch.from_numpy(depth.ravel()[pixel]).to(device))


def view_of(image: Image, route: Route, megapixels: float) -> View:
    pose = route.scene_from_world(image.timestamp_ns) @ image.world_from_sensor
    view = View(image.sensor, image.timestamp_ns, pose, image.intrinsics, image.width, image.height)
    return view.within(megapixels * 1e6)


def points_of(log: DriveLog, frame: Frame, route: Route) -> Float[ndarray, "n 3"]:
    return frame_points(log, frame, route.scene_from_world(frame.timestamp_ns))[0]


def sweeps_of(log: DriveLog, route: Route) -> Iterator[tuple[ndarray, ndarray]]:
    """Range images of frames all through the log, each with its eye."""
    for frame in log.frames[:: len(log.frames) // _MOST_SWEEPS + 1]:
        if frame.sweeps:
            mount = max((sweep.world_from_sensor[:3, 3] for sweep in frame.sweeps), key=lambda place: place[2])
            eye = transform(route.scene_from_world(frame.timestamp_ns), mount)
            yield sight.range_image(points_of(log, frame, route), eye), eye


def reduced_pixels(log: DriveLog, image: Image, view: View) -> UInt8[Tensor, "3 height width"]:
    small = PIL.Image.fromarray(log.sensors.pixels(image)).resize(
        (view.width, view.height), PIL.Image.Resampling.BICUBIC
    )
    return torch.from_numpy(np.array(small)).permute(2, 0, 1).contiguous()


def take_photos(
    log: DriveLog, route: Route, megapixels: float, device: torch.device, unhidden: bool = True
) -> Iterator[Photo]:
    unswept = {index for run in unswept_runs(log) for index in run}
    for index, frame in enumerate(log.frames):
        points = points_of(log, frame, route) if frame.images else np.zeros((0, 3))
        for image in frame.images:
            view = view_of(image, route, megapixels)
            pixels, depths = reduced_pixels(log, image, view).to(device), depths_in(view, points, device, unhidden)
            yield Photo(view, image.ego_from_sensor, pixels, depths, index not in unswept)
