"""Views beside the driven path, with the depths and pictures that they are trained towards."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial import KDTree

from ..geometry import box_corners, project, transform
from .assets import Route, View
from .motion import Motion, is_still
from .photos import Depths, Photo, depths_in

_SHIFT_M = (1.0, 4.0)
_CLEARANCE_M = 1.2
_TRIES = 6


def shifted_views(
    photos: Sequence[Photo], route: Route, cloud: Float[ndarray, "n 3"], count: int
) -> list[tuple[Photo, View]]:
    """Photos' views moved sideways, to places that are not in or behind something that stands there."""
    rng, obstacles = np.random.default_rng(0), KDTree(cloud, balanced_tree=False)
    found: list[tuple[Photo, View]] = []
    for index in np.resize(rng.permutation(len(photos)), count * _TRIES).tolist():
        view = photos[index].view
        offset = route.ego_at(view.time_ns)[:3, 1] * rng.uniform(*_SHIFT_M) * rng.choice([-1, 1])
        way = view.scene_from_camera[:3, 3] + np.linspace(0.3, 1, 4)[:, None] * offset
        if obstacles.query(way, distance_upper_bound=_CLEARANCE_M)[0].min() > _CLEARANCE_M and len(found) < count:
            found.append((photos[index], view.moved(offset)))
    return found


def moving_mask(view: View, motion: Motion, least_score: float = 0.0) -> ndarray:
    """The pixels within the 2D boxes of the objects that move, and have this score at the time."""
    mask, (centre, rotation) = np.zeros((view.height, view.width), bool), motion.boxes(view.time_ns)
    for index in np.flatnonzero(motion.present(view.time_ns)).tolist():
        track = motion.tracks[index]
        score = track.score[np.abs(motion.times_ns[track.frame] - view.time_ns).argmin()]
        if not is_still(track) and score >= least_score:
            corners = rotation[index].apply(box_corners(np.zeros(3), track.size_m[0], np.zeros(()))) + centre[index]
            pixels, depth = project(view.intrinsics, transform(np.linalg.inv(view.scene_from_camera), corners))
            if (depth > 0.5).any():
                pixels = pixels[depth > 0.5].clip(0, [view.width, view.height]).round().astype(int)
                (left, top), (right, bottom) = pixels.min(0), pixels.max(0)
                mask[top:bottom, left:right] = True
    return mask


def static_depths(
    view: View, cloud: Float[ndarray, "n 3"], motion: Motion, device: torch.device, least_score: float = 0.0
) -> Depths:
    depths = depths_in(view, cloud, device)
    kept = ~torch.from_numpy(moving_mask(view, motion, least_score)).to(device).flatten()[depths.pixel]
    return Depths(depths.pixel[kept], depths.depth_m[kept])
