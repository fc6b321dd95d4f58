"""Named lists of versions. A snapshot's files never change, and are not collected while it exists."""

import re
from collections.abc import Mapping
from contextlib import suppress

from .errors import BadInput, Conflict, reading
from .output import TABLES, Output, version_folder
from .records import Document, Part, now


class Member(Part):
    """Paths are relative to OUT."""

    log_id: str
    version_id: str
    labels: str
    review: str
    frames: str
    splats: str


class Snapshot(Document):
    name: str
    time: str
    logs: list[Member]
    forgotten: tuple[str, ...] = ()  # logs that were taken out on request

    @property
    def versions(self) -> dict[str, str]:
        return {member.log_id: member.version_id for member in self.logs}


def snapshot_key(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise BadInput(f"snapshot {name!r}: a name is up to 100 letters, digits, dots, dashes and underscores")
    return f"snapshots/{name}.json"


def read_snapshot(output: Output, name: str) -> Snapshot:
    key = snapshot_key(name)
    with reading(output.store.url(key)):
        return Snapshot.load(output.store, key)


def all_snapshots(output: Output) -> list[Snapshot]:
    return [read_snapshot(output, name) for name in output.log_ids("snapshots")]


def create_snapshot(output: Output, name: str, versions: Mapping[str, str]) -> Snapshot:
    def splats(log_id: str) -> str:
        manifest = output.manifest(log_id)
        return version_folder(log_id, manifest.under(versions[log_id]) if manifest else versions[log_id], "splats")

    folders = dict(zip(versions, output.each(splats, versions), strict=True))
    members = [
        Member(
            log_id=log_id,
            version_id=version_id,
            splats=folders[log_id],
            **{table: f"{version_folder(log_id, version_id)}/{table}.parquet" for table in TABLES},
        )
        for log_id, version_id in sorted(versions.items())
    ]
    with suppress(Conflict):
        output.store.swap(snapshot_key(name), Snapshot(name=name, time=now(), logs=members).encode(), None)
    snapshot = read_snapshot(output, name)
    if snapshot.versions != versions:
        raise BadInput(
            f"{output.store.url(snapshot_key(name))}: exists already, and never changes; choose another name"
        )
    return snapshot


def remove_from_snapshots(output: Output, log_id: str) -> None:
    for name in output.log_ids("snapshots"):
        while True:
            data, tag = output.store.read_tagged(snapshot_key(name))
            snapshot = Snapshot.decode(output.store.url(snapshot_key(name)), data)
            if log_id not in snapshot.versions:
                break
            logs = [member for member in snapshot.logs if member.log_id != log_id]
            changed = snapshot.model_copy(update={"logs": logs, "forgotten": (*snapshot.forgotten, log_id)})
            with suppress(Conflict):
                output.store.swap(snapshot_key(name), changed.encode(), tag)
