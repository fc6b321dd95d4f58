"""From images to one feature map for each camera."""

from typing import Any, Self

import timm
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from ..precision import fast_dtype
from .batch import Batch
from .config import Architecture
from .optics import cell_centres, rays

_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_HINTS = 4
_LOWEST_CAMERA_M = 0.3


def is_resnet(name: str) -> bool:
    return name in timm.list_models(module="resnet")


def _block(width: int, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


class Encoder(nn.Module):
    """A ResNet and a feature pyramid. The stem and the first stage stay as they were, which halves a step's time."""

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.ground_m, width = architecture.ground_m, architecture.width
        self.resnet: Any = timm.create_model(architecture.backbone, num_classes=0)
        self.frozen = [getattr(self.resnet, name) for name in ("conv1", "bn1", "act1", "maxpool", "layer1")]
        for module in self.frozen:
            module.requires_grad_(False)
        finest, *coarser = (stage["num_chs"] for stage in self.resnet.feature_info[1:])
        sides = [nn.Conv2d(finest, width, 2, 2, bias=False), *(nn.Conv2d(c, width, 1, bias=False) for c in coarser)]
        self.sides = nn.ModuleList(nn.Sequential(side, nn.BatchNorm2d(width)) for side in sides)
        self.hints = nn.Conv2d(_HINTS, width, 1)
        self.middle, self.blocks = _block(width), nn.ModuleList(_block(width) for _ in range(3))
        for name, values in (("mean", _IMAGENET_MEAN), ("std", _IMAGENET_STD)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.frozen:
            module.eval()
        return self

    def _calibration(self, batch: Batch) -> Float[Tensor, "images hints rows columns"]:
        """Of each cell's ray: its slope, and how near it would meet a flat road. Each comes coarse and fine."""
        rows, columns = batch.seen.shape[2:]
        intrinsics, poses = batch.intrinsics[:, :, None, None], batch.ego_from_camera[:, :, None, None]
        ray = rays(cell_centres(rows, columns, poses.device), intrinsics, poses)
        slope = ray[..., 2] / ray[..., :2].norm(dim=-1).clamp(min=0.1)
        nearness = -ray[..., 2] / (poses[..., 2, 3] - self.ground_m).clamp(min=_LOWEST_CAMERA_M)
        hints = torch.stack([5 * slope, (15 * slope).tanh(), 8 * nearness, (40 * nearness).asinh()], -1)
        return hints.flatten(0, 1).permute(0, 3, 1, 2)

    def forward(self, batch: Batch) -> Float[Tensor, "b c rows columns width"]:
        device, hints = batch.images.device, self._calibration(batch)
        dtype = fast_dtype(device)
        x = torch.addcmul(-self.mean / self.std, batch.images.flatten(0, 1), 1 / self.std)
        x = x.to(dtype, memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, dtype != torch.float32, cache_enabled=False):
            for module in self.frozen:
                x = module(x)
            stages = [x]
            for stage in (self.resnet.layer2, self.resnet.layer3, self.resnet.layer4):
                stages.append(stage(stages[-1]))
            finest, fine, middle, coarse = (side(stage) for side, stage in zip(self.sides, stages, strict=True))
            middle = middle + _doubled(coarse)
            x = finest + fine + _doubled(middle + self.middle(middle)) + self.hints(hints)
            for block in self.blocks:
                x = x + block(x)
        features: Tensor = x.permute(0, 2, 3, 1).float().unflatten(0, batch.images.shape[:2]) / 3
        return features


def _doubled(maps: Tensor) -> Tensor:
    """Autocast would make it float32."""
    with torch.autocast(maps.device.type, enabled=False):
        doubled: Tensor = F.interpolate(maps, scale_factor=2.0)
    return doubled
