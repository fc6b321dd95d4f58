"""Estimate a camera's error in direction and in time from its pairs, and weigh a fault against a sound rig."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numba import njit
from numpy import ndarray

from ..geometry import overlaps_2d
from .pairing import AHEAD_S, RIVALS, Pairs

# Standard deviations of the errors of a rig in good order, and of the turn of one that is not.
SOUND_RAD, SOUND_S, TURNED_RAD = np.radians(0.6), 0.045, np.radians(6.0)
_GAIN = 3.0  # the odds that an edge which fits exactly is no accident
_STARTS_RAD = np.radians([[0, 0, 0], *(np.eye(3)[:, None] * np.array([-9, -6, -3, 3, 6, 9])[:, None]).reshape(-1, 3)])
_BLURS_RAD = np.radians([1.0, 0.7, 0.4, 0.2, 0.0, 0.0, 0.0, 0.0])  # a fit's rounds: early ones reach further
_NEARLY_RIGHT = np.flatnonzero(np.abs(AHEAD_S) < 2.5 * SOUND_S)


@dataclass(frozen=True)
class Fit:
    score: float  # log odds against boxes that lie anywhere, less the error's cost under the prior
    turn_rad: Float[ndarray, " 3"]  # about the ego's axes
    covariance: Float[ndarray, "3 3"]
    ahead_s: float
    matched: float  # the share of plain boxes that lie on a cluster


@dataclass(frozen=True)
class Misalignment:
    """The best fit under each account of the camera."""

    boxes: float  # how many independent ones its boxes are worth
    plain_boxes: float
    sound: Fit
    turned: Fit
    mistimed: Fit
    ahead_std_s: float

    @property
    def fault(self) -> Fit:
        return self.mistimed if self.mistimed.score > self.turned.score else self.turned


@njit(cache=True, fastmath=True)
def _weigh(
    misses: ndarray, priors: ndarray, precision: ndarray, slopes: ndarray, weight: ndarray, turn: ndarray
) -> tuple[float, ndarray, ndarray, ndarray]:
    """The log odds at a turn, each box's matched weight, and the normal equations of reweighted least squares.

    A box shows its best rival, or none. Each edge has Student's t errors, as any one may be hidden or run into a
    neighbour.
    """
    score, matched, matrix, vector, moved = 0.0, np.zeros(len(weight)), np.zeros((3, 3)), np.zeros(3), np.zeros(4)
    for b in range(len(weight)):
        for e in range(4):
            moved[e] = slopes[b, e, 0] * turn[0] + slopes[b, e, 1] * turn[1] + slopes[b, e, 2] * turn[2]
        odds, best = 0.0, 0
        for k in range(RIVALS):
            if priors[b, k] == 0:
                break
            own = priors[b, k]
            for e in range(4):
                if precision[b, e] > 0:
                    own *= _GAIN / (1 + (misses[b, k, e] - moved[e]) ** 2 * precision[b, e] / 3) ** 2
            if own > odds:
                odds, best = own, k
        if odds < 1e-3:
            continue
        score += weight[b] * np.log1p(odds)
        matched[b] = weight[b] * odds / (1 + odds)
        for e in range(4):
            pull = matched[b] * precision[b, e] * 4 / (3 + (misses[b, best, e] - moved[e]) ** 2 * precision[b, e])
            for i in range(3):
                vector[i] += pull * slopes[b, e, i] * misses[b, best, e]
                for j in range(3):
                    matrix[i, j] += pull * slopes[b, e, i] * slopes[b, e, j]
    return score, matched, matrix, vector


def independence(pairs: Pairs) -> Float[ndarray, " n"]:
    """Weights for one camera's boxes. The same view of the same object repeats its errors, so it counts once."""
    iou = overlaps_2d(pairs.edges * 1e3, pairs.edges * 1e3)[0]
    return np.asarray(1 / np.clip((iou - 0.4) / 0.4, 0, 1).sum(1))


def estimate(pairs: Pairs, weight: Float[ndarray, " n"]) -> Misalignment:
    precisions = [1 / (pairs.std**2 + blur**2) for blur in _BLURS_RAD]
    plain_boxes = float(weight[pairs.plain].sum())

    def fit(clock: int, start: ndarray, prior_rad: float, prior_s: float) -> Fit:
        turn, prior = start, np.eye(3) / prior_rad**2
        misses, priors = np.ascontiguousarray(pairs.misses[:, clock]), np.ascontiguousarray(pairs.priors[:, clock])
        for precision in precisions:
            at = turn
            score, matched, matrix, vector = _weigh(misses, priors, precision, pairs.slopes, weight, at)
            turn = np.linalg.solve(matrix + prior, vector)
        score -= (at @ prior @ at + (AHEAD_S[clock] / prior_s) ** 2) / 2
        share = matched[pairs.plain].sum() / max(plain_boxes, 1e-9)
        return Fit(score, at, np.linalg.inv(matrix + prior), float(AHEAD_S[clock]), share)

    def best(fits: list[Fit]) -> Fit:
        return max(fits, key=lambda each: each.score)

    clocks = [fit(clock, np.zeros(3), SOUND_RAD, np.inf) for clock in range(len(AHEAD_S))]
    scores = np.array([each.score for each in clocks])
    rough = best([fit(len(AHEAD_S) // 2, start, TURNED_RAD, SOUND_S) for start in _STARTS_RAD])
    turned = best([fit(clock, rough.turn_rad, TURNED_RAD, SOUND_S) for clock in _NEARLY_RIGHT])
    likeliest = int(np.argmax(scores - (AHEAD_S / SOUND_S) ** 2 / 2))
    # A sound rig gets every chance: it also starts from where a turned one ended.
    starts = (likeliest, np.zeros(3)), (int(np.searchsorted(AHEAD_S, turned.ahead_s)), turned.turn_rad)
    sound = best([fit(clock, start, SOUND_RAD, SOUND_S) for clock, start in starts])
    mistimed = best(clocks)
    belief = np.exp(scores - scores.max()) * np.gradient(AHEAD_S)
    spread_s = np.sqrt(np.average((AHEAD_S - mistimed.ahead_s) ** 2, weights=belief) + 0.01**2)
    return Misalignment(float(weight.sum()), plain_boxes, sound, turned, mistimed, float(spread_s))
