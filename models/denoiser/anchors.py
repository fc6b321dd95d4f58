"""Slots for objects that no detector found: on a ground grid, wherever something stands that no box explains."""

import numpy as np

from .. import taxonomy as tax
from ..points import containment
from ..propose.matching import match_views
from ..propose.observations import clusters
from ..propose.scans import HEIGHT
from ..propose.slots import Draft, Slots, groups
from ..propose.upkeep import resample

_GRID_M = 2.0
_EVERY_S, _SPAN_S = 0.95, 0.55
_LEAST_POINTS = 10


def ground_anchors(draft: Draft) -> list[Slots]:
    """Short still tracks of a typical size, with no heading or motion. The denoiser starts them from pure noise."""
    times_s, found, last_s = draft.times_s, [], -np.inf
    for frame, scan in enumerate(draft.scans):
        if scan.time_s - last_s < _EVERY_S or not scan.views or not scan.has_lidar:
            continue
        last_s, boxes = scan.time_s, draft.slots[draft.slots.frame == frame]
        unexplained = containment(scan.points[:, :3], boxes.centre_m, boxes.size_m + 0.8, boxes.yaw_rad).owner < 0
        things = clusters(scan.points[unexplained & (scan.points[:, HEIGHT] < 3.0)], 0.4)
        has_the_height = (things.top_m > 1.0) & (things.top_m < 2.3)
        things = things[(things.count >= _LEAST_POINTS) & has_the_height & (things.span_m < 5.5)]
        n, category = len(things), np.where(things.span_m < 1.1, tax.PEDESTRIAN, tax.CAR)
        size = tax.TYPICAL_SIZE_M[category]
        centre = np.column_stack([things.xy_m, scan.ground.at(things.xy_m) + size[:, 2] / 2])
        yaw = np.full(n, np.arctan2(scan.scene_from_ego[1, 0], scan.scene_from_ego[0, 0]))
        rest = np.zeros((n, 2)), np.full(n, 0.02), np.ones((n, 3)), np.ones(n, bool)
        found.append(Slots(things.count, np.full(n, frame), category, np.full(n, -1), centre, size, yaw, *rest))
    anchors = Slots.concatenate([draft.slots[:0], *found])
    anchors = anchors[match_views(anchors, draft.scans).view >= 0]
    # Each cell gets one anchor, in the frame where it has most points; `track` holds their number until now.
    cells = np.unique(np.floor(anchors.centre_m[:, :2] / _GRID_M), axis=0, return_inverse=True)[1].ravel()
    best = [anchors[rows[[anchors.track[rows].argmax()]]] for rows in groups(cells)]
    return [
        resample(one, np.flatnonzero(np.abs(times_s - times_s[one.frame]) <= _SPAN_S), draft.scans, times_s)
        for one in best
    ]
