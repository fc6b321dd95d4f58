"""The output folder: immutable versions, a manifest for each log, and the three tables that mirror the manifests."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote, unquote

import pyarrow as pa

from .errors import BadInput, Conflict, reading
from .records import Commit, Document, Manifest, Origin, Version
from .store import open_store
from .tables import decode_table, encode_table

TABLES = ("labels", "review", "frames")
MAX_NAME_LENGTH = 200  # file systems take 255 bytes
COMMIT_ATTEMPTS = 20
MARK = "splatlabel.json"


def file_name(log_id: str) -> str:
    """A log id as one harmless path component. Table readers would skip a leading dot or underscore."""
    name = quote(log_id, safe="", errors="replace")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise BadInput(f"log id {log_id[:80]!r}: must have 1 to {MAX_NAME_LENGTH} characters when percent-encoded")
    return f"%{ord(name[0]):02X}{name[1:]}" if name[0] in "._" else name


class Output:
    def __init__(self, address: str | Path) -> None:
        self.store = open_store(address)

    def prepare(self) -> None:
        """Mark the folder with its format. A run that could not publish then stops before it has done any work."""
        try:
            Document.decode(self.store.url(MARK), self.store.read(MARK))
        except FileNotFoundError:
            self.store.write(MARK, Document().encode())

    def log_ids(self) -> list[str]:
        names = self.store.children("manifests")
        return sorted(unquote(name.removesuffix(".json")) for name in names if name.endswith(".json"))

    def _tagged_manifest(self, log_id: str) -> tuple[Manifest | None, str | None]:
        key = f"manifests/{file_name(log_id)}.json"
        try:
            data, tag = self.store.read_tagged(key)
        except FileNotFoundError:
            return None, None
        return Manifest.decode(self.store.url(key), data), tag

    def manifest(self, log_id: str) -> Manifest | None:
        return self._tagged_manifest(log_id)[0]

    def _read(self, log_id: str, version_id: str, name: str) -> tuple[str, bytes]:
        key = f"versions/{file_name(log_id)}/{version_id}/{name}"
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
                raise BadInput(f"{self.store.address}: {log_id} is not published here")
        if not versions:
            raise BadInput(f"{self.store.address}: nothing is published here")
        return versions

    def table(self, version: Version, name: str) -> pa.Table:
        return decode_table(*self._read(version.log_id, version.version_id, f"{name}.parquet"))

    def write_version(
        self, version: Version, tables: Mapping[str, pa.Table], splats: Iterable[tuple[str, bytes]]
    ) -> None:
        """Nobody looks at these files before `commit`. A version's id covers its content, so a rewrite is harmless."""
        folder = f"{file_name(version.log_id)}/{version.version_id}"
        for name, data in splats:
            self.store.write(f"splats/{folder}/{name}", data)
        for name in TABLES:
            self.store.write(f"versions/{folder}/{name}.parquet", encode_table(tables[name]))
        with suppress(Conflict):
            self.store.swap(f"versions/{folder}/version.json", version.encode(), None)

    def claim(self, log_id: str, origin: Origin) -> tuple[Manifest | None, str | None]:
        """The log's manifest and its tag. Raises if another log has taken the id."""
        manifest, tag = self._tagged_manifest(log_id)
        if manifest and (manifest.log_id != log_id or manifest.origin.identity != origin.identity):
            raise BadInput(
                f"{log_id}: another log, from {manifest.origin.address}, has this id in {self.store.address}; "
                "set source_name to keep the two apart"
            )
        return manifest, tag

    def commit(self, log_id: str, origin: Origin, version_id: str, run_id: str, keys: Mapping[str, str]) -> None:
        """Make a written version the current one, by one conditional put, and bring the mirrors up to it."""
        for _ in range(COMMIT_ATTEMPTS):
            old, tag = self.claim(log_id, origin)
            history = list(old.history) if old else []
            if not old or old.current != version_id:
                history.append(Commit(version_id=version_id, run_id=run_id, time=datetime.now(UTC).isoformat()))
            changes = {"log_id": log_id, "origin": origin, "current": version_id, "history": history, **keys}
            manifest = Manifest.model_validate((old.model_dump() if old else {}) | changes)
            with suppress(Conflict):
                self.store.swap(f"manifests/{file_name(log_id)}.json", manifest.encode(), tag)
                return self.mirror(log_id)
        raise OSError(f"{self.store.address}: other runs kept changing the manifest of {log_id}")

    def mirror(self, log_id: str) -> None:
        """Copy the current version's tables where they differ.

        The manifest is read again afterwards, so that the slower of two writers cannot leave its older tables behind.
        """
        mirrored = None
        while (manifest := self.manifest(log_id)) and manifest.current and manifest.current != mirrored:
            mirrored = manifest.current
            for name in TABLES:
                key, data = f"{name}/{file_name(log_id)}.parquet", self._read(log_id, mirrored, f"{name}.parquet")[1]
                if not self.store.stamp(key) or self.store.read(key) != data:
                    self.store.write(key, data)
