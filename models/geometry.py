"""Rigid transforms and angles. A pose is a 4x4 float64 matrix named by both frames, as in `world_from_ego`."""

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from scipy.spatial.transform import Rotation, Slerp

Pose = Float[ndarray, "4 4"]


def pose_from(rotation: Rotation, translation_m: Float[ndarray, "*n 3"]) -> Float[ndarray, "*n 4 4"]:
    pose = np.zeros((*np.shape(translation_m)[:-1], 4, 4))
    pose[..., :3, :3], pose[..., :3, 3], pose[..., 3, 3] = rotation.as_matrix(), translation_m, 1.0
    return pose


def transform(a_from_b: Float[ndarray, "*n 4 4"], points_b: Float[ndarray, "*m 3"]) -> Float[ndarray, "*m 3"]:
    """Move points by one pose, or each point by its own."""
    if a_from_b.ndim == 2:
        return np.asarray(points_b @ a_from_b[:3, :3].T + a_from_b[:3, 3])
    return np.asarray(np.einsum("...ij,...j->...i", a_from_b[..., :3, :3], points_b) + a_from_b[..., :3, 3])


def interpolate_poses(
    times_ns: Int[ndarray, " n"], poses: Float[ndarray, "n 4 4"], at_ns: Int[ndarray, " m"]
) -> Float[ndarray, "m 4 4"]:
    """Poses between samples with increasing times; the end poses hold outside them."""
    if len(times_ns) == 1:
        return np.repeat(poses, len(at_ns), axis=0)
    known_s = (times_ns - times_ns[0]) * 1e-9
    at_s = np.clip((at_ns - times_ns[0]) * 1e-9, 0.0, known_s[-1])
    translation = np.stack([np.interp(at_s, known_s, poses[:, axis, 3]) for axis in range(3)], axis=-1)
    return pose_from(Slerp(known_s, Rotation.from_matrix(poses[:, :3, :3]))(at_s), translation)


def wrap(angle_rad: Float[ndarray, "*n"]) -> Float[ndarray, "*n"]:
    """The same angle in [-pi, pi)."""
    return np.asarray((angle_rad + np.pi) % (2 * np.pi) - np.pi)


def turn(vectors: Float[ndarray, "*n d"], yaw_rad: Float[ndarray, "*n"] | float) -> Float[ndarray, "*n d"]:
    """Rotate 2D or 3D vectors about z."""
    cos, sin = np.cos(yaw_rad), np.sin(yaw_rad)
    x, y = cos * vectors[..., 0] - sin * vectors[..., 1], sin * vectors[..., 0] + cos * vectors[..., 1]
    turned = np.empty((*x.shape, vectors.shape[-1]), x.dtype)
    turned[..., 0], turned[..., 1], turned[..., 2:] = x, y, vectors[..., 2:]
    return turned


def angle_of(vectors: Float[ndarray, "*n d"]) -> Float[ndarray, "*n"]:
    """Of 2D or 3D vectors, about z from the x axis.

    The copies make it repeatable: with AVX-512, NumPy can round a strided column by where the result lands.
    """
    return np.asarray(np.arctan2(vectors[..., 1].copy(), vectors[..., 0].copy()))


def axis_of(yaw_rad: Float[ndarray, " n"]) -> Float[ndarray, "n 2"]:
    """The cosine and sine of twice each yaw, which are the same for both ends of a box and can be averaged."""
    return np.stack([np.cos(2 * yaw_rad), np.sin(2 * yaw_rad)], 1)


def turn_yaw(a_from_b: Float[ndarray, "*n 4 4"], yaw_b_rad: Float[ndarray, "*n"]) -> Float[ndarray, "*n"]:
    """The heading in frame a of a direction that lies in b's ground plane."""
    heading = a_from_b[..., :2, 0] * np.cos(yaw_b_rad)[..., None] + a_from_b[..., :2, 1] * np.sin(yaw_b_rad)[..., None]
    return angle_of(heading)


# Corner i lies at the front if bit 2 of i is set, on the left for bit 1 and on top for bit 0.
CORNER_SIGNS = np.array([[x, y, z] for x in (-1.0, 1.0) for y in (-1.0, 1.0) for z in (-1.0, 1.0)])
BOX_EDGES = tuple((i, i | bit) for i in range(8) for bit in (1, 2, 4) if not i & bit)


def box_corners(
    centre_m: Float[ndarray, "*n 3"], size_m: Float[ndarray, "*n 3"], yaw_rad: Float[ndarray, "*n"]
) -> Float[ndarray, "*n 8 3"]:
    return np.asarray(centre_m[..., None, :] + turn(CORNER_SIGNS * size_m[..., None, :] / 2, yaw_rad[..., None]))


def project(
    intrinsics: Float[ndarray, "3 3"], points_camera: Float[ndarray, "*n 3"]
) -> tuple[Float[ndarray, "*n 2"], Float[ndarray, "*n"]]:
    """Pixels and depths of points in OpenCV camera axes. Pixels mean nothing where the depth is not positive."""
    depth = points_camera[..., 2]
    return (points_camera @ intrinsics[:2].T) / np.maximum(depth, 1e-6)[..., None], depth


def overlaps_2d(
    a: Float[ndarray, "a 4"], b: Float[ndarray, "b 4"]
) -> tuple[Float[ndarray, "a b"], Float[ndarray, "a b"]]:
    """For every pair of (x1, y1, x2, y2) boxes: their IoU, and the share of `a` that `b` covers."""
    width = np.minimum(a[:, [2]], b[:, 2]) - np.maximum(a[:, [0]], b[:, 0])
    shared = width.clip(0) * (np.minimum(a[:, [3]], b[:, 3]) - np.maximum(a[:, [1]], b[:, 1])).clip(0)
    area_a, area_b = ((box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1]) + 1e-6 for box in (a, b))
    return shared / (area_a[:, None] + area_b - shared), shared / area_a[:, None]


def in_any_2d(pixels: Float[ndarray, "n 2"], boxes: Float[ndarray, "b 4"]) -> Bool[ndarray, " n"]:
    """Which pixels lie inside some (x1, y1, x2, y2) box."""
    (u, v), (left, top, right, bottom) = pixels.T.copy(), boxes.T[..., None]
    return np.asarray(((u > left) & (u < right) & (v > top) & (v < bottom)).any(0))
