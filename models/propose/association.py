"""Chains observations into tracks, offline: the surest chain in the whole log is taken first, grown both ways."""

import heapq
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numba import njit
from numpy import ndarray

from .appearance import likeness
from .observations import CLUSTER, GUESSED, Observations
from .smoothing import invert


class Motion(NamedTuple):
    speed_std_mps: float
    acceleration: float  # spectral density, m^2/s^3
    patience_s: float  # the longest time without an observation
    clutter_area_m2: float  # ground area for each stray observation in a frame
    floor_m: float  # the least error of an observation
    same_place_m: float  # two observations as close as this, in one frame, are one object


# By family: an object that stays in place, and one that moves. Further classes move as people do.
_MOTIONS = (
    (Motion(0.0, 0.004, 12.0, 60.0, 0.2, 1.5), Motion(9.0, 1.6, 2.6, 60.0, 0.2, 1.5)),
    (Motion(0.0, 0.003, 6.0, 14.0, 0.08, 0.32), Motion(1.6, 0.12, 3.1, 14.0, 0.08, 0.32)),
    (Motion(0.0, 0.003, 8.0, 25.0, 0.12, 0.55), Motion(4.5, 0.7, 2.6, 25.0, 0.12, 0.55)),
)
_MISS_PER_S = 0.7
_GATE = 14.0  # squared Mahalanobis distance
_LOOKAHEAD = 4
_MOST_LIKENESS = 3.0
_LEAST_GAIN = 0.5


def motions_of(family: int) -> tuple[Motion, Motion]:
    return _MOTIONS[family if family < len(_MOTIONS) else 1]


class _Pool(NamedTuple):
    times_s: ndarray
    starts: ndarray  # of each frame's observations
    frame: ndarray
    xs: ndarray
    seen: ndarray  # place, covariance, log odds, and whether it has a look
    looks: ndarray
    free: ndarray


@njit(cache=True, fastmath=True, inline="always")
def _predict(state: ndarray, cov: ndarray, dt: float, acceleration: float, moves: bool) -> None:
    for axis in range(2):
        state[axis] += dt * state[axis + 2]
        for k in range(4):
            cov[axis, k] += dt * cov[axis + 2, k]
    for axis in range(2):
        for k in range(4):
            cov[k, axis] += dt * cov[k, axis + 2]
    for axis in range(2):
        cov[axis, axis] += acceleration * abs(dt) ** (3 if moves else 1) / 3
        if moves:
            cov[axis, axis + 2] += acceleration * dt * abs(dt) / 2
            cov[axis + 2, axis] += acceleration * dt * abs(dt) / 2
            cov[axis + 2, axis + 2] += acceleration * abs(dt)


@njit(cache=True, fastmath=True, inline="always")
def _innovation(seen: ndarray, o: int, state: ndarray, cov: ndarray) -> tuple[float, float, float, float, float]:
    """An observation's offset from the prediction, and that offset's covariance."""
    return (
        seen[o, 0] - state[0],
        seen[o, 1] - state[1],
        cov[0, 0] + seen[o, 2],
        cov[0, 1] + seen[o, 3],
        cov[1, 1] + seen[o, 4],
    )


@njit(cache=True, fastmath=True)
def _gain(innovation: tuple[float, float, float, float, float], clutter_area_m2: float) -> float:
    """The log likelihood ratio of an observation belonging to the track, against its being stray."""
    dx, dy, a, b, c = innovation
    determinant = a * c - b * b
    distance = (c * dx * dx - 2 * b * dx * dy + a * dy * dy) / determinant
    if distance > _GATE:
        return -99.0
    return float(np.log(clutter_area_m2 / (2 * np.pi * np.sqrt(determinant))) - distance / 2)


@njit(cache=True, fastmath=True)
def _update(innovation: tuple[float, float, float, float, float], state: ndarray, cov: ndarray) -> None:
    dx, dy, a, b, c = innovation
    determinant, xs, ys = (
        a * c - b * b,
        (cov[0, 0], cov[0, 1], cov[0, 2], cov[0, 3]),
        (cov[1, 0], cov[1, 1], cov[1, 2], cov[1, 3]),
    )
    for i in range(4):
        kx, ky = (xs[i] * c - ys[i] * b) / determinant, (ys[i] * a - xs[i] * b) / determinant
        state[i] += kx * dx + ky * dy
        for j in range(4):
            cov[i, j] -= kx * xs[j] + ky * ys[j]


@njit(cache=True, fastmath=True)
def _follow(pool: _Pool, known: list[int], step: int, motion: Motion, most: int) -> tuple[list[int], float]:
    """Filter through the known observations, then go on in the same direction of time. Returns the best chain."""
    times_s, starts, frames, xs, seen, looks, free = pool
    state, cov, moves, first = np.zeros(4), np.zeros((4, 4)), motion.speed_std_mps > 0, known[0]
    state[0], state[1], cov[0, 0], cov[0, 1], cov[1, 0], cov[1, 1] = (
        seen[first, 0],
        seen[first, 1],
        seen[first, 2],
        seen[first, 3],
        seen[first, 3],
        seen[first, 4],
    )
    cov[2, 2] = cov[3, 3] = motion.speed_std_mps**2
    chain, frame, total = [first], frames[first], seen[first, 5]
    best_total, best_length, seen_s, look = total, 1, times_s[frame], looks[first].copy()
    while 0 <= frame + step < len(times_s) and len(chain) < most:
        _predict(state, cov, times_s[frame + step] - times_s[frame], motion.acceleration, moves)
        frame += step
        chosen, best, unseen_s = -1, 0.0, abs(times_s[frame] - seen_s)
        if len(chain) < len(known):
            if frames[known[len(chain)]] == frame:
                chosen = known[len(chain)]
                gain = _gain(_innovation(seen, chosen, state, cov), motion.clutter_area_m2)
                if seen[chosen, 6] and look[0]:
                    gain += likeness(looks[chosen], look, unseen_s)
                best = max(gain + seen[chosen, 5], -8.0)
        elif unseen_s > motion.patience_s:
            break
        else:
            x, y, reach = state[0], state[1], 8 * motion.same_place_m + 4 * np.sqrt(cov[0, 0] + cov[1, 1])
            for o in range(starts[frame], starts[frame + 1]):
                if abs(xs[o] - x) < reach and abs(seen[o, 1] - y) < reach and free[o]:
                    gain = _gain(_innovation(seen, o, state, cov), motion.clutter_area_m2) + seen[o, 5]
                    if gain > best - _MOST_LIKENESS and seen[o, 6] and look[0]:
                        gain += likeness(looks[o], look, unseen_s)
                    if gain > best:
                        chosen, best = o, gain
        if chosen >= 0:
            _update(_innovation(seen, chosen, state, cov), state, cov)
            chain.append(chosen)
            for k in range(len(look) if seen[chosen, 6] else 0):
                look[k] += (looks[chosen, k] - look[k]) * (0.6 if look[k] else 1.0)
            total += best - _MISS_PER_S * min(max(unseen_s - 0.5, 0.0), 3.0)
            seen_s = times_s[frame]
            if total > best_total or len(chain) <= len(known):
                best_total, best_length = total, len(chain)
    return chain[:best_length], best_total


@njit(cache=True)
def _grow(pool: _Pool, seed: int, motion: Motion) -> tuple[list[int], float]:
    """The best chain through an observation. Its speed is unknown, so each possible second observation is tried."""
    start, direction, best, frame, seen, free = [seed], 1, -np.inf, pool.frame[seed], pool.seen, pool.free
    for step in (1, -1):
        other = frame + step
        while motion.speed_std_mps > 0 and 0 <= other < len(pool.times_s):
            gap_s = abs(pool.times_s[other] - pool.times_s[frame])
            if gap_s > 1.1 and other != frame + step:
                break
            for o in range(pool.starts[other], pool.starts[other + 1]):
                apart = (seen[o, 0] - seen[seed, 0]) ** 2 + (seen[o, 1] - seen[seed, 1]) ** 2
                doubt = (seen[o, 2] + seen[o, 4]) * seen[o, 6] + (seen[seed, 2] + seen[seed, 4]) * seen[seed, 6]
                if free[o] and seen[o, 5] > -1.2 and apart < (4 * motion.speed_std_mps * gap_s + 0.5) ** 2 + 3 * doubt:
                    total = _follow(pool, [seed, o], step, motion, _LOOKAHEAD + 2)[1]
                    if total > best:
                        start, direction, best = [seed, o], step, total
            other += step * max(abs(other - frame), 1)
    chain = _follow(pool, start, direction, motion, 10**9)[0]
    chain, total = _follow(pool, chain[::-1], -direction, motion, 10**9)
    return chain, total


def _best_chain(pool: _Pool, seed: int, motions: tuple[Motion, Motion]) -> tuple[float, float, list[int]]:
    """Chains are ranked by gain per observation, so that a long one hopping along parked cars loses to each car."""
    ranked = []
    for motion in motions:
        chain, total = _grow(pool, seed, motion)
        ranked.append((total / (len(chain) + 3), total, chain))
    return max(ranked)


def associate(seen: Observations, times_s: Float[ndarray, " frames"], family: int) -> list[Int[ndarray, " n"]]:
    """The observations of each track of one family, by frame. A track may hold several from one frame."""
    starts = np.searchsorted(seen.frame, np.arange(len(times_s) + 1))
    covariance = seen.covariance + motions_of(family)[0].floor_m ** 2 * np.array([1, 0, 1])
    packed = np.column_stack([seen.xy_m, covariance, np.minimum(seen.logit, 1.5) * 0.8, seen.kind == GUESSED])
    pool = _Pool(times_s, starts, seen.frame, packed[:, 0].copy(), packed, seen.look, np.ones(len(seen), bool))
    seeds = [int(o) for o in np.argsort(-seen.logit, kind="stable") if seen.logit[o] > -1.2 and seen.kind[o] != CLUSTER]
    tracks, tried = [], np.zeros(len(seen), bool)
    for _ in range(4):  # a seed that lay in a chain which was not taken gets its turn in the next round
        queue, covered = [], tried | ~pool.free
        for seed in seeds:
            if not covered[seed]:
                rank, total, chain = _best_chain(pool, seed, motions_of(family))
                covered[chain] = tried[seed] = True
                queue.append((-rank, seed, total, chain))
        heapq.heapify(queue)
        while queue:
            _, seed, total, chain = heapq.heappop(queue)
            if not pool.free[seed] or total < _LEAST_GAIN:
                continue
            if pool.free[chain].all():
                tracks.append(_claim(seen, pool, sorted(chain), motions_of(family)[0].same_place_m))
            else:
                rank, total, chain = _best_chain(pool, seed, motions_of(family))
                heapq.heappush(queue, (-rank, seed, total, chain))
    return tracks


def _claim(seen: Observations, pool: _Pool, chain: list[int], same_place_m: float) -> Int[ndarray, " n"]:
    """Take a chain with the duplicates of its observations, and retire their rival readings."""
    members = []
    for o in chain:
        rows = slice(pool.starts[seen.frame[o]], pool.starts[seen.frame[o] + 1])
        # Two guesses at the range of one object lie as far apart as they are unsure.
        slack = same_place_m**2 * np.array([1, 0, 1]) + (seen.kind[o] == GUESSED) * 2 * seen.covariance[o]
        (x, y), (a, b, c) = (seen.xy_m[rows] - seen.xy_m[o]).T, invert(slack)
        same = pool.free[rows] & (a * x * x + 2 * b * x * y + c * y * y < 1)
        members.append(np.flatnonzero(same) + rows.start)
        # A doubtful reading does not retire a likelier one: that may be the real object of the 2D box.
        rivals = (seen.source[rows] == seen.source[o]) & (seen.logit[rows] < seen.logit[o] + 1.5)
        pool.free[rows] &= ~same & ~rivals
    return np.concatenate(members)
