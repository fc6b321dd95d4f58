"""From the model's raw score to a probability, and the threshold above which a box is accepted."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.optimize import minimize
from scipy.special import expit, logit

# A Gaussian prior around the identity, which keeps a fit to a few dozen boxes from becoming a step.
PRIOR_STD_LOG_SLOPE = 0.5
PRIOR_STD_INTERCEPT = 1.5
MIN_AUDITED = 30
EDGE = 1e-6  # scores of exactly 0 or 1 have no logit


def _logit(score: Float[ndarray, " n"]) -> Float[ndarray, " n"]:
    return np.asarray(logit(np.clip(np.asarray(score, float), EDGE, 1 - EDGE)))


@dataclass(frozen=True)
class Calibration:
    """Platt scaling: a line in logit space. The default is the identity: the model aims at a probability."""

    name: str = "default"
    slope: float = 1.0
    intercept: float = 0.0
    threshold: float = 0.75

    def __post_init__(self) -> None:
        if not (0 < self.slope < np.inf and np.isfinite(self.intercept) and 0 <= self.threshold <= 1):
            raise ValueError("a calibration needs a positive slope, a finite intercept and a threshold from 0 to 1")

    def __call__(self, raw: Float[ndarray, " n"]) -> Float[ndarray, " n"]:
        return np.asarray(expit(self.slope * _logit(raw) + self.intercept))

    def raw(self, score: Float[ndarray, " n"]) -> Float[ndarray, " n"]:
        """The inverse, so that published scores can be fitted again."""
        return np.asarray(expit((_logit(score) - self.intercept) / self.slope))


def fit_calibration(name: str, raw: Float[ndarray, " n"], right: Bool[ndarray, " n"], precision: float) -> Calibration:
    """Fit the map to audited boxes, and take the lowest threshold that gives the wanted precision.

    Both the audit's own count and the fitted probabilities must reach it: the count alone would pick a lucky streak.
    """
    if len(raw) < MIN_AUDITED:
        raise ValueError(f"{len(raw)} audited boxes are too few: at least {MIN_AUDITED} are needed")
    logits = _logit(raw)

    def loss(parameters: ndarray) -> float:
        log_slope, intercept = parameters
        fitted = np.exp(log_slope) * logits + intercept
        prior = (log_slope / PRIOR_STD_LOG_SLOPE) ** 2 + (intercept / PRIOR_STD_INTERCEPT) ** 2
        return float(np.logaddexp(0, np.where(right, -fitted, fitted)).sum() + prior / 2)

    log_slope, intercept = minimize(loss, np.zeros(2), method="L-BFGS-B", bounds=[(-4, 4), (-20, 20)]).x
    calibration = Calibration(name, float(np.exp(log_slope)), float(intercept))
    order = np.argsort(-raw)
    score, count = calibration(raw)[order], np.arange(1, len(raw) + 1)
    reached = np.minimum(np.cumsum(right[order]), np.cumsum(score)) / count
    can_cut = np.append(np.diff(score) < 0, True)  # boxes of one score are accepted together
    good = np.flatnonzero(can_cut & (reached >= precision))
    if not len(good):
        raise ValueError(f"no threshold reaches a precision of {precision}; the best is {reached[can_cut].max():.3f}")
    # Rounded down, so that the last accepted box stays accepted once its score is a float32.
    return replace(calibration, threshold=float(np.floor(score[good[-1]] * 1e6) / 1e6))
