"""New views of one frame, from its own images and a depth for each pixel: no fit and no network.

A Gaussian for each pixel gives the new view's depth. Its colours are then looked up in the images, which keeps them
as sharp as those are, and finds the pixels that no camera saw.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt8
from numba import njit
from numpy import ndarray
from torch import Tensor

from ..render import Camera, Cloud, render
from .lidar_depth import FAR_M, close_windows, dense_disparity, ground_plane, plane_disparity
from .pictures import resized_intrinsics, size_with

GAUSSIANS_PER_IMAGE = 30_000  # larger images are reduced for their depth, but not for their colours
COVERED = 0.25  # the alpha from which Gaussians are taken to show a surface
_SPREAD_PX = 0.5
_DEPTH_SLACK, _DISPARITY_SLACK = 0.12, 0.004  # within which a point lies on the surface that a camera saw


class Views(NamedTuple):
    images: UInt8[Tensor, "cameras 3 height width"]
    unseen: Bool[Tensor, "cameras height width"]
    depth_m: Float[Tensor, "cameras height width"]

    @classmethod
    def of(cls, views: Iterable[tuple[ndarray, ndarray, ndarray]]) -> Self:
        """Each has its colours last, and inverse depths."""
        pixels, unseen, disparity = (torch.from_numpy(np.stack(each)) for each in zip(*views, strict=True))
        return cls(pixels.permute(0, 3, 1, 2), unseen, 1 / disparity)


class Witness(NamedTuple):
    """What a real camera saw: the least and the greatest inverse depth that a point in each pixel may have."""

    projection: Float[ndarray, "3 4"]  # from the scene to its pixels
    bounds: Float[ndarray, "height width 2"]

    @classmethod
    def of(cls, intrinsics: ndarray, scene_from_camera: ndarray, low: ndarray, high: ndarray) -> Self:
        bounds = np.dstack([low * (1 - _DEPTH_SLACK) - _DISPARITY_SLACK, high * (1 + _DEPTH_SLACK) + _DISPARITY_SLACK])
        return cls(intrinsics @ np.linalg.inv(scene_from_camera)[:3], bounds.astype(np.float32))


@njit(cache=True, fastmath=True)
def _look_up(disparity: ndarray, matrix: ndarray, bounds: ndarray, number: int, found: ndarray, place: ndarray) -> int:
    """Gives the pixels that are still without a witness to this one if it saw them. Returns how many are left."""
    a, b, c, (rows, columns, _), left = matrix[0], matrix[1], matrix[2], bounds.shape, 0
    for y in range(disparity.shape[0]):
        for x in range(disparity.shape[1]):
            if found[y, x] >= 0:
                continue
            d, left = disparity[y, x], left + 1
            w = c[0] * (x + 0.5) + c[1] * (y + 0.5) + c[2] + c[3] * d
            if d > 0 and w > 1e-6:
                u = (a[0] * (x + 0.5) + a[1] * (y + 0.5) + a[2] + a[3] * d) / w
                v = (b[0] * (x + 0.5) + b[1] * (y + 0.5) + b[2] + b[3] * d) / w
                if (
                    0 <= u < columns
                    and 0 <= v < rows
                    and bounds[int(v), int(u), 0] <= d / w <= bounds[int(v), int(u), 1]
                ):
                    found[y, x], place[y, x, 0], place[y, x, 1], left = number, u / columns, v / rows, left - 1
    return left


def witnessed(
    disparity: Float[ndarray, "height width"], intrinsics: ndarray, scene_from_camera: ndarray, by: Iterable[Witness]
) -> tuple[Int[ndarray, "height width"], Float[ndarray, "height width 2"]]:
    """The first witness that saw each pixel's point, or -1, and where, as shares of its width and height."""
    found, place = np.full(disparity.shape, -1, np.int32), np.zeros((*disparity.shape, 2), np.float32)
    scene_from_pixel = scene_from_camera.astype(float)
    scene_from_pixel[:3, :3] = scene_from_pixel[:3, :3] @ np.linalg.inv(intrinsics)
    for number, witness in enumerate(by):
        if not _look_up(disparity, witness.projection @ scene_from_pixel, witness.bounds, number, found, place):
            break
    return found, place


def filled_in(values: Float[ndarray, "h w c"], weight: Float[ndarray, "h w"]) -> Float[ndarray, "h w c"]:
    """Where the weight is zero, a weighted mean of the surroundings, from as far away as it takes."""
    levels: list[ndarray] = [np.dstack([values * weight[..., None], weight]).astype(np.float32)]
    while max(levels[-1].shape[:2]) > 1:
        levels.append(cv2.pyrDown(levels[-1]))
    mean = np.zeros((1, 1, values.shape[2]), np.float32)
    for level in reversed(levels):
        coarse = cv2.resize(mean, level.shape[1::-1]).reshape(*level.shape[:2], -1)
        prior = np.float32(1e-6 if level is levels[0] else 0.05) * levels[-1][0, 0, -1] + 1e-20
        mean = (level[..., :-1] + prior * coarse) / (level[..., -1:] + prior)
    return mean


def _pixel_gaussians(pixels: ndarray, disparity: ndarray, intrinsics: ndarray, ego_from_camera: ndarray) -> Cloud:
    rows, columns = np.indices(disparity.shape, np.float32).reshape(2, -1) + np.float32(0.5)
    rays = (ego_from_camera[:3, :3] @ np.linalg.inv(intrinsics)).astype(np.float32)
    depth_m = 1 / disparity.ravel()
    mean_m = rays @ np.stack([columns * depth_m, rows * depth_m, depth_m]) + ego_from_camera[:3, 3:].astype(np.float32)
    scale_m, n = torch.from_numpy(depth_m * np.float32(_SPREAD_PX / intrinsics[0, 0])), len(depth_m)
    return Cloud(
        torch.from_numpy(mean_m.T),
        scale_m[:, None].expand(n, 3),
        torch.eye(4)[0].expand(n, 4),
        torch.ones(n),
        torch.from_numpy(pixels.reshape(n, 3)) / 255,
    )


def _camera(intrinsics: ndarray, ego_from_camera: ndarray, size: tuple[int, int], like: Tensor) -> Camera:
    return Camera(like.new_tensor(np.linalg.inv(ego_from_camera)), intrinsics, *size)


class Surround:
    """Takes a frame's working cameras, and its points in the ego frame or else a depth for each pixel.

    Boxes, if there are any, keep vehicles in one piece.
    """

    def __init__(
        self,
        images: UInt8[Tensor, "cameras 3 height width"],
        intrinsics: Float[Tensor, "cameras 3 3"],
        ego_from_camera: Float[Tensor, "cameras 4 4"],
        points_m: Float[Tensor, "n 3+"] | None = None,
        depth_m: Float[Tensor, "cameras h w"] | None = None,
        boxes: Float[Tensor, "b 7"] | None = None,
    ) -> None:
        self.pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
        self.intrinsics, self.poses = intrinsics.double().numpy(), ego_from_camera.double().numpy()
        self.size = images.shape[3], images.shape[2]
        self.small = size_with(GAUSSIANS_PER_IMAGE, self.size)
        small = np.stack([cv2.resize(each, self.small, interpolation=cv2.INTER_AREA) for each in self.pixels])
        cameras = resized_intrinsics(self.intrinsics, self.size, self.small), self.poses
        if depth_m is None:
            assert points_m is not None
            self.plane = ground_plane(points_m.numpy()[:, :3])
            self.disparity = dense_disparity(small, *cameras, points_m.numpy(), self.plane)
        else:
            whole = (1 / depth_m.float().clamp(0.1, FAR_M)).numpy()
            self.disparity = np.stack([cv2.resize(d, self.small, interpolation=cv2.INTER_NEAREST_EXACT) for d in whole])
        for disparity, *camera in zip(self.disparity, *cameras, strict=True) if boxes is not None else ():
            close_windows(disparity, np.asarray(boxes, float), *camera)
        clouds = map(_pixel_gaussians, small, self.disparity, *cameras)
        self.cloud = Cloud(*map(torch.cat, zip(*clouds, strict=True)))
        if depth_m is not None:
            self.plane = ground_plane(self.cloud.mean_m.numpy())
        # Any point that was not hidden counts: Gaussians swell a silhouette, and the colours behind it do there.
        self.witnesses = list(map(Witness.of, *cameras, self.disparity, self.disparity + 1e6))

    def draw(self, ego_from_camera: Float[Tensor | ndarray, "n 4 4"], intrinsics: Tensor | None = None) -> Views:
        """By default with the frame's own intrinsics. Unseen pixels take the colours of the background near them."""
        matrices = self.intrinsics if intrinsics is None else intrinsics.double().numpy()
        return Views.of(map(self._view, matrices, np.asarray(ego_from_camera, float)))

    def _disparity(self, intrinsics: ndarray, pose: ndarray) -> tuple[Float[ndarray, "h w"], Bool[ndarray, "h w"]]:
        """And where no Gaussian is. That is ground, or as far away as the background around it."""
        small = resized_intrinsics(intrinsics, self.size, self.small)
        with torch.no_grad():
            drawn = render(self.cloud, _camera(small, pose, self.small, self.cloud.mean_m)._replace(blur_px2=0.1))
        is_covered, disparity = drawn.alpha.numpy() > COVERED, 1 / drawn.depth_m.clamp(max=FAR_M).numpy()
        guess = filled_in(disparity[..., None], is_covered / (disparity + 0.02) ** 2)[..., 0]
        guess = np.maximum(guess, plane_disparity(self.plane, small, pose, *self.small)).clip(1 / FAR_M)
        return np.where(is_covered, disparity, guess), ~is_covered

    def _view(self, intrinsics: ndarray, pose: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        disparity, is_bare = self._disparity(intrinsics, pose)
        is_hole = cv2.morphologyEx(is_bare.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))  # and no crack
        disparity, is_hole = cv2.resize(disparity, self.size), cv2.resize(is_hole, self.size)
        order = np.argsort(-self.poses[:, :3, 2] @ pose[:3, 2], kind="stable")
        found, place = witnessed(disparity * (1 - is_hole), intrinsics, pose, [self.witnesses[i] for i in order])
        place, picture = place * np.array(self.size, np.float32) - np.float32(0.5), np.zeros_like(self.pixels[0])
        for number, source in enumerate(order):
            left, top, width, height = cv2.boundingRect(is_own := (found == number).view(np.uint8))
            if width:
                part = np.s_[top : top + height, left : left + width]
                colours = cv2.remap(self.pixels[source], place[part], None, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
                np.copyto(picture[part], colours, where=is_own[part][..., None].view(bool))
        is_unseen = found < 0
        if is_unseen.any():
            few = np.s_[::2, ::2]
            guess = filled_in(picture[few], ~is_unseen[few] / (disparity[few] + 0.05) ** 2).round().astype(np.uint8)
            cv2.copyTo(cv2.resize(guess, self.size), is_unseen.view(np.uint8), picture)
        return picture, is_unseen, disparity


@torch.no_grad()
def draw(
    cloud: Cloud, intrinsics: Float[Tensor, "n 3 3"], ego_from_camera: Float[ndarray, "n 4 4"], size: tuple[int, int]
) -> Views:
    """Any Gaussians in the ego frame, in their own colours. They are taken to cover just what the cameras saw."""
    views = []
    for matrix, pose in zip(intrinsics.cpu().numpy(), ego_from_camera, strict=True):
        drawn = render(cloud, _camera(matrix, pose, size, cloud.mean_m))
        is_covered = (drawn.alpha > COVERED).cpu().numpy()
        colours = (drawn.colour / drawn.alpha.clamp(min=COVERED)).clamp(0, 1).permute(1, 2, 0).cpu().numpy()
        pixels = np.rint(255 * filled_in(colours, is_covered)).astype(np.uint8)
        views.append((pixels, ~is_covered, 1 / drawn.depth_m.clamp(max=FAR_M).cpu().numpy()))
    return Views.of(views)
