"""Quicker forms of a frozen network's convolutions, for a CPU that computes in float32. Only their rounding differs."""

import numpy as np
import torch
from jaxtyping import Float
from timm.models.resnet import Bottleneck
from torch import Tensor, nn
from torch.nn import functional as F

Maps = Float[Tensor, "batch channels height width"]

_TILE, _PATCH = 4, 6  # the side of the output that one step gives, and of the input that it reads
_POINTS = (0, 1, -1, 2, -0.5)  # and infinity: near 1 in size, so that little is lost to rounding
_FEWEST_CHANNELS = 64  # below this, the transforms cost more than they save


def _values(terms: int) -> np.ndarray:
    """Takes a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _both_ways(matrix: np.ndarray) -> Tensor:
    return torch.from_numpy(np.kron(matrix, matrix)).float()


class Winograd(nn.Module):
    """A 3 x 3 convolution as Winograd's F(4 x 4, 3 x 3), which needs a quarter of the products between channels."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.inward, self.outward = _both_ways(np.linalg.inv(_values(_PATCH)).T), _both_ways(_values(_TILE).T)
        taps = conv.weight.detach().permute(2, 3, 1, 0).flatten(0, 1)
        self.weight = torch.tensordot(_both_ways(_values(3)), taps, 1)
        self.bias = torch.zeros(()) if conv.bias is None else conv.bias.detach()

    @staticmethod
    def suits(conv: nn.Conv2d) -> bool:
        shape = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups, conv.padding_mode
        is_wide = min(conv.in_channels, conv.out_channels) >= _FEWEST_CHANNELS
        return is_wide and shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")

    def forward(self, maps: Maps) -> Maps:
        batch, channels, height, width = maps.shape
        padded = F.pad(maps.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % _TILE, 1, 1 + -height % _TILE))
        patches = padded.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE)
        down, across = patches.shape[1:3]
        result = maps.new_empty(batch, down, _TILE, across, _TILE, self.weight.shape[2])
        # A band of as many tiles as there are channels stays in the cache, and is worth reading the weights for.
        rows = max(round(channels / across), 1)
        for band, into in zip(patches.split(rows, 1), result.split(rows, 1), strict=True):
            values = self.inward @ band.permute(4, 5, 0, 1, 2, 3).reshape(_PATCH**2, -1)
            tiles = self.outward @ (values.view(_PATCH**2, -1, channels) @ self.weight).flatten(1)
            torch.add(tiles.view(_TILE, _TILE, *band.shape[:3], -1).permute(2, 3, 0, 4, 1, 5), self.bias, out=into)
        return result.flatten(3, 4).flatten(1, 2)[:, :height, :width].permute(0, 3, 1, 2)


class InPlaceBottleneck(nn.Module):
    """Adds its last convolution straight into the shortcut. A new array of that size takes as long as the products."""

    def __init__(self, block: Bottleneck) -> None:
        super().__init__()
        self.narrow = nn.Sequential(block.conv1, block.bn1, block.act1, block.conv2, block.bn2, block.act2, block.aa)
        self.widen, self.shortcut, self.activation = block.conv3, block.downsample or nn.Identity(), block.act3

    @staticmethod
    def suits(block: Bottleneck) -> bool:
        return block.se is None and isinstance(block.bn3, nn.Identity)

    def forward(self, maps: Maps) -> Maps:
        narrow = self.narrow(maps).permute(0, 2, 3, 1)
        result = self.shortcut(maps).permute(0, 2, 3, 1).contiguous()
        result.flatten(0, 2).addmm_(narrow.flatten(0, 2), self.widen.weight.flatten(1).T).add_(self.widen.bias)
        return self.activation(result.permute(0, 3, 1, 2))  # type: ignore[no-any-return]


def quicken(network: nn.Module) -> None:
    """For inference alone, once its norms are folded."""
    for kind, quicker in ((Bottleneck, InPlaceBottleneck), (nn.Conv2d, Winograd)):
        for name, part in list(network.named_modules()):
            if type(part) is kind and quicker.suits(part):
                network.set_submodule(name, quicker(part))
