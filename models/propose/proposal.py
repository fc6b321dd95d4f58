"""From a log and its 2D boxes to candidate tracks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from .. import taxonomy as tax
from ..drive import DriveLog
from ..scene import Boxes, Detections
from ..video import Survey
from .appearance import add_looks
from .association import associate
from .fitting import fit_track
from .lifter import shipped_lifters
from .observations import observe
from .refinement import refine_by_sight
from .scanning import scan_log
from .scans import EMPTY, OFFSET, RAY_STD, TAKEN, VOXEL_M, Scan, thin
from .slots import LEAST_SCORE, Draft, Slots, family_of, groups
from .traffic import face_the_flow
from .upkeep import extend, merge, silence_overlaps

_DUPLICATE_M = 0.4
_MOST_RAY_STD_M = 1.5


def _as_points(stereo: Float[ndarray, "n 7"]) -> Float[ndarray, "m 7"]:
    """The surer triangulated points in the form of a sweep's. How unsure one is stands for its place being empty."""
    points = stereo[stereo[:, RAY_STD] < _MOST_RAY_STD_M]
    points = points[thin(points, VOXEL_M)]
    points[:, EMPTY], points[:, OFFSET], points[:, TAKEN] = np.sqrt(points[:, RAY_STD]) - 0.3, 0, 0
    return np.asarray(points)


def prepare(
    log: DriveLog,
    detections: Mapping[str, Detections],
    survey: Survey | None = None,
    looks: Mapping[str, ndarray] | None = None,
) -> list[Scan]:
    """The evidence of each frame. What is not given of the frames without LiDAR is taken from their images."""
    scans = scan_log(log, detections, survey)
    add_looks(log, scans, looks)
    for scan in scans:
        if len(scan.stereo):
            scan.points = _as_points(scan.stereo)
    return scans


def propose(log: DriveLog, detections: Mapping[str, Detections], user_boxes: Boxes | None = None) -> Draft:
    """`detections` is keyed by image path; an image that it lacks was not looked at."""
    return propose_from(log, prepare(log, detections), user_boxes)


def propose_from(log: DriveLog, scans: list[Scan], user_boxes: Boxes | None = None) -> Draft:
    times_s = np.array([scan.time_s for scan in scans])
    if user_boxes is None:
        user_boxes = Boxes.of(*(np.zeros(0) for _ in range(5)))
    classes = (*tax.CLASSES, *sorted(set(user_boxes.category.tolist()) - set(tax.CLASSES)))
    given = Slots.from_boxes(user_boxes, scans, classes)
    # Detectors leave duplicates beside small objects. They are silenced as if each box were somewhat wider.
    given = replace(given, score=silence_overlaps(replace(given, size_m=given.size_m + _DUPLICATE_M)).score)
    seen = observe(scans, given, shipped_lifters())
    families, tracks = family_of(seen.category), []
    for rows in groups(families):
        of_family = seen[rows]
        for members in associate(of_family, times_s, int(families[rows[0]])):
            track = fit_track(of_family[members], scans, times_s)
            if track.score.max() > LEAST_SCORE:
                tracks.append(extend(track, scans, times_s))
    slots = refine_by_sight(merge(Slots.join(tracks, given), scans, times_s), scans, times_s)
    return Draft(log, scans, classes, given, face_the_flow(slots, scans))
