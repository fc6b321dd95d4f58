"""Grows tracks through the frames before and after them, and joins or silences those that claim one place."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from scipy.spatial import KDTree

from .. import taxonomy as tax
from ..geometry import turn, wrap
from .scans import Scan
from .sight import look
from .slots import Slots, family_of, groups

_AHEAD_S, _STILL_AHEAD_S = 1.1, 8.0
_WORTH_EXTENDING = 0.25
_RUNNING_MPS = 2.5


def resample(track: Slots, frames: Int[ndarray, " n"], scans: list[Scan], times_s: Float[ndarray, " frames"]) -> Slots:
    """The track at these frames: interpolated between its rows, at constant velocity outside them, on the ground."""
    known, wanted = times_s[track.frame], times_s[frames]
    nearest = np.interp(wanted, known, np.arange(len(track))).round().astype(int)
    rows, is_new = track[nearest], track.frame[nearest] != frames
    centre = np.stack([np.interp(wanted, known, column) for column in track.centre_m.T], 1)
    centre[:, :2] += (wanted - wanted.clip(known[0], known[-1]))[:, None] * rows.velocity_mps
    for i in np.flatnonzero(is_new):
        centre[i, 2] = scans[frames[i]].ground.at(centre[[i]])[0] + rows.size_m[i, 2] / 2
    away_s = np.abs(wanted - known[nearest])
    score = rows.score * np.where(is_new, 0.7, 1.0) * np.exp(-away_s / (8.0 if track.still[0] else 1.0))
    return replace(rows, frame=frames, centre_m=centre, score=score)


def _seen_through(scan: Scan, centre: ndarray, size: ndarray) -> bool:
    floor, radius = centre[2] - size[2] / 2, np.hypot(size[0], size[1]) / 2
    _, inside, behind = look(scan.ranges, scan.eye_m, *centre[:2], floor + 0.4, floor + 0.55 * size[2], radius)
    return bool(inside == 0 and behind >= 6)


def extend(track: Slots, scans: list[Scan], times_s: Float[ndarray, " frames"]) -> Slots:
    """Add guesses at both ends, as far as the place is in range and not plainly empty."""
    reach_s, (first, last) = _STILL_AHEAD_S if track.still[0] else _AHEAD_S, track.frame[[0, -1]]
    before, after = (reach_s * (track.score[end] > _WORTH_EXTENDING) for end in (0, -1))
    frames = np.flatnonzero((times_s >= times_s[first] - before) & (times_s <= times_s[last] + after))
    longer = resample(track, frames, scans, times_s)
    ends = []
    for end, step in ((first - frames[0], -1), (last - frames[0], 1)):
        while 0 <= end + step < len(frames):
            scan, centre = scans[frames[end + step]], longer.centre_m[end + step]
            if np.hypot(*(centre - scan.eye_m)[:2]) > tax.LABEL_RANGE_M + 3:
                break
            end += step
            if _seen_through(scan, centre, longer.size_m[0]):
                end -= step * bool(track.still[0])
                break
        ends.append(end)
    return longer[ends[0] : ends[1] + 1]


def _clashes(slots: Slots) -> tuple[Int[ndarray, " n"], Int[ndarray, " n"]]:
    """Pairs of rows that overlap too much to be two objects, the higher score first."""
    pairs = KDTree(slots.places()).query_pairs(7.0, output_type="ndarray")
    a, b = np.where(slots.score[pairs[:, 0]] >= slots.score[pairs[:, 1]], pairs.T, pairs.T[::-1])
    big, small = np.where(slots.size_m[a, 0] >= slots.size_m[b, 0], [a, b], [b, a])
    apart = np.abs(turn((slots.centre_m[small] - slots.centre_m[big])[:, :2], -slots.yaw_rad[big]))
    family = family_of(slots.category)
    # People walk so close together that their labels overlap.
    share = np.where((family[big] == tax.PERSON)[:, None], [0.5, 0.45], [0.66, 0.6])
    overlap = (apart < (slots.size_m[big, :2] + slots.size_m[small, :2]) / 2 * share).all(1)
    # A person may stand over a parked bicycle.
    beside = (family[small] == tax.PERSON) & (slots.attribute[big] == tax.RIDERLESS)
    return a[overlap & ~beside], b[overlap & ~beside]


def _claim_to_lead(track: Slots) -> float:
    """Detectors find a rider more readily than the cycle, so a cycle counts for more, above all at speed."""
    if family_of(track.category[:1])[0] != tax.CYCLE:
        return float(track.score.sum())
    return float(track.score.sum() * (10 if np.median(np.hypot(*track.velocity_mps.T)) > _RUNNING_MPS else 1.5))


def _united(a: Slots, b: Slots, scans: list[Scan], times_s: Float[ndarray, " frames"]) -> Slots:
    """One track with the better row of each frame, and the class and size of the leading track."""
    lead, other = sorted((a, b), key=_claim_to_lead, reverse=True)
    both = Slots.concatenate([lead, other])
    both = both[np.lexsort((-both.score, both.frame))]
    both = both[np.unique(both.frame, return_index=True)[1]]
    n, main = len(both), lead[np.interp(both.frame, lead.frame, np.arange(len(lead))).astype(int)]
    yaw = main.yaw_rad + wrap(2 * (both.yaw_rad - main.yaw_rad)) / 2
    is_still = a.still[0] and b.still[0]
    both = replace(both, category=main.category, size_m=main.size_m, yaw_rad=yaw, still=np.full(n, is_still))
    if is_still:
        centre = np.column_stack([main.centre_m[:, :2], both.centre_m[:, 2]])
        both = replace(both, centre_m=centre, yaw_rad=main.yaw_rad)
    if family_of(a.category[:1]) != family_of(b.category[:1]):
        both = replace(both, attribute=np.full(n, tax.WALKING if lead.category[0] == tax.PEDESTRIAN else tax.RIDDEN))
    return resample(both, np.arange(both.frame[0], both.frame[-1] + 1), scans, times_s)


def _joinable_clashes(slots: Slots) -> tuple[Int[ndarray, " n"], Int[ndarray, " n"]]:
    (a, b), family = _clashes(slots), family_of(slots.category)
    low, high = np.sort([family[a], family[b]], axis=0)
    related = (low == high) | ((low == tax.PERSON) & (high == tax.CYCLE))
    # A parked car with a wrong heading overlaps its neighbours, which are other cars all the same.
    apart = np.hypot(*(slots.centre_m[a] - slots.centre_m[b])[:, :2].T)
    coincide = apart < 0.3 * np.maximum(slots.size_m[a, 0], slots.size_m[b, 0]) + 0.1
    joinable = related & (coincide | ~(slots.still[a] & slots.still[b]))
    return a[joinable], b[joinable]


def merge(slots: Slots, scans: list[Scan], times_s: Float[ndarray, " frames"]) -> Slots:
    """Join tracks that coincide in most of their shared frames: duplicates, fragments, and riders with their cycles."""
    for _ in range(3):
        tracks, (a, b) = list(slots.tracks()), _joinable_clashes(slots)
        pair = np.sort([slots.track[a], slots.track[b]], axis=0)
        ranked = []
        for rows in groups(pair[0] * len(tracks) + pair[1]):
            one, two = pair[:, rows[0]]
            _, i, j = np.intersect1d(tracks[one].frame, tracks[two].frame, assume_unique=True, return_indices=True)
            agreed = (slots.score[b[rows]] + 0.02).sum()
            if agreed > 0.6 * (np.minimum(tracks[one].score[i], tracks[two].score[j]) + 0.02).sum():
                ranked.append((-agreed, one, two))
        changed: set[int] = set()
        for _, one, two in sorted(ranked):
            if not {one, two} & changed:
                tracks[one], tracks[two] = _united(tracks[one], tracks[two], scans, times_s), slots[:0]
                changed |= {one, two}
        if not changed:
            break
        slots = Slots.join(tracks, slots)
    return slots


def silence_overlaps(slots: Slots) -> Slots:
    """Of two boxes in one place, the weaker is right only if the stronger is wrong."""
    stronger, weaker = _clashes(slots)
    score = slots.score.copy()
    np.multiply.at(score, weaker, 1 - slots.score[stronger])
    return replace(slots, score=score)
