"""From a log and its 2D boxes to candidate tracks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .. import taxonomy as tax
from ..drive import DriveLog
from ..scene import Boxes, Detections
from .association import associate
from .fitting import fit_track
from .lifter import Lifter, shipped_lifter
from .observations import observe
from .scans import scan_log
from .slots import Draft, Slots, family_of, groups
from .traffic import face_the_flow
from .upkeep import extend, merge, silence_overlaps

_LEAST_SCORE = 0.015
_DUPLICATE_M = 0.4


def propose(
    log: DriveLog, detections: Mapping[str, Detections], user_boxes: Boxes | None = None, lifter: Lifter | None = None
) -> Draft:
    """`detections` is keyed by image path; an image that it lacks was not looked at."""
    scans = scan_log(log, detections)
    times_s = np.array([scan.time_s for scan in scans])
    if user_boxes is None:
        user_boxes = Boxes.of(*(np.zeros(0) for _ in range(5)))
    classes = (*tax.CLASSES, *sorted(set(user_boxes.category.tolist()) - set(tax.CLASSES)))
    given = Slots.from_boxes(user_boxes, scans, classes)
    # Detectors leave duplicates beside small objects. They are silenced as if each box were somewhat wider.
    given = replace(given, score=silence_overlaps(replace(given, size_m=given.size_m + _DUPLICATE_M)).score)
    seen = observe(scans, given, lifter or shipped_lifter())
    families, tracks = family_of(seen.category), []
    for rows in groups(families):
        of_family = seen[rows]
        for members in associate(of_family, times_s, int(families[rows[0]])):
            track = fit_track(of_family[members], scans, times_s)
            if track.score.max() > _LEAST_SCORE:
                tracks.append(extend(track, scans, times_s))
    slots = merge(Slots.join(tracks, given), scans, times_s)
    return Draft(log, scans, classes, given, face_the_flow(slots, scans))
