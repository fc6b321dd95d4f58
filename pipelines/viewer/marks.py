"""The boxes to draw, and their colours."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy import ndarray

from ...models.geometry import BOX_EDGES, box_corners
from ...models.scene import Boxes
from ...models.table import Table

Colour = tuple[int, int, int]
ACCEPTED, DOUBTFUL, CORRECTED, HUMAN = (25, 211, 107), (255, 174, 0), (255, 255, 255), (74, 168, 255)
CHOSEN, PARTNER, UNMATCHED, EARLIER = (255, 60, 230), (0, 229, 255), (255, 50, 40), (150, 150, 150)
BACKGROUND = (20, 22, 26)
LEGEND = {
    "chosen": CHOSEN,
    "accepted": ACCEPTED,
    "doubtful": DOUBTFUL,
    "corrected": CORRECTED,
    "unmatched": UNMATCHED,
    "human": HUMAN,
}
_EDGES = np.array([*BOX_EDGES, (4, 7), (5, 6)])  # a cross marks the front


def clarity(track: Boxes) -> Float[ndarray, " n"]:
    """How well each box can be expected to show its object."""
    return np.asarray(track.score * (0.1 + track.observed) / (np.linalg.norm(track.centre_m, axis=1) + 10))


@dataclass(frozen=True)
class Marks(Table):
    """Boxes in the ego frames of their own frames."""

    frame: Int[ndarray, " n"]
    edges_m: Float[ndarray, "n edges 2 3"]
    colour: Int[ndarray, "n 3"]
    is_bold: Bool[ndarray, " n"]

    @classmethod
    def of(cls, boxes: Boxes, colour: Colour | ndarray, is_bold: bool = False) -> Self:
        edges_m = box_corners(boxes.centre_m, boxes.size_m, boxes.yaw_rad)[:, _EDGES]
        return cls(boxes.frame, edges_m, np.broadcast_to(colour, (len(boxes), 3)), np.full(len(boxes), is_bold))
