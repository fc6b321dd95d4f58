"""How far a rendering is from a photo and from measured depths."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from ..render import Rendering
from .photos import Depths

Picture = Float[Tensor, "3 height width"]
_SSIM_SHARE = 0.2
_BLOCK = 4


def ssim_of(mean_a: Tensor, mean_b: Tensor, squares: Tensor, product: Tensor) -> Tensor:
    """From local means of a, of b, of a * a + b * b, and of a * b."""
    both, each = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    return (
        (2 * both + 0.01**2) * (2 * (product - both) + 0.03**2) / ((each + 0.01**2) * (squares - each + 0.03**2))
    ).mean()


def _block_means(picture: Picture) -> Tensor:
    """Over windows of 8 x 8 pixels that overlap by half, which cost a tenth of SSIM's usual ones."""
    height = picture.shape[1] // _BLOCK
    rows = picture[:, : height * _BLOCK].unflatten(1, (height, _BLOCK)).sum(2)
    return F.avg_pool2d(rows, (2, 2 * _BLOCK), (1, _BLOCK)) / _BLOCK


def photometric(picture: Picture, photo: Picture) -> Tensor:
    """L1 and SSIM."""
    error = picture - photo
    if min(error.shape[1:]) < 2 * _BLOCK:
        return error.abs().mean()
    mean, true, squared, product = map(_block_means, (picture, photo, error * error, picture * photo))
    return (1 - _SSIM_SHARE) * error.abs().mean() + _SSIM_SHARE * (
        1 - ssim_of(mean, true, squared + 2 * product, product)
    )


def depth_error(rendering: Rendering, depths: Depths) -> Tensor:
    """The relative error of the disparity. A point far off the surface, such as one seen through glass, pulls less."""
    error = rendering.disparity.flatten()[depths.pixel] * depths.depth_m - 1
    return (0.2 * torch.log1p(error.abs() / 0.2)).sum() / max(len(error), 1)
