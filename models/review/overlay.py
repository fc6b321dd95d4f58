"""Lays reviewers' corrections over a model's boxes, which may be newer than those that the reviewers saw."""

import uuid
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Int
from numpy import ndarray

from ..geometry import turn, wrap
from .edits import Edit
from .labels import Labels
from .matching import Neighbourhood

PASSING_BOXES = 2  # a track that meets a corrected one in no more frames, and parts from it in more, only passes it
Key = tuple[str, int]  # a track and a frame


@dataclass(frozen=True)
class Ruling:
    """A correction, on the frames of the boxes that it is laid over."""

    number: int
    edit: Edit
    beside: Labels  # the model's other boxes that were near, so that none is mistaken for a corrected one later
    is_stale: bool  # it was made on another model's boxes


def neighbours(edit: Edit, labels: Labels) -> Labels:
    """What `Ruling.beside` needs. A new track displaces the doubtful boxes in its place, and an imported one any."""
    others = labels[~labels.corrected & ~np.isin(labels.uuid, edit.before.uuid)]
    near = Neighbourhood(others)
    rows = np.unique(near.pairs(Labels.concatenate([edit.before, edit.after]), 2.0)[1])
    if edit.action in ("add", "import"):
        new = edit.after[~np.isin(edit.after.uuid, edit.before.uuid)]
        rows = rows[near.match(new, np.arange(len(new)), ~others.accepted | (edit.action == "import"))[rows] < 0]
    return others[rows]


def _keys(boxes: Labels) -> list[Key]:
    return list(zip(boxes.uuid.tolist(), boxes.frame.tolist(), strict=True))


def _heirs(edit: Edit) -> Int[ndarray, " before"]:
    """For each box before, the one after that took its place, or -1."""
    same = {key: row for row, key in enumerate(_keys(edit.after))}
    by_frame = {frame: row for (_, frame), row in same.items()} if edit.action in ("split", "merge") else {}
    return np.array([same.get(key, by_frame.get(key[1], -1)) for key in _keys(edit.before)], np.int64)


def _following(rest: Labels, guides: Labels, heirs: Labels) -> Labels:
    """These stay the model's boxes, with their scores, but change as their guides did."""
    return replace(
        rest,
        uuid=heirs.uuid,
        category=heirs.category,
        attribute=np.where(rest.category == heirs.category, rest.attribute, heirs.attribute),
        centre_m=rest.centre_m + turn(heirs.centre_m - guides.centre_m, rest.yaw_rad - guides.yaw_rad),
        size_m=heirs.size_m,
        yaw_rad=wrap(rest.yaw_rad + heirs.yaw_rad - guides.yaw_rad),
    )


@dataclass(frozen=True)
class Corrected:
    labels: Labels  # the free boxes of the model come first, in their order
    is_free: Bool[ndarray, " model"]  # the model's boxes that no correction has touched
    is_judged: Bool[ndarray, " model"]  # those that one has replaced or removed
    is_kept: Bool[ndarray, " model"]  # those for which a corrected box of their class stands
    made_by: dict[str, int]  # each track's last correction, rejected ones too
    lost: dict[str, Labels]  # tracks that were corrected on another model's boxes, and that this model lacks
    unmatched: list[int]  # the corrections of those, and of frames that are no longer labelled


class Overlay:
    """A corrected box is always as its reviewer left it. What has to be found is which of the model's it replaces."""

    def __init__(self, model: Labels) -> None:
        self.model, self._near = model, Neighbourhood(model)
        self.numbers: list[int] = []
        self._uuids, self._track = np.unique(model.uuid, return_inverse=True)
        self._is_free = np.ones(len(model), bool)
        self._tracks: dict[str, Labels] = {}
        self._replaced: dict[Key, list[int]] = {}  # the model's rows, by the corrected box that stands for them
        self._drawn: set[str] = set()  # tracks that never were a model's
        self._made_by: dict[str, int] = {}
        self._lost: dict[str, Labels] = {}
        self._outside: list[int] = []

    def result(self) -> Corrected:
        corrected, heir_of = Labels.concatenate([self.model[:0], *self._tracks.values()]), np.full(len(self.model), -1)
        row_of = {key: row for row, key in enumerate(_keys(corrected))}
        for key, rows in self._replaced.items():
            heir_of[rows] = row_of.get(key, -1)
        is_kept = np.append(corrected.category, "")[heir_of] == self.model.category
        is_free, changed = self._with_followers(corrected, heir_of, set(row_of))
        # A model that is run again may give a corrected track's id to another object.
        names = [str(uuid.uuid5(uuid.NAMESPACE_OID, u)) if u in self._made_by else u for u in self._uuids.tolist()]
        free = replace(self.model, uuid=np.array(names, str)[self._track])[is_free]
        unmatched = sorted({*self._outside, *(self._made_by[name] for name in self._lost)})
        labels = Labels.concatenate([free, changed])
        return Corrected(labels, is_free, ~self._is_free, is_kept, dict(self._made_by), dict(self._lost), unmatched)

    def add(self, ruling: Ruling) -> None:
        self.numbers.append(ruling.number)
        before, after, heirs = ruling.edit.before, ruling.edit.after, _heirs(ruling.edit)
        if not len(before) + len(after):
            self._outside.append(ruling.number)
            return
        # The model's box may lie where the reviewer saw it, or where the reviewer put it: those two are one group.
        places = Labels.concatenate([before, after, ruling.beside])
        groups, first = np.arange(len(places)), np.unique(heirs, return_index=True)[1]
        first = first[heirs[first] >= 0]
        groups[first] = len(before) + heirs[first]
        rows_of = [self._replaced.pop(key, []) for key in _keys(before)] + [[] for _ in range(len(after))]
        searching = np.flatnonzero(~np.isin(groups, [groups[place] for place, rows in enumerate(rows_of) if rows]))
        matched = np.append(searching, -1)[self._near.match(places[searching], groups[searching], self._is_free)]
        matched[matched >= len(rows_of)] = -1
        for row in self._without_passing(matched, places):
            rows_of[matched[row]].append(row)
            self._is_free[row] = False
        after_keys, found = _keys(after), set()
        for name, heir, rows in zip(places.uuid.tolist(), [*heirs, *range(len(after))], rows_of, strict=False):
            if rows:
                found.add(name)
            if rows and heir >= 0:
                self._replaced.setdefault(after_keys[heir], []).extend(rows)
                found.add(after_keys[heir][0])
        self._note(ruling, found)

    def _without_passing(self, matched: Int[ndarray, " model"], places: Labels) -> list[int]:
        hits = np.flatnonzero(matched >= 0)
        tracks, counts = np.unique(self._track[hits], return_counts=True)
        for track in tracks[counts <= PASSING_BOXES]:
            own = hits[self._track[hits] == track]
            reviewed = places.frame[np.isin(places.uuid, places.uuid[matched[own]])]
            if np.isin(self.model.frame[self._is_free & (self._track == track)], reviewed).sum() > 2 * len(own):
                hits = np.setdiff1d(hits, own)
        return list(hits.tolist())

    def _note(self, ruling: Ruling, found: set[str]) -> None:
        seen, made = ruling.edit.before.tracks(), Labels.certain(ruling.edit.after, ruling.edit.after.uuid).tracks()
        if ruling.edit.action != "split" or seen.keys() <= self._drawn:
            self._drawn |= made.keys() - seen.keys()
        for name, track in (seen | made).items():
            self._tracks.pop(name, None)
            self._lost.pop(name, None)
            self._made_by[name] = ruling.number
            is_absorbed = ruling.edit.action == "merge" and name not in made
            if ruling.is_stale and name not in found and name not in self._drawn and not is_absorbed:
                self._lost[name] = track
        self._tracks |= made

    def _with_followers(self, corrected: Labels, heir_of: ndarray, taken: set[Key]) -> tuple[ndarray, Labels]:
        """The rest of a model's track, in frames that no reviewer saw, shares the fate of its nearest replaced box."""
        frames, parts, is_free = self.model.frame, [corrected], self._is_free.copy()
        for track in np.intersect1d(self._track[~self._is_free], self._track[self._is_free]):
            hits, rest = (np.flatnonzero((self._track == track) & (self._is_free == free)) for free in (False, True))
            nearest = hits[np.abs(frames[rest, None] - frames[hits]).argmin(axis=1)]
            heirs = heir_of[nearest]
            keys = [(corrected.uuid[h] if h >= 0 else "", f) for h, f in zip(heirs, frames[rest].tolist(), strict=True)]
            clashes = np.array([key in taken for key in keys])
            # Otherwise most of it is another object, or lies beyond what was rejected.
            is_same = len(hits) > len(rest) or self._uuids[track] in self._made_by
            follows = (heirs >= 0) & (is_same or len(hits) > clashes.sum())
            is_free[rest[follows | is_same]] = False
            stays = follows & ~clashes
            parts.append(_following(self.model[rest[stays]], self.model[nearest[stays]], corrected[heirs[stays]]))
            taken |= {key for key, is_new in zip(keys, stays, strict=True) if is_new}
        return is_free, Labels.concatenate(parts)
