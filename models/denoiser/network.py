"""The denoising network: from noisy latents and evidence to clean boxes and Gaussians, for a window of one slot."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from ..precision import fast_dtype
from ..taxonomy import ATTRIBUTES
from . import crops
from .autoencoders import SHAPE_TOKENS, BoxAutoencoder, DecodedBoxes, ShapeAutoencoder, angles, fourier, mlp
from .config import Architecture
from .evidence import ROW_FEATURES
from .transformer import Transformer
from .windows import Batch

_BOX, _SEEDED, _GATHERED, _SHAPE, _IMAGE = range(5)
_TILES = 3  # tokens along each side of the gathered raster
_POINT_WIDTH = 48
IMAGE_PLACES = 16


class Latents(NamedTuple):
    boxes: Float[Tensor, "b w latent"]
    shape: Float[Tensor, "b tokens latent"]


class Prediction(NamedTuple):
    """Vectors are in each frame's anchor axes."""

    clean: Latents
    boxes: DecodedBoxes
    offset_m: Float[Tensor, "b w 3"]  # the decoded offset, corrected by the offset token and the Gaussians' votes
    exists: Float[Tensor, "b w"]  # logit
    within_reach: Float[Tensor, "b w"]  # logit that, if it exists, the centre is within a metre
    log_std: Float[Tensor, "b w 5"]  # of x, y and z in metres, of the log size, and of the yaw
    velocity_mps: Float[Tensor, "b w 2"]  # a correction to the anchor's
    attributes: Float[Tensor, "b w attributes"]  # logits
    opacity: Float[Tensor, "b p patch"]  # logit that a seeded Gaussian is part of the object
    votes_m: Float[Tensor, "b p patch 3"]  # where each puts the box's centre


def per_patch(values: Float[Tensor, "b w d"], batch: Batch) -> Float[Tensor, "b p d"]:
    return values.gather(1, batch.patch_frame[..., None].expand(-1, -1, values.shape[-1]))


def _place(local_m: Float[Tensor, "*n 3"], pose: Float[Tensor, "*n 5"]) -> Float[Tensor, "*n 4"]:
    """From an anchor's frame to the window's space and time."""
    (x, y, z), cos, sin = local_m.unbind(-1), pose[..., 3].cos(), pose[..., 3].sin()
    x, y = pose[..., 0] + cos * x - sin * y, pose[..., 1] + sin * x + cos * y
    return torch.stack([x, y, pose[..., 2] + z, pose[..., 4].expand_as(x)], -1)


def _voted(
    batch: Batch, offset_m: Tensor, opacity: Tensor, votes_m: Tensor, pull: Float[Tensor, "b w 3"]
) -> Float[Tensor, "b w 3"]:
    """Each offset, drawn by `pull` towards the object's own Gaussians in its frame, and halfway to their votes."""
    weight = (opacity.sigmoid() * batch.patch_valid[..., None])[..., None]
    of_frame = batch.patch_frame[:, None] == torch.arange(offset_m.shape[1], device=offset_m.device)[:, None]
    weighted = weight * torch.cat([batch.patches[..., :3], votes_m, torch.ones_like(weight)], -1)
    sums = of_frame.float() @ weighted.sum(2)
    middle, voted, seen = torch.split(sums / (sums[..., 6:] + 0.5), [3, 3, 1], -1)
    return offset_m + pull * (middle - seen * offset_m.detach()) + 0.5 * (voted - seen * offset_m.detach())


class Network(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture, width = architecture, architecture.width
        self.box_autoencoder = BoxAutoencoder(architecture.box_latent)
        self.shape_autoencoder = ShapeAutoencoder(architecture.shape_latent)
        self.position, self.modality = mlp(4 + 24 + 8 + 6, 64, width), nn.Parameter(0.1 * torch.randn(5, width))
        self.point_in, self.point_out = nn.Linear(crops.POINT_FEATURES + 7, _POINT_WIDTH), nn.Linear(_POINT_WIDTH, 64)
        self.patch = nn.Linear(64, width)
        self.frame_of_patch = nn.Linear(width, width)
        self.patches_of_frame = nn.Linear(64, width)
        self.row = mlp(ROW_FEATURES + 7, 2 * width, width)
        self.box_in = nn.Linear(architecture.box_latent, width, bias=False)
        tile = (crops.RASTER // _TILES) ** 2 * crops.RASTER_CHANNELS
        self.tile = mlp(tile, width, width)
        self.tile_tokens = nn.Parameter(0.1 * torch.randn(_TILES**2, width))
        # Confidence, offset, velocity and attribute each have a token, apart from the box's latent.
        self.aux_tokens = nn.Parameter(0.1 * torch.randn(4, width))
        self.aux_heads = nn.ModuleList(mlp(width, min(width, 96), outputs) for outputs in (7, 6, 2, len(ATTRIBUTES)))
        self.box_out = nn.Linear(width, architecture.box_latent)
        self.transformer = Transformer(width, architecture.depth, architecture.heads, architecture.image_channels > 0)
        if architecture.joint:
            self.shape_tokens = nn.Parameter(0.1 * torch.randn(SHAPE_TOKENS, width))
            self.shape_in = nn.Linear(architecture.shape_latent, width)
            self.shape_out = nn.Linear(width, architecture.shape_latent)
            self.point_context, self.point_head = nn.Linear(width, _POINT_WIDTH), nn.Linear(_POINT_WIDTH, 4)
        if architecture.image_channels:
            self.image_in = nn.Linear(architecture.image_channels, width)
            self.image_places = nn.Parameter(0.1 * torch.randn(IMAGE_PLACES, width))
        for layer in (self.box_in, self.box_out, *(head[-1] for head in self.aux_heads)):  # type: ignore[index]
            layer.weight.data *= 0.1

    def _encoding(
        self, modality: int, where: Float[Tensor, "b n 4"], frame: Float[Tensor, "b n"]
    ) -> Float[Tensor, "b n width"]:
        """The unified positional encoding: one function of metric place and time for every kind of token."""
        if not self.architecture.positional_encoding:
            return self.modality[modality].expand(*frame.shape, -1)
        space, time = fourier(where[..., :3], (40.0, 12.0, 4.0, 1.5)), fourier(where[..., 3:], (30.0, 8.0, 2.3, 0.7))
        features = torch.cat([where.asinh() / 2, space, time, fourier(frame[..., None], (18.0, 6.0, 3.3))], -1)
        return self.position(features) + self.modality[modality]  # type: ignore[no-any-return]

    def _gaussian_tokens(self, batch: Batch, noisy: Latents, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens of seeded, gathered and complete Gaussians; each seeded point's features; and each patch's."""
        size, place = per_patch(batch.size_m, batch)[:, :, None], batch.patches[..., :3]
        scaled, middle = 2 * place / size, place.mean(2)
        depth = (size / 2 - place.abs()) * 3
        features = scaled, depth.tanh(), depth.amin(-1, keepdim=True).tanh(), place / 2, batch.patches[..., 3:]
        points = self.point_in(torch.cat(features, -1))
        patches = self.point_out(F.relu(points)).max(2).values
        encoding = self._encoding(_SEEDED, _place(middle, per_patch(batch.pose, batch)), batch.patch_frame.float())
        tokens = [self.patch(patches) + per_patch(self.frame_of_patch(frames), batch) + encoding]
        side, timeless = crops.RASTER // _TILES, batch.pose.new_full((len(frames), _TILES**2), -4.0)
        tiles = batch.raster.unflatten(2, (_TILES, side)).unflatten(1, (_TILES, side)).transpose(2, 3)
        tiles = tiles.flatten(3).flatten(1, 2)
        steps = torch.linspace(-0.6, 0.6, _TILES, device=tiles.device)
        where = F.pad(torch.cartesian_prod(steps, steps), (0, 2)) * batch.size_m[:, :1, :1]
        tokens.append(self.tile(tiles) + self.tile_tokens + self._encoding(_GATHERED, where, timeless))
        if self.architecture.joint:
            steps = torch.linspace(-0.375, 0.375, SHAPE_TOKENS, device=tiles.device)
            where = F.pad(steps[:, None], (0, 3)) * batch.size_m[:, :1, :1]
            encoding = self._encoding(_SHAPE, where, timeless[:, :SHAPE_TOKENS])
            tokens.append(self.shape_in(noisy.shape) + self.shape_tokens + encoding)
        return torch.cat(tokens, 1), points, patches

    def _transform(self, batch: Batch, noisy: Latents, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (b, w), pose = batch.valid.shape, batch.pose
        index = torch.arange(w, device=pose.device)
        frames = self.row(torch.cat([batch.rows, pose[..., [0, 1, 4]].asinh() / 2, *angles(pose[..., 3])], -1))
        gaussians, points, patches = self._gaussian_tokens(batch, noisy, frames)
        of_frame = ((batch.patch_frame[:, None] == index[:, None]) & batch.patch_valid[:, None]).to(patches.dtype)
        pooled = of_frame @ patches / of_frame.sum(2, keepdim=True).clamp(min=1)
        where = self._encoding(_BOX, pose[..., [0, 1, 2, 4]], index.float().expand(b, -1))
        boxes = frames + self.patches_of_frame(pooled) + self.box_in(noisy.boxes) + where
        boxes = torch.cat([boxes, self.aux_tokens.expand(b, -1, -1)], 1)
        always = batch.valid.new_ones(b, gaussians.shape[1] - patches.shape[1])
        valid = torch.cat([batch.patch_valid, always, batch.valid, always[:, :4]], 1)
        image, image_valid = boxes[:, :0], batch.valid.repeat_interleave(IMAGE_PLACES, 1)
        if self.architecture.image_channels:
            image = self.image_in(batch.image) + self.image_places + where[:, :, None] + self.modality[_IMAGE]
            image = image.flatten(1, 2)
        return (*self.transformer(gaussians, boxes, valid, sigma, image, image_valid), points)  # type: ignore[return-value]

    def forward(self, batch: Batch, noisy: Latents, sigma: Float[Tensor, " b"]) -> Prediction:
        device, w, p = sigma.device, batch.valid.shape[1], batch.patch_valid.shape[1]
        dtype = fast_dtype(device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            gaussians, boxes, points = self._transform(batch, noisy, sigma)
            heads = [head(boxes[:, :w] + boxes[:, [w + k]]).float() for k, head in enumerate(self.aux_heads)]
            clean = Latents(self.box_out(boxes[:, :w]).float(), noisy.shape)
            judged = batch.patches.new_zeros(*points.shape[:3], 4)
            if self.architecture.joint:
                clean = clean._replace(shape=self.shape_out(gaussians[:, -SHAPE_TOKENS:]).float())
                judged = self.point_head(F.relu(points + self.point_context(gaussians[:, :p])[:, :, None])).float()
        (confidence, offset, velocity, attributes), decoded = heads, self.box_autoencoder.decode(clean.boxes)
        unit = batch.size_m[..., 1:2].sqrt()
        offset_m, opacity = (decoded.offset + 0.3 * offset[..., :3]) * unit, 2 * judged[..., 0]
        # A Gaussian's denoised place in its object says where the object's centre is.
        aside_m = judged[..., 1:] * 0.5 * per_patch(unit, batch)[:, :, None]
        votes_m = per_patch(offset_m.detach(), batch)[:, :, None] + aside_m
        if self.architecture.joint:
            offset_m = _voted(batch, offset_m, opacity, votes_m, offset[..., 3:])
        log_std = (confidence[..., 2:] - 1.5).clamp(-4.5, 2)
        return Prediction(
            clean,
            decoded,
            offset_m,
            2 * confidence[..., 0],
            2 * confidence[..., 1],
            log_std,
            velocity,
            2 * attributes,
            opacity,
            votes_m,
        )
