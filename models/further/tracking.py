"""Adds the tracks of further classes to a finished draft."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy import ndarray
from scipy.special import erf, expit

from ..propose.appearance import LOOK
from ..propose.association import associate
from ..propose.fitting import fit_track
from ..propose.observations import GIVEN, Observations
from ..propose.slots import LEAST_SCORE, Draft, Slots
from ..propose.smoothing import invert, oriented, squared_distance
from ..propose.upkeep import extend, merge
from ..scene import Detections, Scene
from ..taxonomy import CLASSES
from . import FurtherClass
from .lifting import lift

_LEAST_LOG_ODDS = -3.0
_GATE, _SLACK_M = 9.0, 0.3  # a squared Mahalanobis distance, and the track's own error
_AGAIN_S = 0.5  # a detector repeats its error for about this long


def _observations(draft: Draft, detections: Mapping[str, Detections], index: int, kind: FurtherClass) -> Observations:
    """Of the class that has this index in the 2D boxes, by frame."""
    frames, sightings = [], []
    for frame, scan in enumerate(draft.scans):
        for view in scan.views:
            found = detections.get(view.image.path, Detections.empty())
            own = found[found.category == index]
            sightings += [lift(scan, view, *each, kind) for each in zip(own.xyxy_px, own.score, strict=True)]
            frames += [frame] * len(own)
    n = len(frames)
    log_odds, xy_m, bearing, along, across, axis, size_m = (
        np.array([each[column] for each in sightings], float).reshape(n, width)
        for column, width in enumerate((1, 2, 1, 1, 1, 2, 3))
    )
    seen = Observations(
        np.array(frames, int),
        np.full(n, GIVEN),
        np.arange(n),
        np.full(n, draft.classes.index(kind.name)),
        log_odds[:, 0],
        xy_m,
        oriented(along[:, 0] ** 2, across[:, 0] ** 2, bearing[:, 0]),
        axis,
        size_m,
        np.zeros((n, LOOK)),
    )
    return seen[seen.logit > _LEAST_LOG_ODDS]


def _std_m(seen: Observations, track: Slots, times_s: ndarray) -> float:
    """Along the direction that the sightings fix least. Only those of a thing at rest add up."""
    fresh = np.minimum(np.diff(times_s[seen.frame], prepend=-np.inf) / _AGAIN_S, 1) * expit(seen.logit)
    information = invert(seen.covariance)
    a, b, c = fresh @ information if track.still[0] else information.mean(0)
    return float(((a + c) / 2 - np.hypot((a - c) / 2, b)) ** -0.5)


def _tracks(draft: Draft, seen: Observations, kind: FurtherClass) -> Iterator[Slots]:
    times_s = draft.times_s
    for members in associate(seen, times_s, draft.classes.index(kind.name)):
        track = fit_track(seen[members], draft.scans, times_s)
        std = np.maximum(track.std, [_std_m(seen[members], track, times_s), 0, 0])
        track = replace(track, std=std, score=track.score * kind.max_score * erf(1 / np.sqrt(2) / std[:, 0]))
        if track.score.max() > LEAST_SCORE:
            yield extend(track, draft.scans, times_s)


def _sighted(slots: Slots, seen: Observations) -> Iterator[tuple[int, int]]:
    """The tracks and frames in which a sighting lies on the box."""
    information = invert(seen.covariance + _SLACK_M**2 * np.array([1, 0, 1]))
    for track, frame, centre_m in zip(slots.track.tolist(), slots.frame.tolist(), slots.centre_m, strict=True):
        rows = slice(*np.searchsorted(seen.frame, [frame, frame + 1]))
        if (squared_distance(seen.xy_m[rows] - centre_m[:2], information[rows]) < _GATE).any():
            yield track, frame


def with_further(
    draft: Draft, detections: Mapping[str, Detections], kinds: Sequence[FurtherClass]
) -> tuple[Draft, set[tuple[int, int]]]:
    """Also what `marked` takes. In `detections`, the categories of `kinds` are numbered on from `CLASSES`."""
    draft, sighted = replace(draft, classes=tuple(dict.fromkeys([*draft.classes, *(k.name for k in kinds)]))), set()
    for index, kind in enumerate(kinds, len(CLASSES)):
        seen = _observations(draft, detections, index, kind)
        if tracks := list(_tracks(draft, seen, kind)):
            own = merge(Slots.join(tracks, draft.slots), draft.scans, draft.times_s)
            own = replace(own, track=own.track + draft.slots.track.max(initial=-1) + 1)
            draft = replace(draft, slots=Slots.concatenate([draft.slots, own]))
            sighted |= set(_sighted(own, seen))
    return draft, sighted


def marked(scene: Scene, sighted: set[tuple[int, int]]) -> Scene:
    """With `observed` set where a camera saw an object of a further class."""
    boxes = scene.boxes
    is_sighted = np.array([pair in sighted for pair in zip(boxes.track, boxes.frame, strict=True)], bool)
    return replace(scene, boxes=replace(boxes, observed=boxes.observed | is_sighted))
