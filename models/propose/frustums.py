"""The places in a 2D box's frustum where its object could be, each described by features that hold on any rig."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from numba import njit
from numpy import ndarray

from .. import taxonomy as tax
from ..geometry import overlaps_2d, project, transform
from ..table import Table
from .ground import height_at
from .scans import EMPTY, HEIGHT, TAKEN, Scan, View
from .silhouettes import GROUND_STD_M, open_edges

_PER_BOX = 4
_GRID = (7, 7)
_OWN, _PLACE = 16, 27
FEATURES = _OWN + _PLACE + _GRID[0] * _GRID[1]
CAMERA_FEATURES = FEATURES + 13
# By family: the gap in range that parts two groups of points, and the most range that one group spans.
_GAP_M, _DEPTH_M = np.array([1.3, 0.45, 0.7]), np.array([4.5, 0.9, 1.8])
_SIZES, _FAMILY = tax.TYPICAL_SIZE_M, tax.FAMILY


@dataclass(frozen=True)
class Candidates(Table):
    detection: Int[ndarray, " n"]
    seed_m: Float[ndarray, "n 2"]  # the middle of a group of points, or where the box's height puts the object
    bearing_rad: Float[ndarray, " n"]
    num_points: Int[ndarray, " n"]
    unit_m: Float[ndarray, "n 2"]  # of a correction along and across the ray
    features: Float[ndarray, "n features"]


@njit(cache=True)
def _groups(reach: ndarray, weight: ndarray, family: int) -> list[tuple[float, int, int]]:
    """Runs of sorted ranges, as (weight, first, end)."""
    groups, first = [(0.0, 0, 0) for _ in range(0)], 0
    for i in range(1, len(reach) + 1):
        if i == len(reach) or reach[i] - reach[i - 1] > _GAP_M[family] or reach[i] - reach[first] > _DEPTH_M[family]:
            groups.append((weight[first:i].sum(), first, i))
            first = i
    return groups


@njit(cache=True, fastmath=True)
def _surroundings(
    out: ndarray, points: ndarray, pixels: ndarray, box: ndarray, category: int, x: float, y: float, bearing: float
) -> None:
    """Count the points around a seed: above and beside the 2D box, and inside it on a grid along the ray."""
    cos, sin, cell = np.cos(bearing), np.sin(bearing), 0.2 * _SIZES[category, 0] + 0.08
    for p in range(len(points)):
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
    out[:] = 0.5 * np.log1p(out)


@njit(cache=True)
def _candidates(
    points: ndarray,
    pixels: ndarray,
    xyxy: ndarray,
    categories: ndarray,
    rays: ndarray,
    eye: ndarray,
    heights: ndarray,
    corner: ndarray,
) -> tuple[ndarray, ndarray]:
    """`rays` holds each box's bearings (left, middle, right) and slopes (top, bottom)."""
    found, count = np.zeros((len(xyxy) * (_PER_BOX + 1), 5)), 0
    features = np.zeros((len(found), FEATURES - _OWN), np.float32)
    reaches = np.hypot(points[:, 0] - eye[0], points[:, 1] - eye[1])
    for d in range(len(xyxy)):
        box, category = xyxy[d], categories[d]
        size, rise = _SIZES[category], max(rays[d, 3] - rays[d, 4], 1e-3)
        across = (2 * pixels[:, 0] - box[0] - box[2]) / (box[2] - box[0])
        down = (2 * pixels[:, 1] - box[1] - box[3]) / (box[3] - box[1])
        inside = np.flatnonzero((np.abs(across) < 1.15) & (np.abs(down) < 1.1))
        inside = inside[np.argsort(reaches[inside])]
        weight = np.exp(-1.5 * across[inside] ** 2)
        groups = [
            g
            for g in _groups(reaches[inside], weight, _FAMILY[category])
            if 0.2 < reaches[inside[g[1]]] * rise / size[2] < 2.4
        ]
        groups.sort(reverse=True)
        around = np.flatnonzero(np.abs(across) < 3)
        near_points, near_pixels = points[around], pixels[around]
        for total, first, end in groups[:_PER_BOX] + [(0.0, 0, 0)]:  # noqa: RUF005
            member, w = points[inside[first:end]], weight[first:end] / max(total, 1e-9)
            reach = 0.95 * size[2] / rise + size[1] / 2
            x, y = eye[0] + reach * np.cos(rays[d, 1]), eye[1] + reach * np.sin(rays[d, 1])
            if end > first:
                x, y = (member[:, 0] * w).sum(), (member[:, 1] * w).sum()
            elif reach > tax.LABEL_RANGE_M + 15:
                continue
            reach, bearing = np.hypot(x - eye[0], y - eye[1]), np.arctan2(y - eye[1], x - eye[0])
            ground, f = height_at(heights, corner, x, y), features[count]
            nearer = np.searchsorted(reaches[inside], reach) if end == first else first
            front, rest = weight[:nearer].sum(), weight.sum() - total
            f[0], f[1], f[2] = np.log(reach / 20), 3 * np.log(reach * rise / size[2]), end == first
            f[3], f[4] = (
                (eye[2] + reach * rays[d, 3] - ground) / size[2] * 2 - 2,
                (eye[2] + reach * rays[d, 4] - ground) / size[2] * 2,
            )
            f[5], f[6] = reach * np.sin(rays[d, 0] - bearing) / size[1], reach * np.sin(rays[d, 2] - bearing) / size[1]
            f[7], f[8], f[9] = 0.5 * np.log1p(total), 0.5 * np.log1p(front), 0.5 * np.log1p(max(rest - front, 0.0))
            f[10], f[11] = total / (total + rest + 0.01), front / (total + rest + 0.01)
            if end > first:
                dx, dy = (member[:, 0] - x) / size[1], (member[:, 1] - y) / size[1]
                along, left = np.cos(bearing) * dx + np.sin(bearing) * dy, np.cos(bearing) * dy - np.sin(bearing) * dx
                f[12], f[13], f[14], f[15] = along.min(), along.max(), left.min(), left.max()
                f[16], f[17], f[18] = 3 * along.std(), 3 * left.std(), 2 * np.tanh(5 * (along * left).mean())
                f[19], f[20] = member[:, HEIGHT].min() / size[2], member[:, HEIGHT].max() / size[2]
                f[21], f[22] = 2 * (member[:, EMPTY] * w).sum(), 2 * (member[:, TAKEN] * w).sum()
                f[23] = (down[inside[first:end]] * w).sum()
            _surroundings(f[_PLACE - 3 :], near_points, near_pixels, box, category, x, y, bearing)
            found[count] = float(d), x, y, bearing, float(end - first)
            count += 1
    return found[:count], features[:count]


def _own_features(scan: Scan, view: View) -> Float[ndarray, "d own"]:
    """What is known of each 2D box whatever its range."""
    assert view.detections is not None
    xyxy, category, score = view.detections.xyxy_px, view.detections.category, view.detections.score
    iou, covered = overlaps_2d(xyxy, xyxy)
    family, limits = tax.FAMILY[category], np.array([view.image.width, view.image.height] * 2)
    return np.asarray(
        np.column_stack(
            [
                np.eye(len(tax.CLASSES))[category],
                np.log(score + 0.003) - np.log(1.003 - score),
                np.abs(xyxy / limits - [0, 0, 1, 1]) < 0.006,
                (iou * (score > score[:, None]) * (family == family[:, None])).max(1),
                (covered * (xyxy[:, 3] > xyxy[:, [3]]) * score).max(1),
                (iou * (family != family[:, None]) * (family != tax.VEHICLE) * score).max(1),
                np.log((xyxy[:, 2] - xyxy[:, 0] + 1) / (xyxy[:, 3] - xyxy[:, 1] + 1)),
                np.full(len(score), scan.has_lidar),
            ]
        )
        * ([1] * 6 + [0.4] + [1] * 9)
    )


def box_rays(view: View, xyxy: Float[ndarray, "d 4"]) -> Float[ndarray, "d 5"]:
    """Bearings of the left edge, middle and right edge of 2D boxes, and slopes of their top and bottom."""
    left, top, right, bottom = xyxy.T
    u, v = (left + right) / 2, (top + bottom) / 2
    pixels = np.stack([[left, u, right, u, u], [v, v, v, top, bottom], np.ones((5, len(u)))], axis=-1)
    rays = pixels @ np.linalg.inv(view.image.intrinsics).T @ view.camera_from_scene[:3, :3]
    bearings, slopes = (
        np.arctan2(rays[:3, :, 1], rays[:3, :, 0]),
        rays[3:, :, 2] / np.hypot(rays[3:, :, 0], rays[3:, :, 1]),
    )
    return np.ascontiguousarray(np.concatenate([bearings, slopes]).T)


def _camera_features(
    scan: Scan, view: View, detection: Int[ndarray, " n"], seed_m: Float[ndarray, "n 2"]
) -> Float[ndarray, "n 13"]:
    """Which edges are to be trusted, where the ray of the lower one meets the ground, and how the road runs."""
    assert view.detections is not None
    eye, away = view.eye_m, seed_m - view.eye_m[:2]
    fall = box_rays(view, view.detections.xyxy_px[detection])[:, 4] * np.hypot(*away.T)
    clearance = [eye[2] + share * fall - scan.ground.at(eye[:2] + share * away) for share in (0.5, 0.75, 1.0, 1.3)]
    ahead, aside = (away @ scan.scene_from_ego[:2, :2]).T
    angle = 2 * np.arctan2(aside, ahead)
    road = np.cos(angle), np.sin(angle), np.log1p(np.abs(aside)) - 2, np.arcsinh(ahead / 10)
    doubt = np.log(scan.ground.std_at(seed_m).clip(*GROUND_STD_M) / 0.2)
    return np.column_stack([2 * open_edges(view)[detection], np.arcsinh(2 * np.array(clearance)).T, *road, doubt])


def candidates(scan: Scan, view: View) -> Candidates:
    """For a view with at least one detection."""
    assert view.detections is not None
    xyxy = view.detections.xyxy_px.astype(float)
    xyxy[:, 2:] = np.maximum(xyxy[:, 2:], xyxy[:, :2] + 1)
    pixels, depth = project(view.image.intrinsics, transform(view.camera_from_scene, scan.points[:, :3]))
    ahead = np.flatnonzero((depth > 0.5) & (np.abs(pixels[:, 0] / view.image.width - 0.5) < 0.8))
    ground = scan.ground.heights_m, scan.ground.corner
    category = view.detections.category.astype(np.int64)
    found, features = _candidates(
        scan.points[ahead], pixels[ahead], xyxy, category, box_rays(view, xyxy), view.eye_m, *ground
    )
    detection = found[:, 0].astype(int)
    features, unit_m = np.hstack([_own_features(scan, view)[detection], features]), np.ones((len(found), 2))
    if not scan.has_lidar:
        unit_m[:, 0] = np.hypot(*(found[:, 1:3] - view.eye_m[:2]).T) / np.where(found[:, 4], 60, 20) + 0.4
        features = np.hstack([features, _camera_features(scan, view, detection, found[:, 1:3])])
    features = features.clip(-6, 6).astype(np.float32)
    return Candidates(detection, found[:, 1:3], found[:, 3], found[:, 4].astype(int), unit_m, features)
