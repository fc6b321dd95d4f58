"""A report for each log: how it stands, how its last run went, and why it failed.

Manifests stay the truth. A report carries the stamps of its log's manifest and tables, and is rebuilt if they differ.
So a few listings show which logs need no second look, and an index saves reading their reports one by one.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import unquote

from .digest import digest
from .errors import BadInput
from .output import TABLES, Output, file_name, manifest_key, mirror_keys
from .records import Counts, Document, Making, Manifest, Part, Summary, Version
from .store import Stamp

INDEX = "index.json"
FEW_LOGS = 100  # up to this many are looked up one by one

State = Literal["published", "held", "retracted", "failed", "skipped", "unlabelled"]


class Run(Part):
    """The run that made a log's last version."""

    run_id: str
    time: str
    seconds: dict[str, float]  # by stage
    amounts: dict[str, int]  # what those were spent on: frames, detected images, and bytes read and written


class Setback(Part):
    """The last try gave no version."""

    status: Literal["failed", "skipped"]
    cause: str
    run_id: str
    time: str
    stamp_key: str
    tries: int  # in a row, on these files
    lasting: bool  # the fault is the log's own, so another try would end the same way


class Standing(Part):
    """What planning needs to know of a log."""

    seal: str = ""  # the stamps of its manifest and tables
    stamp_key: str = ""
    supplied_key: str = ""
    making: Making | None = None
    current: str | None = None
    counts: Counts | None = None  # of the current version
    held: str = ""  # the cause
    rolled_back: bool = False
    retracted: bool = False  # the last labelled version
    setback: Setback | None = None

    @property
    def cause(self) -> str:
        return self.setback.cause if self.setback else self.held

    @property
    def state(self) -> State:
        if self.setback:
            return self.setback.status
        return "held" if self.held else "published" if self.current else "retracted" if self.stamp_key else "unlabelled"


class Report(Document):
    log_id: str
    standing: Standing = Standing()
    version: Summary | None = None  # the held one if there is one, else the current one
    run: Run | None = None


class Index(Document):
    logs: dict[str, tuple[str, Standing]]  # each with the tag of the report that it is from

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()


def report_key(log_id: str) -> str:
    return f"status/{file_name(log_id)}.json"


def seal_of(log_id: str, stamp: Callable[[str], Stamp | None]) -> str:
    stamps = map(stamp, (manifest_key(log_id), *mirror_keys(log_id)))
    return digest(repr([each and (each.size, each.tag) for each in stamps]))[:16]


def standing_of(output: Output, manifest: Manifest) -> Standing:
    return _standing(manifest, _current(output, manifest))


def _current(output: Output, manifest: Manifest) -> Version | None:
    return output.version(manifest.log_id, manifest.current) if manifest.current else None


def _standing(manifest: Manifest, current: Version | None) -> Standing:
    copied = {
        name: getattr(manifest, name) for name in ("stamp_key", "supplied_key", "making", "current", "rolled_back")
    }
    return Standing(
        counts=current.counts if current else None,
        held=manifest.held.cause if manifest.held else "",
        retracted=manifest.latest in manifest.retracted,
        **copied,
    )


class Ledger:
    def __init__(self, output: Output) -> None:
        self.output, self.store = output, output.store

    def log_ids(self) -> list[str]:
        return sorted({*self.output.log_ids(), *self.output.log_ids("status")})

    def stored(self, log_id: str) -> Report:
        """A missing or damaged report is an empty one."""
        with suppress(FileNotFoundError, BadInput):
            return Report.load(self.store, report_key(log_id))
        return Report(log_id=log_id)

    def report(self, log_id: str, stamps: Mapping[str, Stamp] | None = None) -> Report:
        """Up to date, without writing anything."""
        report = self.stored(log_id)
        if report.standing.seal == seal_of(log_id, self.store.stamp if stamps is None else stamps.get):
            return report
        return self._rebuilt(report, self.output.manifest(log_id), "")

    def reports(self, log_ids: Collection[str]) -> list[Report]:
        """A log whose manifest or version is damaged shows as failed."""
        stamps = self._stamps() if len(log_ids) > FEW_LOGS else None

        def report(log_id: str) -> Report:
            try:
                return self.report(log_id, stamps)
            except BadInput as error:
                fault = Setback(
                    status="failed", cause=str(error), run_id="", time="", stamp_key="", tries=0, lasting=True
                )
                return Report(log_id=log_id, standing=Standing(setback=fault))

        return self.output.each(report, log_ids)

    def record(self, log_id: str, run: Run | None = None, **changes: Any) -> Report:
        """Mend the log's tables, and write its report anew with these changes to its standing."""
        old, seal = self.stored(log_id), seal_of(log_id, self.store.stamp)
        if seal == old.standing.seal and not changes:
            return old
        while True:  # until nothing has changed between the stamps before the copy and those after it
            manifest, before = self.output.mirror(log_id), seal
            if (seal := seal_of(log_id, self.store.stamp)) == before:
                break
        changed = old.model_copy(update={"run": run or old.run, "standing": old.standing.model_copy(update=changes)})
        report = self._rebuilt(changed, manifest, seal)
        is_empty = not manifest and not report.standing.setback and not old.standing.seal
        if report != old and not is_empty and not self.output.is_forgotten(log_id):
            self.store.write(report_key(log_id), report.encode())
        return report

    def _rebuilt(self, report: Report, manifest: Manifest | None, seal: str) -> Report:
        standing, summary = Standing(), None
        if manifest:
            current = _current(self.output, manifest)
            standing = _standing(manifest, current)
            if shown := self.output.version(report.log_id, manifest.held.version_id) if manifest.held else current:
                fields = shown.model_dump(include=set(Summary.model_fields))
                summary = Summary.model_validate(fields | {"origin": manifest.origin})
        standing = standing.model_copy(update={"seal": seal, "setback": report.standing.setback})
        run = report.run
        if manifest and manifest.history and not run:
            last = next(commit for commit in reversed(manifest.history) if not commit.base)
            run = Run(run_id=last.run_id, time=last.time, seconds={}, amounts={})
        return report.model_copy(update={"standing": standing, "version": summary, "run": run})

    def _stamps(self) -> dict[str, Stamp]:
        listings = self.output.each(self.store.walk, ("manifests", *TABLES))
        return {key: stamp for listing in listings for key, stamp in listing.items()}

    def report_stamps(self) -> dict[str, Stamp]:
        listing = self.store.walk("status").items()
        return {unquote(key[len("status/") : -len(".json")]): stamp for key, stamp in listing if key.endswith(".json")}

    def indexed(self, log_ids: Collection[str], write: bool) -> dict[str, Standing]:
        """What the stored reports say, of those logs that have one."""
        tags, indexed = {log_id: stamp.tag for log_id, stamp in self.report_stamps().items()}, {}
        with suppress(FileNotFoundError, BadInput):
            indexed = Index.load(self.store, INDEX).logs
        indexed = {log_id: entry for log_id, entry in indexed.items() if entry[0] == tags.get(log_id)}
        unread = [log_id for log_id in log_ids if log_id in tags and log_id not in indexed]
        read = self.output.each(lambda log_id: (tags[log_id], self.stored(log_id).standing), unread)
        indexed.update(zip(unread, read, strict=True))
        if write and len(unread) > FEW_LOGS:
            self.store.write(INDEX, Index(logs=indexed).encode())
        return {log_id: indexed[log_id][1] for log_id in log_ids if log_id in indexed}

    def standings(self, log_ids: Collection[str], write_index: bool) -> dict[str, Standing]:
        """Of those logs that are new here or have a report that still holds. The rest need `report` or `record`."""
        if len(log_ids) <= FEW_LOGS:
            return {}
        stamps, indexed = self._stamps(), self.indexed(log_ids, write_index)
        found = {}
        for log_id in log_ids:
            with suppress(BadInput):  # an id that cannot be stored fails when its turn comes
                if log_id not in indexed and manifest_key(log_id) not in stamps:
                    found[log_id] = Standing()
                elif log_id in indexed and indexed[log_id].seal == seal_of(log_id, stamps.get):
                    found[log_id] = indexed[log_id]
        return found

    def recent(self, count: int) -> list[Report]:
        """The last logs that were published, oldest first."""
        stamps = self.report_stamps()
        reports = self.output.each(self.stored, sorted(stamps, key=lambda log_id: stamps[log_id].changed_s)[-count:])
        return [report for report in reports if report.standing.state == "published"]
