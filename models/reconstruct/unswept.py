"""Depths for the photos that have no LiDAR: those of the labelled scene, filled in by a depth model if there is one."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn import functional as F

from .motion import Motion
from .novel import static_depths
from .photos import Dense, Depths, Photo

if TYPE_CHECKING:
    from ..feedforward.network import Picture, PixelGaussians

DepthModel = Callable[["Picture"], "Tensor | PixelGaussians"]
CELL_PX = 4  # of a dense depth map
_TRUSTED_M, _MOST_DEPTHS = 45.0, 8000
_LEAST_SCORE = 0.05  # under it, a moving box does not excuse its pixels from showing the static scene
_LEAST_ANCHORS, _MOST_MISFIT = 30, 0.25
_FARTHEST_M = 80.0  # that a model's depth is fitted to


def _line(x: Float[ndarray, " n"], disparity: Float[ndarray, " n"]) -> tuple[float, ndarray]:
    """The median relative error of a robust fit of disparity = a x + b, and a and b."""
    design, weight = np.column_stack([x, np.ones(len(x))]) / disparity[:, None], np.ones(len(x))
    for _ in range(8):
        line = np.linalg.lstsq(design * weight[:, None], weight, rcond=None)[0]
        error = np.abs(design @ line - 1)
        weight = 1 / np.hypot(1, error / (1.5 * np.median(error) + 1e-3))
    return (float(np.median(error)) if line[0] > 0 else np.inf), line


def scaled(guess: Float[ndarray, "rows columns"], cell: ndarray, depth_m: Float[ndarray, " n"]) -> ndarray | None:
    """The disparity map that a map of depth or of its inverse, in any unit, gives once it agrees with known cells.

    None if they are too few, or if it cannot be made to agree.
    """
    if len(cell) < _LEAST_ANCHORS or not np.isfinite(guess).all() or not guess.max() > 0:
        return None
    readings = guess / guess.max(), 1 / (guess / guess.max()).clip(1e-4)
    fits = [_line(reading.ravel()[cell], 1 / depth_m) for reading in readings]
    best = int(fits[1][0] < fits[0][0])
    misfit, (slope, offset) = fits[best]
    if misfit > _MOST_MISFIT:
        return None
    disparity = (slope * readings[best] + offset).clip(1e-4)
    # What is left is taken out where it is smooth: models are better at shapes than at how far apart they are.
    left = -np.log(disparity.ravel()[cell] * depth_m)
    trust = np.exp(-((left / (0.1 + 2 * misfit)) ** 2))
    pull, total = (
        gaussian_filter(np.bincount(cell, value, guess.size).reshape(guess.shape), guess.shape[1] / 25)
        for value in (trust * left, trust)
    )
    return np.asarray(disparity * np.exp(pull / (total + 0.02)), np.float32)


@torch.no_grad()
def _dense(photo: Photo, known: Depths, model: DepthModel) -> Dense | None:
    from ..feedforward.network import Picture

    view = photo.view
    rows, columns = -(-view.height // CELL_PX), -(-view.width // CELL_PX)
    found = model(Picture(photo.colour, view.intrinsics, photo.ego_from_camera))
    if isinstance(found, Tensor):
        guess, shapes = found, None
    else:
        turned = found.cloud(view.scene_from_camera).rotation_wxyz.T.view_as(found.rotation_wxyz)
        maps = torch.cat([found.depth_m[None], found.scale_px, turned, found.opacity[None]])
        guess, shapes = maps[0], F.interpolate(maps[None, 1:], (rows, columns), mode="nearest-exact")[0]
    guess = F.interpolate(guess[None, None], (rows, columns), mode="nearest-exact")[0, 0]
    row, column = np.divmod(known.pixel.cpu().numpy(), view.width)
    cell = row * rows // view.height * columns + column * columns // view.width
    disparity = scaled(guess.cpu().numpy().astype(float), cell, known.depth_m.cpu().numpy())
    return None if disparity is None else Dense(guess.new_tensor(disparity), shapes)


def with_depths(photo: Photo, cloud: Float[ndarray, "n 3"], motion: Motion, model: DepthModel | None) -> Photo:
    """`cloud` has the labelled scene's static points."""
    view, depths = photo.view, static_depths(photo.view, cloud, motion, photo.pixels.device, _LEAST_SCORE)
    # Far ground may show through a wall that gave no points.
    kept = torch.nonzero(depths.depth_m < _TRUSTED_M)[:, 0]
    kept = kept[:: len(kept) // _MOST_DEPTHS + 1]
    depths = Depths(depths.pixel[kept], depths.depth_m[kept])
    if dense := model and _dense(photo, depths, model):
        size = view.height, view.width
        taken = torch.zeros(size, device=kept.device)
        taken.view(-1)[depths.pixel] = 1
        depth_m = 1 / F.interpolate(dense.disparity[None, None], size, mode="nearest-exact")[0, 0]
        wanted = torch.zeros_like(taken, dtype=torch.bool)
        wanted[CELL_PX // 2 :: CELL_PX, CELL_PX // 2 :: CELL_PX] = True
        wanted &= (F.max_pool2d(taken[None], 2 * CELL_PX + 1, 1, CELL_PX)[0] == 0) & (depth_m < _FARTHEST_M)
        depths = Depths(
            torch.cat([depths.pixel, wanted.flatten().nonzero()[:, 0]]), torch.cat([depths.depth_m, depth_m[wanted]])
        )
    return replace(photo, depths=depths, swept=False, dense=dense or None)
