"""The output folder: immutable versions, a manifest for each log, and the three tables that mirror the manifests."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa

from .errors import BadInput, Conflict, no_such_log, reading
from .records import Commit, Document, Held, Manifest, Origin, Pin, Version, now
from .store import FolderStore, open_store
from .tables import decode_table, encode_table

TABLES = ("labels", "review", "frames")
MAX_NAME_LENGTH = 200  # file systems take 255 bytes
COMMIT_ATTEMPTS = 20
REQUESTS_AT_ONCE = 16
MARK = "splatlabel.json"
PIN = "pin.json"
PREVIEW = "preview.jpg"


def file_name(log_id: str) -> str:
    """A log id as one harmless path component. Table readers would skip a leading dot or underscore."""
    name = quote(log_id, safe="", errors="replace")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise BadInput(f"log id {log_id[:80]!r}: must have 1 to {MAX_NAME_LENGTH} characters when percent-encoded")
    return f"%{ord(name[0]):02X}{name[1:]}" if name[0] in "._" else name


def manifest_key(log_id: str) -> str:
    return f"manifests/{file_name(log_id)}.json"


def mirror_keys(log_id: str) -> list[str]:
    return [f"{name}/{file_name(log_id)}.parquet" for name in TABLES]


def version_folder(log_id: str, version_id: str, top: str = "versions") -> str:
    return f"{top}/{file_name(log_id)}/{version_id}"


def work_folder(log_id: str) -> str:
    """For what saves time if it is there: stored scenes and checkpoints."""
    return f"work/{file_name(log_id)}"


def corrections_folder(log_id: str) -> str:
    return f"corrections/{file_name(log_id)}"


def tombstone_key(log_id: str) -> str:
    return f"forgotten/{file_name(log_id)}.json"


class Output:
    def __init__(self, address: str | Path) -> None:
        self.store = open_store(address)

    def each[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Side by side in S3, where the time goes into waiting."""
        if isinstance(self.store, FolderStore):
            return list(map(function, items))
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return list(pool.map(function, items))

    def prepare(self) -> None:
        """Mark the folder with its format. A run that could not publish then stops before it has done any work."""
        try:
            Document.load(self.store, MARK)
        except FileNotFoundError:
            self.store.write(MARK, Document().encode())
        except NotADirectoryError:
            raise BadInput(f"{self.store.address}: an output is a folder, but a file is in its way") from None

    def log_ids(self, folder: str = "manifests") -> list[str]:
        names = self.store.children(folder)
        return sorted(unquote(name.removesuffix(".json")) for name in names if name.endswith(".json"))

    def forgotten(self) -> set[str]:
        return set(self.log_ids("forgotten"))

    def is_forgotten(self, log_id: str) -> bool:
        return self.store.stamp(tombstone_key(log_id)) is not None

    def pin(self) -> Pin | None:
        with suppress(FileNotFoundError):
            return Pin.load(self.store, PIN)
        return None

    def _tagged_manifest(self, log_id: str) -> tuple[Manifest | None, str | None]:
        key = manifest_key(log_id)
        try:
            data, tag = self.store.read_tagged(key)
        except FileNotFoundError:
            return None, None
        return Manifest.decode(self.store.url(key), data), tag

    def manifest(self, log_id: str) -> Manifest | None:
        return self._tagged_manifest(log_id)[0]

    def _read(self, log_id: str, version_id: str, name: str) -> tuple[str, bytes]:
        key = f"{version_folder(log_id, version_id)}/{name}"
        with reading(self.store.url(key)):
            return self.store.url(key), self.store.read(key)

    def version(self, log_id: str, version_id: str) -> Version:
        return Version.decode(*self._read(log_id, version_id, "version.json"))

    def current(self, log_ids: Iterable[str] = ()) -> list[Version]:
        """The current versions of these logs or of all, with the address that each log was last read from."""
        versions, wanted = [], list(dict.fromkeys(log_ids))
        for log_id in wanted or self.log_ids():
            manifest = self.manifest(log_id)
            if manifest and manifest.current:
                versions.append(self.version(log_id, manifest.current).model_copy(update={"origin": manifest.origin}))
            elif wanted:
                raise self.unpublished(log_id)
        if not versions:
            raise self.unpublished()
        return versions

    def unpublished(self, log_id: str | None = None) -> BadInput:
        """Why this log, or any, has no current version."""
        address, known = self.store.address, self.log_ids()
        if not self.store.stamp(MARK):
            return BadInput(f"{address}: is not an output; name the --out of an earlier `splatlabel label`")
        if log_id is not None and known and log_id not in known:
            return no_such_log(address, log_id, known)
        what = "nothing is" if log_id is None else f"{log_id} is not"
        return BadInput(f"{address}: {what} published here; see `splatlabel status`")

    def uncorrected(self, version: Version) -> Version:
        """The version as the model made it."""
        if not version.base:
            return version
        return self.version(version.log_id, version.base).model_copy(update={"origin": version.origin})

    def table(self, version: Version, name: str) -> pa.Table:
        return decode_table(*self._read(version.log_id, version.version_id, f"{name}.parquet"))

    def preview(self, log_id: str, version_id: str) -> bytes | None:
        with suppress(BadInput):
            return self._read(log_id, version_id, PREVIEW)[1]
        return None

    def write_version(
        self,
        version: Version,
        tables: Mapping[str, pa.Table],
        splats: Iterable[tuple[str, bytes]],
        preview: bytes | None,
    ) -> int:
        """Nobody looks at these files before a manifest names them. Returns how many bytes they have.

        A version's id covers its content, so a rewrite is harmless.
        """
        folder, scene = (version_folder(version.log_id, version.version_id, top) for top in ("versions", "splats"))
        files = chain(
            ((f"{scene}/{name}", data) for name, data in splats),
            ((f"{folder}/{name}.parquet", encode_table(tables[name])) for name in TABLES),
            [(f"{folder}/{PREVIEW}", preview)] if preview else [],
        )
        size = 0
        while batch := list(islice(files, REQUESTS_AT_ONCE)):  # a long log's splats are never all in memory
            self.each(lambda file: self.store.write(*file), batch)
            size += sum(len(data) for _, data in batch)
        with suppress(Conflict):
            self.store.swap(f"{folder}/version.json", version.encode(), None)
        return size

    def claim(self, log_id: str, origin: Origin) -> Manifest | None:
        """The log's manifest. Raises if another log has taken the id."""
        return self._claimed(self.manifest(log_id), log_id, origin)

    def _claimed(self, manifest: Manifest | None, log_id: str, origin: Origin) -> Manifest | None:
        if manifest and (manifest.log_id != log_id or manifest.origin.identity != origin.identity):
            raise BadInput(
                f"{log_id}: another log, from {manifest.origin.address}, has this id in {self.store.address}; "
                "set source_name to keep the two apart"
            )
        return manifest

    def update(self, log_id: str, change: Callable[[Manifest | None], Manifest]) -> Manifest:
        """Change a manifest by one conditional put, and bring the mirrors up to it. `change` may be called again."""
        for _ in range(COMMIT_ATTEMPTS):
            old, tag = self._tagged_manifest(log_id)
            if self.is_forgotten(log_id):
                raise BadInput(f"{log_id}: was forgotten on request")
            manifest = change(old)
            with suppress(Conflict):
                if manifest != old:
                    self.store.swap(manifest_key(log_id), manifest.encode(), tag)
                self.mirror(log_id)
                return manifest
        raise OSError(f"{self.store.address}: other runs kept changing the manifest of {log_id}")

    def committing(
        self,
        log_id: str,
        origin: Origin,
        version_id: str,
        run_id: str,
        keys: Mapping[str, Any],
        held: Held | None = None,
    ) -> Callable[[Manifest | None], Manifest]:
        """The change that records a labelled version. That becomes current, unless it is held back or retracted."""

        def change(old: Manifest | None) -> Manifest:
            blank: dict[str, Any] = {"log_id": log_id, "current": None, "history": []}
            fields = old.model_dump() if old and self._claimed(old, log_id, origin) else blank
            changes = {"origin": origin, "labelled": version_id, "held": None, "rolled_back": False, **keys}
            manifest = Manifest.model_validate(fields | changes)
            # The current version may be a refinement of this one.
            is_in_force = old and old.latest == version_id and not old.held and not old.rolled_back
            if is_in_force or version_id in manifest.retracted:
                return manifest
            if held and held.inputs_key != manifest.released and version_id != manifest.uncorrected:
                return manifest.model_copy(update={"held": held})
            return manifest.moved_to(Commit(version_id=version_id, run_id=run_id, time=now()))

        return change

    def _set(self, key: str, data: bytes | None) -> None:
        """Make the key hold this, or nothing. Where it does already, its stamp is kept."""
        try:
            present = self.store.read(key)
        except FileNotFoundError:
            present = None
        if data == present:
            return
        if data:
            self.store.write(key, data)
        else:
            self.store.delete([key])

    def mirror(self, log_id: str) -> Manifest | None:
        """Copy the current version's tables where they differ, and return the manifest that they then agree with.

        The manifest is read again afterwards, so that the slower of two writers cannot leave its older tables behind.
        """
        manifest = self.manifest(log_id)
        while manifest:
            mirrored = manifest.current
            for name, key in zip(TABLES, mirror_keys(log_id), strict=True):
                self._set(key, self._read(log_id, mirrored, f"{name}.parquet")[1] if mirrored else None)
            if (manifest := self.manifest(log_id)) and manifest.current == mirrored:
                break
        return manifest
