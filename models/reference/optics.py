"""Between the ego frame and the cameras' feature maps."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional as F

from .config import STRIDE

NEAR_M = 0.3


def turned(vectors: Float[Tensor, "*n 2"], yaw_rad: Float[Tensor, "*n"]) -> Float[Tensor, "*n 2"]:
    (x, y), cos, sin = vectors.unbind(-1), yaw_rad.cos(), yaw_rad.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y], -1)


def bearing(places: Float[Tensor, "*n d"]) -> Float[Tensor, "*n"]:
    return torch.atan2(places[..., 1], places[..., 0])


def rotated(matrices: Float[Tensor, "*n 3 3"], vectors: Float[Tensor, "*n 3"]) -> Float[Tensor, "*n 3"]:
    """Not a matrix product, which a GPU may round to ten bits."""
    return (matrices * vectors[..., None, :]).sum(-1)


def focal_and_centre(intrinsics: Float[Tensor, "*n 3 3"]) -> tuple[Float[Tensor, "*n 2"], Float[Tensor, "*n 2"]]:
    return intrinsics.diagonal(0, -2, -1)[..., :2], intrinsics[..., :2, 2]


def project(
    points: Float[Tensor, "b n 3"], intrinsics: Float[Tensor, "b c 3 3"], ego_from_camera: Float[Tensor, "b c 4 4"]
) -> tuple[Float[Tensor, "b c n 2"], Float[Tensor, "b c n"]]:
    """Pixels and depths. Pixels mean nothing where the depth is under NEAR_M."""
    poses = ego_from_camera[:, :, None]
    local = rotated(poses[..., :3, :3].mT, points[:, None] - poses[..., :3, 3])
    focal, centre = focal_and_centre(intrinsics[:, :, None])
    return local[..., :2] / local[..., 2:].clamp(min=NEAR_M) * focal + centre, local[..., 2]


def rays(
    pixels: Float[Tensor, "*n 2"], intrinsics: Float[Tensor, "*n 3 3"], ego_from_camera: Float[Tensor, "*n 4 4"]
) -> Float[Tensor, "*n 3"]:
    """In ego axes, as long as one metre of depth."""
    focal, centre = focal_and_centre(intrinsics)
    return rotated(ego_from_camera[..., :3, :3], F.pad((pixels - centre) / focal, (0, 1), value=1.0))


def cell_centres(rows: int, columns: int, device: torch.device) -> Float[Tensor, "rows columns 2"]:
    """In pixels."""
    axes = torch.arange(columns, device=device), torch.arange(rows, device=device)
    return (torch.stack(torch.meshgrid(*axes, indexing="xy"), -1) + 0.5) * STRIDE


def sample_at(
    maps: Float[Tensor, "b c rows columns d"],
    seen: Bool[Tensor, "b c rows columns"],
    pixels: Float[Tensor, "b c n 2"],
    depth: Float[Tensor, "b c n"],
) -> tuple[Float[Tensor, "b c n d"], Bool[Tensor, "b c n"]]:
    """The maps' values, which are zero for a point that is not shown, and whether it is."""
    b, c, rows, columns, width = maps.shape
    u, v = (pixels / STRIDE).unbind(-1)
    shown = (depth > NEAR_M) & (u >= 0) & (u < columns) & (v >= 0) & (v < rows)
    shown &= seen.flatten(2).gather(2, (v.long() * columns + u.long()) * shown)
    inside = torch.stack([u.clamp(0.5, columns - 0.5) / columns, v.clamp(0.5, rows - 0.5) / rows], -1)
    grid = torch.where(shown[..., None], 2 * inside - 1, -3.0).flatten(0, 1)[:, None]
    values = F.grid_sample(maps.flatten(0, 1).permute(0, 3, 1, 2), grid, align_corners=False)
    return values.reshape(b, c, width, -1).mT, shown


def picked(table: Tensor, rows: Tensor) -> Tensor:
    """For each frame, the chosen rows of its table. The last axis of `rows` replaces that axis of the table."""
    index = rows.reshape(*rows.shape, *[1] * (table.ndim - rows.ndim))
    return table.gather(rows.ndim - 1, index.expand(*rows.shape, *table.shape[rows.ndim :]))
