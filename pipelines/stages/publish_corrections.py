"""The part of publishing that lays corrections over whichever version of the model is current."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ...models.review.labels import Timeline
from ...models.review.overlay import Corrected, Overlay
from ...storage.corrections import Correction, Journal, in_force
from ...storage.digest import digest
from ...storage.errors import BadInput
from ...storage.named_tables import with_published_names, with_standard_names
from ...storage.output import Output
from ...storage.records import Commit, Manifest, Version, now
from ...storage.tables import corrected_table, logged, table_labels, with_column


class Uncorrected:
    """A version as the model made it. Corrections have the standard class names, so that they outlast a renaming."""

    def __init__(self, output: Output, version: Version) -> None:
        self.output, self.version = output, version
        naming, self._frames = version.naming, output.table(version, "frames")
        self._tables = [with_standard_names(output.table(version, name), naming) for name in ("labels", "review")]
        self.log = logged(self._frames)
        self.timeline = Timeline.of(self.log)
        self.labels = table_labels(self.log, *self._tables)
        covered = self._frames["covered_classes"].combine_chunks().flatten().to_pylist()
        self.classes = list(dict.fromkeys(covered + naming.classes(self.labels.category.tolist())))  # as published
        self.range_m: float = version.settings["filter"]["covered_range_m"]
        self._overlay, self._lock = Overlay(self.labels), threading.Lock()

    def corrected(self, corrections: Sequence[Correction]) -> Corrected:
        """Only the corrections that are new since the last call cost time, unless one was undone."""
        wanted = in_force(corrections)
        with self._lock:
            if self._overlay.numbers != [each.number for each in wanted[: len(self._overlay.numbers)]]:
                self._overlay = Overlay(self.labels)
            for correction in wanted[len(self._overlay.numbers) :]:
                self._overlay.add(correction.ruling(self.version, self.timeline))
            result = self._overlay.result()
        dropped = [name for name, published in self.version.naming.names.items() if not published]
        return replace(result, labels=result.labels[~np.isin(result.labels.category, dropped)])

    def write_corrected(self, corrections: Sequence[Correction]) -> Version:
        """It shares the splats of this one. The model's other rows stay as they are, bit for bit."""
        base, result = self.version, self.corrected(corrections)
        table = pa.concat_tables(self._tables).filter(result.is_free)
        free, changed = result.labels[: len(table)], result.labels[len(table) :]
        version_id = digest(base.version_id, len(corrections), result.is_free, changed)[:16]
        parts = [with_column(table, "track_uuid", free.uuid.tolist()), corrected_table(self.log, version_id, changed)]
        table, is_accepted = pa.concat_tables(parts), result.labels.accepted
        tables = {"labels": table.filter(is_accepted), "review": table.filter(~is_accepted), "frames": self._frames}
        tables, naming = with_published_names(tables, base.naming)
        accepted, review = (Counter(sorted(tables[name]["category"].to_pylist())) for name in ("labels", "review"))
        tables = {
            name: with_column(each, "version_id", [version_id] * len(each)).sort_by("timestamp_ns")
            for name, each in (
                tables | {"frames": self._frames}
            ).items()  # its classes have their published names already
        }
        counts = {"accepted": accepted, "review": review, "tracks": len(table["track_uuid"].unique())}
        changes = {
            "version_id": version_id,
            "parent": base.parent or base.version_id,
            "naming": naming,
            "base": base.version_id,
            "corrections": len(corrections),
            "unmatched": result.unmatched,
            "counts": base.counts.model_copy(update=counts),
        }
        version = base.model_copy(update=changes)
        self.output.write_version(version, tables, [], self.output.preview(base.log_id, base.version_id))
        return version


class Publisher:
    """Moves one log's current version so that no reader ever sees it without its corrections."""

    def __init__(self, output: Output, log_id: str) -> None:
        self.output, self.log_id, self.journal = output, log_id, Journal(output, log_id)
        self._base: Uncorrected | None = None

    def base(self, version_id: str) -> Uncorrected:
        if not (base := self._base) or base.version.version_id != version_id:
            self._base = base = Uncorrected(self.output, self.output.version(self.log_id, version_id))
        return base

    def update(self, change: Callable[[Manifest | None], Manifest]) -> Manifest:
        """`Output.update`, for a change that chooses among the model's versions."""

        def corrected(old: Manifest | None) -> Manifest:
            manifest = change(old)
            if not manifest.uncorrected or len(corrections := self.journal.read()) <= manifest.corrections:
                return manifest
            version = self.base(manifest.uncorrected).write_corrected(corrections)
            commit = Commit(
                version_id=version.version_id,
                run_id="review",
                time=now(),
                base=version.base,
                corrections=len(corrections),
            )
            return manifest.moved_to(commit)

        return self.output.update(self.log_id, corrected)

    def catch_up(self) -> Manifest:
        """Changes nothing if the labels have all corrections."""

        def unchanged(manifest: Manifest | None) -> Manifest:
            if not manifest:
                raise BadInput(f"{self.output.store.address}: {self.log_id} is not published here")
            return manifest

        return self.update(unchanged)
