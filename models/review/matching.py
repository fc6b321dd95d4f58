"""Which boxes of two labelings of one log are the same object."""

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from scipy.spatial import KDTree

from .labels import Labels

MIN_REACH_M = 1.0  # as far as a right box may lie from its object
MAX_SIZE_RATIO = 2.5  # of footprints' diagonals: a truck may be taken for a bus, but no pedestrian for a car
SIZE_WEIGHT, OTHER_CLASS, OTHER_ID = 0.3, 0.2, 0.01  # costs, beside a distance of 1 at the end of a box's reach


def _diagonal_m(boxes: Labels) -> Float[ndarray, " n"]:
    return np.asarray(np.hypot(boxes.size_m[:, 0], boxes.size_m[:, 1]))


def _reach_m(boxes: Labels) -> Float[ndarray, " n"]:
    return np.asarray(np.maximum(_diagonal_m(boxes) / 2, MIN_REACH_M))


class Neighbourhood:
    """Finds boxes by their frame and place."""

    def __init__(self, boxes: Labels) -> None:
        self.boxes, self._tree = boxes, KDTree(self._keys(boxes))

    @staticmethod
    def _keys(boxes: Labels) -> Float[ndarray, "n 3"]:
        return np.column_stack([boxes.centre_m[:, :2], boxes.frame * 1e4])

    def pairs(self, others: Labels, reaches: float = 1.0) -> tuple[Int[ndarray, " p"], Int[ndarray, " p"]]:
        """Rows of `others`, and of our boxes within so many of their reaches."""
        found = self._tree.query_ball_point(self._keys(others), reaches * _reach_m(others))
        rows = np.repeat(np.arange(len(others)), [len(each) for each in found])
        return rows, np.array([row for each in found for row in each], np.int64)

    def match(self, others: Labels, groups: Int[ndarray, " n"], is_free: ndarray) -> Int[ndarray, " boxes"]:
        """For each of our boxes the row of `others` that it is, or -1.

        Rows of one group are places where one object may be, and get one box between them.
        """
        rows, own = self.pairs(others)
        a, b = others[rows], self.boxes[own]
        size = np.abs(np.log(_diagonal_m(a) / _diagonal_m(b)))
        cost = np.linalg.norm(a.centre_m[:, :2] - b.centre_m[:, :2], axis=1) / _reach_m(a) + SIZE_WEIGHT * size
        cost += OTHER_CLASS * (a.category != b.category) + OTHER_ID * (a.uuid != b.uuid)
        usable = np.flatnonzero(is_free[own] & (size < np.log(MAX_SIZE_RATIO)))
        usable = usable[np.argsort(cost[usable], kind="stable")]
        matched, served = np.full(len(self.boxes), -1), set()
        # The best pairs go first, so that an exact match is never given up to make two poor ones.
        for row, group, box in zip(rows[usable], groups[rows[usable]].tolist(), own[usable], strict=True):
            if matched[box] < 0 and group not in served:
                matched[box] = row
                served.add(group)
        return matched
