"""Changes that every training frame gets, whatever its viewpoint: a mirror, a slight zoom, colour and a veil."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional as F

from .batch import Batch

DICE = 12  # uniform numbers from -1 to 1 that one frame's change takes
_ZOOM, _SHIFT_PX = 0.06, 4
_GAIN, _TINT, _SATURATION, _OFFSET = 0.25, 0.1, 0.4, 20.0
_VEILED, _VEIL_BELOW, _VEIL_ABOVE, _VEIL_EDGE = 0.4, 0.4, 0.2, 0.04  # a share of the frames, and shares of their height


def _signs(sign: Float[Tensor, " b"], *axes: int, size: int) -> Float[Tensor, "b size"]:
    """Ones, with the sign on those axes."""
    return torch.stack([sign if axis in axes else torch.ones_like(sign) for axis in range(size)], 1)


def _mirrored(batch: Batch, sign: Float[Tensor, " b"]) -> Batch:
    """All but the images, reflected from left to right where the sign is negative."""
    ego, camera = _signs(sign, 1, size=4), _signs(sign, 0, size=4)
    return batch._replace(
        ego_from_camera=batch.ego_from_camera * (ego[:, :, None] * camera[:, None])[:, None],
        world_from_ego=batch.world_from_ego * ego[:, :, None] * ego[:, None],
        points=batch.points * ego[:, None, :3],
        boxes=batch.boxes * _signs(sign, 1, 6, size=7)[:, None],
        velocity=batch.velocity * ego[:, None, :2],
        future=batch.future * _signs(sign, 1, 2, size=3)[:, None, None],
        ego_future=batch.ego_future * ego[:, None, :2],
    )


def _warped(maps: Float[Tensor, "b k height width"], scale: Tensor, shift: Tensor, mode: str) -> Tensor:
    """The place p, from -1 to 1 across the map, moves to `scale * p + shift`."""
    height, width = maps.shape[2:]
    x, y = (
        ((2 * torch.arange(size, device=maps.device) + 1) / size - 1 - shift[:, axis, None]) / scale[:, axis, None]
        for axis, size in enumerate((width, height))
    )
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1)
    return F.grid_sample(maps, grid, mode, "border", align_corners=False)


def _veil(rows: int, dice: Float[Tensor, "b 2"]) -> Float[Tensor, "b 1 rows 1"]:
    """A band at the bottom or the top. Novel views have such bands where no camera looked, and a real camera has none:
    the network must not learn to tell a camera's pitch by them."""
    down = (torch.arange(rows, device=dice.device) + 0.5) / rows
    reach = dice[:, 1:] * (dice[:, :1] < 2 * _VEILED - 1)
    inside = torch.where(reach > 0, down - 1 + reach * _VEIL_BELOW, -reach * _VEIL_ABOVE - down)
    return (inside / _VEIL_EDGE).clamp(0, 1)[:, None, :, None]


def augment(batch: Batch, mirrored: Bool[Tensor, " b"], dice: Float[Tensor, "b dice"]) -> Batch:
    """The images become floats. Half of the frames move by whole pixels alone, and so stay as sharp as they were."""
    height, width = batch.images.shape[3:]
    sign, zoom = 1 - 2 * mirrored.float(), (_ZOOM * dice[:, 0] * (dice[:, 1] > 0)).exp()
    scale, shift_px = torch.stack([sign * zoom, zoom], 1), (_SHIFT_PX * dice[:, 2:4]).round()
    half_px = torch.stack([torch.full_like(sign, width / 2), torch.full_like(sign, height / 2)], 1)
    shift, intrinsics = shift_px / half_px, batch.intrinsics.clone()
    intrinsics[..., :2, :2] *= zoom[:, None, None, None]
    intrinsics[..., :2, 2] = (intrinsics[..., :2, 2] - half_px[:, None]) * scale[:, None] + (half_px + shift_px)[
        :, None
    ]
    images = _warped(batch.images.flatten(1, 2).float(), scale, shift, "bilinear").view(batch.images.shape)
    veil = _veil(height, dice[:, 10:])[:, None]
    images = images.lerp_(images[..., 2::8, ::8].mean((3, 4), keepdim=True), veil)
    colour = dice[:, None, 4:10, None, None]
    gain = (_GAIN * colour[:, :, :1] + _TINT * colour[:, :, 1:4]).exp()
    images = torch.lerp(images, images.mean(2, keepdim=True), _SATURATION * colour[:, :, 4:5])
    images = torch.addcmul(_OFFSET * colour[:, :, 5:], images, gain).clamp_(0, 255)
    seen = _warped(batch.seen.float(), scale, shift, "nearest") > 0.5
    seen &= _veil(seen.shape[2], dice[:, 10:]) < 0.5
    return _mirrored(batch, sign)._replace(images=images, intrinsics=intrinsics, seen=seen)
