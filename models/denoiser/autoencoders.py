"""The two latent spaces in which denoising happens: one for boxes, and one for an object's Gaussians."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from torch import Tensor, nn
from torch.nn import functional as F

from ..geometry import CORNER_SIGNS
from ..taxonomy import CLASSES

VOXELS = (16, 8, 8)  # over a box's length, width and height
SHAPE_TOKENS = 4
_WIDTH = 48
_KL_WEIGHT = 2e-4


def fourier(values: Float[Tensor, "*n d"], wavelengths: tuple[float, ...]) -> Float[Tensor, "*n features"]:
    angles = (values[..., None] * values.new_tensor([2 * np.pi / length for length in wavelengths])).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class Variational(nn.Module):
    """Keeps the latents' mean and spread, so that the denoiser works on standard ones."""

    mean: Tensor
    std: Tensor

    def __init__(self, latent: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(latent))
        self.register_buffer("std", torch.ones(()))

    def standard(self, posterior: Float[Tensor, "*n two_latents"]) -> Float[Tensor, "*n latent"]:
        return (posterior.chunk(2, -1)[0] - self.mean) / self.std

    def sample(self, posterior: Float[Tensor, "*n two_latents"]) -> tuple[Float[Tensor, "*n latent"], Tensor]:
        """A standard latent for training, and its KL loss."""
        mean, log_std = posterior.chunk(2, -1)
        log_std = log_std - 4
        with torch.no_grad():
            self.mean.lerp_(mean.flatten(0, -2).mean(0), 0.02)
            self.std.lerp_(mean.flatten(0, -2).var(0).mean().sqrt(), 0.02)
        divergence = ((mean**2 + (2 * log_std).exp()) / 2 - log_std).mean()
        return (mean + log_std.exp() * torch.randn_like(mean) - self.mean) / self.std, _KL_WEIGHT * divergence


class DecodedBoxes(NamedTuple):
    """Relative to each frame's anchor."""

    offset: Float[Tensor, "b w 3"]  # in units of the square root of the anchor's width
    log_size: Float[Tensor, "b w 3"]
    axis: Float[Tensor, "b w 2"]  # cosine and sine of twice the yaw
    front: Float[Tensor, "b w 2"]  # of the yaw itself; short where the front is in doubt
    classes: Float[Tensor, "b w classes"]  # logits


class BoxAutoencoder(Variational):
    """A box is its offset, log size ratio and yaw from the anchor, and its class."""

    def __init__(self, latent: int) -> None:
        super().__init__(latent)
        self.embed = mlp(24 * 3 + 10 + len(CLASSES), 2 * _WIDTH, _WIDTH)
        self.over_time = nn.MultiheadAttention(_WIDTH, 2, batch_first=True)
        self.to_latent = nn.Linear(_WIDTH, 2 * latent)
        self.read, self.correct = nn.Linear(latent, 10 + len(CLASSES)), mlp(latent, _WIDTH, 10 + len(CLASSES))

    def _posterior(
        self, boxes: Float[Tensor, "b w 7"], category: Int[Tensor, "b w"], valid: Bool[Tensor, "b w"]
    ) -> Tensor:
        yaw = boxes[..., 6:]
        x, y, z = (boxes.new_tensor(CORNER_SIGNS) * boxes[..., None, 3:6].exp() / 2).unbind(-1)
        turned = torch.stack([yaw.cos() * x - yaw.sin() * y, yaw.sin() * x + yaw.cos() * y, z], -1)
        corners = (turned + boxes[..., None, :3]).flatten(-2)
        plain = 3 * boxes[..., :6], *angles(yaw[..., 0]), F.one_hot(category, len(CLASSES))
        tokens = self.embed(torch.cat([corners, fourier(corners, (4.0,)), *plain], -1))
        tokens = tokens + self.over_time(tokens, tokens, tokens, key_padding_mask=~valid, need_weights=False)[0]
        return self.to_latent(tokens)  # type: ignore[no-any-return]

    def encode(
        self, boxes: Float[Tensor, "b w 7"], category: Int[Tensor, "b w"], valid: Bool[Tensor, "b w"]
    ) -> Float[Tensor, "b w latent"]:
        return self.standard(self._posterior(boxes, category, valid))

    def decode(self, latent: Float[Tensor, "b w latent"]) -> DecodedBoxes:
        decoded = self.read(latent) + self.correct(latent)
        offset, log_size, axis, front, classes = decoded.split([3, 3, 2, 2, len(CLASSES)], -1)
        return DecodedBoxes(offset / 2, log_size / 4, axis, front, 4 * classes)

    def loss(self, boxes: Float[Tensor, "b w 7"], category: Int[Tensor, "b w"], valid: Bool[Tensor, "b w"]) -> Tensor:
        latent, divergence = self.sample(self._posterior(boxes, category, valid))
        decoded = self.decode(latent)
        placed = torch.cat(decoded[:2], -1) - boxes[..., :6]
        error = torch.cat([2 * placed, torch.cat(decoded[2:4], -1) - torch.cat(angles(boxes[..., 6]), -1)], -1)
        named = F.cross_entropy(decoded.classes[valid], category[valid], label_smoothing=0.005)
        return error[valid].abs().mean() + 0.2 * named + divergence


def angles(yaw_rad: Float[Tensor, "*n"]) -> tuple[Float[Tensor, "*n 2"], Float[Tensor, "*n 2"]]:
    """The axis and the front of a yaw."""
    return torch.stack([(2 * yaw_rad).cos(), (2 * yaw_rad).sin()], -1), torch.stack([yaw_rad.cos(), yaw_rad.sin()], -1)


def voxelise(points: Float[ndarray, "n 3"]) -> ndarray:
    """A Gaussian for each voxel with points of [-1, 1]^3: its opacity and its place in the voxel, as bytes."""
    place = ((points + 1) / 2 * VOXELS).clip(0, np.subtract(VOXELS, 1e-3))
    voxel, total = np.ravel_multi_index(tuple(place.astype(int).T), VOXELS), int(np.prod(VOXELS))
    count = np.bincount(voxel, minlength=total)
    within = [np.bincount(voxel, column % 1, total) / np.maximum(count, 1) for column in place.T]
    return np.asarray(255 * np.array([count > 0, *within]), np.uint8).reshape(4, *VOXELS)


class ShapeAutoencoder(Variational):
    """An object's whole surface, as a Gaussian in each voxel of its box. A token stands for a slice of its length."""

    def __init__(self, latent: int) -> None:
        super().__init__(latent)
        self.encoder = nn.Sequential(
            nn.Conv3d(4, _WIDTH, 4, 4),
            nn.SiLU(),
            nn.Conv3d(_WIDTH, 2 * _WIDTH, (3, 2, 2), padding=(1, 0, 0)),
            nn.SiLU(),
        )
        self.to_latent = nn.Linear(2 * _WIDTH, 2 * latent)
        self.from_latent = mlp(SHAPE_TOKENS * latent, 4 * _WIDTH, 16 * _WIDTH)
        self.decoder = nn.Sequential(nn.SiLU(), nn.ConvTranspose3d(_WIDTH, 4, 4, 4))

    def _posterior(self, voxels: Float[Tensor, "b 4 x y z"]) -> Tensor:
        return self.to_latent(self.encoder(voxels).flatten(2).transpose(1, 2))  # type: ignore[no-any-return]

    def encode(self, voxels: Float[Tensor, "b 4 x y z"]) -> Float[Tensor, "b tokens latent"]:
        return self.standard(self._posterior(voxels))

    def decode(self, latent: Float[Tensor, "b tokens latent"]) -> Float[Tensor, "b 4 x y z"]:
        """Logits of the opacity, and of the place within each voxel."""
        return self.decoder(self.from_latent(latent.flatten(1)).unflatten(1, (-1, 4, 2, 2)))  # type: ignore[no-any-return]

    def gaussians(self, latent: Float[Tensor, "b tokens latent"]) -> Float[Tensor, "b voxels 4"]:
        """Places in [-1, 1]^3 and opacities."""
        decoded = self.decode(latent).sigmoid().flatten(2).transpose(1, 2)
        corners = torch.cartesian_prod(*(torch.arange(count, device=latent.device) for count in VOXELS))
        return torch.cat([(corners + decoded[..., 1:]) / decoded.new_tensor(VOXELS) * 2 - 1, decoded[..., :1]], -1)

    def loss(self, voxels: Float[Tensor, "b 4 x y z"]) -> Tensor:
        latent, divergence = self.sample(self._posterior(voxels))
        decoded, taken = self.decode(latent), voxels[:, :1]
        placed = ((decoded[:, 1:].sigmoid() - voxels[:, 1:]).abs() * taken).sum() / taken.sum().clamp(min=1) / 3
        return F.binary_cross_entropy_with_logits(decoded[:, :1], taken) + placed + 10 * divergence
