"""Which 2D box, in which camera, shows each 3D box."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from scipy.optimize import linear_sum_assignment

from .. import taxonomy as tax
from ..geometry import box_corners, overlaps_2d, project, transform
from ..table import Table
from .scans import Scan
from .slots import Slots, family_of, groups
from .views import View

_LEAST_IOU = 0.12
# Silhouettes are smaller than labels, whose corners are empty: by family, as shares of length, width and height.
_SILHOUETTE = np.array([[0.92, 0.88, 0.92], [0.7, 0.65, 0.95], [0.9, 0.6, 0.9]])


@dataclass(frozen=True)
class Matches(Table):
    view: Int[ndarray, " n"]  # the frame's best view of the box among those with detections, or -1
    detection: Int[ndarray, " n"]  # the index in that view of the one that belongs to this box and no other, or -1
    projected_px: Float[ndarray, "n 4"]
    detected_px: Float[ndarray, "n 4"]
    score: Float[ndarray, " n"]  # of that detection, or 0
    category: Int[ndarray, " n"]
    iou: Float[ndarray, " n"]
    best_iou: Float[ndarray, " n"]  # with any confident detection of its family
    kin: Float[ndarray, " n"]  # how well a person's box lies on a cycle, or a cycle's on a person
    hidden: Float[ndarray, " n"]  # the share that a nearer detection covers


def _match(slots: Slots, claim: ndarray, view: View, index: int) -> tuple[Int[ndarray, " m"], Matches]:
    assert view.detections is not None
    family, found, limits = family_of(slots.category), view.detections, [view.image.width, view.image.height] * 2
    size_m = slots.size_m * _SILHOUETTE[np.minimum(family, tax.CYCLE)]
    corners = transform(view.camera_from_scene, box_corners(slots.centre_after(view.delay_s), size_m, slots.yaw_rad))
    ahead = corners[..., 2].max(1) > 1.0
    corners[..., 2] = corners[..., 2].clip(0.3)
    pixels = project(view.image.intrinsics, corners)[0]
    boxes = np.hstack([pixels.min(1), pixels.max(1)]).clip(0, limits)
    rows = np.flatnonzero(ahead & (boxes[:, 2:] - boxes[:, :2] > 0.002 * limits[0]).all(1))
    boxes, family, n = boxes[rows], family[rows, None], len(rows)
    iou, covered = overlaps_2d(boxes, found.xyxy_px)
    theirs = tax.FAMILY[found.category]
    own = iou * (family == theirs) * (iou > _LEAST_IOU)
    i, j = linear_sum_assignment(own**2 * found.score**2 * claim[rows, None], maximize=True)
    i, j = i[own[i, j] > 0], j[own[i, j] > 0]
    detected, score, category, overlap = boxes.copy(), np.zeros(n), np.zeros(n, int), np.zeros(n)
    detected[i], score[i], category[i], overlap[i] = found.xyxy_px[j], found.score[j], found.category[j], own[i, j]
    nearer = found.xyxy_px[:, 3] > boxes[:, [3]] + 0.1 * (boxes[:, [3]] - boxes[:, [1]])
    nearer[i, j] = False
    kin = iou * (family + theirs == tax.PERSON + tax.CYCLE)
    best = [(part * found.score).max(1, initial=0) for part in (own, kin, covered * nearer)]
    detection = np.full(n, -1)
    detection[i] = j
    return rows, Matches(np.full(n, index), detection, boxes, detected, score, category, overlap, *best)


def match_views(slots: Slots, scans: list[Scan]) -> Matches:
    n = len(slots)
    (views, detections), (projected, detected) = np.full((2, n), -1), np.zeros((2, n, 4))
    result = Matches(views, detections, projected, detected, np.zeros(n), np.zeros(n, int), *np.zeros((4, n)))
    merit = np.zeros(n)
    for in_frame in groups(slots.frame):
        present, scan = slots[in_frame], scans[slots.frame[in_frame[0]]]
        # Without LiDAR a 2D box is all that a track has, and a ghost on the same ray must not take it.
        claim = np.ones(len(present)) if scan.has_lidar else np.sqrt(present.score + 0.01)
        for index, view in enumerate(scan.views):
            if view.detections is None:
                continue
            rows, matches = _match(present, claim, view, index)
            # A view that shows the whole object beats one that cuts it off.
            width = (matches.projected_px[:, 2] - matches.projected_px[:, 0]) / view.image.intrinsics[0, 0]
            worth = width * (0.1 + matches.score * matches.iou)
            better = worth > merit[in_frame[rows]]
            rows = in_frame[rows][better]
            merit[rows] = worth[better]
            result.put(rows, matches[better])
    return result


def by_view(slots: Slots, matches: Matches, scans: list[Scan]) -> Iterator[tuple[View, Int[ndarray, " rows"]]]:
    """Each view that is the best of some rows, with those rows."""
    seen = np.flatnonzero(matches.view >= 0)
    for group in groups(slots.frame[seen] * (matches.view.max(initial=0) + 1) + matches.view[seen]):
        rows = seen[group]
        yield scans[slots.frame[rows[0]]].views[matches.view[rows[0]]], rows
