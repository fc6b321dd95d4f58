"""How boxes appear in a camera: their outline, and how much of each is in plain view."""

import numpy as np
from jaxtyping import Bool, Float
from numpy import ndarray

from ..geometry import BOX_EDGES, box_corners, project, transform, turn
from ..scene import Boxes

Seven = Float[ndarray, "n 7"]  # centre, length, width, height and yaw

_NEAR_M = 0.1
_SOLID_SHARE = 0.85  # of each side of a box, where only boxes tell what hides what
_SLACK_M, _SLACK = 0.5, 0.05  # by which a surface must be nearer than a box to hide it
_LATTICE = np.stack(np.meshgrid(*((np.arange(n) + 0.5) / n - 0.5 for n in (5, 3, 4)), indexing="ij"), -1).reshape(-1, 3)
PROBES = len(_LATTICE)


def sevens(boxes: Boxes) -> Seven:
    return np.column_stack([boxes.centre_m, boxes.size_m, boxes.yaw_rad])


def passage(
    boxes: Float[ndarray, "*n 7"], eye_m: Float[ndarray, " 3"], rays: Float[ndarray, "*n 3"]
) -> tuple[Float[ndarray, "*n"], Float[ndarray, "*n"]]:
    """The multiples of each ray at which it enters its box and leaves it. It misses if the first is the greater."""
    start, step = turn(eye_m - boxes[..., :3], -boxes[..., 6]), turn(rays, -boxes[..., 6])
    step = np.where(np.abs(step) < 1e-9, 1e-9, step)
    middle, half = -start / step, np.abs(boxes[..., 3:6] / 2 / step)
    return (middle - half).max(axis=-1), (middle + half).min(axis=-1)


def outlines(boxes: Seven, intrinsics: ndarray, ego_from_camera: ndarray) -> Float[ndarray, "n 4"]:
    """Left, top, right and bottom of the part of each box that is in front of the camera, or else NaN."""
    corners = transform(np.linalg.inv(ego_from_camera), box_corners(boxes[:, :3], boxes[:, 3:6], boxes[:, 6]))
    start, end = (corners[:, list(ends)] for ends in zip(*BOX_EDGES, strict=True))
    is_cut = (start[..., 2] > _NEAR_M) != (end[..., 2] > _NEAR_M)
    share = (_NEAR_M - start[..., 2]) / np.where(is_cut, end[..., 2] - start[..., 2], 1)
    pixels = project(intrinsics, np.concatenate([corners, start + share[..., None] * (end - start)], axis=1))[0]
    pixels[~np.hstack([corners[..., 2] > _NEAR_M, is_cut])] = np.nan
    return np.hstack([np.fmin.reduce(pixels, axis=1), np.fmax.reduce(pixels, axis=1)])


def probe(
    boxes: Seven,
    intrinsics: ndarray,
    ego_from_camera: ndarray,
    size: tuple[int, int],
    disparity: Float[ndarray, "h w"] | None,
) -> tuple[Bool[ndarray, "n probes"], Bool[ndarray, "n probes"]]:
    """Of points all through each box: which lie in the image, and which of those nothing else hides.

    What hides is the surface at each pixel's inverse depth, at any resolution, or without that the other boxes.
    """
    points = boxes[:, None, :3] + turn(_LATTICE * boxes[:, None, 3:6], boxes[:, None, 6])
    pixels, depth_m = project(intrinsics, transform(np.linalg.inv(ego_from_camera), points))
    is_inside = (depth_m > _NEAR_M) & (pixels >= 0).all(axis=-1) & (pixels < size).all(axis=-1)
    owner, eye_m = np.nonzero(is_inside)[0], ego_from_camera[:3, 3]
    rays = (points[is_inside] - eye_m) / depth_m[is_inside, None]
    limit_m = passage(boxes[owner], eye_m, rays)[0] * (1 - _SLACK) - _SLACK_M
    if disparity is None:
        others = np.unique(owner)
        near_m, far_m = passage((boxes[others] * np.repeat([1, _SOLID_SHARE, 1], [3, 3, 1]))[:, None], eye_m, rays)
        is_hidden = ((near_m > 0) & (near_m < far_m) & (near_m < limit_m)).any(axis=0)
    else:
        columns, rows = (pixels[is_inside] / size * disparity.shape[::-1]).astype(int).T
        is_hidden = disparity[rows, columns] * limit_m > 1
    is_visible = is_inside.copy()
    is_visible[is_inside] = ~is_hidden
    return is_inside, is_visible
