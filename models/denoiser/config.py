"""The denoiser's architecture and its presets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    width: int = 128
    depth: int = 4
    heads: int = 4
    box_latent: int = 16
    shape_latent: int = 8
    joint: bool = True  # whether Gaussians are denoised, or only read as evidence
    positional_encoding: bool = True
    simulated: bool = True  # whether it learnt from simulation, and not from annotated logs
    image_encoder: str | None = None  # a hub id or folder whose frozen features are a further condition
    image_channels: int = 0  # that encoder's width


PRESETS = {
    "tiny": Architecture(width=32, depth=1, heads=2),
    "shipped": Architecture(),
    "small": Architecture(image_encoder="facebook/dinov2-small"),
    "base": Architecture(
        width=512, depth=12, heads=8, box_latent=32, shape_latent=16, image_encoder="facebook/dinov2-small"
    ),
    "paper": Architecture(
        width=1536, depth=30, heads=12, box_latent=64, shape_latent=32, image_encoder="facebook/dinov2-small"
    ),
}
