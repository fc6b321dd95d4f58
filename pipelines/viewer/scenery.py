"""A version's Gaussians, in the form that the page draws."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from ...models.geometry import transform
from ...models.reconstruct.assets import Track
from ...models.scene import Gaussians
from ...storage.output import Output
from ...storage.records import Version
from ...storage.scenes.stored import StoredScene

MAX_GAUSSIANS = 1_500_000  # what a laptop's browser sorts and draws at a steady rate
PARKED_M = 0.3
CANOPY_M = 3.0  # above the vehicle's origin; trees and roofs hide from above what the vehicle saw


def _splats(gaussians: Gaussians, pose: ndarray | None = None) -> dict[str, Any]:
    """The arguments of viser's `add_gaussian_splats`."""
    axes = np.zeros((0, 3, 3))
    if len(gaussians):
        axes = Rotation.from_quat(gaussians.rotation_wxyz, scalar_first=True).as_matrix() * gaussians.scale_m[:, None]
    centres = gaussians.mean_m
    if pose is not None:
        centres, axes = transform(pose, centres), pose[:3, :3] @ axes
    return {
        "centers": centres,
        "covariances": (axes @ axes.transpose(0, 2, 1)).astype(np.float32),
        "rgbs": gaussians.rgb.clip(0, 1),
        "opacities": gaussians.opacity[:, None],
    }


@dataclass(frozen=True)
class Stage:
    """One piece of a scene. Parked objects are part of what stands still."""

    low: dict[str, Any]
    high: dict[str, Any]
    movers: list[tuple[dict[str, Any], dict[int, Float[ndarray, "4 4"]]]]  # each with its pose by time
    ground_m: Float[ndarray, "n 3"]


class Scenery:
    def __init__(self, output: Output, version: Version) -> None:
        self._scene = StoredScene(output, version)
        self.scene_from_ego = {
            f.timestamp_ns: np.reshape(f.scene_from_ego, (4, 4)) for f in self._scene.document.frames
        }
        self.piece_name = self._scene.piece_name
        self._kept, self._lock = lru_cache(2)(self._stage), threading.Lock()

    def stage(self, name: str) -> Stage:
        with self._lock:
            return self._kept(name)

    def _stage(self, name: str) -> Stage:
        """Without the sky, which would hide the scene from a camera that is far above it."""
        piece = self._scene.piece(name)

        def poses(track: Track) -> dict[int, ndarray]:
            return dict(zip(piece.route.times_ns[track.frame].tolist(), track.scene_from_box, strict=True))

        step = max(1, -(-(len(piece.ground) + len(piece.background)) // MAX_GAUSSIANS))
        background, route_m = piece.background[::step], piece.route.scene_from_ego[:, :3, 3]
        nearest = KDTree(route_m[:, :2]).query(background.mean_m[:, :2])[1]
        is_high = background.mean_m[:, 2] > route_m[nearest, 2] + CANOPY_M
        parts, movers = [_splats(piece.ground[::step]), _splats(background[~is_high])], []
        for track_uuid, gaussians in piece.objects.items():
            track = piece.tracks[track_uuid]
            if np.ptp(track.scene_from_box[:, :2, 3], axis=0).max() < PARKED_M:
                parts.append(_splats(gaussians, track.scene_from_box[len(track.frame) // 2]))
            else:
                movers.append((_splats(gaussians), poses(track)))
        low = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        return Stage(low, _splats(background[is_high]), movers, piece.ground.mean_m)
