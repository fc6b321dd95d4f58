"""Boxes that no object of their class could have."""

from collections import Counter

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from .. import taxonomy as tax
from ..geometry import transform
from ..scene import Boxes
from .result import Check

NAME = "sizes_and_motion"
# By class, with a last row for a user's further classes. A pedestrian may ride a scooter, or sit.
_FACTOR = np.exp(4 * tax.SIZE_SPREAD + 0.35)
_SMALLEST_M = np.vstack([tax.TYPICAL_SIZE_M / _FACTOR, np.full(3, 0.02)])
_LARGEST_M = np.vstack([tax.TYPICAL_SIZE_M * _FACTOR, np.full(3, 60.0)])
_FASTEST_MPS = np.array([75.0, 50.0, 45.0, 12.0, 25.0, 85.0, 100.0])
_HARDEST_MPS2 = 15.0  # half as much again as tyres give
_SLACK_M, _SLACK_MPS = 2.0, 3.0
WARN_SHARE, HOLD_SHARE = 0.02, 0.3
_WARN_BOXES, _HOLD_TRACKS = 3, 5


def check_boxes(
    boxes: Boxes, times_s: Float[ndarray, " frames"], world_from_ego: Float[ndarray, "frames 4 4"]
) -> Check:
    if not len(boxes):
        return Check(NAME, True, False, "not enough evidence: no box was accepted", conclusive=False)
    boxes = boxes[np.lexsort((boxes.frame, boxes.track))]
    kind = np.array([tax.CLASSES.index(name) if name in tax.CLASSES else -1 for name in boxes.category])
    poses = world_from_ego[boxes.frame]
    velocity = np.einsum("nij,nj->ni", poses[:, :2, :2], boxes.velocity_mps)

    def step(values: ndarray) -> ndarray:
        return np.asarray(np.linalg.norm(np.diff(values, axis=0, prepend=values[:1]), axis=1))

    follows, elapsed_s = step(boxes.track[:, None]) == 0, step(times_s[boxes.frame, None])
    moved_m = step(transform(poses, boxes.centre_m)[:, :2])
    wrong = {
        "size": ((boxes.size_m < _SMALLEST_M[kind]) | (boxes.size_m > _LARGEST_M[kind])).any(1),
        "speed": np.hypot(*velocity.T) > _FASTEST_MPS[kind],
        "jump": follows & (moved_m > _FASTEST_MPS[kind] * elapsed_s + _SLACK_M),
        "acceleration": follows & (step(velocity) > _HARDEST_MPS2 * elapsed_s + _SLACK_MPS),
    }
    is_wrong = np.any(list(wrong.values()), axis=0)
    figures = {f"impossible_{name}": float(rows.sum()) for name, rows in wrong.items()}
    figures["impossible_share"] = round(float(is_wrong.mean()), 4)
    message = f"{is_wrong.sum()} of {len(boxes)} accepted boxes are impossible for their class"
    causes = Counter(f"{category} {name}" for name, rows in wrong.items() for category in boxes.category[rows])
    if causes:
        message += ": " + ", ".join(f"{cause} ({count})" for cause, count in causes.most_common(4))
    failed = bool(is_wrong.mean() > WARN_SHARE and is_wrong.sum() >= _WARN_BOXES)
    held = bool(is_wrong.mean() > HOLD_SHARE and len(np.unique(boxes.track[is_wrong])) >= _HOLD_TRACKS)
    return Check(NAME, not failed, held, message, figures)
