"""What both back ends take and give."""

from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor

from ..scene import Gaussians
from .cpu import Rasterize
from .projection import NEAR_M, Lens

FARTHEST_M = 1e4


class Cloud(NamedTuple):
    """Gaussians as tensors, with the plain values of `scene.Gaussians`. Quaternions may have any length."""

    mean_m: Float[Tensor, "n 3"]
    scale_m: Float[Tensor, "n 3"]
    rotation_wxyz: Float[Tensor, "n 4"]
    opacity: Float[Tensor, " n"]
    rgb: Float[Tensor, "n 3"]

    @classmethod
    def of(cls, gaussians: Gaussians, device: torch.device | str = "cpu") -> Self:
        return cls(
            *(torch.tensor(column, dtype=torch.float32, device=device) for column in gaussians.columns().values())
        )


class Camera(NamedTuple):
    """A pinhole camera with OpenCV's axes. The first pixel's centre is at (0.5, 0.5)."""

    camera_from_scene: Float[Tensor, "4 4"]
    intrinsics: Float[ndarray, "3 3"]
    width: int
    height: int
    blur_px2: float = 0.3  # added to the variance of each Gaussian on the screen

    @property
    def lens(self) -> Lens:
        (fx, _, cx), (_, fy, cy), _ = self.intrinsics.astype(float).tolist()
        return fx, fy, cx, cy, self.width, self.height


class Rendering(NamedTuple):
    colour: Float[Tensor, "3 height width"]  # over black
    disparity: Float[Tensor, "height width"]  # inverse depth, blended like a colour
    alpha: Float[Tensor, "height width"]
    # The backward pass fills this: how hard the pixels pull at each Gaussian's place in the image, signs aside.
    pull: Float[Tensor, " n"]

    @property
    def depth_m(self) -> Float[Tensor, "height width"]:
        """A harmonic mean, which a little sky seen through a surface hardly moves."""
        return (self.alpha + 1e-6) / (self.disparity + 1e-6 / FARTHEST_M)


def _by_gsplat(cloud: Cloud, channels: Float[Tensor, "n 4"], camera: Camera, pull: Tensor) -> Float[Tensor, "5 h w"]:
    from gsplat import rasterization  # compiles its kernels when first used

    mean, scale, rotation, opacity, _ = cloud
    views = camera.camera_from_scene[None], mean.new_tensor(camera.intrinsics)[None], camera.width, camera.height
    image, alpha, meta = rasterization(
        mean,
        rotation,
        scale,
        opacity,
        channels,
        *views,
        near_plane=NEAR_M,
        eps2d=camera.blur_px2,
        packed=False,
        absgrad=True,
    )

    def note_pull(_: Tensor) -> None:
        pull.copy_(meta["means2d"].absgrad[0].sum(1))

    if meta["means2d"].requires_grad:
        meta["means2d"].register_hook(note_pull)
    return torch.cat([image[0], alpha[0]], 2).permute(2, 0, 1)


def render(cloud: Cloud, camera: Camera) -> Rendering:
    """Gradients reach all of the cloud, and the camera's pose."""
    mean, scale, rotation, opacity, rgb = cloud
    view, pull = camera.camera_from_scene, torch.zeros_like(opacity)
    channels = torch.cat([rgb, (mean @ view[2, :3] + view[2, 3]).clamp(min=NEAR_M).reciprocal()[:, None]], 1)
    if mean.is_cuda and len(mean):
        image = _by_gsplat(cloud, channels, camera, pull)
    else:
        tensors = (tensor.cpu() for tensor in (mean, rotation, scale, opacity, channels, view))
        image = Rasterize.apply(camera.lens, float(camera.blur_px2), pull, *tensors).to(mean.device)
    colour, disparity, alpha = image.split([3, 1, 1])
    return Rendering(colour, disparity[0], alpha[0], pull)
