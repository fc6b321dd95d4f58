"""Chains observations into tracks, offline: the surest chain in the whole log is taken first, grown both ways."""

import heapq
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numba import njit
from numpy import ndarray

from .observations import CLUSTER, Observations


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
_LEAST_GAIN = 0.5


def motions_of(family: int) -> tuple[Motion, Motion]:
    return _MOTIONS[family if family < len(_MOTIONS) else 1]


class _Pool(NamedTuple):
    times_s: ndarray
    starts: ndarray  # of each frame's observations
    frame: ndarray
    xy: ndarray
    covariance: ndarray
    odds: ndarray
    free: ndarray


@njit(cache=True, fastmath=True)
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
def _gain(pool: _Pool, o: int, state: ndarray, cov: ndarray, motion: Motion) -> float:
    """The log likelihood ratio of an observation belonging to the track, against its being stray."""
    dx, dy, floor = pool.xy[o, 0] - state[0], pool.xy[o, 1] - state[1], motion.floor_m**2
    a, b, c = cov[0, 0] + pool.covariance[o, 0] + floor, cov[0, 1] + pool.covariance[o, 1], cov[1, 1] + pool.covariance[o, 2] + floor
    determinant = a * c - b * b
    distance = (c * dx * dx - 2 * b * dx * dy + a * dy * dy) / determinant
    if distance > _GATE:
        return -99.0
    return float(pool.odds[o] - distance / 2 + np.log(motion.clutter_area_m2 / (2 * np.pi * np.sqrt(determinant))))


@njit(cache=True, fastmath=True)
def _update(pool: _Pool, o: int, state: ndarray, cov: ndarray, motion: Motion) -> None:
    dx, dy, floor = pool.xy[o, 0] - state[0], pool.xy[o, 1] - state[1], motion.floor_m**2
    a, b, c = cov[0, 0] + pool.covariance[o, 0] + floor, cov[0, 1] + pool.covariance[o, 1], cov[1, 1] + pool.covariance[o, 2] + floor
    determinant, rows = a * c - b * b, cov[:2].copy()
    for i in range(4):
        kx, ky = (rows[0, i] * c - rows[1, i] * b) / determinant, (rows[1, i] * a - rows[0, i] * b) / determinant
        state[i] += kx * dx + ky * dy
        for j in range(4):
            cov[i, j] -= kx * rows[0, j] + ky * rows[1, j]


@njit(cache=True)
def _follow(pool: _Pool, known: list[int], step: int, motion: Motion, most: int) -> tuple[list[int], float]:
    """Filter through the known observations, then go on in the same direction of time. Returns the best chain."""
    state, cov, moves = np.zeros(4), np.diag(np.array([1e4, 1e4, 0.0, 0.0])), motion.speed_std_mps > 0
    state[:2], cov[2, 2], cov[3, 3] = pool.xy[known[0]], motion.speed_std_mps**2, motion.speed_std_mps**2
    _update(pool, known[0], state, cov, motion)
    chain, frame, total = [known[0]], pool.frame[known[0]], pool.odds[known[0]]
    best_total, best_length, seen_s = total, 1, pool.times_s[frame]
    while 0 <= frame + step < len(pool.times_s) and len(chain) < most:
        _predict(state, cov, pool.times_s[frame + step] - pool.times_s[frame], motion.acceleration, moves)
        frame += step
        chosen, best, unseen_s = -1, 0.0, abs(pool.times_s[frame] - seen_s)
        if len(chain) < len(known):
            if pool.frame[known[len(chain)]] == frame:
                chosen = known[len(chain)]
                best = max(_gain(pool, chosen, state, cov, motion), -8.0)
        elif unseen_s > motion.patience_s:
            break
        else:
            reach = 6 + 4 * np.sqrt(cov[0, 0] + cov[1, 1])
            for o in range(pool.starts[frame], pool.starts[frame + 1]):
                if pool.free[o] and abs(pool.xy[o, 0] - state[0]) + abs(pool.xy[o, 1] - state[1]) < 2 * reach:
                    gain = _gain(pool, o, state, cov, motion)
                    if gain > best:
                        chosen, best = o, gain
        if chosen >= 0:
            _update(pool, chosen, state, cov, motion)
            chain.append(chosen)
            total += best - _MISS_PER_S * min(max(unseen_s - 0.5, 0.0), 3.0)
            seen_s = pool.times_s[frame]
            if total > best_total or len(chain) <= len(known):
                best_total, best_length = total, len(chain)
    return chain[:best_length], best_total


@njit(cache=True)
def _grow(pool: _Pool, seed: int, motion: Motion) -> tuple[list[int], float]:
    """The best chain through an observation. Its speed is unknown, so each possible second observation is tried."""
    start, direction, best, frame = [seed], 1, -np.inf, pool.frame[seed]
    for step in (1, -1):
        other = frame + step
        while motion.speed_std_mps > 0 and 0 <= other < len(pool.times_s):
            gap_s = abs(pool.times_s[other] - pool.times_s[frame])
            if gap_s > 1.1 and other != frame + step:
                break
            for o in range(pool.starts[other], pool.starts[other + 1]):
                apart = np.hypot(pool.xy[o, 0] - pool.xy[seed, 0], pool.xy[o, 1] - pool.xy[seed, 1])
                if pool.free[o] and apart < 4 * motion.speed_std_mps * gap_s + 0.5:
                    total = _follow(pool, [seed, o], step, motion, _LOOKAHEAD + 2)[1]
                    if total > best:
                        start, direction, best = [seed, o], step, total
            other += step * max(abs(other - frame), 1)
    chain = _follow(pool, start, direction, motion, 10**9)[0]
    return _follow(pool, chain[::-1], -direction, motion, 10**9)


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
    odds = np.minimum(seen.logit, 1.5) * 0.8
    pool = _Pool(times_s, starts, seen.frame, np.ascontiguousarray(seen.xy_m), seen.covariance, odds, np.ones(len(seen), bool))
    seeds = [int(o) for o in np.argsort(-seen.logit, kind="stable") if seen.logit[o] > -1.2 and seen.kind[o] != CLUSTER]
    tracks = []
    for _ in range(4):  # a seed that lay in a chain which was not taken gets its turn in the next round
        queue, covered = [], ~pool.free
        for seed in seeds:
            if not covered[seed]:
                rank, _, chain = _best_chain(pool, seed, motions_of(family))
                covered[chain] = True
                queue.append((-rank, seed))
        heapq.heapify(queue)
        while queue:
            _, seed = heapq.heappop(queue)
            if not pool.free[seed]:
                continue
            rank, total, chain = _best_chain(pool, seed, motions_of(family))
            if queue and rank < -queue[0][0] - 1e-9:
                heapq.heappush(queue, (-rank, seed))
            elif total > _LEAST_GAIN:
                tracks.append(_claim(seen, pool, sorted(chain), motions_of(family)[0].same_place_m))
    return tracks


def _claim(seen: Observations, pool: _Pool, chain: list[int], same_place_m: float) -> Int[ndarray, " n"]:
    """Take a chain with the duplicates of its observations, and retire their rival readings."""
    members = []
    for o in chain:
        rows = slice(pool.starts[seen.frame[o]], pool.starts[seen.frame[o] + 1])
        same = pool.free[rows] & (np.hypot(*(pool.xy[rows] - pool.xy[o]).T) < same_place_m)
        members.append(np.flatnonzero(same) + rows.start)
        # A doubtful reading does not retire a likelier one: that may be the real object of the 2D box.
        rivals = (seen.source[rows] == seen.source[o]) & (seen.logit[rows] < seen.logit[o] + 1.5)
        pool.free[rows] &= ~same & ~rivals
    return np.concatenate(members)
