"""Casts rays at a street: a curved ground surface, and bodies that are made of convex solids."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numba import njit
from numpy import ndarray

# Columns of a solid, in its body's frame. A solid is an ellipsoid, or a box whose top is drawn in at the front, back
# and sides and whose upright edges are bevelled. LEAN shears it forwards; SWING does so in step with the body's gait.
X, Y, Z, HALF_X, HALF_Y, HALF_Z, ROUND, FRONT, BACK, SIDE, BEVEL, LEAN, SWING, CLEAR, RED, GREEN, BLUE = range(17)
GROUND, SKY = -1, -2
KERB_M = 0.14
_SECTORS = 360


class Terrain(NamedTuple):
    """A road along a circular arc that starts at the origin, on rolling ground."""

    curvature_per_m: float
    left_kerb_m: float
    right_kerb_m: float
    crossing_at_m: float
    crossing_half_width_m: float
    waves: Float[ndarray, "w 4"]  # amplitude, wave vector, phase


class Bodies(NamedTuple):
    """Where everything stands at one moment."""

    base_m: Float[ndarray, "b 3"]  # the middle of the footprint
    yaw_rad: Float[ndarray, " b"]
    slope: Float[ndarray, "b 2"]  # a body is sheared to stand on the ground
    gait: Float[ndarray, " b"]
    extent_m: Float[ndarray, "b 3"]  # half length, half width and top of all its solids
    first_solid: Int[ndarray, " b+1"]
    solids: Float[ndarray, "s 17"]


class Hits(NamedTuple):
    distance_m: Float[ndarray, " n"]
    body: Int[ndarray, " n"]  # or GROUND or SKY
    solid: Int[ndarray, " n"]
    normal: Float[ndarray, "n 3"]


@njit(cache=True, fastmath=True, inline="always")
def height_and_slope(waves: ndarray, x: float, y: float) -> tuple[float, float, float]:
    height = dx = dy = 0.0
    for w in range(len(waves)):
        # Each wave is a pair of parabolas, which is much like a sine and far cheaper.
        turns = (waves[w, 1] * x + waves[w, 2] * y + waves[w, 3]) / (2 * np.pi)
        phase = 2 * (turns - np.floor(turns)) - 1
        rise = waves[w, 0] * (4 - 8 * abs(phase)) / np.pi
        height = height + waves[w, 0] * 4 * phase * (1 - abs(phase))
        dx = dx + rise * waves[w, 1]
        dy = dy + rise * waves[w, 2]
    return height, dx, dy


@njit(cache=True, fastmath=True)
def _road_coordinates(road: tuple[float, ...], x: float, y: float) -> tuple[float, float, bool]:
    """Distance along the road, distance to the left of its middle, and whether the place is behind a kerb."""
    k, left_kerb, right_kerb, crossing_at, crossing_half_width = road
    along, left = np.arctan2(k * x, 1 - k * y) / k, (1 - np.sqrt((k * x) ** 2 + (1 - k * y) ** 2)) / k
    return along, left, not right_kerb < left < left_kerb and abs(along - crossing_at) > crossing_half_width


@njit(cache=True)
def survey(terrain: Terrain, xy: Float[ndarray, "n 2"]) -> Float[ndarray, "n 6"]:
    """Ground height, its slope in x and y, and the road coordinates of each place."""
    result = np.empty((len(xy), 6))
    for i in range(len(xy)):
        height, dx, dy = height_and_slope(terrain.waves, xy[i, 0], xy[i, 1])
        along, left, raised = _road_coordinates(terrain[:5], xy[i, 0], xy[i, 1])
        result[i] = height + KERB_M * raised, dx, dy, along, left, 1.0 * raised
    return result


@njit(cache=True, fastmath=True)
def _hit_ground(terrain: Terrain, origin: ndarray, directions: ndarray, limit: float) -> ndarray:
    """Newton's method for each ray, first on the road's surface and then, behind a kerb, on the pavement's."""
    result, road, waves = np.full(len(directions), limit), terrain[:5], terrain.waves
    for i in range(len(directions)):
        distance, lift, dx, dy, dz = 0.0, 0.0, directions[i, 0], directions[i, 1], directions[i, 2]
        for _ in range(12 if dz < 0.1 else 0):
            x, y = origin[0] + distance * dx, origin[1] + distance * dy
            height, sx, sy = height_and_slope(waves, x, y)
            gap = origin[2] + distance * dz - height - lift
            if abs(gap) < 0.01:
                if lift > 0 or not _road_coordinates(road, x, y)[2]:
                    result[i] = min(distance, limit)
                    break
                lift, gap = KERB_M, gap - KERB_M
            distance += min(gap / max(sx * dx + sy * dy - dz, 1e-3), 35.0)
            if distance > limit + 35.0:
                break
    return result


@njit(cache=True, fastmath=True)
def _clip(span: tuple, nx: float, ny: float, nz: float, offset: float, ray: tuple) -> tuple:
    """Narrow (enter, leave, normal at entry) of a ray to the half space n.p <= offset."""
    speed, room = nx * ray[3] + ny * ray[4] + nz * ray[5], offset - nx * ray[0] - ny * ray[1] - nz * ray[2]
    if abs(speed) < 1e-9:
        speed = 1e-9
    at = room / speed
    if speed < 0 and at > span[0]:
        return at, span[1], nx, ny, nz
    if speed > 0 and at < span[1]:
        return span[0], at, span[2], span[3], span[4]
    return span


@njit(cache=True, fastmath=True)
def _misses(ray: tuple, x: float, y: float, z: float, hx: float, hy: float, hz: float) -> bool:
    """Whether a ray's line passes by a box, by separating axes."""
    ox, oy, oz, dx, dy, dz = ray[0] - x, ray[1] - y, ray[2] - z, ray[3], ray[4], ray[5]
    aside = abs(ox * dy - oy * dx) > hx * abs(dy) + hy * abs(dx)
    return bool(
        aside
        | (abs(ox * dz - oz * dx) > hx * abs(dz) + hz * abs(dx))
        | (abs(oy * dz - oz * dy) > hy * abs(dz) + hz * abs(dy))
    )


@njit(cache=True, fastmath=True, inline="always")
def _hit_solid(solids: ndarray, s: int, gait: float, body_ray: tuple) -> tuple:
    hx, hy, hz = solids[s, HALF_X], solids[s, HALF_Y], solids[s, HALF_Z]
    swing = solids[s, SWING] * gait
    lean, oz = solids[s, LEAN] + swing, body_ray[2] - solids[s, Z]
    ox, oy = body_ray[0] - solids[s, X] - lean * oz + swing * hz, body_ray[1] - solids[s, Y]
    dx, dy, dz = body_ray[3] - lean * body_ray[5], body_ray[4], body_ray[5]
    if solids[s, ROUND]:
        ox, oy, oz, dx, dy, dz = ox / hx, oy / hy, oz / hz, dx / hx, dy / hy, dz / hz
        a, b = dx * dx + dy * dy + dz * dz, ox * dx + oy * dy + oz * dz
        square = b * b - a * (ox * ox + oy * oy + oz * oz - 1)
        if square < 0:
            return 1.0, 0.0, 0.0, 0.0, 1.0
        at = (-b - np.sqrt(square)) / a
        return at, (-b + np.sqrt(square)) / a, (ox + at * dx) / hx, (oy + at * dy) / hy, (oz + at * dz) / hz
    ray = ox, oy, oz, dx, dy, dz
    front, back, side = solids[s, FRONT] / 2, solids[s, BACK] / 2, solids[s, SIDE] / 2
    span = _clip(_clip((-1e9, 1e9, 0.0, 0.0, 1.0), 0.0, 0.0, 1.0, hz, ray), 0.0, 0.0, -1.0, hz, ray)
    span = _clip(_clip(span, 1.0, 0.0, front / hz, hx - front, ray), -1.0, 0.0, back / hz, hx - back, ray)
    for sign in (-1.0, 1.0):
        span = _clip(span, 0.0, sign, side / hz, hy - side, ray)
        if span[0] < span[1]:
            corner = hx + hy - solids[s, BEVEL]
            span = _clip(_clip(span, 1.0, sign, 0.0, corner, ray), -1.0, sign, 0.0, corner, ray)
    return span[0], span[1], span[2], span[3], span[4]


@njit(cache=True)
def _by_sector(bodies: Bodies, origin: ndarray, limit: float) -> tuple[ndarray, ndarray, ndarray]:
    """For each bearing from the origin, the bodies that may lie there, nearest first."""
    east, north = bodies.base_m[:, 0] - origin[0], bodies.base_m[:, 1] - origin[1]
    distance, radius = np.hypot(east, north), np.hypot(bodies.extent_m[:, 0], bodies.extent_m[:, 1])
    nearest = distance - radius
    listed, counts = np.empty((_SECTORS, len(east)), np.int32), np.zeros(_SECTORS, np.int32)
    for b in np.argsort(nearest):
        if nearest[b] > limit:
            break
        half = np.pi if nearest[b] <= 0 else np.arcsin(radius[b] / distance[b])
        bearing = np.arctan2(north[b], east[b]) + 3 * np.pi
        first = int((bearing - half) * _SECTORS / (2 * np.pi))
        for sector in range(first, min(int((bearing + half) * _SECTORS / (2 * np.pi)) + 1, first + _SECTORS)):
            listed[sector % _SECTORS, counts[sector % _SECTORS]] = b
            counts[sector % _SECTORS] += 1
    return listed, counts, nearest


@njit(cache=True, fastmath={"contract", "reassoc", "arcp"})
def cast(terrain: Terrain, bodies: Bodies, origin: ndarray, directions: ndarray, limit_m: float, seed: int) -> Hits:
    """The first hit of each unit direction. A ray passes a solid with the probability in its CLEAR column."""
    np.random.seed(seed)
    n, solids = len(directions), bodies.solids
    distance = _hit_ground(terrain, origin, directions, limit_m)
    body, solid, normal = np.full(n, SKY), np.zeros(n, np.int64), np.zeros((n, 3))
    listed, counts, nearest = _by_sector(bodies, origin, limit_m)
    cos, sin, start = np.cos(bodies.yaw_rad), np.sin(bodies.yaw_rad), origin - bodies.base_m
    start_x, start_y = cos * start[:, 0] + sin * start[:, 1], cos * start[:, 1] - sin * start[:, 0]
    start_z = start[:, 2] - bodies.slope[:, 0] * start[:, 0] - bodies.slope[:, 1] * start[:, 1]
    extent, slope, first_solid, gait = bodies.extent_m, bodies.slope, bodies.first_solid, bodies.gait
    for i in range(n):
        dx, dy, dz = directions[i, 0], directions[i, 1], directions[i, 2]
        best = distance[i]
        if best < limit_m:
            body[i], normal[i, 2] = GROUND, 1.0
        sector = int((np.arctan2(dy, dx) + np.pi) * _SECTORS / (2 * np.pi)) % _SECTORS
        for k in range(counts[sector]):
            b = listed[sector, k]
            if nearest[b] > best:
                break
            up = dz - slope[b, 0] * dx - slope[b, 1] * dy
            ray = start_x[b], start_y[b], start_z[b], cos[b] * dx + sin[b] * dy, cos[b] * dy - sin[b] * dx, up
            if _misses(ray, 0.0, 0.0, extent[b, 2] / 2, extent[b, 0], extent[b, 1], extent[b, 2] / 2 + 0.3):
                continue
            for s in range(first_solid[b], first_solid[b + 1]):
                reach = solids[s, HALF_X] + (abs(solids[s, LEAN]) + 2 * abs(solids[s, SWING])) * solids[s, HALF_Z]
                if _misses(ray, solids[s, X], solids[s, Y], solids[s, Z], reach, solids[s, HALF_Y], solids[s, HALF_Z]):
                    continue
                enter, leave, nx, ny, nz = _hit_solid(solids, s, gait[b], ray)
                if not 0 < enter < min(leave, best) or (solids[s, CLEAR] and np.random.random() < solids[s, CLEAR]):
                    continue
                if solids[s, CLEAR] and solids[s, ROUND]:  # foliage answers from some way inside
                    enter += min(np.random.exponential(0.2), leave - enter)
                if enter < best:
                    best, body[i], solid[i], length = enter, b, s, np.sqrt(nx * nx + ny * ny + nz * nz)
                    normal[i, 0] = (cos[b] * nx - sin[b] * ny) / length
                    normal[i, 1] = (sin[b] * nx + cos[b] * ny) / length
                    normal[i, 2] = nz / length
        distance[i] = best
    return Hits(distance, body, solid, normal)
