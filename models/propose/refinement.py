"""Brings tracks without LiDAR and their 2D boxes into agreement, by turns of matching and fitting."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.special import erf, expit

from .matching import Matches, match_views
from .ranging import Ranges, is_swept, measure_ranges, ranged
from .scans import Scan
from .slots import Slots, groups
from .smoothing import blur
from .upkeep import extend, merge

_ROUNDS = 2
_KEEP = 0.8  # of its score in each round, for a still track whose points do not depend on winning 2D boxes


def _support(slots: Slots, matches: Matches, ranges: Ranges, times_s: Float[ndarray, " n"]) -> Float[ndarray, " n"]:
    """By rule of thumb, the chance that each row stands for an object."""
    found, support = matches.score**3 * (matches.iou / 0.6).clip(0, 1), np.zeros(len(slots))
    chances = (matches.view >= 0) * (1 - 0.8 * matches.hidden) + 0.1
    for rows in groups(slots.track):
        share, count = found[rows].sum() / (matches.score[rows].sum() + 0.1), ranges.sightings[rows[0]]
        near = blur(times_s[rows], np.column_stack([found[rows], chances[rows]]), 4.0 if slots.still[rows[0]] else 0.7)
        misfit = ranges.best.cost[rows[0]] / (count + 1)
        real = expit(1.5 * np.log(count * share + 1e-3) + 3 * share - 0.7 * misfit - 2)
        support[rows] = real * np.sqrt((near[:, 0] / near[:, 1]).clip(0, 1))
    return support


def refine_by_sight(slots: Slots, scans: list[Scan], times_s: Float[ndarray, " frames"]) -> Slots:
    """Tracks that lie wholly in frames with LiDAR stay as they are."""
    has_lidar = np.array([scan.has_lidar for scan in scans])
    for turn in range(_ROUNDS * (not has_lidar.all())):
        matches, is_last = match_views(slots, scans), turn == _ROUNDS - 1
        ranges = measure_ranges(slots, matches, scans)
        slots = ranged(slots, ranges, scans)
        score = _support(slots, matches, ranges, times_s[slots.frame])
        score *= np.sqrt(erf(0.7 / slots.std[:, 0])) if is_last else 1
        stands = has_lidar[slots.frame] | is_swept(slots, scans)
        score = np.where(slots.still & (ranges.fixes > 0), np.maximum(score, _KEEP * slots.score), score)
        slots, tracks = replace(slots, score=np.where(stands, slots.score, score)), []
        for track in slots.tracks():
            if has_lidar[track.frame].all():
                tracks.append(track)
            elif len(likely := track.trimmed()):
                tracks.append(likely if is_last else extend(likely, scans, times_s))
        slots = merge(Slots.join(tracks, slots), scans, times_s)
    return slots
