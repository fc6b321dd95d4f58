"""Depth images from points: where they fall, and filled in between them."""

import cv2
import numpy as np
import torch
from jaxtyping import Float, UInt8
from numba import njit
from numpy import ndarray
from torch import Tensor

from .visibility import Seven, outlines, passage

FAR_M = 300.0  # where the sky is put
_NEAREST_M = 1.2  # nearer returns are the vehicle's own
_FOOTPRINT_RAD = 0.004  # half a LiDAR's step in azimuth, and a little more
_BEAM_GAP_RAD = 0.035
_TOP_WITHIN_RAD = 0.09  # of the highest beam, which a tilted LiDAR points lower on one side
_ON_GROUND_M = 0.25
_SAME_SURFACE = 1.15  # as a ratio of depths
_HIDING = 1.25
_CABIN = (0.55, 0.85, 0.9)  # the share of a vehicle's length, width and height that no camera sees past
_VEHICLE_WIDTH_M = 1.4


@njit(cache=True, fastmath=True)
def _nearest(points: ndarray, projection: ndarray, width: int, height: int, reach: float) -> tuple[ndarray, ndarray]:
    """The inverse depth of the nearest point in each pixel, and its index. Each covers `reach` to either side."""
    disparity, owner = np.zeros((height, width), np.float32), np.zeros((height, width), np.int32)
    a, b, c = projection[0], projection[1], projection[2]
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        depth = c[0] * x + c[1] * y + c[2] * z + c[3]
        if depth > _NEAREST_M:
            u, v = (a[0] * x + a[1] * y + a[2] * z + a[3]) / depth, (b[0] * x + b[1] * y + b[2] * z + b[3]) / depth
            if u + reach >= 0 and u - reach < width and 0 <= v < height:
                for column in range(int(max(u - reach, 0)), min(int(u + reach) + 1, width)):
                    if disparity[int(v), column] < 1 / depth:
                        disparity[int(v), column], owner[int(v), column] = 1 / depth, i
    return disparity, owner


def _projection(intrinsics: ndarray, ego_from_camera: ndarray) -> Float[ndarray, "3 4"]:
    return np.ascontiguousarray(intrinsics @ np.linalg.inv(ego_from_camera)[:3], float)


def sparse_depth(
    points_m: Float[Tensor, "n 3+"],
    intrinsics: Float[Tensor, "cameras 3 3"],
    ego_from_camera: Float[Tensor, "cameras 4 4"],
    size: tuple[int, int],
) -> Float[Tensor, "cameras height width"]:
    """Along each camera's axis, and zero where no point falls."""
    depth = np.zeros((len(intrinsics), *size[::-1]), np.float32)
    for own, *camera in zip(depth, intrinsics.numpy(), ego_from_camera.numpy(), strict=True):
        disparity = _nearest(_plain(points_m.numpy()), _projection(*camera), *size, 0.0)[0]
        np.divide(1, disparity, out=own, where=disparity > 0)
    return torch.from_numpy(depth)


def _plain(points_m: ndarray) -> Float[ndarray, "n 3"]:
    return np.ascontiguousarray(points_m[:, :3], np.float32)


def ground_plane(points_m: Float[ndarray, "n 3"]) -> Float[ndarray, " 4"]:
    """Near the vehicle, as the row whose product with (x, y, z, 1) is the height. Without points it is z = 0."""
    range_m = np.hypot(points_m[:, 0], points_m[:, 1])
    near = points_m[(range_m > 3) & (range_m < 20)].astype(float)
    near = near[:: len(near) // 2000 + 1]
    plane = np.array([0, 0, 1, -np.quantile(near[:, 2], 0.15) if len(near) else 0.0])
    for within_m in (0.4, 0.2, 0.1):
        on = near[np.abs(near @ plane[:3] + plane[3]) < within_m]
        if len(on) >= 20:
            plane[[0, 1, 3]] = -np.linalg.lstsq(np.c_[on[:, :2], np.ones(len(on))], on[:, 2], rcond=None)[0]
    return plane


def plane_disparity(
    plane: Float[ndarray, " 4"], intrinsics: ndarray, ego_from_camera: ndarray, width: int, height: int
) -> Float[ndarray, "height width"]:
    """Negative above the horizon."""
    seen = plane @ ego_from_camera
    a, b, c = -seen[:3] @ np.linalg.inv(intrinsics) / max(seen[3], 0.1)
    return np.asarray(a * (np.arange(width) + 0.5) + (b * (np.arange(height) + 0.5) + c)[:, None], np.float32)


@njit(cache=True, fastmath=True)
def _edge(pixels: ndarray, column: int, first: int, last: int) -> int:
    """The row in (first, last] that differs most from the one above it, or else the middle one."""
    best, most = last, -1.0
    for row in range(first + 1, last + 1):
        step = 6.0 - 12.0 * abs(row - (first + last + 1) / 2) / (last - first)
        for x in range(max(column - 1, 0), min(column + 2, pixels.shape[1])):
            for k in range(3):
                step += abs(float(pixels[row, x, k]) - float(pixels[row - 1, x, k]))
        if step > most:
            best, most = row, step
    return best


@njit(cache=True, fastmath=True)
def _fill_columns(
    known: ndarray, owner: ndarray, height_m: ndarray, is_top: ndarray, ground: ndarray, pixels: ndarray, gap: int
) -> ndarray:
    """On a plane, inverse depth is linear between two beams. Other surfaces meet at the ground or at an edge."""
    height, width = known.shape
    filled, rows = np.empty_like(known), np.empty(height, np.int64)
    for x in range(width):
        count = 0
        for y in range(height):
            # The LiDAR sees through windows, and over what hides a point from the camera.
            limit = _HIDING * known[y, x]
            if limit and not (y and y < height - 1 and _is_between(known, x, y, gap, limit)):
                rows[count] = y
                count += 1
        for y in range(height):
            filled[y, x] = max(ground[y, x], 1 / FAR_M)
        if not count:
            continue
        top = rows[0]
        start = 0 if is_top[owner[top, x]] or not top else _edge(pixels, x, max(top - gap, 0), top)
        for y in range(start, top):
            filled[y, x] = known[top, x]
        for i in range(count):
            a, b = rows[i], rows[i + 1] if i + 1 < count else height
            upper, is_flat = known[a, x], height_m[owner[a, x]] < _ON_GROUND_M
            if b == height:
                for y in range(a, b):
                    filled[y, x] = max(upper, ground[y, x] + (upper - ground[a, x]) * is_flat)
                break
            lower, is_on_ground = known[b, x], height_m[owner[b, x]] < _ON_GROUND_M
            if (is_flat and is_on_ground and lower > upper) or max(upper, lower) < _SAME_SURFACE * min(upper, lower):
                for y in range(a, b):
                    filled[y, x] = upper + (lower - upper) * (y - a) / (b - a)
            elif is_on_ground:
                for y in range(a, b):
                    filled[y, x] = max(upper, lower + ground[y, x] - ground[b, x])
            else:
                edge = _edge(pixels, x, max(a, b - 2 * gap) if lower > upper else a, b)
                for y in range(a, b):
                    filled[y, x] = lower if y >= edge else upper + (ground[y, x] - ground[a, x]) * is_flat
    return filled


@njit(cache=True, fastmath=True)
def _is_between(known: ndarray, x: int, y: int, gap: int, limit: float) -> bool:
    above = below = 0.0
    for step in range(1, 2 * gap + 1):
        above = max(above, known[max(y - step, 0), x])
        below = max(below, known[min(y + step, len(known) - 1), x])
    return min(above, below) > limit


def close_windows(disparity: Float[ndarray, "h w"], boxes: Seven, intrinsics: ndarray, pose: ndarray) -> None:
    """Glass and black paint return no points, which would leave a vehicle with the depth of what is behind it."""
    cabins = boxes[boxes[:, 4] > _VEHICLE_WIDTH_M] * [1, 1, 1, *_CABIN, 1]
    spans = np.nan_to_num(outlines(cabins, intrinsics, pose)).clip(0, disparity.shape[::-1] * 2).round().astype(int)
    for cabin, (left, top, right, bottom) in zip(cabins, spans, strict=True):
        if left < right and top < bottom:
            pixels = np.dstack([*np.mgrid[top:bottom, left:right][::-1] + 0.5, np.ones((bottom - top, right - left))])
            near_m, far_m = passage(cabin, pose[:3, 3], pixels @ (pose[:3, :3] @ np.linalg.inv(intrinsics)).T)
            part = disparity[top:bottom, left:right]
            is_through = (near_m > _NEAREST_M) & (near_m < far_m) & (part * (near_m + 0.5) < 1)
            part[is_through] = 1 / near_m[is_through]


def dense_disparity(
    pixels: UInt8[ndarray, "cameras height width 3"],
    intrinsics: Float[ndarray, "cameras 3 3"],
    ego_from_camera: Float[ndarray, "cameras 4 4"],
    points_m: Float[ndarray, "n 3+"],
    plane: Float[ndarray, " 4"],
) -> Float[ndarray, "cameras height width"]:
    """Inverse depth at every pixel. What reaches the LiDAR's top beam is taken to go on upwards."""
    points_m, (_, height, width, _) = _plain(points_m), pixels.shape
    height_m = (points_m @ plane[:3] + plane[3]).astype(np.float32)
    from_eye = points_m - ego_from_camera[:, :3, 3].mean(axis=0)
    range_m = np.hypot(from_eye[:, 0], from_eye[:, 1])
    slope = (from_eye[:, 2] - 0.3) / np.maximum(range_m, 1)  # a LiDAR stands a little higher than the cameras
    is_top = slope > np.quantile(np.append(slope[range_m > 5], 0), 0.995) - _TOP_WITHIN_RAD
    filled = []
    for own, matrix, pose in zip(pixels, intrinsics, ego_from_camera, strict=True):
        known = _nearest(points_m, _projection(matrix, pose), width, height, _FOOTPRINT_RAD * float(matrix[0, 0]))
        ground, gap = plane_disparity(plane, matrix, pose, width, height), max(round(_BEAM_GAP_RAD * matrix[1, 1]), 2)
        filled.append(cv2.medianBlur(_fill_columns(*known, height_m, is_top, ground, own, gap), 5))
    return np.asarray(np.stack(filled).clip(1 / FAR_M))
