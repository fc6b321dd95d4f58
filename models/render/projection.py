"""From 3D Gaussians to ellipses on the screen, and the gradients back, in gsplat's conventions."""

import numpy as np
from jaxtyping import Float, Int
from numba import njit, prange
from numpy import ndarray

from .lanes import any_positive, inline, load, magnitude

NEAR_M = 0.2
LEAST_ALPHA = 1 / 255
# Columns of an ellipse: centre, inverse covariance, opacity, four channels, half the extent, depth.
X, Y, XX, XY, YY, OPACITY, CHANNELS, REACH_X, REACH_Y, DEPTH, COLUMNS = 0, 1, 2, 3, 4, 5, 6, 10, 11, 12, 13
PULL = 10  # in a gradient, which has no use for the last three
_MARGIN = 0.15  # of the image; beyond it the perspective is linearised as at the margin
_CHUNKS = 32

Vector = tuple[float, float, float]
Lens = tuple[float, float, float, float, int, int]  # fx, fy, cx, cy, width, height


@inline
def _row(array: ndarray, i: int) -> Vector:
    return array[i, 0], array[i, 1], array[i, 2]


@inline
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def _mix(s: float, a: Vector, t: float, b: Vector) -> Vector:
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]


@inline
def _times(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inline
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline
def _rotate(w: float, axis: Vector, norm2: float, v: Vector) -> Vector:
    """By the quaternion (w, axis), whose squared length is `norm2`."""
    turned = _cross(axis, v)
    return _mix(1.0, v, 2 / norm2, _mix(w, turned, 1.0, _cross(axis, turned)))


@inline
def _linearised(view: ndarray, lens: Lens, mean: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """A mean in the camera's frame, its limited slopes, and how the pixel's x and y change with a step in the scene."""
    fx, fy, cx, cy, width, height = lens
    right, down, ahead = _row(view, 0), _row(view, 1), _row(view, 2)
    x, y, z = _dot(right, mean) + view[0, 3], _dot(down, mean) + view[1, 3], _dot(ahead, mean) + view[2, 3]
    near = 1 / max(z, NEAR_M)
    slope_x = min(max(x * near, (-_MARGIN * width - cx) / fx), ((1 + _MARGIN) * width - cx) / fx)
    slope_y = min(max(y * near, (-_MARGIN * height - cy) / fy), ((1 + _MARGIN) * height - cy) / fy)
    u, v = _mix(fx * near, right, -fx * near * slope_x, ahead), _mix(fy * near, down, -fy * near * slope_y, ahead)
    return (x, y, z), (slope_x, slope_y, 1.0), u, v


@njit(cache=True, parallel=True, fastmath=True, error_model="numpy")
def project(
    mean: Float[ndarray, "n 3"],
    rotation: Float[ndarray, "n 4"],
    scale: Float[ndarray, "n 3"],
    opacity: Float[ndarray, " n"],
    channels: Float[ndarray, "n 4"],
    view: Float[ndarray, "4 4"],
    lens: Lens,
    blur_px2: float,
) -> Float[ndarray, "n columns"]:
    """The depth of an ellipse that touches no pixel is zero."""
    fx, fy, cx, cy, width, height = lens
    out = np.empty((len(mean), COLUMNS), np.float32)
    for i in prange(len(mean)):
        (x, y, z), _, u, v = _linearised(view, lens, _row(mean, i))
        out[i, DEPTH] = 0
        if z <= NEAR_M or opacity[i] <= LEAST_ALPHA:
            continue
        w, axis = -rotation[i, 0], (rotation[i, 1], rotation[i, 2], rotation[i, 3])
        norm2, size = w * w + _dot(axis, axis), _row(scale, i)
        a, b = _times(size, _rotate(w, axis, norm2, u)), _times(size, _rotate(w, axis, norm2, v))
        xx, xy, yy = _dot(a, a) + blur_px2, _dot(a, b), _dot(b, b) + blur_px2
        px, py, sigmas2 = fx * x / z + cx, fy * y / z + cy, 2 * np.log(np.float32(opacity[i] / LEAST_ALPHA))
        reach_x, reach_y, inverse = np.sqrt(sigmas2 * xx), np.sqrt(sigmas2 * yy), 1 / (xx * yy - xy * xy)
        if -reach_x < px < width + reach_x and -reach_y < py < height + reach_y:
            out[i, X], out[i, Y], out[i, OPACITY], out[i, DEPTH] = px, py, opacity[i], z
            out[i, XX], out[i, XY], out[i, YY] = yy * inverse, -xy * inverse, xx * inverse
            out[i, REACH_X], out[i, REACH_Y] = reach_x, reach_y
            for k in range(4):
                out[i, CHANNELS + k] = channels[i, k]
    return out


@njit(cache=True, parallel=True, fastmath=True, error_model="numpy")
def project_backward(
    mean: Float[ndarray, "n 3"],
    rotation: Float[ndarray, "n 4"],
    scale: Float[ndarray, "n 3"],
    view: Float[ndarray, "4 4"],
    lens: Lens,
    ellipses: Float[ndarray, "n columns"],
    order: Int[ndarray, " m"],
    grad: Float[ndarray, "m columns"],
) -> tuple[ndarray, ndarray, ndarray, ndarray, ndarray, ndarray, ndarray]:
    """The gradients of `project`'s arrays, the view's by chunk of Gaussians; and the pull. `grad` is in `order`."""
    n, fx, fy = len(mean), lens[0], lens[1]
    of_mean, of_rotation, of_scale = np.zeros_like(mean), np.zeros_like(rotation), np.zeros_like(scale)
    of_opacity, of_channels, pull = np.zeros(n, np.float32), np.zeros((n, 4), np.float32), np.zeros(n, np.float32)
    of_view, rows = np.zeros((_CHUNKS, 4, 4)), np.full(n, -1, np.int32)
    for place in range(len(order)):
        if any_positive(magnitude(load(grad, place))):
            rows[order[place]] = place
    for chunk in prange(_CHUNKS):
        for i in range(chunk * n // _CHUNKS, (chunk + 1) * n // _CHUNKS):
            row = rows[i]
            if row < 0:
                continue
            of_opacity[i], pull[i] = grad[row, OPACITY], grad[row, PULL]
            for k in range(4):
                of_channels[i, k] = grad[row, CHANNELS + k]
            centre, size = _row(mean, i), _row(scale, i)
            (x, y, z), (slope_x, slope_y, _), u, v = _linearised(view, lens, centre)
            w, axis = rotation[i, 0], (rotation[i, 1], rotation[i, 2], rotation[i, 3])
            norm2 = w * w + _dot(axis, axis)
            own_u, own_v = _rotate(-w, axis, norm2, u), _rotate(-w, axis, norm2, v)
            a, b = _times(size, own_u), _times(size, own_v)
            # Through the inverse of the covariance, which is [[a.a, a.b], [a.b, b.b]].
            (p, q, r), (dp, dq, dr) = (
                (ellipses[i, XX], ellipses[i, XY], ellipses[i, YY]),
                (grad[row, XX], grad[row, XY], grad[row, YY]),
            )
            dxx, dyy = -2 * (p * p * dp + p * q * dq + q * q * dr), -2 * (q * q * dp + q * r * dq + r * r * dr)
            dxy = -(2 * p * q * dp + (p * r + q * q) * dq + 2 * q * r * dr)
            da, db = _mix(dxx, a, dxy, b), _mix(dxy, a, dyy, b)
            dsize = _mix(1.0, _times(da, own_u), 1.0, _times(db, own_v))
            da, db = _times(size, da), _times(size, db)
            # The torque about the Gaussian's own axes gives the quaternion's gradient.
            torque = _mix(2 / norm2, _cross(da, own_u), 2 / norm2, _cross(db, own_v))
            daxis = _mix(w, torque, 1.0, _cross(axis, torque))
            du, dv = _rotate(w, axis, norm2, da), _rotate(w, axis, norm2, db)
            ahead = _row(view, 2)
            dx = (grad[row, X] * fx - (abs(slope_x - x / z) < 1e-6) * fx / z * _dot(ahead, du)) / z
            dy = (grad[row, Y] * fy - (abs(slope_y - y / z) < 1e-6) * fy / z * _dot(ahead, dv)) / z
            dz = -(dx * x + dy * y + _dot(u, du) + _dot(v, dv)) / z
            of_rotation[i, 0] = -_dot(axis, torque)
            for k in range(3):
                of_mean[i, k] = dx * view[0, k] + dy * view[1, k] + dz * view[2, k]
                of_rotation[i, 1 + k], of_scale[i, k] = daxis[k], dsize[k]
                of_view[chunk, 0, k] += dx * centre[k] + fx / z * du[k]
                of_view[chunk, 1, k] += dy * centre[k] + fy / z * dv[k]
                of_view[chunk, 2, k] += dz * centre[k] - (fx * slope_x * du[k] + fy * slope_y * dv[k]) / z
                of_view[chunk, k, 3] += (dx, dy, dz)[k]
    return of_mean, of_rotation, of_scale, of_opacity, of_channels, of_view, pull
