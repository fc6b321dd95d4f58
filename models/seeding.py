"""Gaussians from coloured points of the LiDAR or the video, sorted into ground, background and objects."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from .drive import DriveLog
from .geometry import turn
from .points import containment
from .propose import Draft
from .propose.matching import match_views
from .propose.scans import ABOVE_GROUND_M, Scan, frame_points, thin
from .propose.slots import Slots, Surface, groups
from .scene import Gaussians, Splats
from .threads import in_threads
from .video import unswept_runs
from .video_points import facing_sides, video_points

_SCENE_VOXEL_M, _OBJECT_VOXEL_M = 0.15, 0.05
_OBJECT_SCORE = 0.3  # a track that never scores this much leaves its points to the background
_SURE_SCORE, _STANDING_MPS = 0.6, 0.2
_MARGIN_M = 0.12
_NEIGHBOURS, _SHAPED_AT_ONCE = 8, 10_000
_DEPTH_CELLS = 100  # across an image, for telling what hides what
_UNSEEN_GREY = 0.5
_UNMATCHED_STEP_S = 0.9

# Rows of x, y, z, red, green, blue, and the distance of the camera that gave the colour: infinite if none did.
Coloured = Float[ndarray, "n 7"]


def _colour(log: DriveLog, scan: Scan, places: Float[ndarray, "n 3"], velocity: Float[ndarray, "n 3"]) -> Coloured:
    coloured = np.hstack([places, np.tile([_UNSEEN_GREY] * 3 + [np.inf], (len(places), 1))]).astype(np.float32)
    for view in scan.views:
        width, height = view.image.width, view.image.height
        pixels, depth = view.project(places + velocity * view.delay_s)
        u, v = pixels.T
        rows = np.flatnonzero((depth > 0.3) & (u >= 0) & (u < width) & (v >= 0) & (v < height))
        u, v, depth = u[rows].astype(int), v[rows].astype(int), depth[rows]
        cell = u * _DEPTH_CELLS // width + v * _DEPTH_CELLS // width * _DEPTH_CELLS
        nearest = np.full(cell.max(initial=0) + 1, np.inf)
        np.minimum.at(nearest, cell, depth)
        seen = (depth < 1.25 * nearest[cell] + 0.5) & (depth < coloured[rows, 6])
        coloured[rows[seen], 3:6] = log.sensors.pixels(view.image)[v[seen], u[seen]] / 255
        coloured[rows[seen], 6] = depth[seen]
    return coloured


def _thinned(parts: list[Coloured], voxel_m: float) -> Coloured:
    """Of each voxel, the point that was photographed from nearest."""
    points = np.concatenate([np.zeros((0, 7), np.float32), *parts])
    points = points.take(np.argsort(points[:, 6], kind="stable"), 0)
    return np.asarray(points.take(thin(points, voxel_m), 0))


def _gaussians(points: Coloured, voxel_m: float, opacity: Float[ndarray, " n"] | float = 0.9) -> Gaussians:
    """Each Gaussian takes the shape of its point's neighbourhood."""
    n = len(points)
    scale, rotation = np.full((n, 3), voxel_m / 2, np.float32), np.tile(np.eye(4, dtype=np.float32)[0], (n, 1))
    places = points[:, :3].copy()
    tree = KDTree(places, balanced_tree=False)

    def shape(rows: ndarray) -> None:
        around = places.take(tree.query(places[rows], _NEIGHBOURS)[1].T, 0)
        around = (around - around.mean(0)).swapaxes(0, 1)
        variance, axes = np.linalg.eigh(around.swapaxes(1, 2) @ around / _NEIGHBOURS)
        axes[:, :, 0] = np.cross(axes[:, :, 1], axes[:, :, 2])
        scale[rows] = (0.7 * np.sqrt(variance.clip(0))).clip(voxel_m * np.array([0.1, 0.4, 0.4]), 4 * voxel_m)
        rotation[rows] = Rotation.from_matrix(axes, assume_valid=True).as_quat(scalar_first=True)

    if n > _NEIGHBOURS:
        list(in_threads(shape, np.array_split(tree.indices, n // _SHAPED_AT_ONCE + 1)))
    return Gaussians(places, scale, rotation, np.broadcast_to(opacity, n).astype(np.float32), points[:, 3:6])


def _folded(points: Coloured) -> Float[ndarray, "n 3"]:
    """An object's two sides look alike."""
    return np.column_stack([points[:, 0], np.abs(points[:, 1]), points[:, 2]])


def _object(parts: list[Coloured], size_m: Float[ndarray, " 3"], surface: Surface | None) -> Gaussians:
    """The gathered points, and the denoiser's surface wherever none was measured, coloured like the nearest."""
    points = _thinned(parts, _OBJECT_VOXEL_M)
    opacity = np.full(len(points), 0.9)
    if surface is not None:
        added = np.hstack([surface.completed[:, :3] * size_m / 2, np.full((len(surface.completed), 4), _UNSEEN_GREY)])
        missing = np.ones(len(added), bool)
        if len(points):
            gap_m, _ = KDTree(points[:, :3]).query(added[:, :3], distance_upper_bound=3 * _OBJECT_VOXEL_M)
            missing = gap_m > 2 * _OBJECT_VOXEL_M
            added[:, 3:] = points[KDTree(_folded(points)).query(_folded(added))[1], 3:]
        points, opacity = np.vstack([points, added[missing]]), np.append(opacity, surface.completed[missing, 3])
    return _gaussians(points.astype(np.float32), _OBJECT_VOXEL_M, opacity)


def _gather(draft: Draft, index: int, present: Slots, places: ndarray, offsets_s: ndarray) -> ndarray:
    """The row of `present` that owns each point, or -1. A moving box is stretched by its travel during the sweep."""
    smear = np.abs(turn(present.velocity_mps, -present.yaw_rad)) * np.abs(offsets_s).max(initial=0)
    size = present.size_m + 2 * (_MARGIN_M + np.pad(smear, ((0, 0), (0, 1))))
    owner = containment(places, present.centre_m, size, present.yaw_rad).owner
    for row, track in enumerate(present.track):
        judged = draft.surfaces[track].judged.get(index) if track in draft.surfaces else None
        if judged is not None and len(judged) and len(mine := np.flatnonzero(owner == row)):
            owner[mine[judged[KDTree(judged[:, :3]).query(places[mine])[1], 3] < 0.3]] = -1
    return owner


def _stand_ins(draft: Draft) -> set[int]:
    """The frames whose points come from the video: those that were matched, or else one every so often."""
    chosen: set[int] = set()
    for run in unswept_runs(draft.log):
        last_s = -np.inf
        for index in run:
            if len(draft.scans[index].landmarks) or draft.scans[index].time_s - last_s > _UNMATCHED_STEP_S:
                chosen.add(index)
                last_s = draft.scans[index].time_s
    return chosen


class _Seeds(NamedTuple):
    ground: Coloured
    background: Coloured
    objects: dict[int, Coloured]  # by track, in the box's frame


def _frame_seeds(draft: Draft, index: int, present: Slots, from_video: Float[ndarray, "n 3"] | None) -> _Seeds:
    scan = draft.scans[index]
    if from_video is None:
        places, offsets_s = frame_points(draft.log, draft.log.frames[index], scan.scene_from_world)
    else:
        places, offsets_s = from_video, np.zeros(len(from_video))
    low = places[:, 2] - scan.ground.at(places) < ABOVE_GROUND_M * 0.7
    owner = np.where(low, -1, _gather(draft, index, present, places, offsets_s))
    if from_video is not None:
        # A doubtful object that stands still is left to its triangulated points.
        moves = np.hypot(*present.velocity_mps.T) > _STANDING_MPS
        shown = (match_views(present, draft.scans).score > 0) & (moves | (present.score > _SURE_SCORE))
        sides, rows = facing_sides(scan, present[shown], draft.surfaces)
        places, owner = np.vstack([places, sides]), np.append(owner, np.flatnonzero(shown)[rows])
        low, offsets_s = np.pad(low, (0, len(rows))), np.zeros(len(places))
    velocity = np.pad(present.velocity_mps, ((0, 1), (0, 1)))[owner]
    coloured = _colour(draft.log, scan, places - velocity * offsets_s[:, None], velocity)
    if from_video is not None:  # only a camera vouches for these points
        coloured, owner, low = (each[np.isfinite(coloured[:, 6])] for each in (coloured, owner, low))
    own, row = coloured[owner >= 0], owner[owner >= 0]
    own[:, :3] = turn(own[:, :3] - present.centre_m[row], -present.yaw_rad[row])
    objects = {int(present.track[row[members[0]]]): own[members] for members in groups(row)}
    ground, background = (_thinned([coloured[part]], _SCENE_VOXEL_M) for part in (low, ~low & (owner < 0)))
    return _Seeds(ground, background, objects)


def _seeds_by_frame(draft: Draft, slots: Slots) -> Iterator[_Seeds]:
    stand_ins = _stand_ins(draft)
    from_video = video_points(draft.scans, sorted(stand_ins))
    frames = (
        (index, slots[slots.frame == index], next(from_video) if index in stand_ins else None)
        for index in range(len(draft.scans))
    )
    return in_threads(lambda frame: _frame_seeds(draft, *frame), frames)


def seed_splats(draft: Draft) -> Splats:
    slots = draft.slots[np.isin(draft.slots.track, draft.slots.track[draft.slots.score >= _OBJECT_SCORE])]
    slots = slots[np.argsort(-slots.score, kind="stable")]
    ground: list[Coloured] = []
    background: list[Coloured] = []
    parts: dict[int, list[Coloured]] = defaultdict(list)
    for seeds in _seeds_by_frame(draft, slots[slots.score > _OBJECT_SCORE / 3]):
        for track, own in seeds.objects.items():
            parts[track].append(own)
        for layer, part in ((ground, seeds.ground), (background, seeds.background)):
            layer.append(part)
            if sum(map(len, layer[1:])) > len(layer[0]):
                layer[:] = [_thinned(layer, _SCENE_VOXEL_M)]
    tracks, first = np.unique(slots.track, return_index=True)
    sizes_m = dict(zip(tracks.tolist(), slots.size_m[first], strict=True))
    objects = in_threads(lambda track: _object(parts[track], sizes_m[track], draft.surfaces.get(track)), sizes_m)
    return Splats(
        draft.log.frames[0].world_from_ego[:3, 3],
        np.array([scan.scene_from_ego for scan in draft.scans]),
        _gaussians(_thinned(ground, _SCENE_VOXEL_M), _SCENE_VOXEL_M),
        _gaussians(_thinned(background, _SCENE_VOXEL_M), _SCENE_VOXEL_M),
        dict(zip(sizes_m, objects, strict=True)),
    )
