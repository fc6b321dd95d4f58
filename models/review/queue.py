"""Which track to review next."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.optimize import brentq

from ..calibration import PRIOR_STD_INTERCEPT, Calibration
from .labels import Labels
from .overlay import Corrected


@dataclass(frozen=True)
class Doubt:
    """A track that has boxes which nobody has reviewed. A score is a probability, so sums of scores are counts."""

    uuid: str
    missing: float  # the right boxes that are expected among those held back
    wrong: float  # the wrong ones that are expected among the accepted

    @property
    def gain(self) -> float:
        """The errors in the labels that a look at this track is expected to mend."""
        return self.missing + self.wrong


def _counts(boxes: Labels, range_m: float) -> ndarray:
    """The labels claim nothing beyond their range, and training and scoring leave out a box that the LiDAR missed."""
    return np.asarray((np.linalg.norm(boxes.centre_m[:, :2], axis=1) <= range_m) & (boxes.num_points != 0))


def _shift(boxes: Labels, is_kept: ndarray) -> float:
    """The likeliest shift of the scores' log-odds, given the verdicts. A track is one piece of evidence."""
    _, track, lengths = np.unique(boxes.uuid, return_inverse=True, return_counts=True)

    def slope(shift: float) -> float:
        surprise = is_kept - Calibration(intercept=shift)(boxes.score)
        return float((surprise / lengths[track]).sum() - shift / PRIOR_STD_INTERCEPT**2)

    limit = (len(lengths) + 1) * PRIOR_STD_INTERCEPT**2
    return float(brentq(slope, -limit, limit))


def _chances(boxes: Labels, model: Labels, state: Corrected, range_m: float) -> Float[ndarray, " n"]:
    """The scores, less hopeful for a class of which reviewers have kept less than those promised, or more."""
    chances, is_evidence = boxes.score.copy(), state.is_judged & _counts(model, range_m)
    for category in np.unique(model.category[is_evidence]):
        rows, own = is_evidence & (model.category == category), boxes.category == category
        chances[own] = Calibration(intercept=_shift(model[rows], state.is_kept[rows]))(chances[own])
    return chances


def doubts(model: Labels, state: Corrected, range_m: float) -> list[Doubt]:
    """The greatest gain first."""
    boxes = state.labels[~state.labels.corrected]
    uuids, track = np.unique(boxes.uuid, return_inverse=True)
    counts, chances = _counts(boxes, range_m), _chances(boxes, model, state, range_m)
    missing = np.bincount(track, counts * ~boxes.accepted * chances, len(uuids))
    wrong = np.bincount(track, counts * boxes.accepted * (1 - chances), len(uuids))
    return sorted(map(Doubt, uuids.tolist(), missing.tolist(), wrong.tolist()), key=lambda doubt: -doubt.gain)
