"""What the sweeps hold around one box, in that box's own frame: patches of seeded Gaussians, and empty space."""

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ..kernels import kernel, subroutine
from ..propose.scans import EMPTY, HEIGHT, OFFSET, TAKEN
from ..propose.sight import look

PATCH = 8  # Gaussians
MOST_PATCHES = 8  # in each frame
# A seeded Gaussian's features: its place in the box's frame, its height over the ground, whether other sweeps found
# that place empty or taken, where it lies across and down the 2D box, and whether another box holds it.
POINT_FEATURES = 9
PROBES = (7, 3)
RASTER, RASTER_CHANNELS = 15, 5  # cells along each side; points in three bands of height, then empty and hidden space
_MOST_CANDIDATES = 192


@subroutine
def crop_radius(length_m: float) -> float:
    return 0.72 * length_m + 1.0


def strips(points: Float[ndarray, "n 7"], boxes: Float[ndarray, "b 9"]) -> list[slice]:
    """For each box, the rows of a scan's points that its crop may hold."""
    reach = 1.42 * np.array([[crop_radius(length_m)] for length_m in boxes[:, 3].tolist()])
    return [slice(*ends) for ends in np.searchsorted(points[:, 0], boxes[:, :1] + reach * [-1, 1]).tolist()]


@subroutine
def _spread_out(found: ndarray, size: ndarray, most: int) -> ndarray:
    """Farthest-point sampling that takes points in and near the box more densely than the rest."""
    n = len(found)
    weight, gap, chosen = np.empty(n, np.float32), np.full(n, 1e9, np.float32), np.empty(min(n, most), np.int64)
    for p in range(n):
        weight[p] = 1.0 if abs(found[p, 0]) < size[0] * 0.55 + 0.2 and abs(found[p, 1]) < size[1] * 0.55 + 0.2 else 0.15
    latest, closest = int(weight.argmax()), (0.03 + 0.04 * size[1]) ** 2
    for count in range(len(chosen)):
        chosen[count], best, x, y, z = latest, 0.0, found[latest, 0], found[latest, 1], found[latest, 2]
        for p in range(n):
            gap[p] = min(gap[p], (found[p, 0] - x) ** 2 + (found[p, 1] - y) ** 2 + 0.5 * (found[p, 2] - z) ** 2)
            if gap[p] * weight[p] > best:
                latest, best = p, gap[p] * weight[p]
        if best < closest:
            return chosen[: count + 1]
    return chosen


@subroutine
def _into_patches(points: ndarray, out: ndarray) -> int:
    """Halve the points along their longer side until they fill the patches. A short patch repeats its points."""
    patches = min((len(points) + 6) // 7, MOST_PATCHES)
    order, spans = np.arange(len(points)), [(0, patches)]
    while spans:
        first, end = spans.pop()
        start, stop = first * len(points) // patches, end * len(points) // patches
        if end - first == 1:
            for k in range(PATCH):
                for feature in range(POINT_FEATURES):
                    out[first, k, feature] = points[order[start + k % (stop - start)], feature]
            continue
        span_x = span_y = 0.0
        for i in order[start:stop]:
            for j in order[start:stop]:
                span_x, span_y = max(span_x, points[i, 0] - points[j, 0]), max(span_y, points[i, 1] - points[j, 1])
        axis = 0 if span_x > span_y else 1
        for i in range(start + 1, stop):
            while i > start and points[order[i], axis] < points[order[i - 1], axis]:
                order[i], order[i - 1] = order[i - 1], order[i]
                i -= 1
        spans.append((first, (first + end) // 2))
        spans.append(((first + end) // 2, end))
    return patches


@subroutine
def _splat(raster: ndarray, u: float, v: float, band: int, weight: float) -> None:
    i, j = int(u + 1) - 1, int(v + 1) - 1
    for a in range(max(i, 0), min(i + 2, RASTER)):
        for b in range(max(j, 0), min(j + 2, RASTER)):
            raster[a, b, band] += weight * (1 - abs(u - a)) * (1 - abs(v - b))


@kernel(fastmath=True)
def crop(
    points: Float[ndarray, "n 7"],
    claims: Float[ndarray, " n"],
    box: Float[ndarray, " 9"],
    to_2d_box: Float[ndarray, "3 4"],
    patches: Float[ndarray, "most patch features"],
    raster: Float[ndarray, "raster raster channels"],
) -> tuple[int, int, int]:
    """Fill `patches`, add to the track's `raster`, and count the patches, the points around and the points inside.

    `box` is centre, size, yaw and velocity. `claims` is the number of boxes that hold each point. `to_2d_box` projects
    a point of the box's frame so that its 2D box spans [-1, 1].
    """
    cos, sin, size, radius = np.cos(box[6]), np.sin(box[6]), box[3:6], crop_radius(box[3])
    found, count, inside = np.empty((len(points), POINT_FEATURES), np.float32), 0, 0
    for p in range(len(points)):
        dx, dy = points[p, 0] - box[0] - box[7] * points[p, OFFSET], points[p, 1] - box[1] - box[8] * points[p, OFFSET]
        x, y, z = cos * dx + sin * dy, cos * dy - sin * dx, points[p, 2] - box[2]
        if abs(x) > radius or abs(y) > radius or z > size[2] / 2 + 1.3:
            continue
        band = int(points[p, HEIGHT] > 0.55 * size[2]) + int(points[p, HEIGHT] > size[2] + 0.3)
        _splat(raster, (x / radius + 1) * RASTER / 2 - 0.5, (y / radius + 1) * RASTER / 2 - 0.5, band, 1.0)
        if (x / radius) ** 2 + (y / min(radius, size[1] / 2 + 2.6)) ** 2 > 1:
            continue
        own = 2 * abs(x) <= size[0] and 2 * abs(y) <= size[1] and 2 * abs(z) <= size[2]
        depth = max(to_2d_box[2, 0] * x + to_2d_box[2, 1] * y + to_2d_box[2, 2] * z + to_2d_box[2, 3], 0.1)
        row = found[count]
        row[0], row[1], row[2], row[3], row[4], row[5] = x, y, z, points[p, HEIGHT], points[p, EMPTY], points[p, TAKEN]
        for axis in range(2):
            place = to_2d_box[axis, 0] * x + to_2d_box[axis, 1] * y + to_2d_box[axis, 2] * z + to_2d_box[axis, 3]
            row[6 + axis] = min(max(place / depth, -2.5), 2.5)
        row[8] = claims[p] > own
        count, inside = count + 1, inside + own
    if not count:
        return 0, 0, 0
    candidates = found[: count : count // _MOST_CANDIDATES + 1]
    chosen = _spread_out(candidates, size, PATCH * (MOST_PATCHES - 1 if size[0] > 1.3 else 4))
    return _into_patches(candidates[chosen], patches), count, inside


@kernel(fastmath=True)
def probe(
    ranges: ndarray, eye: ndarray, box: Float[ndarray, " 9"], half_x: float, half_y: float, out: Float[ndarray, "x y 2"]
) -> int:
    """On a grid about the box, add the shares of rays at its body's height that passed, and that stopped short."""
    cos, sin, rays, floor = np.cos(box[6]), np.sin(box[6]), 0, box[2] - box[5] / 2
    radius = min(half_x / out.shape[0], half_y / out.shape[1], 0.15)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            x, y = ((2 * i + 1) / out.shape[0] - 1) * half_x, ((2 * j + 1) / out.shape[1] - 1) * half_y
            x, y = box[0] + cos * x - sin * y, box[1] + sin * x + cos * y
            before, within, behind = look(ranges, eye, x, y, floor + 0.35, floor + 0.62 * box[5], radius)
            total = before + within + behind
            if total:
                out[i, j, 0] += behind / total
                out[i, j, 1] += before / total
            rays += total
    return rays
