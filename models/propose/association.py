"""Chains observations into tracks, offline: the surest chain in the whole log is taken first, grown both ways."""

import heapq
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy import ndarray

from ..kernels import kernel, subroutine
from ..threads import in_threads
from .appearance import likeness
from .observations import CLUSTER, GUESSED, Observations
from .smoothing import invert, squared_distance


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
_SEED_LOG_ODDS = -1.2
_X, _Y, _XX, _XY, _YY, _LOG_ODDS, _GUESSED = range(7)  # columns of _Pool.seen


def motions_of(family: int) -> tuple[Motion, Motion]:
    return _MOTIONS[family if family < len(_MOTIONS) else 1]


class _Pool(NamedTuple):
    times_s: ndarray
    starts: ndarray  # of each frame's observations
    frame: ndarray
    xs: ndarray  # the first column of `seen` on its own, which is quicker to search
    seen: ndarray
    looks: ndarray
    free: ndarray


@subroutine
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


@subroutine
def _innovation(seen: ndarray, o: int, state: ndarray, cov: ndarray) -> tuple[float, float, float, float, float]:
    """An observation's offset from the prediction, and that offset's covariance."""
    return (
        seen[o, _X] - state[0],
        seen[o, _Y] - state[1],
        cov[0, 0] + seen[o, _XX],
        cov[0, 1] + seen[o, _XY],
        cov[1, 1] + seen[o, _YY],
    )


@subroutine
def _gain(innovation: tuple[float, float, float, float, float], clutter_area_m2: float) -> float:
    """The log likelihood ratio of an observation belonging to the track, against its being stray."""
    dx, dy, a, b, c = innovation
    determinant = a * c - b * b
    distance = (c * dx * dx - 2 * b * dx * dy + a * dy * dy) / determinant
    if distance > _GATE:
        return -99.0
    return float(np.log(clutter_area_m2 / (2 * np.pi * np.sqrt(determinant))) - distance / 2)


@subroutine
def _update(innovation: tuple[float, float, float, float, float], state: ndarray, cov: ndarray) -> None:
    dx, dy, a, b, c = innovation
    determinant = a * c - b * b
    xs = (cov[0, 0], cov[0, 1], cov[0, 2], cov[0, 3])
    ys = (cov[1, 0], cov[1, 1], cov[1, 2], cov[1, 3])
    for i in range(4):
        kx, ky = (xs[i] * c - ys[i] * b) / determinant, (ys[i] * a - xs[i] * b) / determinant
        state[i] += kx * dx + ky * dy
        for j in range(4):
            cov[i, j] -= kx * xs[j] + ky * ys[j]


@subroutine
def _follow(pool: _Pool, chain: ndarray, known: int, step: int, motion: Motion) -> tuple[int, float]:
    """Filter through the `known` observations that begin `chain`, then add more in the same direction of time.

    Gives the length at which the chain is best, and its gain.
    """
    times_s, starts, frames, xs, seen, looks, free = pool
    state, cov, moves, first = np.zeros(4), np.zeros((4, 4)), motion.speed_std_mps > 0, chain[0]
    state[0], state[1], cov[0, 0], cov[1, 1] = seen[first, _X], seen[first, _Y], seen[first, _XX], seen[first, _YY]
    cov[0, 1] = cov[1, 0] = seen[first, _XY]
    cov[2, 2] = cov[3, 3] = motion.speed_std_mps**2
    length, frame, total = 1, frames[first], seen[first, _LOG_ODDS]
    best_total, best_length, seen_s, look = total, 1, times_s[frame], looks[first].copy()
    while 0 <= frame + step < len(times_s) and length < len(chain):
        _predict(state, cov, times_s[frame + step] - times_s[frame], motion.acceleration, moves)
        frame += step
        chosen, best, unseen_s = np.int64(-1), 0.0, abs(times_s[frame] - seen_s)
        if length < known:
            if frames[chain[length]] == frame:
                chosen = chain[length]
                gain = _gain(_innovation(seen, chosen, state, cov), motion.clutter_area_m2)
                if seen[chosen, _GUESSED] and look[0]:
                    gain += likeness(looks[chosen], look, unseen_s)
                best = max(gain + seen[chosen, _LOG_ODDS], -8.0)
        elif unseen_s > motion.patience_s:
            break
        else:
            x, y, reach = state[0], state[1], 8 * motion.same_place_m + 4 * np.sqrt(cov[0, 0] + cov[1, 1])
            for o in range(starts[frame], starts[frame + 1]):
                if (abs(xs[o] - x) < reach) & (abs(seen[o, _Y] - y) < reach) & free[o]:
                    gain = _gain(_innovation(seen, o, state, cov), motion.clutter_area_m2) + seen[o, _LOG_ODDS]
                    if gain > best - _MOST_LIKENESS and seen[o, _GUESSED] and look[0]:
                        gain += likeness(looks[o], look, unseen_s)
                    if gain > best:
                        chosen, best = np.int64(o), gain
        if chosen >= 0:
            _update(_innovation(seen, chosen, state, cov), state, cov)
            chain[length], length = chosen, length + 1
            for k in range(len(look) if seen[chosen, _GUESSED] else 0):
                look[k] += (looks[chosen, k] - look[k]) * (0.6 if look[k] else 1.0)
            total += best - _MISS_PER_S * min(max(unseen_s - 0.5, 0.0), 3.0)
            seen_s = times_s[frame]
            if total > best_total or length <= known:
                best_total, best_length = total, length
    return best_length, best_total


@kernel(error_model="numpy")
def _grow(pool: _Pool, seed: int, motion: Motion) -> tuple[Int[ndarray, " n"], float]:
    """The best chain through an observation. Its speed is unknown, so each possible second observation is tried."""
    chain, trial = np.full(len(pool.times_s), seed), np.full(_LOOKAHEAD + 2, seed)
    length, direction, best, frame, seen, free = 1, 1, -np.inf, pool.frame[seed], pool.seen, pool.free
    own_doubt = (seen[seed, _XX] + seen[seed, _YY]) * seen[seed, _GUESSED]
    for step in (1, -1):
        other = frame + step
        while motion.speed_std_mps > 0 and 0 <= other < len(pool.times_s):
            gap_s = abs(pool.times_s[other] - pool.times_s[frame])
            if gap_s > 1.1 and other != frame + step:
                break
            reach = 4 * motion.speed_std_mps * gap_s + 0.5
            for o in range(pool.starts[other], pool.starts[other + 1]):
                apart = (seen[o, _X] - seen[seed, _X]) ** 2 + (seen[o, _Y] - seen[seed, _Y]) ** 2
                doubt = (seen[o, _XX] + seen[o, _YY]) * seen[o, _GUESSED] + own_doubt
                if apart < reach**2 + 3 * doubt and free[o] and seen[o, _LOG_ODDS] > _SEED_LOG_ODDS:
                    trial[1] = o
                    _, total = _follow(pool, trial, 2, step, motion)
                    if total > best:
                        chain[1], length, direction, best = o, 2, step, total
            other += step * max(abs(other - frame), 1)
    for step in (direction, -direction):
        length, best = _follow(pool, chain, length, step, motion)
        for k in range(length // 2):
            chain[k], chain[length - 1 - k] = chain[length - 1 - k], chain[k]
    return chain[:length], best


class _Chain(NamedTuple):
    """Chains are ranked by gain per observation, so that a long one hopping along parked cars loses to each car."""

    cost: float  # the lowest goes first
    seed: int
    gain: float
    members: list[int]


def _best_chain(pool: _Pool, motions: tuple[Motion, Motion], seed: int) -> _Chain:
    ranked = []
    for motion in motions:
        members, gain = _grow(pool, seed, motion)
        ranked.append((gain / (len(members) + 3), gain, sorted(members.tolist())))
    rank, gain, members = max(ranked)
    return _Chain(-rank, seed, gain, members)


def _first_chains(best_chain: Callable[[int], _Chain], seeds: ndarray, covered: Bool[ndarray, " n"]) -> list[_Chain]:
    """Of each seed that is not `covered`, and lies in no chain of an earlier one."""
    chains = []
    for chain in in_threads(best_chain, (seed for seed in seeds.tolist() if not covered[seed])):
        if not covered[chain.seed]:  # threads work ahead
            covered[chain.members] = True
            chains.append(chain)
    return chains


def associate(seen: Observations, times_s: Float[ndarray, " frames"], family: int) -> list[Int[ndarray, " n"]]:
    """The observations of each track of one family, by frame. A track may hold several from one frame."""
    starts = np.searchsorted(seen.frame, np.arange(len(times_s) + 1)).astype(np.uint64)  # unsigned indices are faster
    covariance = seen.covariance + motions_of(family)[0].floor_m ** 2 * np.array([1, 0, 1])
    packed = np.column_stack([seen.xy_m, covariance, np.minimum(seen.logit, 1.5) * 0.8, seen.kind == GUESSED])
    pool = _Pool(times_s, starts, seen.frame, packed[:, 0].copy(), packed, seen.look, np.ones(len(seen), bool))
    seeds = np.argsort(-seen.logit, kind="stable")
    seeds = seeds[(seen.logit[seeds] > _SEED_LOG_ODDS) & (seen.kind[seeds] != CLUSTER)]
    tracks, tried, best_chain = [], np.zeros(len(seen), bool), partial(_best_chain, pool, motions_of(family))
    for _ in range(4):  # a seed that lay in a chain which was not taken gets its turn in the next round
        queue = sorted(_first_chains(best_chain, seeds, tried | ~pool.free))
        tried[[chain.seed for chain in queue]] = True
        while queue:
            chain = heapq.heappop(queue)
            if not pool.free[chain.seed] or chain.gain < _LEAST_GAIN:
                continue
            if pool.free[chain.members].all():
                tracks.append(_claim(seen, pool, chain.members, motions_of(family)[0].same_place_m))
            else:
                heapq.heappush(queue, best_chain(chain.seed))
    return tracks


def _claim(seen: Observations, pool: _Pool, chain: list[int], same_place_m: float) -> Int[ndarray, " n"]:
    """Take a chain with the duplicates of its observations, and retire their rival readings."""
    members = []
    for o in chain:
        rows = slice(int(pool.starts[seen.frame[o]]), int(pool.starts[seen.frame[o] + 1]))
        # Two guesses at the range of one object lie as far apart as they are unsure.
        slack = same_place_m**2 * np.array([1, 0, 1]) + (seen.kind[o] == GUESSED) * 2 * seen.covariance[o]
        same = pool.free[rows] & (squared_distance(seen.xy_m[rows] - seen.xy_m[o], invert(slack)) < 1)
        members.append(np.flatnonzero(same) + rows.start)
        # A doubtful reading does not retire a likelier one: that may be the real object of the 2D box.
        rivals = (seen.source[rows] == seen.source[o]) & (seen.logit[rows] < seen.logit[o] + 1.5)
        pool.free[rows] &= ~same & ~rivals
    return np.concatenate(members)
