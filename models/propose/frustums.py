"""The places in a 2D box's frustum where its object could be, each described by features that hold on any rig."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

from .. import taxonomy as tax
from ..geometry import angle_of, overlaps_2d
from ..kernels import kernel, subroutine
from ..table import Table
from .scans import EMPTY, HEIGHT, TAKEN, Scan
from .silhouettes import GROUND_STD_M
from .views import View

_PER_BOX = 4
_LEAST_RISE = 1e-3  # from the slope of a box's bottom to that of its top
_GRID = (7, 7)
_OWN, _PLACE, _SHAPE, _AROUND = 16, 12, 12, 3 + _GRID[0] * _GRID[1]
FEATURES = _OWN + _PLACE + _SHAPE + _AROUND
CAMERA_FEATURES = FEATURES + 13
# By family: the gap in range that parts two groups of points, and the most range that one group spans.
_GAP_M, _DEPTH_M = np.array([1.3, 0.45, 0.7]), np.array([4.5, 0.9, 1.8])
_SIZES, _FAMILY = tax.TYPICAL_SIZE_M, tax.FAMILY

Group = tuple[float, int, int]  # a run of points by range: its weight, its first point and its end


@dataclass(frozen=True)
class Candidates(Table):
    detection: Int[ndarray, " n"]
    seed_m: Float[ndarray, "n 2"]  # the middle of a group of points, or where the box's height puts the object
    bearing_rad: Float[ndarray, " n"]
    num_points: Int[ndarray, " n"]
    unit_m: Float[ndarray, "n 2"]  # of a correction along and across the ray
    features: Float[ndarray, "n features"]


@subroutine
def _next_group(reach: ndarray, weight: ndarray, category: int, rise: float, last: Group) -> Group:
    """The heaviest after `last`, of those at whose range the 2D box has a plausible height. Empty if none is left."""
    best, first, total, family = (0.0, 0, 0), 0, 0.0, _FAMILY[category]
    for end in range(1, len(reach) + 1):
        total += weight[end - 1]
        if end == len(reach) or (
            reach[end] - reach[end - 1] > _GAP_M[family] or reach[end] - reach[first] > _DEPTH_M[family]
        ):
            if 0.2 < reach[first] * rise / _SIZES[category, 2] < 2.4 and best < (total, first, end) < last:
                best = total, first, end
            first, total = end, 0.0
    return best


@subroutine
def _shape(out: ndarray, points: ndarray, members: ndarray, category: int, seed: tuple) -> None:
    """The extent and spread of a group about its seed, along and across the ray and upwards."""
    x, y, bearing = seed
    cos, sin, n = np.cos(bearing) / _SIZES[category, 1], np.sin(bearing) / _SIZES[category, 1], len(members)
    mean_along = mean_left = square_along = square_left = product = 0.0
    out[0] = out[2] = out[7] = 1e9
    out[1] = out[3] = out[8] = -1e9
    for p in members:
        dx, dy, up = points[p, 0] - x, points[p, 1] - y, points[p, HEIGHT] / _SIZES[category, 2]
        along, left = cos * dx + sin * dy, cos * dy - sin * dx
        for at, value in ((0, along), (2, left), (7, up)):
            out[at], out[at + 1] = min(out[at], value), max(out[at + 1], value)
        mean_along, mean_left, product = mean_along + along / n, mean_left + left / n, product + along * left / n
        square_along, square_left = square_along + along**2 / n, square_left + left**2 / n
    out[4], out[5] = 3 * np.sqrt(abs(square_along - mean_along**2)), 3 * np.sqrt(abs(square_left - mean_left**2))
    out[6] = 2 * np.tanh(5 * product)


@subroutine
def _surroundings(
    out: ndarray, points: ndarray, pixels: ndarray, near: ndarray, box: ndarray, category: int, seed: tuple
) -> None:
    """Count the points around a seed: above and beside the 2D box, and inside it on a grid along the ray."""
    x, y, bearing = seed
    cos, sin, cell = np.cos(bearing), np.sin(bearing), 0.2 * _SIZES[category, 0] + 0.08
    for p in near:
        dx, dy = points[p, 0] - x, points[p, 1] - y
        along, left = (cos * dx + sin * dy) / cell, (cos * dy - sin * dx) / cell
        if abs(along) >= _GRID[0] / 2 or abs(left) >= 6:
            continue
        if pixels[p, 0] < box[0] or pixels[p, 0] > box[2]:
            out[0 if pixels[p, 0] < box[0] else 1] += abs(along) < 2
        elif pixels[p, 1] < box[1] - 0.1 * (box[3] - box[1]):
            out[2] += abs(along) < 2
        elif abs(left) < _GRID[1] / 2:
            out[3 + int(along + _GRID[0] / 2) * _GRID[1] + int(left + _GRID[1] / 2)] += 1
    for k in range(len(out)):
        out[k] = 0.5 * np.log1p(out[k])


@kernel(error_model="numpy")
def _seeds(
    points: Float[ndarray, "n 7"],
    pixels: Float[ndarray, "n 2"],
    reaches: Float[ndarray, " n"],
    xyxy: Float[ndarray, "d 4"],
    categories: Int[ndarray, " d"],
    rises: Float[ndarray, " d"],
    guesses: Float[ndarray, "d 2"],
    eye: Float[ndarray, " 3"],
) -> tuple[Float[ndarray, "m 7"], Float[ndarray, "m features"]]:
    """Each box's heaviest groups of points, which come by increasing range, and then its guess.

    A row holds the box, the seed, the group's number of points, and the weight in it, before it and in the frustum.
    """
    found, count = np.zeros((len(xyxy) * (_PER_BOX + 1), 7)), 0
    features = np.zeros((len(found), _SHAPE + _AROUND), np.float32)
    near, inside = np.empty(len(points), np.int64), np.empty(len(points), np.int64)
    reach, weight, down = np.empty(len(points)), np.empty(len(points)), np.empty(len(points))  # of those inside
    for d in range(len(xyxy)):
        box, category, n, num_near, whole = xyxy[d], categories[d], 0, 0, 0.0
        for p in range(len(points)):
            across = (2 * pixels[p, 0] - box[0] - box[2]) / (box[2] - box[0])
            if abs(across) < 3:
                near[num_near], num_near = p, num_near + 1
                down[n] = (2 * pixels[p, 1] - box[1] - box[3]) / (box[3] - box[1])
                if abs(across) < 1.15 and abs(down[n]) < 1.1:
                    inside[n], reach[n], weight[n] = p, reaches[p], np.exp(-1.5 * across**2)
                    whole, n = whole + weight[n], n + 1
        group = whole + 1, 0, n
        for rank in range(_PER_BOX + 1):
            group = _next_group(reach[:n], weight, category, rises[d], group) if rank < _PER_BOX else (0.0, 0, 0)
            total, first, end = group
            x = y = empty = taken = low = front = 0.0
            for i in range(first, end):
                p, share = inside[i], weight[i] / total
                x, y, low = x + share * points[p, 0], y + share * points[p, 1], low + share * down[i]
                empty, taken = empty + share * points[p, EMPTY], taken + share * points[p, TAKEN]
            x, y = (x, y) if end else (guesses[d, 0], guesses[d, 1])
            nearest = reach[first] if end else np.hypot(x - eye[0], y - eye[1])
            for i in range(n):
                front += weight[i] * (reach[i] < nearest)
            row, own, seed = found[count], features[count], (x, y, np.arctan2(y - eye[1], x - eye[0]))
            row[0], row[1], row[2], row[3], row[4], row[5], row[6] = d, x, y, end - first, total, front, whole
            _surroundings(own[_SHAPE:], points, pixels, near[:num_near], box, category, seed)
            count += 1
            if not end:
                break
            _shape(own, points, inside[first:end], category, seed)
            own[9], own[10], own[11] = 2 * empty, 2 * taken, low
    return found[:count], features[:count]


def _own_features(scan: Scan, view: View) -> Float[ndarray, "d own"]:
    """What is known of each 2D box whatever its range."""
    assert view.detections is not None
    xyxy, category, score = view.detections.xyxy_px, view.detections.category, view.detections.score
    iou, covered = overlaps_2d(xyxy, xyxy)
    family = tax.FAMILY[category]
    return np.column_stack(
        [
            np.eye(len(tax.CLASSES))[category],
            0.4 * (np.log(score + 0.003) - np.log(1.003 - score)).astype(float),
            view.at_border(xyxy),
            (iou * (score > score[:, None]) * (family == family[:, None])).max(1),
            (covered * (xyxy[:, 3] > xyxy[:, [3]]) * score).max(1),
            (iou * (family != family[:, None]) * (family != tax.VEHICLE) * score).max(1),
            np.log((xyxy[:, 2] - xyxy[:, 0] + 1) / (xyxy[:, 3] - xyxy[:, 1] + 1)),
            np.full(len(score), scan.has_lidar),
        ]
    )


def _place_features(
    scan: Scan, view: View, rays: Float[ndarray, "n 5"], size_m: Float[ndarray, "n 3"], found: Float[ndarray, "n 7"]
) -> Float[ndarray, "n place"]:
    """How each 2D box measures up to its class at the seed's range, and where the weight of its points lies."""
    seed_m, (num_points, total, front, whole) = found[:, 1:3], found[:, 3:].T
    (left, _, right, top, bottom), (_, width, height) = rays.T, size_m.T
    away, over_ground = seed_m - view.eye_m[:2], view.eye_m[2] - scan.ground.at(seed_m)
    reach, bearing = np.hypot(*away.T), angle_of(away)
    return np.column_stack(
        [
            np.log(reach / 20),
            3 * np.log(reach * (top - bottom).clip(_LEAST_RISE) / height),
            num_points == 0,
            (over_ground + reach * top) / height * 2 - 2,
            (over_ground + reach * bottom) / height * 2,
            *(reach * np.sin(side - bearing) / width for side in (left, right)),
            *(0.5 * np.log1p(weight) for weight in (total, front, (whole - total - front).clip(0))),
            *(weight / (whole + 0.01) for weight in (total, front)),
        ]
    )


def _camera_features(
    scan: Scan, view: View, detection: Int[ndarray, " n"], seed_m: Float[ndarray, "n 2"]
) -> Float[ndarray, "n 13"]:
    """Which edges are to be trusted, where the ray of the lower one meets the ground, and how the road runs."""
    assert view.detections is not None
    eye, away = view.eye_m, seed_m - view.eye_m[:2]
    fall = view.box_rays(view.detections.xyxy_px[detection])[:, 4] * np.hypot(*away.T)
    clearance = [eye[2] + share * fall - scan.ground.at(eye[:2] + share * away) for share in (0.5, 0.75, 1.0, 1.3)]
    in_ego = away @ scan.scene_from_ego[:2, :2]
    (ahead, aside), angle = in_ego.T, 2 * angle_of(in_ego)
    road = np.cos(angle), np.sin(angle), np.log1p(np.abs(aside)) - 2, np.arcsinh(ahead / 10)
    doubt = np.log(scan.ground.std_at(seed_m).clip(*GROUND_STD_M) / 0.2)
    return np.column_stack([2 * view.open_edges[detection], np.arcsinh(2 * np.array(clearance)).T, *road, doubt])


def candidates(scan: Scan, view: View) -> Candidates:
    """For a view with at least one detection."""
    assert view.detections is not None
    xyxy = view.detections.xyxy_px.astype(float)
    xyxy[:, 2:] = np.maximum(xyxy[:, 2:], xyxy[:, :2] + 1)
    category, eye, rays = view.detections.category.astype(np.int64), view.eye_m, view.box_rays(xyxy)
    size_m, rise = _SIZES[category], (rays[:, 3] - rays[:, 4]).clip(_LEAST_RISE)
    guessed_m = 0.95 * size_m[:, 2] / rise + size_m[:, 1] / 2
    guesses = eye[:2] + guessed_m[:, None] * np.column_stack([np.cos(rays[:, 1]), np.sin(rays[:, 1])])

    pixels, depth = view.project(scan.points[:, :3])
    ahead = np.flatnonzero((depth > 0.5) & (np.abs(pixels[:, 0] / view.image.width - 0.5) < 0.8))
    reaches = np.hypot(*(scan.points[ahead, :2] - eye[:2]).T)
    ahead, reaches = ahead[np.argsort(reaches)], np.sort(reaches)
    found, around = _seeds(scan.points[ahead], pixels[ahead], reaches, xyxy, category, rise, guesses, eye)
    kept = (found[:, 3] > 0) | (guessed_m[found[:, 0].astype(int)] <= tax.LABEL_RANGE_M + 15)
    found, around = found[kept], around[kept]

    detection, seed_m, num_points = found[:, 0].astype(int), found[:, 1:3], found[:, 3].astype(int)
    place = _place_features(scan, view, rays[detection], size_m[detection], found)
    parts, unit_m = [_own_features(scan, view)[detection], place, around], np.ones((len(found), 2))
    away = seed_m - eye[:2]
    if not scan.has_lidar:
        unit_m[:, 0] = np.hypot(*away.T) / np.where(num_points, 60, 20) + 0.4
        parts.append(_camera_features(scan, view, detection, seed_m))
    features = np.hstack(parts).clip(-6, 6).astype(np.float32)
    return Candidates(detection, seed_m, angle_of(away), num_points, unit_m, features)
