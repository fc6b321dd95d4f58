"""Finding a small patch of one picture in another.

Pixels are indices into a pyramid's first level. A patch is a piece of a plane: its pixel `u` has the inverse depth
`nearness * (1 + slope . (u - centre))`, and lands at `warp @ (u, 1, inverse depth)` in the other picture.
"""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8
from numpy import ndarray

from ..kernels import kernel, subroutine

LEVELS = 5
_SEARCHED, _ALIGNED = 8, 10  # the sides of the patches
_MOST_STEPS = 1024
_MOST_STRETCH = 5.0
_TO_GREY = np.float32(2.0**-24)


class Pyramid(NamedTuple):
    grey: UInt8[ndarray, " pixels"]  # all levels, row by row
    layout: Int[ndarray, "levels 3"]  # where each starts, its width and its height

    @classmethod
    def of(cls, grey: UInt8[ndarray, "height width"]) -> "Pyramid":
        levels = [grey]
        while len(levels) < LEVELS and min(levels[-1].shape) >= 4:
            levels.append(cv2.pyrDown(levels[-1]))
        starts = np.cumsum([0] + [level.size for level in levels])
        layout = [(start, *level.shape[::-1]) for start, level in zip(starts, levels, strict=False)]
        return cls(np.concatenate([level.ravel() for level in levels]), np.array(layout))

    def level(self, index: int) -> UInt8[ndarray, "height width"]:
        start, width, height = self.layout[index]
        return self.grey[start : start + width * height].reshape(height, width)


@kernel(fastmath=True, inline="always")
def _sample(pyramid: Pyramid, level: int, x: float, y: float, axes: tuple, out: ndarray, first: int, rows: int) -> None:
    """Fill rows of `out` with the picture around a pixel. `axes` are the steps to the next column and the next row."""
    start, width, height = pyramid.layout[level, 0], pyramid.layout[level, 1], pyramid.layout[level, 2]
    grey, scale, columns = pyramid.grey, 4096 >> level, out.shape[1]  # in fixed point, which is twice as fast
    ax, ay, bx, by = int(axes[0] * scale), int(axes[1] * scale), int(axes[2] * scale), int(axes[3] * scale)
    left = int(x * scale) - (ax * (columns - 1) + bx * (rows - 1) >> 1)
    top = int(y * scale) - (ay * (columns - 1) + by * (rows - 1) >> 1)
    right, bottom = (width - 1 << 12) - 1, (height - 1 << 12) - 1
    for i in range(rows):
        u, v = left + bx * i, top + by * i
        for j in range(columns):
            du, dv = min(max(u, 0), right), min(max(v, 0), bottom)
            at = np.uint64(start + (dv >> 12) * width + (du >> 12))
            below, du, dv = at + np.uint64(width), du & 4095, dv & 4095
            p, q = np.int64(grey[at]), np.int64(grey[at + np.uint64(1)])
            r, s = np.int64(grey[below]), np.int64(grey[below + np.uint64(1)])
            upper, lower = (p << 12) + du * (q - p), (r << 12) + du * (s - r)
            out[np.uint64(first + i), np.uint64(j)] = np.float32((upper << 12) + dv * (lower - upper)) * _TO_GREY
            u, v = u + ax, v + ay


@kernel(fastmath=True)  # not inlined: its loops have no fixed length, so its copies are compiled alike
def _normalise(patch: ndarray) -> float:
    """To zero mean and unit length; gives the factor."""
    flat, total, square = patch.reshape(-1), np.float32(0), np.float32(0)
    for i in range(len(flat)):
        total += flat[i]
    for i in range(len(flat)):
        flat[i] -= total / np.float32(len(flat))
        square += flat[i] * flat[i]
    factor = np.float32(1 / np.sqrt(square + 0.02 * len(flat)))
    for i in range(len(flat)):
        flat[i] *= factor
    return float(factor)


@subroutine
def _land(warp: ndarray, u: float, v: float, nearness: float) -> tuple[float, float, float]:
    return (
        warp[0, 0] * u + warp[0, 1] * v + warp[0, 2] + warp[0, 3] * nearness,
        warp[1, 0] * u + warp[1, 1] * v + warp[1, 2] + warp[1, 3] * nearness,
        warp[2, 0] * u + warp[2, 1] * v + warp[2, 2] + warp[2, 3] * nearness,
    )


@subroutine
def _carry(warp: ndarray, patch: tuple, nearness: float, du: float, dv: float) -> tuple[float, float]:
    """What becomes of a small step within a patch, which is its centre and its slope."""
    x, y, z = _land(warp, patch[0], patch[1], nearness)
    nearer = nearness * (patch[2] * du + patch[3] * dv)
    dz = warp[2, 0] * du + warp[2, 1] * dv + warp[2, 3] * nearer
    return (
        (warp[0, 0] * du + warp[0, 1] * dv + warp[0, 3] * nearer - x / z * dz) / z,
        (warp[1, 0] * du + warp[1, 1] * dv + warp[1, 3] * nearer - y / z * dz) / z,
    )


@subroutine
def _level_for(pyramid: Pyramid, area: float) -> int:
    """The level whose pixels best suit samples that each stand for an area."""
    level = 0
    while area > 2.0 and level < len(pyramid.layout) - 1:
        area, level = area / 4, level + 1
    return level


@subroutine
def _epipolar(epipole: ndarray, u: float, v: float) -> tuple[float, float]:
    du, dv = epipole[0] - u * epipole[2], epipole[1] - v * epipole[2]
    length = np.sqrt(du * du + dv * dv) + 1e-12
    return du / length, dv / length


@subroutine
def _visible(other: Pyramid, warp: ndarray, u: float, v: float, low: float, high: float) -> tuple[float, float]:
    """The part of a range of inverse depths at which a pixel lands inside the other picture."""
    x, y, z = _land(warp, u, v, 0.0)
    ex, ey, ez, right, bottom = warp[0, 3], warp[1, 3], warp[2, 3], other.layout[0, 1] - 7, other.layout[0, 2] - 7
    for value, rate in (
        (z - 0.25, ez),
        (x - 6 * z, ex - 6 * ez),
        (y - 6 * z, ey - 6 * ez),
        (right * z - x, right * ez - ex),
        (bottom * z - y, bottom * ez - ey),
    ):
        if rate > 1e-12:
            low = max(low, -value / rate)
        elif rate < -1e-12:
            high = min(high, -value / rate)
        elif value < 0:
            high = -1.0
    return low, high


@subroutine
def _correlate(template: ndarray, strip: ndarray, count: int, work: ndarray) -> ndarray:
    """The normalised correlation of a normalised template with each run of a strip's rows."""
    flat, columns, size = template.reshape(-1), strip.reshape(-1), _SEARCHED * _SEARCHED
    for t in range(count):
        dot, total, square = np.float32(0), np.float32(0), np.float32(0)
        for i in range(size):
            value = columns[np.uint64(t * _SEARCHED + i)] - np.float32(128)
            dot, total, square = dot + flat[i] * value, total + value, square + value * value
        work[t] = dot / np.sqrt(abs(square - total * total / size) + 0.02 * size)
    return work


@kernel(fastmath=True)
def search(
    own: Pyramid,
    other: Pyramid,
    warp: Float[ndarray, "3 4"],
    epipole: Float[ndarray, " 3"],
    patches: Float[ndarray, "n 5"],
    bounds: Float[ndarray, "n 2"],
    peaks: Float[ndarray, "n k 3"],
) -> None:
    """Slide each patch (centre, slope, level) along its epipolar line, between two inverse depths.

    `peaks` keeps the best places so far: their correlation, their inverse depth, and its change over one step.
    """
    template, strip = np.empty((_SEARCHED, _SEARCHED), np.float32), np.empty((_MOST_STEPS, _SEARCHED), np.float32)
    places, work, half = np.empty(_MOST_STEPS), np.empty(_MOST_STEPS, np.float32), _SEARCHED // 2
    for p in range(len(patches)):
        patch, level = (patches[p, 0], patches[p, 1], patches[p, 2], patches[p, 3]), int(patches[p, 4])
        low, high = _visible(other, warp, patch[0], patch[1], bounds[p, 0], bounds[p, 1])
        if low >= high:
            continue
        (x0, y0, z0), (x1, y1, z1) = _land(warp, patch[0], patch[1], low), _land(warp, patch[0], patch[1], high)
        x0, y0, dx, dy = x0 / z0, y0 / z0, x1 / z1 - x0 / z0, y1 / z1 - y0 / z0
        length = np.sqrt(dx * dx + dy * dy)
        if length < 1:
            continue
        dx, dy = dx / length, dy / length
        eu, ev = _epipolar(epipole, patch[0], patch[1])
        ax, ay = _carry(warp, patch, low, eu, ev)
        size = (1 << level) * (1 if ax * dx + ay * dy > 0 else -1)
        eu, ev = eu * size, ev * size
        # The strip is sampled a few rows at a time, each time as the patch would look at that depth.
        count, along = 0, 0.0
        while count <= _MOST_STEPS - half and (count < _SEARCHED + half or places[count - half - 2] < length):
            share = min(max(along / length, 0.0), 1.0)
            nearness = (low * (1 - share) * z1 + high * share * z0) / ((1 - share) * z1 + share * z0)
            (ax, ay), (bx, by) = _carry(warp, patch, nearness, eu, ev), _carry(warp, patch, nearness, -ev, eu)
            step = ax * dx + ay * dy
            if not abs(size) / _MOST_STRETCH < step < abs(size) * _MOST_STRETCH:
                break
            along -= (half + 0.5) * step * (count == 0)
            middle = along + (half - 1) / 2 * step
            at_level = _level_for(other, abs(ax * by - ay * bx))
            _sample(other, at_level, x0 + dx * middle, y0 + dy * middle, (bx, by, ax, ay), strip, count, half)
            for _ in range(half):
                places[count], along, count = along, along + step, count + 1
        if count < _SEARCHED + 2:
            continue
        _sample(own, level, patch[0], patch[1], (-ev, eu, eu, ev), template, 0, _SEARCHED)
        _normalise(template)
        score = _correlate(template, strip, count - _SEARCHED + 1, work)
        for t in range(1, count - _SEARCHED):
            if score[t] > peaks[p, -1, 0] and score[t - 1] <= score[t] > score[t + 1]:
                bend = 2 * score[t] - score[t - 1] - score[t + 1]
                offset, step = (score[t + 1] - score[t - 1]) / (2 * bend), places[t + half] - places[t + half - 1]
                share = min(max((places[t + half] + (offset - 0.5) * step) / length, 0.0), 1.0)
                depth = (1 - share) * z1 + share * z0
                k = peaks.shape[1] - 1
                while k and peaks[p, k - 1, 0] < score[t]:
                    for column in range(3):
                        peaks[p, k, column] = peaks[p, k - 1, column]
                    k -= 1
                peaks[p, k, 0] = score[t]
                peaks[p, k, 1] = (low * (1 - share) * z1 + high * share * z0) / depth
                peaks[p, k, 2] = (high - low) * z0 * z1 / depth**2 * step / length


@subroutine
def _invert(matrix: ndarray) -> None:
    """In place, for a small positive definite matrix."""
    for k in range(len(matrix)):
        pivot, matrix[k, k] = 1 / matrix[k, k], 1.0
        for j in range(len(matrix)):
            matrix[k, j] *= pivot
        for i in range(len(matrix)):
            if i != k:
                factor, matrix[i, k] = matrix[i, k], 0.0
                for j in range(len(matrix)):
                    matrix[i, j] -= factor * matrix[k, j]


@kernel(fastmath=True)  # as _normalise
def _dot(a: ndarray, b: ndarray) -> float:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return float(total)


@kernel(fastmath=True)
def align(
    own: Pyramid,
    other: Pyramid,
    warp: Float[ndarray, "3 4"],
    epipole: Float[ndarray, " 3"],
    patches: Float[ndarray, "n 5"],
    nearness: Float[ndarray, " n"],
) -> Float[ndarray, "n 6"]:
    """Let each patch settle in the other picture, free to shift and to tilt (inverse compositional Lucas-Kanade).

    Gives its correlation, which is zero if it is not in view, its pixel, and that pixel's covariance: xx, xy, yy.
    """
    found, side = np.zeros((len(patches), 6)), _ALIGNED
    wide, template = np.empty((side + 2, side + 2), np.float32), np.empty((side, side), np.float32)
    seen, basis = np.empty((side, side), np.float32), np.empty((4, side * side), np.float32)
    inverse, pull, move = np.empty((4, 4)), np.empty(4), np.empty(4)
    flat, seen_flat = template.reshape(-1), seen.reshape(-1)
    for p in range(len(patches)):
        patch, level = (patches[p, 0], patches[p, 1], patches[p, 2], patches[p, 3]), int(patches[p, 4])
        low, high = _visible(other, warp, patch[0], patch[1], nearness[p] - 1e-9, nearness[p] + 1e-9)
        if low >= high:
            continue
        (x, y, z), size = _land(warp, patch[0], patch[1], nearness[p]), 1 << level
        eu, ev = _epipolar(epipole, patch[0], patch[1])
        x, y, eu, ev = x / z, y / z, eu * size, ev * size
        (ax, ay), (bx, by) = _carry(warp, patch, nearness[p], eu, ev), _carry(warp, patch, nearness[p], -ev, eu)
        area = ax * by - ay * bx
        if not size**2 / _MOST_STRETCH**1.5 < area < size**2 * _MOST_STRETCH**2:
            continue
        _sample(own, level, patch[0], patch[1], (eu, ev, -ev, eu), wide, 0, side + 2)
        for i in range(side):
            for j in range(side):
                template[i, j] = wide[i + 1, j + 1]
        factor = _normalise(template) / 2
        for i in range(side):
            for j in range(side):
                along, at = (wide[i + 1, j + 2] - wide[i + 1, j]) * factor, i * side + j
                basis[0, at], basis[1, at] = along, (wide[i + 2, j + 1] - wide[i, j + 1]) * factor
                basis[2, at], basis[3, at] = along * (j - (side - 1) / 2), along * (i - (side - 1) / 2)
        for k in range(4):  # brightness and contrast explain these parts
            mean, share = basis[k].sum() / side**2, _dot(basis[k], flat)
            for at in range(side * side):
                basis[k, at] -= np.float32(mean) + np.float32(share) * flat[at]
            for m in range(k + 1):
                inverse[k, m] = inverse[m, k] = _dot(basis[k], basis[m])
            inverse[k, k] += 0.004 if k < 2 else 0.1
        _invert(inverse)
        at_level, start_x, start_y = _level_for(other, area), x, y
        for iteration in range(6):
            _sample(other, at_level, x, y, (ax, ay, bx, by), seen, 0, side)
            _normalise(seen)
            score = _dot(flat, seen_flat)
            if score < 0.3 + 0.08 * iteration:
                score = 0.0
                break
            for k in range(4):
                pull[k] = _dot(basis[k], seen_flat)
            for k in range(4):
                move[k] = inverse[k, 0] * pull[0] + inverse[k, 1] * pull[1]
                move[k] = -min(max(move[k] + inverse[k, 2] * pull[2] + inverse[k, 3] * pull[3], -1.0), 1.0)
            x, y = x + ax * move[0] + bx * move[1], y + ay * move[0] + by * move[1]
            stretch, shear = min(max(move[2], -0.2), 0.2), min(max(move[3], -0.2), 0.2)
            ax, ay, bx, by = ax * (1 + stretch), ay * (1 + stretch), bx + ax * shear, by + ay * shear
            if abs(move[0]) + abs(move[1]) + 3 * (abs(stretch) + abs(shear)) < 0.12:
                break
        if score > 0 and (x - start_x) ** 2 + (y - start_y) ** 2 < 16 * max(area, size**2):
            # What is left unexplained is noise that some six neighbouring samples share.
            noise = 2 * (1.01 - score) * 6 / side**2
            aa, ab, bb = inverse[0, 0], inverse[0, 1], inverse[1, 1]
            # Along an edge, what looks like texture is mostly noise.
            aa, ab, bb = aa + 0.1 * (aa * aa + ab * ab), ab + 0.1 * ab * (aa + bb), bb + 0.1 * (bb * bb + ab * ab)
            found[p, 0], found[p, 1], found[p, 2] = score, x, y
            found[p, 3] = noise * (aa * ax * ax + 2 * ab * ax * bx + bb * bx * bx)
            found[p, 4] = noise * (aa * ax * ay + ab * (ax * by + ay * bx) + bb * bx * by)
            found[p, 5] = noise * (aa * ay * ay + 2 * ab * ay * by + bb * by * by)
    return found


@kernel(fastmath=True)
def _best_of_cells(xx: ndarray, xy: ndarray, yy: ndarray, epipole: ndarray, cell: int) -> Float[ndarray, "n 3"]:
    height, width = xx.shape
    best, margin = np.zeros((height // cell + 1, width // cell + 1, 3)), _ALIGNED // 2
    for v in range(margin, height - margin):
        row = best[v // cell]
        for u in range(margin + v % 2, width - margin, 2):
            a, b = _epipolar(epipole, u, v)
            along = xx[v, u] * a * a + 2 * xy[v, u] * a * b + yy[v, u] * b * b
            mixed = (yy[v, u] - xx[v, u]) * a * b + xy[v, u] * (a * a - b * b)
            worth = along - mixed * mixed / (1.1 * (xx[v, u] + yy[v, u] - along) + 0.1 * along + 1e-6)
            at = np.uint32(u) // np.uint32(cell)
            if worth > row[at, 2]:
                row[at, 0], row[at, 1], row[at, 2] = u, v, worth
    return best.reshape(-1, 3)


def pick(grey: UInt8[ndarray, "height width"], epipole: Float[ndarray, " 3"], cell: int) -> Float[ndarray, "n 2"]:
    """In each cell that is not blank, the pixel whose surroundings tell most about a shift towards the epipole."""
    dx, dy = (cv2.Sobel(grey, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    xx, xy, yy = (cv2.blur(product, (5, 5)) for product in (dx * dx, dx * dy, dy * dy))
    best = _best_of_cells(xx, xy, yy, epipole, cell)
    return np.asarray(best[best[:, 2] > 0.15, :2])
