"""Blends ellipses front to back, and the gradients back.

Threads take tiles whose state fits the CPU's first cache. Within a tile, one ellipse after another is laid over blocks
of 4 x 4 pixels, a block at a time. The backward pass walks in the same order, and so needs no stored state.
"""

import numpy as np
from jaxtyping import Float, Int
from numba import njit, prange
from numpy import ndarray

from .lanes import LANES, Lanes, any_positive, exp2, filled, if_above, inline, load, magnitude, store, total
from .projection import CHANNELS, DEPTH, LEAST_ALPHA, OPACITY, PULL, REACH_X, REACH_Y, XX, XY, YY, X, Y

MOST_ALPHA, LEAST_LIGHT = 0.999, 1e-4
_TILE, _BLOCK = 32, 4
_SIDE = _TILE // _BLOCK
_LOG2_E = 1.442695041
_ACROSS = np.float32(np.arange(LANES) % _BLOCK + 0.5)
_DOWN = np.float32(np.arange(LANES) // _BLOCK + 0.5)
_SCATTER = 7919  # a prime, which deals each thread tiles from all over the image


@inline
def _span(centre: float, reach: float, step: int, count: int) -> tuple[int, int]:
    """The cells of `step` pixels that hold a pixel's centre within reach."""
    return int(max(centre - reach + 0.5, 0.0) / step), int(min((centre + reach - 0.5) / step + 1, count))


def near_to_far(ellipses: Float[ndarray, "n columns"]) -> Int[ndarray, " m"]:
    """The ellipses that touch a pixel. Positive floats sort as their bits do, and numpy sorts integers fastest."""
    return np.asarray(np.sort(_depth_keys(ellipses)) & 0xFFFFFFFF)


@njit(cache=True)
def _depth_keys(ellipses: ndarray) -> ndarray:
    keys, bits, count = np.empty(len(ellipses), np.int64), ellipses.view(np.int32), 0
    for i in range(len(ellipses)):
        keys[count] = (np.int64(bits[i, DEPTH]) << 32) | i
        count += bits[i, DEPTH] != 0
    return keys[:count]


@njit(cache=True, fastmath=True, error_model="numpy")
def bin_into_tiles(ellipses: Float[ndarray, "n columns"], width: int, height: int) -> tuple[ndarray, ndarray]:
    """The ellipses of each tile in their given order, all in one list, and where each tile's begin."""
    across, down = -(-width // _TILE), -(-height // _TILE)
    spans, counts = np.empty((len(ellipses), 4), np.int16), np.zeros(across * down + 1, np.int64)
    for k in range(len(ellipses)):
        spans[k, 0], spans[k, 1] = _span(ellipses[k, X], ellipses[k, REACH_X], _TILE, across)
        spans[k, 2], spans[k, 3] = _span(ellipses[k, Y], ellipses[k, REACH_Y], _TILE, down)
        for row in range(spans[k, 2], spans[k, 3]):
            for column in range(spans[k, 0], spans[k, 1]):
                counts[row * across + column + 1] += 1
    starts = np.cumsum(counts)
    members, ends = np.empty(starts[-1], np.int32), starts.copy()
    for k in range(len(ellipses)):
        for row in range(spans[k, 2], spans[k, 3]):
            for column in range(spans[k, 0], spans[k, 1]):
                members[ends[row * across + column]] = k
                ends[row * across + column] += 1
    return members, starts


@inline
def _tile(turn: int, tiles: int, width: int) -> tuple[int, int, int]:
    tile, across = int(np.int64(turn)) * (_SCATTER if tiles % _SCATTER else 1) % tiles, -(-width // _TILE)
    return tile, tile % across * _TILE, tile // across * _TILE


@inline
def _place(y: int, x: int) -> tuple[int, int]:
    return y // _BLOCK * _SIDE + x // _BLOCK, y % _BLOCK * _BLOCK + x % _BLOCK


@inline
def _blocks(ellipses: ndarray, i: int, left: int, top: int, columns: int, rows: int) -> tuple[int, int, int, int]:
    x0, x1 = _span(ellipses[i, X] - left, ellipses[i, REACH_X], _BLOCK, -(-columns // _BLOCK))
    y0, y1 = _span(ellipses[i, Y] - top, ellipses[i, REACH_Y], _BLOCK, -(-rows // _BLOCK))
    return x0, x1, y0, y1


@inline
def _channels(ellipses: ndarray, i: int) -> tuple[float, float, float, float]:
    return ellipses[i, CHANNELS], ellipses[i, CHANNELS + 1], ellipses[i, CHANNELS + 2], ellipses[i, CHANNELS + 3]


@inline
def _shape(ellipses: ndarray, i: int, left: int, top: int) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]:
    """The first block's offsets from the centre, the exponent's coefficients, and the opacity."""
    return (
        load(_ACROSS, 0) + (left - ellipses[i, X]),
        load(_DOWN, 0) + (top - ellipses[i, Y]),
        filled(ellipses[i, XX]) * (-0.5 * _LOG2_E),
        filled(ellipses[i, XY]) * -_LOG2_E,
        filled(ellipses[i, YY]) * (-0.5 * _LOG2_E),
        filled(ellipses[i, OPACITY]),
    )


@inline
def _cover(strength: Lanes, light: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """An ellipse's alpha, its share of each pixel, and the light left. A pixel that would go dark takes no more."""
    alpha = if_above(strength, MOST_ALPHA, MOST_ALPHA, if_above(LEAST_ALPHA, strength, 0.0, strength))
    weight = alpha * light
    left = light - weight
    return alpha, if_above(left, LEAST_LIGHT, weight, 0.0), if_above(left, LEAST_LIGHT, left, 0.0)


@njit(cache=True, parallel=True, fastmath=True, error_model="numpy")
def composite(
    ellipses: Float[ndarray, "n columns"], members: Int[ndarray, " m"], starts: ndarray, width: int, height: int
) -> Float[ndarray, "5 height width"]:
    """Four channels, and alpha."""
    image = np.empty((5, height, width), np.float32)
    for turn in prange(len(starts) - 1):
        tile, left, top = _tile(turn, len(starts) - 1, width)
        columns, rows = min(_TILE, width - left), min(_TILE, height - top)
        state = np.zeros((_SIDE * _SIDE, 6, LANES), np.float32)
        state[:, 5] = 1
        for member in range(starts[tile], starts[tile + 1]):
            i = members[member]
            x0, x1, y0, y1 = _blocks(ellipses, i, left, top, columns, rows)
            across, down, xx, xy, yy, opacity = _shape(ellipses, i, left, top)
            c0, c1, c2, c3 = _channels(ellipses, i)
            for by in range(y0, y1):
                dy = down + by * _BLOCK
                for bx in range(x0, x1):
                    at, dx = 6 * (by * _SIDE + bx), across + bx * _BLOCK
                    light = load(state, at + 5)
                    if not any_positive(light):
                        continue
                    _, weight, light = _cover(opacity * exp2((xx * dx + xy * dy) * dx + yy * dy * dy), light)
                    store(state, at, load(state, at) + weight * c0)
                    store(state, at + 1, load(state, at + 1) + weight * c1)
                    store(state, at + 2, load(state, at + 2) + weight * c2)
                    store(state, at + 3, load(state, at + 3) + weight * c3)
                    store(state, at + 4, load(state, at + 4) + weight)
                    store(state, at + 5, light)
        for y in range(rows):
            for x in range(columns):
                block, lane = _place(y, x)
                for k in range(5):
                    image[k, top + y, left + x] = state[block, k, lane]
    return image


@njit(cache=True, parallel=True, fastmath=True, error_model="numpy")
def _member_gradients(ellipses: ndarray, members: ndarray, starts: ndarray, image: ndarray, grad: ndarray) -> ndarray:
    _, height, width = image.shape
    out = np.zeros((len(members), LANES), np.float32)
    for turn in prange(len(starts) - 1):
        tile, left, top = _tile(turn, len(starts) - 1, width)
        columns, rows = min(_TILE, width - left), min(_TILE, height - top)
        # For each block: the five gradients, the light left, and the part of the loss that lies further back.
        state = np.zeros((_SIDE * _SIDE, 7, LANES), np.float32)
        for y in range(rows):
            for x in range(columns):
                (block, lane), behind = _place(y, x), np.float32(0)
                for k in range(5):
                    state[block, k, lane] = grad[k, top + y, left + x]
                    behind += grad[k, top + y, left + x] * image[k, top + y, left + x]
                state[block, 5, lane], state[block, 6, lane] = 1, behind
        for member in range(starts[tile], starts[tile + 1]):
            i = members[member]
            x0, x1, y0, y1 = _blocks(ellipses, i, left, top, columns, rows)
            across, down, xx, xy, yy, opacity = _shape(ellipses, i, left, top)
            c0, c1, c2, c3 = _channels(ellipses, i)
            d0 = d1 = d2 = d3 = sx = sy = sxx = sxy = syy = s1 = pull = filled(0.0)
            seen = False
            for by in range(y0, y1):
                dy = down + by * _BLOCK
                for bx in range(x0, x1):
                    at, dx = 7 * (by * _SIDE + bx), across + bx * _BLOCK
                    light = load(state, at + 5)
                    if not any_positive(light):
                        continue
                    strength = opacity * exp2((xx * dx + xy * dy) * dx + yy * dy * dy)
                    alpha, weight, light = _cover(strength, light)
                    g0, g1, g2, g3 = load(state, at), load(state, at + 1), load(state, at + 2), load(state, at + 3)
                    own = weight * (g0 * c0 + g1 * c1 + g2 * c2 + g3 * c3 + load(state, at + 4))
                    rest = load(state, at + 6) - own
                    store(state, at + 5, light)
                    store(state, at + 6, rest)
                    # The gradient of the logarithm of the strength.
                    g = if_above(
                        weight, 0.0, if_above(strength, MOST_ALPHA, 0.0, own - rest * alpha / (1.0 - alpha)), 0.0
                    )
                    gx, gy, seen = g * dx, g * dy, True
                    d0, d1, d2, d3 = d0 + weight * g0, d1 + weight * g1, d2 + weight * g2, d3 + weight * g3
                    s1, sx, sy, sxx, sxy, syy = s1 + g, sx + gx, sy + gy, sxx + gx * dx, sxy + gx * dy, syy + gy * dy
                    pull = pull + magnitude(2.0 * xx * gx + xy * gy) + magnitude(xy * gx + 2.0 * yy * gy)
            if seen:
                out[member, X] = total(2.0 * xx * sx + xy * sy) / -_LOG2_E
                out[member, Y] = total(xy * sx + 2.0 * yy * sy) / -_LOG2_E
                out[member, XX], out[member, XY], out[member, YY] = -total(sxx) / 2, -total(sxy), -total(syy) / 2
                out[member, OPACITY] = total(s1) / ellipses[i, OPACITY]
                out[member, CHANNELS], out[member, CHANNELS + 1] = total(d0), total(d1)
                out[member, CHANNELS + 2], out[member, CHANNELS + 3] = total(d2), total(d3)
                out[member, PULL] = total(pull) / _LOG2_E
    return out


@njit(cache=True, fastmath=True)
def composite_backward(
    ellipses: Float[ndarray, "n columns"],
    members: Int[ndarray, " m"],
    starts: ndarray,
    image: Float[ndarray, "5 height width"],
    grad: Float[ndarray, "5 height width"],
) -> Float[ndarray, "n gradients"]:
    """The gradient of each ellipse's first ten columns, and its pull. The sum does not depend on the threads."""
    parts, out = _member_gradients(ellipses, members, starts, image, grad), np.zeros((len(ellipses), LANES), np.float32)
    for member in range(len(members)):
        store(out, members[member], load(out, members[member]) + load(parts, member))
    return out
