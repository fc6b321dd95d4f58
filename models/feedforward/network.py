"""A Gaussian for each pixel of an image, in one pass: a small head on a frozen backbone."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import MODEL_FOR_BACKBONE_MAPPING, AutoConfig, AutoImageProcessor

from ..geometry import Pose
from ..pretrained import pretrained
from ..render import Cloud
from ..views.pictures import resized_intrinsics, size_with

_STAGES = 4
_WIDTHS = (64, 48, 24, 12)  # of the head, from an eighth of the image's size up to its whole
_GUIDES = 7  # the image, and where each pixel looks
_USUAL_M, _DEPTH_RANGE = 50.0, 3.5  # above the horizon, and how far the log of a depth may depart from the usual
_SCALE_PX, _SCALE_RANGE = 0.55, 1.5


class Picture(NamedTuple):
    colour: Float[Tensor, "3 height width"]  # from 0 to 1
    intrinsics: Float[ndarray, "3 3"]
    ego_from_camera: Pose

    @property
    def size(self) -> tuple[int, int]:
        return self.colour.shape[2], self.colour.shape[1]

    def resized(self, width: int, height: int) -> "Picture":
        colour = F.interpolate(self.colour[None], (height, width), mode="bilinear", antialias=True)[0]
        return Picture(colour, resized_intrinsics(self.intrinsics, self.size, (width, height)), self.ego_from_camera)

    def rays(self, a_from_camera: Pose) -> Float[Tensor, "3 height width"]:
        """Through each pixel's centre in the axes of a, as long as one metre of depth."""
        v, u = np.mgrid[: self.colour.shape[1], : self.colour.shape[2]] + 0.5
        to_ray = a_from_camera[:3, :3] @ np.linalg.inv(self.intrinsics)
        return self.colour.new_tensor(np.tensordot(to_ray, np.stack([u, v, np.ones_like(u)]), 1))


class PixelGaussians(NamedTuple):
    picture: Picture
    depth_m: Float[Tensor, "height width"]
    scale_px: Float[Tensor, "3 height width"]
    rotation_wxyz: Float[Tensor, "4 height width"]  # in the camera's axes
    opacity: Float[Tensor, "height width"]
    rgb: Float[Tensor, "3 height width"]

    def cloud(self, a_from_camera: Pose) -> Cloud:
        """In frame a, row by row."""
        x, y, z, w = Rotation.from_matrix(a_from_camera[:3, :3]).as_quat()
        product = self.rgb.new_tensor([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
        mean = (self.picture.rays(a_from_camera) * self.depth_m).flatten(1).T + product.new_tensor(a_from_camera[:3, 3])
        scale = (self.scale_px * self.depth_m / self.picture.intrinsics[0, 0]).flatten(1).T
        rotation = (product @ self.rotation_wxyz.flatten(1)).T
        return Cloud(mean, scale, rotation, self.opacity.flatten(), self.rgb.flatten(1).T)


class Backbone:
    """Any model that `AutoBackbone` takes. It is frozen, and no part of the network's weights."""

    def __init__(self, folder: str, device: torch.device) -> None:
        config, processor = AutoConfig.from_pretrained(folder), AutoImageProcessor.from_pretrained(folder)
        stages = np.linspace(0, len(config.stage_names) - 1, _STAGES + 1)[1:].round().astype(int)
        indices = sorted(set(stages.tolist()) - {0})
        # AutoBackbone itself would ask the hub about a folder.
        kind = MODEL_FOR_BACKBONE_MAPPING[type(config)]
        self.model = pretrained(kind, folder, out_indices=indices).to(device).requires_grad_(False)
        self.channels: list[int] = list(self.model.channels)
        self.patch_px: int = getattr(config, "patch_size", 1)
        self.mean, self.std = torch.tensor([processor.image_mean, processor.image_std], device=device)[..., None, None]

    @torch.no_grad()
    def __call__(self, colour: Float[Tensor, "3 height width"]) -> list[Tensor]:
        size = [max(round(side / self.patch_px), 1) * self.patch_px for side in colour.shape[1:]]
        return list(
            self.model(F.interpolate(((colour - self.mean) / self.std)[None], size, mode="bilinear")).feature_maps
        )


def _block(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, width, 3, padding=1),
        nn.GroupNorm(4, width),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=1),
        nn.ReLU(),
    )


class Head(nn.Module):
    """Untrained, it gives level ground under a far wall, in the image's own colours."""

    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.reads = nn.ModuleList(nn.Sequential(nn.GroupNorm(1, n), nn.Conv2d(n, _WIDTHS[0], 1)) for n in channels)
        befores = (_WIDTHS[0], *_WIDTHS[:-1])
        self.blocks = nn.ModuleList(_block(a + _GUIDES, b) for a, b in zip(befores, _WIDTHS, strict=True))
        self.coarse, self.fine = nn.Conv2d(_WIDTHS[0], 1, 1), nn.Conv2d(_WIDTHS[-1], 12, 1)
        for parameter in (*self.coarse.parameters(), *self.fine.parameters()):
            nn.init.zeros_(parameter)
        self.ego_height_m = nn.Parameter(torch.zeros(()))

    def forward(self, picture: Picture, features: list[Tensor]) -> PixelGaussians:
        def sized(maps: Tensor, halvings: int) -> Tensor:
            size = [-(-side >> halvings) for side in picture.colour.shape[1:]]
            return F.interpolate(maps, size, mode="bilinear", antialias=maps.shape[3] > size[1])

        rays = picture.rays(picture.ego_from_camera)
        height_m = (self.ego_height_m + picture.ego_from_camera[2, 3]).clamp(min=0.4)
        level = -torch.log(1 / _USUAL_M + (-rays[2]).clamp(min=0) / height_m)
        zoom = torch.full_like(level, np.log(picture.intrinsics[0, 0] / 250))
        looks = torch.stack([3 * rays[2], rays[0].abs() / rays[:2].norm(dim=0), level.detach() - 3, zoom])
        guides = torch.cat([4 * picture.colour - 2, looks])[None]
        halvings = range(len(_WIDTHS) - 1, -1, -1)
        hidden = torch.stack([sized(read(maps), halvings[0]) for read, maps in zip(self.reads, features, strict=True)])
        hidden, levels = hidden.sum(0), []
        for block, halving in zip(self.blocks, halvings, strict=True):
            joined = torch.cat([sized(hidden, halving), sized(guides, halving)], 1)
            levels.append(hidden := block(joined.contiguous(memory_format=torch.channels_last)))
        depth, scale, rotation, opacity, rgb = self.fine(hidden)[0].contiguous().split([1, 3, 4, 1, 3])
        depth = (depth + sized(self.coarse(levels[0]), 0)[0])[0]
        return PixelGaussians(
            picture,
            torch.exp(level + _DEPTH_RANGE * torch.tanh(depth / _DEPTH_RANGE)),
            _SCALE_PX * torch.exp(_SCALE_RANGE * torch.tanh(scale / _SCALE_RANGE)),
            F.normalize(rotation + rotation.new_tensor([1, 0, 0, 0])[:, None, None], dim=0),
            torch.sigmoid(opacity[0] + 2),
            (picture.colour + 0.1 * rgb).clamp(0, 1),
        )


class GaussianNetwork:
    def __init__(self, backbone: Backbone, head: Head, megapixels: float) -> None:
        self.backbone, self.head, self.megapixels = backbone, head, megapixels

    def __call__(self, picture: Picture) -> PixelGaussians:
        """At the number of pixels that it was trained on."""
        small = picture.resized(*size_with(self.megapixels * 1e6, picture.size, may_grow=True))
        return self.head(small, self.backbone(small.colour))  # type: ignore[no-any-return]
