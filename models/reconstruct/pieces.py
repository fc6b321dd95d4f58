"""Cuts a log into stretches that are each fitted alone, so that memory does not grow with the log."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ..drive import DriveLog, Image
from .assets import Piece, Route, Track
from .motion import settled

_MOST_PHOTOS, _LONGEST_M, _LONGEST_S = 260, 250.0, 60.0
_OVERLAP_S = 1.5
# A camera's next image is worth fitting once the vehicle has moved this far, or this much time has passed.
_STEP_M, _STEP_S = 0.7, 0.45


@dataclass(frozen=True)
class Stretch:
    """`log` has only the images to fit, and reaches a little past the times that the piece is shown for."""

    log: DriveLog
    frames: slice
    from_ns: int
    until_ns: int


def _with_chosen_images(log: DriveLog, hold_out: int | None) -> DriveLog:
    frames, pictured = [], 0
    last: dict[str, Image] = {}
    for frame in log.frames:
        images, pictured = [], pictured + bool(frame.images)
        is_held_out = hold_out and pictured % hold_out == (hold_out // 2 + 1) % hold_out
        for image in () if is_held_out else frame.images:
            before = last.get(image.sensor)
            if (
                not before
                or image.timestamp_ns - before.timestamp_ns > _STEP_S * 1e9
                or np.linalg.norm(image.world_from_ego[:3, 3] - before.world_from_ego[:3, 3]) > _STEP_M
            ):
                images.append(image)
                last[image.sensor] = image
        frames.append(replace(frame, images=tuple(images)))
    return replace(log, frames=tuple(frames))


def stretches(log: DriveLog, from_ns: int, until_ns: int, hold_out: int | None) -> list[Stretch]:
    """Of about equal size. With `hold_out`, the images of one in so many frames are left out."""
    log = _with_chosen_images(log, hold_out)
    times_ns = np.array([f.timestamp_ns for f in log.frames])
    places = np.array([f.world_from_ego[:3, 3] for f in log.frames])
    photos = np.array([len(frame.images) for frame in log.frames])
    steps_m = np.linalg.norm(np.diff(places, axis=0, prepend=places[:1]), axis=1)
    if not photos.any():
        return []
    load = np.max(
        [photos / _MOST_PHOTOS, steps_m / _LONGEST_M, np.diff(times_ns, prepend=times_ns[0]) * 1e-9 / _LONGEST_S], 0
    ).cumsum()
    count, pictured = int(np.ceil(load[-1] / 1.2)), np.flatnonzero(photos)
    # Each stretch but the first begins at a frame with images, so that none is without.
    cuts = np.searchsorted(load[pictured], np.arange(1, count) * load[-1] / count)
    borders = [from_ns, *times_ns[pictured[np.unique(cuts[(cuts > 0) & (cuts < len(pictured))])]].tolist(), until_ns]
    found = []
    for start, end in pairwise(borders):
        frames = slice(
            *np.searchsorted(times_ns, [start - int(_OVERLAP_S * 1e9), end + int(_OVERLAP_S * 1e9)]).tolist()
        )
        found.append(Stretch(replace(log, frames=log.frames[frames]), frames, start, end))
    return found


def cut(whole: Piece, frames: slice) -> Piece:
    """The objects of these frames, with the whole static scene."""
    route, tracks = Route(*(column[frames] for column in vars(whole.route).values())), {}
    for name, gaussians in whole.objects.items():
        track = whole.tracks[name]
        if len(gaussians) and ((track.frame >= frames.start) & (track.frame < frames.stop)).any():
            track = settled(track, frames)
            rows = (track.frame >= frames.start) & (track.frame < frames.stop)
            tracks[name] = Track(
                track.category,
                track.frame[rows] - frames.start,
                track.scene_from_box[rows],
                track.size_m[rows],
                track.score[rows],
            )
    return replace(whole, route=route, objects={name: whole.objects[name] for name in tracks}, tracks=tracks)
