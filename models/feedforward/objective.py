"""What teaches the network: the frames before and after, a round trip through a new viewpoint, and measured depths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..geometry import Pose
from ..reconstruct.photos import Depths
from ..render import Camera, Cloud, render
from ..rig import RigChange
from .network import GaussianNetwork, Picture, PixelGaussians

LOSSES = {"neighbours": 1.0, "cycle": 1.0, "own view": 0.5, "depth": 0.5, "smoothness": 0.3}  # with their weights
_COVERED = 0.5
_OUTLIER = 0.1  # a larger difference in colour is mostly something that moved or was hidden, and pulls less


@dataclass(frozen=True)
class Lesson:
    picture: Picture
    depths: Depths  # by LiDAR or by triangulation; may be empty
    neighbours: Sequence[tuple[Picture, Pose]]  # each with the pose of its camera in this picture's ego frame


def _drawn(cloud: Cloud, like: Picture, ego_from_camera: Pose) -> tuple[Tensor, Tensor]:
    """The colour of what covers each pixel, and how fully it does."""
    pose, (_, height, width) = like.colour.new_tensor(np.linalg.inv(ego_from_camera)), like.colour.shape
    rendering = render(cloud, Camera(pose, like.intrinsics, width, height, blur_px2=0.1))
    return rendering.colour / rendering.alpha.clamp(min=0.05), rendering.alpha


def _mismatch(cloud: Cloud, true: Picture, ego_from_camera: Pose) -> Tensor:
    """Only where the Gaussians cover the picture: one image cannot show what lay outside it."""
    colour, alpha = _drawn(cloud, true, ego_from_camera)
    error, covered = (colour - true.colour).abs().mean(0), alpha.detach() > _COVERED
    return (_OUTLIER * torch.log1p(error / _OUTLIER) * covered).sum() / covered.sum().clamp(min=1)


def log_depth_errors(predicted: PixelGaussians, depths: Depths) -> Float[Tensor, " n"]:
    return (predicted.depth_m.flatten()[depths.pixel] / depths.depth_m).log()


def _roughness(predicted: PixelGaussians) -> Tensor:
    """Steps in depth, where the image has none."""
    log_depth, colour = predicted.depth_m.log()[None], predicted.picture.colour
    steps = (
        (log_depth.diff(dim=axis).abs() * torch.exp(-20 * colour.diff(dim=axis).abs().mean(0))).mean()
        for axis in (1, 2)
    )
    return torch.stack(list(steps)).sum()


def losses(network: GaussianNetwork, lesson: Lesson, features: list[Tensor], change: RigChange) -> dict[str, Tensor]:
    """Weighted. `features` are the backbone's of the lesson's picture, and `change` gives the new viewpoint."""
    picture, mount = lesson.picture, lesson.picture.ego_from_camera
    predicted = network.head(picture, features)
    cloud, moved = predicted.cloud(mount), change.apply(mount)
    with torch.no_grad():
        colour, alpha = _drawn(cloud, picture, moved)
        seen = alpha > _COVERED
        novel = Picture(torch.where(seen, colour, picture.colour.mean((1, 2), keepdim=True)), picture.intrinsics, moved)
    again = network.head(novel, network.backbone(novel.colour))
    back = Cloud(*(column[seen.flatten()] for column in again.cloud(moved)))
    colour, alpha = _drawn(cloud, picture, mount)
    errors = log_depth_errors(predicted, lesson.depths).abs()
    parts = {
        "cycle": _mismatch(back, picture, mount),
        "own view": (colour * alpha - picture.colour).abs().mean(),
        "smoothness": _roughness(predicted),
    }
    if lesson.neighbours:
        parts["neighbours"] = torch.stack([_mismatch(cloud, *other) for other in lesson.neighbours]).mean()
    if len(errors):
        parts["depth"] = (0.5 * torch.log1p(errors / 0.5)).mean()
    return {name: LOSSES[name] * value for name, value in parts.items()}
