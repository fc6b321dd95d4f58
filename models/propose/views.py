"""One image in the scene frame, with its 2D boxes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float
from numpy import ndarray

from ..drive import Image
from ..geometry import Pose, angle_of, overlaps_2d, project, transform
from ..scene import Detections

_BORDER = 0.006  # of the image's size


@dataclass(frozen=True)
class View:
    image: Image
    camera_from_scene: Pose
    delay_s: float  # after the frame's time
    detections: Detections | None  # None where no detector looked
    looks: Float[ndarray, "d 9"] | None = None  # each detection's colours, in frames without LiDAR
    # By parallax: the range of each detection, its deviation, and the chance that it holds.
    fixes: Float[ndarray, "d 3"] | None = None

    @cached_property
    def eye_m(self) -> Float[ndarray, " 3"]:
        return np.asarray(-self.camera_from_scene[:3, 3] @ self.camera_from_scene[:3, :3])

    @cached_property
    def to_ray(self) -> Float[ndarray, "3 3"]:
        """Multiplies rows of homogeneous pixels, and gives rays in scene axes that are one metre deep."""
        return np.asarray(np.linalg.inv(self.image.intrinsics).T @ self.camera_from_scene[:3, :3])

    def project(self, places_m: Float[ndarray, "n 3"]) -> tuple[Float[ndarray, "n 2"], Float[ndarray, " n"]]:
        """Pixels and depths."""
        return project(self.image.intrinsics, transform(self.camera_from_scene, places_m))

    def box_rays(self, xyxy_px: Float[ndarray, "d 4"]) -> Float[ndarray, "d 5"]:
        """Bearings of the left edge, middle and right edge of 2D boxes, and slopes of their top and bottom."""
        left, top, right, bottom = xyxy_px.T
        u, v = (left + right) / 2, (top + bottom) / 2
        pixels = np.array([[left, u, right, u, u], [v, v, v, top, bottom], np.ones((5, len(u)))]).T
        rays = pixels @ self.to_ray
        x, y, z = np.moveaxis(rays[:, 3:], 2, 0)
        return np.hstack([angle_of(rays[:, :3]), z / np.hypot(x, y)])

    def at_border(self, xyxy_px: Float[ndarray, "d 4"]) -> Bool[ndarray, "d 4"]:
        """The edges that are the image's, and not the object's."""
        return np.asarray(np.abs(xyxy_px / ([self.image.width, self.image.height] * 2) - [0, 0, 1, 1]) < _BORDER)

    @cached_property
    def open_edges(self) -> Float[ndarray, "d 4"]:
        """For each edge of each 2D box, the chance that the object goes on: off the image, or behind another."""
        assert self.detections is not None
        xyxy, score = self.detections.xyxy_px.astype(float), self.detections.score
        left, top, right, bottom = xyxy.T
        width, height = right - left, bottom - top
        beyond = (
            (left - 0.05 * width, top + 0.3 * height, left, bottom),
            (right, top + 0.3 * height, right + 0.05 * width, bottom),
            (left, bottom, right, bottom + 0.1 * height),
        )
        is_other = overlaps_2d(xyxy, xyxy)[0] < 0.6
        in_front = is_other * score**2 * (bottom > (bottom + 0.03 * height)[:, None])
        covered = np.zeros((len(xyxy), 4))
        for edge, strip in zip((0, 2, 3), beyond, strict=True):
            covered[:, edge] = (overlaps_2d(np.stack(strip, 1), xyxy)[1] * in_front).sum(1)
        return np.asarray(np.maximum(self.at_border(xyxy), (1.3 * covered).clip(0, 0.95)))
