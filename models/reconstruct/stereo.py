"""What neighbouring photos of one camera tell: which pixels show the vehicle itself, and depths beyond the LiDAR's."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.ndimage import binary_opening, median_filter
from torch import Tensor
from torch.nn import functional as F

from ..render import Rendering
from .assets import View
from .photos import Photo

_BASELINE_M = 1.5
_LEAST_PAIRS, _LEAST_OUTLINE = 4, 0.04
_PLANES, _NEAREST_M = 48, 4.0
_USUAL_DEPTH_M, _SKY_FROM_M, _LOW_RISE, _SKY_BLUE = 40.0, 100.0, 0.2, 0.7
_EYE_RISE = 0.02
_MOST_COST = 0.12  # of a pixel that another view sees differently, or not at all


def rays_of(view: View, device: torch.device) -> Float[Tensor, "height width 3"]:
    """Through each pixel's centre in the scene's axes, as long as one metre of depth."""
    v, u = np.mgrid[: view.height, : view.width] + 0.5
    rays = np.stack([u, v, np.ones_like(u)], -1) @ (view.scene_from_camera[:3, :3] @ np.linalg.inv(view.intrinsics)).T
    return torch.tensor(rays, dtype=torch.float32, device=device)


def _seen_from(
    other: Photo, view: View, disparity: Float[Tensor, "n height width"]
) -> tuple[Float[Tensor, "n 3 height width"], Bool[Tensor, "n height width"]]:
    """What `other` shows at the place of each of the view's pixels, and whether that place is in it."""
    rays, pose = rays_of(view, disparity.device), np.linalg.inv(other.view.scene_from_camera)
    to_grid = np.array([[2, 0, -1], [0, 2, -1], [0, 0, 1]]) @ other.view.resized(1, 1).intrinsics @ pose[:3]
    at_infinity = rays @ rays.new_tensor(to_grid[:, :3].T)
    parallax = rays.new_tensor(to_grid @ view.scene_from_camera[:, 3])
    x, y, z = (torch.addcmul(at_infinity[..., k], disparity, parallax[k]) for k in range(3))
    x, y = x / z.clamp(min=1e-3), y / z.clamp(min=1e-3)
    source = F.interpolate(other.colour[None], (view.height, view.width), mode="area")
    seen = F.grid_sample(
        source, torch.stack([x, y], -1).flatten(0, 1)[None], align_corners=False, padding_mode="border"
    )
    return seen[0].unflatten(1, x.shape[:2]).transpose(0, 1), (x.abs() < 1) & (y.abs() < 1)


def neighbours(photos: Sequence[Photo], index: int) -> list[Photo]:
    """Of one camera's photos, the last before this one and the first after it that were taken some way off."""
    places = np.array([photo.view.scene_from_camera[:3, 3] for photo in photos])
    far = np.flatnonzero(np.linalg.norm(places - places[index], axis=1) > _BASELINE_M)
    return [photos[i] for i in (*far[far < index][-1:], *far[far > index][:1])]


def find_ego(photos: Sequence[Photo], heights_m: Sequence[float]) -> Float[Tensor, "4 height width"] | None:
    """The vehicle's body in one camera, as RGBA: it stays put in the image, where the ground would slide by.

    `heights_m` is the camera's height over the ground in each photo.
    """
    moving, surprises = [], []
    for index in range(0, len(photos), len(photos) // 24 + 1):
        photo, view = photos[index], photos[index].view
        others, pose = neighbours(photos, index), view.scene_from_camera
        behind = [(other.view.scene_from_camera - pose)[:3, 3] @ pose[:3, 2] for other in others]
        if behind and min(behind) < 0:
            to_ground = (-rays_of(view, photo.pixels.device)[..., 2] / heights_m[index]).clamp(min=0)
            seen, inside = _seen_from(others[int(np.argmin(behind))], view, to_ground[None])
            surprises.append((seen[0] - photo.colour).abs().mean(0) * inside[0] * (to_ground > 0))
            moving.append(photo.colour)
    if len(moving) < _LEAST_PAIRS:
        return None
    usual = torch.stack(moving).median(0).values
    change = (torch.stack(moving) - usual).abs().mean(1).median(0).values
    is_body = torch.stack(surprises).kthvalue(len(moving) // 4 + 1, 0).values > change + 0.04
    # In each column the body reaches up from the bottom edge, as far as most pixels are of it.
    tall = F.pad(is_body.flip(0).float() - 0.5, (0, 0, 1, 0)).cumsum(0).argmax(0).cpu().numpy()
    tall, grey = median_filter(tall, len(tall) // 8 + 1, mode="nearest"), usual.mean(0).flip(0).cpu().numpy()
    # It has an outline, which a lens's dark corners have not.
    under, over = (grey[(tall + step).clip(0, len(grey) - 1), np.arange(len(tall))] for step in (-3, 3))
    outlined = median_filter(np.abs(under - over), len(tall) // 8 + 1, mode="nearest") > _LEAST_OUTLINE
    # And it is broad or comes in from a side, which a lane line that the vehicle follows does not.
    is_broad = binary_opening(tall * outlined > 0, np.ones(len(tall) // 4 + 1), border_value=1)
    kept = torch.from_numpy(tall * outlined * is_broad).to(usual.device)
    alpha = (kept - torch.arange(len(change), 0, -1, device=usual.device)[:, None] + 1.0).clamp(0, 1)
    return torch.cat([usual * alpha, alpha[None]]) if alpha.any() else None


def sweep(
    photo: Photo,
    others: Sequence[Photo],
    view: View,
    guess: Float[Tensor, "height width"],
    solid: Bool[Tensor, "height width"] | None = None,
) -> Float[Tensor, "height width"]:
    """The disparity at which the others agree best with each pixel.

    Ties go to infinity, then to `guess`; in pixels that are likely to be `solid`, to `guess` first.
    """
    planes = torch.linspace(0, 1, _PLANES, device=guess.device) ** 1.5 / _NEAREST_M
    disparity = torch.cat([planes[:, None, None].expand(-1, *guess.shape), guess[None]])
    own, costs = F.interpolate(photo.colour[None], guess.shape, mode="area"), []
    for other in others:
        seen, inside = _seen_from(other, view, disparity)
        costs.append(torch.where(inside, (seen - own).abs().mean(1).clamp(max=_MOST_COST), _MOST_COST / 2))
    each = torch.stack(costs or [torch.zeros_like(disparity)]).contiguous(memory_format=torch.channels_last)
    each = F.avg_pool2d(each, 5, 1, 2, count_include_pad=False)
    cost = each.mean(0)
    cost[0] = each[:, 0].amin(0)  # a building may hide the sky from one of the others
    cost[1:-1] += 0.015
    cost[-1] += 0.004
    if solid is not None:
        cost[0] = torch.where(solid, each[:, 0].mean(0) + 0.015, cost[0])
        # What stands far before its surroundings would have given points.
        cost[1:-1] += disparity[1:-1] > 1.7 * guess
    return disparity.gather(0, cost.argmin(0, keepdim=True))[0]


def _rise(view: View, device: torch.device) -> Float[Tensor, "height width"]:
    rays = rays_of(view, device)
    return rays[..., 2] / rays[..., :2].norm(dim=2)  # type: ignore[no-any-return]


def too_open(view: View, drawn: Rendering) -> Bool[Tensor, "height width"]:
    """Pixels at eye level that see very far. Fences and barriers along the road give no parallax, and so no points."""
    return (_rise(view, drawn.alpha.device) < _EYE_RISE) & (drawn.depth_m > 1.5 * _USUAL_DEPTH_M)


def likely_surfaces(
    photo: Photo, view: View, drawn: Rendering
) -> tuple[Float[Tensor, "height width"], Bool[Tensor, "height width"]]:
    """Without LiDAR a hole may be a blank wall: the disparity of what stands around it, and whether it is no sky."""
    if photo.dense:
        return photo.dense.disparity, photo.dense.disparity > 1 / _SKY_FROM_M
    rise = _rise(view, drawn.alpha.device)
    stands = (drawn.alpha > 0.8) & (rise > -0.02)
    sums = torch.stack([stands / drawn.depth_m, stands.float()])[None]
    guess = torch.full_like(rise, 1 / _USUAL_DEPTH_M)
    for width in (63, 21, 7):  # the narrowest window that holds enough has the last word
        total, weight = F.avg_pool2d(
            F.avg_pool2d(sums, (1, width), 1, (0, width // 2)), (width, 1), 1, (width // 2, 0)
        )[0]
        guess = (total + 0.03 * guess) / (weight + 0.03)
    bright = F.interpolate(photo.colour[None], rise.shape, mode="area")[0, 2] > _SKY_BLUE
    guess = guess.maximum((rise < _EYE_RISE) / _USUAL_DEPTH_M)
    return guess, ~bright & ((rise < _LOW_RISE) | (stands.cummax(0).values))
