"""Which track to review next."""

from dataclasses import dataclass

import numpy as np

from .labels import Labels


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


def doubts(labels: Labels, range_m: float) -> list[Doubt]:
    """The greatest gain first. Boxes beyond the covered range count for nothing, since the labels claim none there."""
    boxes = labels[~labels.corrected]
    uuids, track = np.unique(boxes.uuid, return_inverse=True)
    counts = np.linalg.norm(boxes.centre_m[:, :2], axis=1) <= range_m
    missing = np.bincount(track, counts * ~boxes.accepted * boxes.score, len(uuids))
    wrong = np.bincount(track, counts * boxes.accepted * (1 - boxes.score), len(uuids))
    return sorted(map(Doubt, uuids.tolist(), missing.tolist(), wrong.tolist()), key=lambda doubt: -doubt.gain)
