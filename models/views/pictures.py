"""A picture at another size, or as bytes."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, UInt8
from numpy import ndarray

if TYPE_CHECKING:
    from torch import Tensor

Size = tuple[int, int]  # width and height


def size_with(pixels: float, size: Size, may_grow: bool = False) -> Size:
    """The size of the same shape that has about so many pixels."""
    zoom = (pixels / (size[0] * size[1])) ** 0.5
    zoom = zoom if may_grow else min(zoom, 1)
    return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)


def size_across(width: int, size: Size) -> Size:
    """The size of the same shape that has this width."""
    return width, max(round(size[1] * width / size[0]), 1)


def resized_intrinsics(intrinsics: Float[ndarray, "*n 3 3"], size: Size, to: Size) -> Float[ndarray, "*n 3 3"]:
    return np.asarray(intrinsics * [[to[0] / size[0]], [to[1] / size[1]], [1]])


def pixels_of(picture: "Float[Tensor, 'channels height width']") -> UInt8[ndarray, "height width channels"]:
    """From values between 0 and 1."""
    return (picture * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
