"""Measures of a render: against the true picture, and for views that have none, against boxes and lane markings."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.ndimage import grey_opening
from torch import Tensor
from torch.nn import functional as F

from .. import taxonomy as tax
from ..geometry import box_corners, overlaps_2d, project, transform
from ..scene import Detections
from .assets import Piece, View
from .losses import Picture, ssim_of

_VEHICLES = ("car", "truck", "bus")
_DETECTED_FROM, _LEAST_SCORE = 0.5, 0.75
_RANGE_M, _LEAST_INSIDE, _LEAST_UNHIDDEN = 40.0, 0.5, 0.5
_LANE_RANGE_M, _PAINT_CONTRAST = 20.0, 0.35
_PATCH_M, _FINER = 0.5, 8


def psnr(mean_squared_error: float) -> float:
    return float(-10 * np.log10(max(mean_squared_error, 1e-10)))


def ssim(a: Picture, b: Picture) -> float:
    """Wang et al.'s, with a Gaussian window of 11 pixels."""
    window = torch.exp(-((torch.arange(11, device=a.device) - 5) ** 2) / (2 * 1.5**2))
    window, maps = (window / window.sum()).expand(12, 1, 1, 11), torch.cat([a, b, a * a + b * b, a * b])[None]
    return float(ssim_of(*F.conv2d(F.conv2d(maps, window, groups=12), window.mT, groups=12)[0].chunk(4)))


def frechet_distance(a: Float[ndarray, "n d"], b: Float[ndarray, "m d"]) -> float:
    """Between Gaussians fitted to two sets of features. It works on the samples, which are fewer than the features."""
    one, two = ((each - each.mean(0)) / np.sqrt(len(each) - 1) for each in (a.astype(float), b.astype(float)))
    shared = np.linalg.svd(one @ two.T, compute_uv=False).sum()
    return float(np.square(a.mean(0) - b.mean(0)).sum() + np.square(one).sum() + np.square(two).sum() - 2 * shared)


def vehicles_in(view: View, labelled: Piece) -> Float[ndarray, "n 4"]:
    """The 2D boxes of the confident vehicles that are near, mostly in the picture, and not mostly behind another."""
    frame, found = np.abs(labelled.route.times_ns - view.time_ns).argmin(), []
    camera_from_scene, limits = np.linalg.inv(view.scene_from_camera), [view.width, view.height] * 2
    for track in labelled.tracks.values():
        if track.category in _VEHICLES and (track.score[track.frame == frame] >= _LEAST_SCORE).any():
            times = labelled.route.times_ns[track.frame] - view.time_ns
            pose = track.scene_from_box[track.frame == frame][0].copy()
            pose[:3, 3] = [np.interp(0, times, column) for column in track.scene_from_box[:, :3, 3].T]
            corners = transform(camera_from_scene @ pose, box_corners(np.zeros(3), track.size_m[0], np.zeros(())))
            pixels, depth = project(view.intrinsics, corners)
            if depth.min() > 0.5 and depth.mean() < _RANGE_M:
                found.append([*pixels.min(0), *pixels.max(0), depth.mean()])
    boxes, depth = np.split(np.reshape(found, (-1, 5)), [4], 1)
    inside = overlaps_2d(boxes, np.array([[0, 0, *limits[:2]]]))[1][:, 0]
    boxes = boxes.clip(0, limits)
    hidden = (overlaps_2d(boxes, boxes)[1] * (depth > depth.T)).max(1, initial=0)
    return np.asarray(boxes[(inside > _LEAST_INSIDE) & (hidden < 1 - _LEAST_UNHIDDEN)])


def agent_overlaps(boxes: Float[ndarray, "n 4"], found: Detections) -> Float[ndarray, " n"]:
    """NTA-IoU is the mean of these: each box's IoU with the best detection of a vehicle, or 0 without one."""
    found = found[(tax.FAMILY[found.category] == tax.VEHICLE) & (found.score >= _DETECTED_FROM)]
    return np.asarray(overlaps_2d(boxes, found.xyxy_px)[0].max(1, initial=0))


def paint_patches(lines: Sequence[Float[ndarray, "n 2"]], width_m: float) -> Float[ndarray, "m 4 2"]:
    """The corners of short rectangles that make up the paint along some polylines."""
    patches = [np.zeros((0, 4, 2))]
    for start, end in (pair for line in lines for pair in pairwise(line)):
        if length := np.linalg.norm(end - start):
            steps = np.linspace(start, end, int(length / _PATCH_M) + 2)
            side = (end - start)[::-1] * [-1, 1] / length * width_m / 2
            patches.append(np.stack([steps[:-1] - side, steps[1:] - side, steps[1:] + side, steps[:-1] + side], 1))
    return np.concatenate(patches)


def lane_masks(
    view: View,
    picture: Picture,
    on_ground: Bool[Tensor, "height width"],
    depth_m: Float[Tensor, "height width"],
    paint_m: Float[ndarray, "n 4 3"],
) -> tuple[ndarray, ndarray]:
    """Near ground that looks painted in the picture, and that which truly is. NTL-IoU is their IoU.

    Paint is what is narrow, and much brighter than its surroundings.
    """
    near, grey = (on_ground & (depth_m < _LANE_RANGE_M)).cpu().numpy(), picture.mean(0).cpu().numpy()
    pixels, depth = project(view.intrinsics, transform(np.linalg.inv(view.scene_from_camera), paint_m))
    canvas = PIL.Image.new("L", (view.width * _FINER, view.height * _FINER))
    for corners in pixels[((depth > 0.5) & (depth < 2 * _LANE_RANGE_M)).all(1)]:
        PIL.ImageDraw.Draw(canvas).polygon((corners * _FINER).ravel().tolist(), 255)
    true = np.asarray(canvas.reduce(_FINER)) > 127
    return near & (grey - grey_opening(grey, view.width // 16 + 1) > _PAINT_CONTRAST), near & true
