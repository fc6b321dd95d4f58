"""One diffusion transformer that denoises a scene's boxes and Gaussians together."""

from .checkpoint import weights_id
from .sampling import Denoiser

__all__ = ["Denoiser", "weights_id"]
