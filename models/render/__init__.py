"""Differentiable rendering of Gaussians: by gsplat for tensors on a CUDA device, and by our rasterizer on the CPU."""

from .devices import rendering_device
from .interface import Camera, Cloud, Rendering, render

__all__ = ["Camera", "Cloud", "Rendering", "render", "rendering_device"]
