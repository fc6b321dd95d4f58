"""The points that stand in for a sweep when Gaussians are seeded in a frame without LiDAR.

Each image's landmarks are spread into a coarse depth map, and a point stays if the maps of other frames bear it out.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from scipy.ndimage import minimum_filter
from scipy.spatial import KDTree

from .geometry import in_any_2d, project, transform, turn
from .kernels import kernel
from .propose.scans import ABOVE_GROUND_M, Scan
from .propose.slots import Slots, Surface
from .propose.views import View
from .threads import in_threads

_CELL_RAD, _MOST_CELLS = 0.014, 128  # of a depth map, and across it
_NEIGHBOURS, _SPREAD_CELLS = 6, 5.0  # landmarks that give a cell its depth, and how far off they may be
_WITNESS_FRAMES = (-8, -5, -3, -2, -1, 1, 2, 3, 5, 8)
_GROUND_DEPTHS_M = np.geomspace(1.5, 70.0, 28)
_MOST_GROUND_STD_M = 0.6
_CLEARANCE_M = 1.4  # around the driven path
_SHELL_POINTS = 400
_SHELL_SHARE = 0.9  # of a box, which has some room around its object


class _Map(NamedTuple):
    cell_from_scene: Float[ndarray, "3 4"]
    depth_m: Float[ndarray, "rows columns"]  # NaN where nothing is known
    nearest_m: Float[ndarray, "rows columns"]  # of a cell and those around it
    standing: Float[ndarray, "n 3"]
    ground: Float[ndarray, "m 3"]


def _to_ground(scan: Scan, eye_m: ndarray, rays: Float[ndarray, "n 3"]) -> Float[ndarray, " n"]:
    """The depth at which each ray meets the measured ground, or infinity."""
    depth_m, down = np.full(len(rays), np.inf), np.flatnonzero(rays[:, 2] < 0.05)
    places = np.stack([eye_m[k] + rays[down, k, None] * _GROUND_DEPTHS_M for k in range(3)], -1).reshape(-1, 3)
    above = (places[:, 2] - scan.ground.at(places)).reshape(len(down), len(_GROUND_DEPTHS_M))
    under = (above < 0).argmax(1)
    rows, under = np.flatnonzero(under), under[under > 0]
    share = above[rows, under - 1] / (above[rows, under - 1] - above[rows, under])
    depth_m[down[rows]] = np.interp(under - 1 + share, np.arange(len(_GROUND_DEPTHS_M)), _GROUND_DEPTHS_M)
    return depth_m


def _spread(cells: Float[ndarray, "n 2"], known: Float[ndarray, "k 2"], depth_m: ndarray) -> Float[ndarray, " n"]:
    """The depth of the cells that lie among landmarks which mostly agree; NaN for the others."""
    if len(known) < _NEIGHBOURS:
        return np.full(len(cells), np.nan)
    apart, nearest = KDTree(known).query(cells, _NEIGHBOURS)
    nearness = 1 / depth_m[nearest]
    agree = np.abs(nearness / np.sort(nearness, 1)[:, [_NEIGHBOURS // 2]] - 1) < 0.12
    weight = agree * (apart < 2 * _SPREAD_CELLS) / (apart + 0.5)
    total = weight.sum(1) + 1e-9
    aside = np.hypot(*np.einsum("nk,nki->in", weight, known.take(nearest, 0) - cells[:, None])) / total
    among = (aside < 0.5 + 0.5 * (weight * apart).sum(1) / total) & ((weight > 0).sum(1) > _NEIGHBOURS // 2)
    return np.where(among & (apart[:, 0] < _SPREAD_CELLS), total / ((weight * nearness).sum(1) + 1e-12), np.nan)


def _map(scan: Scan, view: View, landmarks: Float[ndarray, "n 3"]) -> _Map:
    image = view.image
    scale = min(1 / (_CELL_RAD * image.intrinsics[0, 0]), _MOST_CELLS / image.width)
    shape = max(int(image.height * scale), 1), max(int(image.width * scale), 1)
    intrinsics = image.intrinsics * [[scale], [scale], [1]]
    cells = np.mgrid[: shape[0], : shape[1]].reshape(2, -1)[::-1].T + 0.5
    rays = np.column_stack([cells, np.ones(len(cells))]) @ np.linalg.inv(intrinsics).T @ view.camera_from_scene[:3, :3]
    known, known_m = project(intrinsics, transform(view.camera_from_scene, landmarks))
    depth_m, ground_m = _spread(cells, known, known_m), _to_ground(scan, view.eye_m, rays)
    places = view.eye_m + rays * np.nan_to_num(depth_m)[:, None]
    stands = (places[:, 2] - scan.ground.at(places) > ABOVE_GROUND_M) & (depth_m < ground_m)
    # The ground is taken to be in view wherever no object and no landmark is in its way.
    tall = landmarks[:, 2] - scan.ground.at(landmarks) > ABOVE_GROUND_M
    lies = ~stands & np.isfinite(ground_m)
    if view.detections is not None:
        lies &= ~in_any_2d(cells, view.detections.xyxy_px[view.detections.score > 0.5] * scale)
    lies[lies] = KDTree(known[tall]).query(cells[lies], distance_upper_bound=2)[0] > 1.5
    ground = view.eye_m + rays[lies] * ground_m[lies, None]
    depth_m = np.where(lies, ground_m, np.where(stands, depth_m, np.nan))
    nearest_m = np.nan_to_num(depth_m, nan=np.inf).reshape(shape)
    column, row = known.astype(int).clip(0, np.array(shape[::-1]) - 1).T
    np.minimum.at(nearest_m, (row, column), known_m)
    return _Map(
        intrinsics @ view.camera_from_scene[:3],
        depth_m.reshape(shape),
        minimum_filter(nearest_m, 3),
        np.vstack([places[stands], landmarks[tall]]),
        ground[scan.ground.std_at(ground) < _MOST_GROUND_STD_M],
    )


@kernel
def _vote(places: ndarray, matrix: ndarray, depth_m: ndarray, nearest_m: ndarray, votes: Int[ndarray, "n 2"]) -> None:
    """Count the points that a map shows where they are, and those that it sees through."""
    for p in range(len(places)):
        x, y, z = places[p, 0], places[p, 1], places[p, 2]
        depth = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3]
        if depth > 0.3:
            u = (matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3]) / depth
            v = (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]) / depth
            if 0 <= u < depth_m.shape[1] and 0 <= v < depth_m.shape[0]:
                shown, nearest = depth_m[int(v), int(u)], nearest_m[int(v), int(u)]
                if min(abs(nearest - depth), abs(shown - depth)) < 0.05 * depth:
                    votes[p, 0] += 1
                elif shown > 0 and depth < 0.85 * nearest:
                    votes[p, 1] += 1


def _maps(scan: Scan) -> list[_Map]:
    own = scan.landmarks
    return [_map(scan, view, own.place_m[own.image == index]) for index, view in enumerate(scan.views)]


def _with_witnesses(frames: Iterable[list[_Map]]) -> Iterator[tuple[list[_Map], list[_Map]]]:
    """Each frame's maps, and those of the frames around it."""
    reach = max(_WITNESS_FRAMES)
    padded = chain([[]] * reach, frames, [[]] * reach)
    window = deque(islice(padded, 2 * reach), 2 * reach + 1)
    for maps in padded:
        window.append(maps)
        yield window[reach], [each for step in _WITNESS_FRAMES for each in window[reach + step]]


def video_points(scans: Sequence[Scan], frames: Sequence[int]) -> Iterator[Float[ndarray, "n 3"]]:
    """For each of these frames in turn, its points."""
    eyes = np.array([scan.eye_m for scan in scans])
    driven = np.linspace(eyes, np.vstack([eyes[1:], eyes[-1:]]), 6).reshape(-1, 3)
    path = KDTree(driven[:, :2])

    def borne_out(frame: tuple[int, tuple[list[_Map], list[_Map]]]) -> Float[ndarray, "n 3"]:
        index, (maps, witnesses) = frame
        standing = np.vstack([np.zeros((0, 3)), *(each.standing for each in maps)])
        votes = np.zeros((len(standing), 2), np.int64)
        for each in witnesses:
            _vote(standing, each.cell_from_scene, each.depth_m, each.nearest_m, votes)
        standing = standing[votes[:, 0] >= 2 * votes[:, 1] + bool(witnesses)]
        reach_m, (aside_m, nearest) = np.linalg.norm(standing - eyes[index], axis=1), path.query(standing[:, :2])
        above_m = standing[:, 2] - driven[nearest, 2]
        clear = (aside_m > _CLEARANCE_M) | (above_m > _CLEARANCE_M)
        # What the drive passes closely is left to the frames that see it from near.
        kept = clear & (reach_m < 8 + 3 * np.hypot(aside_m, above_m))
        company_m = KDTree(standing, balanced_tree=False).query(standing[kept], [_NEIGHBOURS])[0][:, 0]
        standing = standing[kept][company_m < 0.1 + 3 * _CELL_RAD * reach_m[kept]]
        return np.vstack([standing, *(each.ground for each in maps)])

    mapped = in_threads(_maps, (scans[index] for index in frames))
    return in_threads(borne_out, zip(frames, _with_witnesses(mapped), strict=True))


def _rounded_box() -> Float[ndarray, "n 3"]:
    index = np.arange(_SHELL_POINTS) + 0.5
    up, bearing = 1 - 2 * index / _SHELL_POINTS, index * np.pi * (3 - 5**0.5)
    sphere = np.column_stack([np.sqrt(1 - up**2) * np.cos(bearing), np.sqrt(1 - up**2) * np.sin(bearing), up])
    return np.asarray(_SHELL_SHARE * sphere / np.linalg.norm(sphere, 3, axis=1, keepdims=True))


def facing_sides(scan: Scan, present: Slots, surfaces: Mapping[int, Surface]) -> tuple[Float[ndarray, "n 3"], ndarray]:
    """Points on the side of each object that faces the cameras, and their rows: on its denoised surface, or a shell."""
    places, rows, shell = [np.zeros((0, 3))], [np.zeros(0, int)], _rounded_box()
    for row, track in enumerate(present.track):
        solid = surfaces[track].completed if track in surfaces else np.zeros((0, 4))
        local = solid[solid[:, 3] > 0.5, :3]
        local, half = local if len(local) else shell, present.size_m[row] / 2
        towards = turn(scan.eye_m - present.centre_m[row], -present.yaw_rad[row])
        local = local[(local / half) @ towards > 0]
        places.append(turn(local * half, present.yaw_rad[row]) + present.centre_m[row])
        rows.append(np.full(len(local), row))
    return np.concatenate(places), np.concatenate(rows)
