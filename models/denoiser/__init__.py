"""One diffusion transformer that denoises a scene's boxes and Gaussians together."""

from .sampling import Denoiser

__all__ = ["Denoiser"]
