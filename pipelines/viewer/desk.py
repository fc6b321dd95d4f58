"""What one reviewer has in front of them, and what their commands do. It knows nothing of the page."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from ...models import taxonomy
from ...models.review import edits
from ...models.review.edits import Edit
from ...models.review.labels import Labels
from ...storage.corrections import in_force
from ..review import Review
from .marks import clarity

PARTNERS = 8
WALKING_MPS = 1.5  # weighs the time between two tracks against the distance
UNKNOWN_SIZE_M = np.ones(3)


@dataclass
class Draft:
    """A change that is shown, but not yet stored."""

    offset_m: ndarray = field(default_factory=lambda: np.zeros(3))
    turn_rad: float = 0.0
    size_m: ndarray | None = None
    is_one_frame: bool = False

    def __bool__(self) -> bool:
        return bool(self.offset_m.any() or self.turn_rad or self.size_m is not None)


class Desk:
    def __init__(self, review: Review, author: Callable[[], str]) -> None:
        self.review, self._author = review, author
        self.frame, self.chosen, self.partner, self.draft = 0, "", "", Draft()
        self.marks: dict[int, ndarray] = {}  # the feet of a track that is being added, by frame
        self.recalled: Labels | None = None  # what a correction in the history replaced
        self._passed: set[str] = set()  # tracks that the reviewer has left without a verdict
        self.reorder()

    def reorder(self) -> None:
        """Corrections that lost their track come first, and tracks that need no look last."""
        tracks, self.doubts = self.review.tracks, {doubt.uuid: doubt for doubt in self.review.queue()}
        self.open = [name for name in dict.fromkeys([*self.review.state.lost, *self.doubts]) if name in tracks]
        self.order = list(dict.fromkeys([*self.open, *tracks]))
        self.frame = min(self.frame, len(self.review.base.log.frames) - 1)
        if self.chosen not in tracks:
            self.chosen, self.draft = "", Draft()
        if self.partner not in tracks:
            self.partner = ""

    @property
    def track(self) -> Labels:
        if not self.chosen:
            raise ValueError("choose a track first")
        return self.review.tracks[self.chosen]

    def choose(self, name: str, go_there: bool = True) -> None:
        """Its frame is the one in which it is seen best."""
        self.chosen, self.partner, self.draft, self.recalled = name, "", Draft(), None
        if name and go_there:
            self.frame = int(self.track.frame[clarity(self.track).argmax()])

    def step(self, by: int) -> None:
        self._passed.add(self.chosen)
        if self.order:
            self.choose(self.order[(self.order.index(self.chosen) + by if self.chosen else 0) % len(self.order)])

    def adjustment(self) -> Edit:
        draft = self.draft
        return edits.adjust(
            self.track, draft.offset_m, draft.turn_rad, draft.size_m, self.frame if draft.is_one_frame else None
        )

    def partners(self) -> list[str]:
        """The tracks that come nearest to the chosen one, in place and time."""
        labels, track, timeline = self.review.labels, self.track, self.review.base.timeline
        nearest = np.searchsorted(track.frame, labels.frame).clip(max=len(track) - 1)
        apart_s = np.abs(timeline.times_ns[labels.frame] - timeline.times_ns[track.frame[nearest]]) * 1e-9
        apart_m = np.linalg.norm(timeline.places_m(labels) - timeline.places_m(track)[nearest], axis=1)
        names = dict.fromkeys(labels.uuid[np.argsort(apart_m + WALKING_MPS * apart_s)].tolist())
        del names[self.chosen]
        return [name for place, name in enumerate(names) if place < PARTNERS or name == self.partner]

    def new_track(self, category: str) -> Labels:
        """With the usual size of its class in this log, or else anywhere."""
        if not self.marks:
            raise ValueError("tick Place by clicking, and click the ground under the object")
        labels, base = self.review.labels, self.review.base
        sizes_m = labels.size_m[labels.accepted & (labels.category == category)]
        typical_m = dict(zip(taxonomy.CLASSES, taxonomy.TYPICAL_SIZE_M, strict=False)).get(category, UNKNOWN_SIZE_M)
        size_m = np.median(sizes_m, axis=0) if len(sizes_m) else typical_m
        centres_m = {frame: foot_m + [0, 0, size_m[2] / 2] for frame, foot_m in self.marks.items()}  # noqa: RUF005
        return edits.drawn(centres_m, category, size_m, base.timeline, base.range_m)

    def record(self, edit: Edit) -> None:
        """After a verdict the next open track comes up. After any other change the track stays, to be looked at."""
        try:
            self.review.record(edit, self._author())
        finally:
            self.reorder()
        if edit.action in ("accept", "reject", "sign off"):
            self.choose(min(self.open, key=self._passed.__contains__, default=""))
        else:
            self.choose(self.chosen if len(edit.before) else str(edit.after.uuid[0]), go_there=False)

    def undo(self, number: int | None = None) -> int:
        """By default the reviewer's own last correction."""
        own = [each.number for each in in_force(self.review.corrections) if each.author == self._author().strip()]
        if not (number := number or (own[-1] if own else None)):
            raise ValueError("you have made no correction here; History has those of others")
        try:
            self.review.undo(number, self._author())
        finally:
            self.reorder()
        self.recall(number)
        self.recalled = None
        return number

    def recall(self, number: int) -> None:
        correction, base = self.review.corrections[number - 1], self.review.base
        if correction.undoes:
            correction = self.review.corrections[correction.undoes - 1]
        self.choose(min(correction.tracks & self.review.tracks.keys(), default=""))
        self.recalled = correction.ruling(base.version, base.timeline).edit.before
        if len(self.recalled) and not self.chosen:
            self.frame = int(self.recalled.frame[len(self.recalled) // 2])
