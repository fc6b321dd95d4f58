"""One reviewer's work on one log, for the viewer and for programs."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from ..models.drive import DriveLog
from ..models.review.edits import Edit
from ..models.review.labels import Labels
from ..models.review.overlay import neighbours
from ..models.review.queue import Doubt, doubts
from ..models.scene import Boxes
from ..storage.corrections import Correction, in_force
from ..storage.errors import BadInput, Conflict
from ..storage.ledger import Ledger
from ..storage.output import Output
from ..storage.records import now
from ..storage.tables import frames_at, track_numbers
from .stages.publish_corrections import Publisher

APPEND_ATTEMPTS = 50


class Review:
    """What it shows is as of its last `refresh`, which each of its own corrections includes."""

    def __init__(self, output: Output, log_id: str) -> None:
        self.output, self.log_id, self._publisher = output, log_id, Publisher(output, log_id)
        self.count_points: Callable[[Labels], Labels] = lambda boxes: boxes  # of boxes that have moved
        self._seen: tuple[str, int] | None = None
        self.refresh()

    def refresh(self) -> bool:
        """Whether a run or another reviewer has changed anything."""
        manifest = self.output.manifest(self.log_id)
        if not manifest or not manifest.uncorrected:
            raise BadInput(f"{self.output.store.address}: {self.log_id} is not published here")
        corrections = self._publisher.journal.read()
        self.origin, self.is_published = manifest.origin, manifest.corrections >= len(corrections)
        if (seen := (manifest.uncorrected, len(corrections))) == self._seen:
            return False
        self.base, self.corrections = self._publisher.base(manifest.uncorrected), corrections
        self.state = self.base.corrected(corrections)
        self.labels, self.tracks, self._seen = self.state.labels, self.state.labels.tracks(), seen
        return True

    def name_of(self, category: str) -> str:
        """`labels` and edits have the standard class names, and users see their own."""
        return self.base.version.naming.published(category) or category

    def queue(self) -> list[Doubt]:
        return doubts(self.base.labels, self.state, self.base.range_m)

    def history(self) -> dict[int, str]:
        """A line for each correction, by its number."""
        standing, lines = {each.number for each in in_force(self.corrections)}, {}
        for each in self.corrections:
            boxes = each.after if each.after.category else each.before
            what = f"of {each.undoes}" if each.undoes else f"{len(each.tracks)} tracks"
            if len(each.tracks) == 1:
                what = f"{self.name_of(boxes.category[0])} {boxes.track_uuid[0][:8]}"
            note = "" if each.undoes or each.number in standing else " (undone)"
            if each.number in self.state.unmatched:
                note += " (matches no track of the model)"
            lines[each.number] = f"{each.number}. {each.action} {what}{note}, {each.author}, {each.time[:16]}"
        return lines

    def record(self, edit: Edit, author: str) -> Correction:
        """Stored for good once this returns. `publish` brings it into the labels."""
        edit = replace(edit, after=self.count_points(edit.after))
        correction = Correction.of(edit, neighbours(edit, self.labels), self.base.timeline, **self._about(author))
        return self._append(correction, correction.tracks)

    def undo(self, number: int, author: str) -> Correction:
        standing = {each.number: each for each in in_force(self.corrections)}
        if number not in standing:
            raise BadInput(f"{self.log_id}: has no correction {number} that is in force")
        tracks = standing[number].tracks
        if later := [each for each in standing.values() if each.number > number and each.tracks & tracks]:
            raise BadInput(f"correction {later[-1].number}, by {later[-1].author}, builds on it: undo that first")
        return self._append(Correction(action="undo", undoes=number, **self._about(author)), tracks)

    def publish(self) -> str | None:
        """The current version, which has every correction that was stored before the call."""
        manifest = self._publisher.catch_up()
        Ledger(self.output).record(self.log_id)
        return manifest.current

    def _about(self, author: str) -> dict[str, Any]:
        if not author.strip():
            raise BadInput("a correction needs its author's name")
        seen = self.base.version.model_dump(include={"log_id", "version_id", "scene_key"})
        return seen | {"number": len(self.corrections) + 1, "author": author.strip(), "time": now()}

    def _append(self, correction: Correction, tracks: Collection[str]) -> Correction:
        """Two flips of one track would cancel out, so the second reviewer has to look again."""
        for _ in range(APPEND_ATTEMPTS):
            with suppress(Conflict):
                self._publisher.journal.append(correction)
                self.refresh()
                return correction
            known = self._publisher.journal.read()
            for other in known[correction.number - 1 :]:
                if other.encode() == correction.encode():  # the put had worked, but its answer was lost
                    self.refresh()
                    return correction
                if not (known[other.undoes - 1] if other.undoes else other).tracks.isdisjoint(tracks):
                    self.refresh()
                    raise BadInput(f"{other.author} has just changed this track ({other.action}); nothing was stored")
            correction = correction.model_copy(update={"number": len(known) + 1})
        raise OSError(f"{self.output.store.address}: others kept correcting {self.log_id}; nothing was stored")


def reviewed_truth(output: Output, log: DriveLog) -> Boxes:
    """A reviewed log's boxes on the frames of `log`, in place of a source's annotations."""
    review = Review(output, log.log_id)
    if waiting := len(review.queue()):  # else a model would learn its own mistakes
        raise BadInput(f"{log.log_id}: {waiting} tracks have not been reviewed; sign it off in `splatlabel view`")
    labels = review.labels
    frame = frames_at(log, review.base.timeline.times_ns)[labels.frame]
    columns = {field.name: getattr(labels, field.name) for field in fields(Boxes)}
    return Boxes(**columns | {"frame": frame, "track": track_numbers(labels.uuid.tolist())})[frame >= 0]
