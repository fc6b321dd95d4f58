"""Estimate a camera's error in direction and in time from its pairs, and weigh a fault against a sound rig."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ..geometry import overlaps_2d
from ..kernels import kernel
from .pairing import AHEAD_S, RIVALS, Pairs

# Standard deviations of the errors of a rig in good order, and of the turn of one that is not.
SOUND_RAD, SOUND_S, TURNED_RAD = np.radians(0.6), 0.045, np.radians(6.0)
_GAIN = 3.0  # the odds that an edge which fits exactly is no accident
_STARTS_RAD = np.radians([[0, 0, 0], *(np.eye(3)[:, None] * np.array([-9, -6, -3, 3, 6, 9])[:, None]).reshape(-1, 3)])
_BLURS_RAD = np.radians([1.0, 0.7, 0.4, 0.2, 0.0, 0.0, 0.0, 0.0])  # a fit's rounds: early ones reach further
_USUAL_SIGMAS = 2.3  # a sound rig is rarely off by more: 1.4 degrees, or 100 ms


@dataclass(frozen=True)
class Fit:
    score: float  # log odds against boxes that lie anywhere, less the error's cost under the prior
    turn_rad: Float[ndarray, " 3"]  # about the ego's axes
    covariance: Float[ndarray, "3 3"]
    ahead_s: float
    matched: float  # the share of plain boxes that lie on a cluster
    log_odds: Float[ndarray, " n"]  # each box's part in the score, before its weight


@dataclass(frozen=True)
class Misalignment:
    """The best fit under each account of the camera."""

    boxes: float  # how many independent ones its boxes are worth
    plain_boxes: float
    sound: Fit
    turned: Fit
    mistimed: Fit
    ahead_std_s: float
    sigmas: float  # how consistently the boxes prefer the fault to a usual error

    @property
    def fault(self) -> Fit:
        return self.mistimed if self.mistimed.score > self.turned.score else self.turned

    @property
    def odds(self) -> float:
        """Log odds of the fault against a sound rig."""
        return self.fault.score - self.sound.score


@kernel(fastmath=True)
def _weigh(
    misses: ndarray, priors: ndarray, precision: ndarray, slopes: ndarray, weight: ndarray, turn: ndarray
) -> tuple[ndarray, ndarray, ndarray]:
    """Each box's odds of lying on a cluster at a turn, and the normal equations of reweighted least squares.

    A box shows its best rival, or none. Each edge has Student's t errors, as any one may be hidden or run into a
    neighbour.
    """
    odds, matrix, vector, moved = np.zeros(len(weight)), np.zeros((3, 3)), np.zeros(3), np.zeros(4)
    for b in range(len(weight)):
        for e in range(4):
            moved[e] = slopes[b, e, 0] * turn[0] + slopes[b, e, 1] * turn[1] + slopes[b, e, 2] * turn[2]
        best = 0
        for k in range(RIVALS):
            if priors[b, k] == 0:
                break
            own = priors[b, k]
            for e in range(4):
                if precision[b, e] > 0:
                    own *= _GAIN / (1 + (misses[b, k, e] - moved[e]) ** 2 * precision[b, e] / 3) ** 2
            if own > odds[b]:
                odds[b], best = own, k
        if odds[b] < 1e-3:
            continue
        share = weight[b] * odds[b] / (1 + odds[b])
        for e in range(4):
            pull = share * precision[b, e] * 4 / (3 + (misses[b, best, e] - moved[e]) ** 2 * precision[b, e])
            for i in range(3):
                vector[i] += pull * slopes[b, e, i] * misses[b, best, e]
                for j in range(3):
                    matrix[i, j] += pull * slopes[b, e, i] * slopes[b, e, j]
    return odds, matrix, vector


def independence(pairs: Pairs) -> Float[ndarray, " n"]:
    """Weights for one camera's boxes. The same view of the same object repeats its errors, so it counts once."""
    iou = overlaps_2d(pairs.edges * 1e3, pairs.edges * 1e3)[0]
    return np.asarray(1 / np.clip((iou - 0.4) / 0.4, 0, 1).sum(1))


def estimate(pairs: Pairs, weight: Float[ndarray, " n"]) -> Misalignment:
    precisions = [1 / (pairs.std**2 + blur**2) for blur in _BLURS_RAD]
    plain_boxes = float(weight[pairs.plain].sum())

    def fit(ahead_s: float, start: ndarray, prior_rad: float, prior_s: float, rounds: int = len(_BLURS_RAD)) -> Fit:
        turn, prior, clock = start, np.eye(3) / prior_rad**2, np.abs(AHEAD_S - ahead_s).argmin()
        misses, priors = np.ascontiguousarray(pairs.misses[:, clock]), np.ascontiguousarray(pairs.priors[:, clock])
        for precision in precisions[-rounds:]:
            at = turn
            odds, matrix, vector = _weigh(misses, priors, precision, pairs.slopes, weight, at)
            turn = np.linalg.solve(matrix + prior, vector)
        score = weight @ np.log1p(odds) - (at @ prior @ at + (ahead_s / prior_s) ** 2) / 2
        matched = (weight * odds / (1 + odds))[pairs.plain].sum() / max(plain_boxes, 1e-9)
        return Fit(float(score), at, np.linalg.inv(matrix + prior), float(ahead_s), float(matched), np.log1p(odds))

    def best(*fits: Fit) -> Fit:
        return max(fits, key=lambda each: each.score)

    clocks = [fit(ahead_s, np.zeros(3), SOUND_RAD, np.inf) for ahead_s in AHEAD_S]
    scores = np.array([each.score for each in clocks])
    rough = best(*(fit(0.0, start, TURNED_RAD, SOUND_S) for start in _STARTS_RAD))
    near_s = AHEAD_S[np.abs(AHEAD_S) <= _USUAL_SIGMAS * SOUND_S]
    turned = best(*(fit(ahead_s, rough.turn_rad, TURNED_RAD, SOUND_S) for ahead_s in near_s))
    # A sound rig gets every chance: it also starts from where a turned one ended.
    sound = best(
        fit(AHEAD_S[np.argmax(scores - (AHEAD_S / SOUND_S) ** 2 / 2)], np.zeros(3), SOUND_RAD, SOUND_S),
        fit(turned.ahead_s, turned.turn_rad, SOUND_RAD, SOUND_S),
    )
    mistimed = best(*clocks)
    belief = np.exp(scores - scores.max()) * np.gradient(AHEAD_S)
    spread_s = np.sqrt(np.average((AHEAD_S - mistimed.ahead_s) ** 2, weights=belief) + 0.01**2)

    # Vuong's test of the fault against the nearest usual error. It takes the noise from the boxes themselves.
    usual_rad = sound.turn_rad / max(np.linalg.norm(sound.turn_rad) / (_USUAL_SIGMAS * SOUND_RAD), 1.0)
    usual = fit(np.clip(sound.ahead_s, near_s[0], near_s[-1]), usual_rad, SOUND_RAD, SOUND_S, rounds=1)
    gains = best(turned, mistimed).log_odds - usual.log_odds
    sigmas = weight @ gains / np.sqrt(weight @ gains**2 + 1e-9)
    return Misalignment(float(weight.sum()), plain_boxes, sound, turned, mistimed, float(spread_s), float(sigmas))
