"""Rectified flow: a latent at noise level sigma is (1 - sigma) * clean + sigma * noise."""

import torch
from jaxtyping import Float
from torch import Tensor

from .evidence import HAS_LIDAR
from .network import Latents
from .windows import Batch

_SHIFT = 5.0


def shifted(uniform: Float[Tensor, " n"]) -> Float[Tensor, " n"]:
    """Moves evenly spread levels towards pure noise, where the evidence has to do the work."""
    return _SHIFT * uniform / (1 + (_SHIFT - 1) * uniform)


def sampling_levels(steps: int) -> list[float]:
    return shifted(torch.arange(steps, 0, -1) / steps).tolist()


def training_levels(count: int, progress: float, curriculum: bool) -> Float[Tensor, " count"]:
    """Noise levels when a share `progress` of the training is done."""
    sigma = shifted(torch.rand(count))
    if not curriculum:
        return sigma
    if progress < 0.1:
        return 0.8 * sigma
    # The last band reaches past 1 and is cut there, because sampling starts from exactly pure noise.
    low, high = (0.65, 0.9) if progress < 0.2 else (0.7, 1.4)
    return torch.where(torch.rand(count) < 0.5, sigma, (low + (high - low) * torch.rand(count)).clamp(max=1))


def pure_without_lidar(batch: Batch, sigma: Float[Tensor, " b"]) -> Float[Tensor, " b"]:
    """Windows that lack LiDAR in a frame start from pure noise at every step.

    At a lower level the network takes the estimate so far for evidence, and claims a range that nothing has measured.
    """
    return torch.where((batch.valid & (batch.rows[..., HAS_LIDAR] == 0)).any(1), 1.0, sigma)


def add_noise(clean: Latents, sigma: Float[Tensor, " b"], generator: torch.Generator | None = None) -> Latents:
    """Noise is drawn on the CPU, where the generator is."""
    return Latents(
        *(x.lerp(torch.randn(x.shape, generator=generator).to(x.device), sigma[:, None, None]) for x in clean)
    )
