"""Gaussians as SPZ, Niantic's gzipped format, in its version 2."""

import struct
import zlib
from io import BytesIO

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from ...models.scene import Gaussians
from .splats import SH_DC

_MAGIC, _VERSION, _MOST_FRACTION_BITS = 0x5053474E, 2, 10
_PLACE_SHARE = 0.16  # of a Gaussian's middle scale: a step that does not show
# Steps, in the format's own units. Fewer distinct bytes are what gzip makes use of.
_COLOUR, _SCALE, _ROTATION = 5, 3, 8
_OPACITIES = 40  # levels, finer among the faint
_FAINT = 0.2  # below this opacity, the other steps are twice as large


def _bytes(values: ndarray, step: ndarray | int, zero: int = 0) -> bytes:
    return np.asarray((np.round((values - zero) / step) * step + zero).clip(0, 255), np.uint8).tobytes()


def _places(mean_m: Float[ndarray, "n 3"], step_m: Float[ndarray, "n 3"], bits: int) -> bytes:
    step = 2 ** np.floor(np.log2(np.maximum(step_m * 2**bits, 1)))
    whole = (np.round(mean_m * 2.0**bits / step) * step).astype("<i4", order="C")
    return bytes(whole.view(np.uint8).reshape(-1, 4)[:, :3].tobytes())


def _least_turned(gaussians: Gaussians) -> tuple[Float[ndarray, "n 3"], Float[ndarray, "n 3"]]:
    """Scales, and x, y, z of the quaternion, under that naming of each Gaussian's axes which turns it least."""
    cube, rotation = Rotation.create_group("O"), Rotation.from_quat(gaussians.rotation_wxyz, scalar_first=True)
    best = cube[np.abs(rotation.as_quat() @ cube.as_quat().T).argmax(1)]
    return np.abs(best.apply(gaussians.scale_m.astype(float))), (rotation * best.inv()).as_quat(canonical=True)[:, :3]


def encode_spz(gaussians: Gaussians) -> bytes:
    """In the axes of the PLY. Neighbours are put side by side, and each value is rounded as far as does not show."""
    near = gaussians[KDTree(gaussians.mean_m, 2).indices]
    bits = min(int(22 - np.log2(np.abs(near.mean_m).max() + 1)), _MOST_FRACTION_BITS)
    scale_m, axis = _least_turned(near)
    coarse = np.where(near.opacity[:, None] < _FAINT, 2, 1)
    sections = [
        struct.pack("<IIIBBBB", _MAGIC, _VERSION, len(near), 0, bits, 0, 0),
        _places(near.mean_m, _PLACE_SHARE * coarse * np.median(near.scale_m, 1, keepdims=True), bits),
        _bytes((np.round(near.opacity**0.5 * _OPACITIES) / _OPACITIES) ** 2 * 255, 1),
        _bytes((near.rgb - 0.5) / SH_DC * 0.15 * 255 + 127.5, _COLOUR * coarse),
        _bytes((np.log(scale_m) + 10) * 16, _SCALE * coarse),
        _bytes(axis * 127.5 + 127.5, _ROTATION * coarse, 128),
    ]
    out, packer = BytesIO(), zlib.compressobj(9, wbits=31, strategy=zlib.Z_FILTERED)
    for section in sections:  # a block of its own gives each section its own code
        out.write(packer.compress(section) + packer.flush(zlib.Z_BLOCK))
    return out.getvalue() + packer.flush()
