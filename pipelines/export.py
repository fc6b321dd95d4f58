"""`splatlabel export`: brings a folder up to date with the published labels, log by log."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version as installed_version
from typing import Literal

from ..storage.digest import digest
from ..storage.errors import BadInput
from ..storage.export.base import Format
from ..storage.export.destination import Record
from ..storage.export.kitti import Kitti
from ..storage.export.nuscenes import NuScenes
from ..storage.export.results import Results
from ..storage.records import Version
from ..storage.store import open_store
from .runners.task import Event, Outcome, Progress, failure

FORMATS: dict[str, type[Format]] = {kind.name: kind for kind in (NuScenes, Results, Kitti)}
AMOUNTS = ["frames", "boxes", "views", "withheld"]
REPORT_EVERY_S = 0.5


def prepare(form: Format, versions: Sequence[Version], is_whole: bool, val: Sequence[str]) -> None:
    """Removes forgotten logs, and if `versions` are the whole selection, OUT's other logs too."""
    output, to = form.published.output, form.to.store.address
    sources = {str(form.published.moved_to or version.origin.address) for version in versions}
    if to in (output.store.address, *(open_store(address).address for address in sources)):
        raise BadInput(f"{to}: holds the labels or their source; export to a folder of its own")
    wanted, forgotten, records = {version.log_id for version in versions}, output.forgotten(), form.to.records()
    ours = {record.log_id for record in records if record.out == output.store.address}
    stale = (ours - wanted if is_whole else set()) | ours & forgotten
    if unknown := set(val) - wanted - ({record.log_id for record in records} - stale):
        raise BadInput(f"{min(unknown)}: is chosen for validation, but is not among the exported logs")
    for log_id in stale:
        form.to.remove(log_id)


def _record(form: Format, version: Version) -> Record:
    made_from = version.version_id, str(form.published.moved_to or version.origin.address), asdict(form.options)
    key, out = digest(*made_from, installed_version("splatlabel")), form.published.output.store.address
    return Record(log_id=version.log_id, out=out, version_id=version.version_id, key=key, facts={})


def _outcome(record: Record, status: Literal["written", "unchanged"]) -> Outcome:
    amounts = {name: record.facts[name] for name in AMOUNTS if name in record.facts}
    detail = ", ".join(f"{count:,} {name}" for name, count in amounts.items())
    return Outcome(record.log_id, status, detail, record.version_id, amounts=amounts)


def unchanged(form: Format, version: Version) -> Outcome | None:
    record = form.to.finished(version.log_id, _record(form, version).key)
    return _outcome(record, "unchanged") if record else None


def write_log(form: Format, version: Version, stage: str) -> Iterator[Event]:
    record, reported = _record(form, version), -REPORT_EVERY_S
    for done, _ in enumerate(form.to.write(record, form.log_files(version, record.facts))):
        if time.monotonic() - reported >= REPORT_EVERY_S:
            reported = time.monotonic()
            yield Progress(version.log_id, stage, done)
    yield _outcome(record, "written")


def finish(form: Format, val: Sequence[str]) -> None:
    """The shared files cover every finished log in the folder, also those of earlier runs."""
    records, shared = [record for record in form.to.records() if record.key], form.to.record("")
    val = val or (shared.facts.get("val", []) if shared else [])
    val = [record.log_id for record in records if record.log_id in val]
    if records or shared:
        list(form.to.write(Record(facts={"val": val}), form.shared_files(records, val) if records else ()))


def export(
    form: Format, versions: Sequence[Version], is_whole: bool, val: Sequence[str] = ()
) -> Generator[Event, None, None]:
    """A log that fails leaves the others as they are."""
    prepare(form, versions, is_whole, val)
    for version in versions:
        try:
            outcome = unchanged(form, version)
            yield from [outcome] if outcome else write_log(form, version, "export")
        except Exception as error:
            yield failure(version.log_id, error)
    finish(form, val)
