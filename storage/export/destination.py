"""The folder that an export writes to. It never changes or removes a file that it did not write.

Each part of an export, such as a log, has a record of its files' content, which is written before they are. So after
a crash every file of ours is known, and a file that someone has edited since is no longer ours.
"""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from ..errors import BadInput
from ..output import file_name
from ..records import Document
from ..store import FolderStore, open_store

RECORDS = ".splatlabel"
WRITERS = 8
BATCH_BYTES = 64 << 20


class File(NamedTuple):
    key: str
    data: bytes
    link: str | None = None  # a local path with this content; where links are possible, one stands in for a copy


class Record(Document):
    log_id: str = ""  # empty for the files that all logs share
    out: str = ""
    version_id: str = ""
    key: str = ""  # of all that the files were made from; empty until they are all there
    facts: dict[str, Any] = Field(default_factory=dict)
    files: dict[str, list[str]] = Field(default_factory=dict)  # the contents that each may have


class Destination:
    def __init__(self, address: str | Path, kind: str) -> None:
        """Exports of several kinds may share a folder."""
        self.store, self.folder = open_store(address), f"{RECORDS}/{kind}"
        self.is_local = isinstance(self.store, FolderStore)
        if self.is_local and Path(self.store.address).is_file():
            raise BadInput(f"{self.store.address}: is a file, not a folder")

    def _record_key(self, log_id: str) -> str:
        return f"{self.folder}/logs/{file_name(log_id)}.json" if log_id else f"{self.folder}/shared.json"

    def part_key(self, log_id: str) -> str:
        """For what a log adds to the shared files."""
        return f"{self.folder}/parts/{file_name(log_id)}"

    def _read(self, key: str) -> Record | None:
        with suppress(FileNotFoundError):
            return Record.load(self.store, key)
        return None

    def record(self, log_id: str) -> Record | None:
        return self._read(self._record_key(log_id))

    def records(self) -> list[Record]:
        """Of all logs, finished or not, in the order of their ids and without their files."""

        def brief(name: str) -> Record | None:
            record = self._read(f"{self.folder}/logs/{name}")
            return record and record.model_copy(update={"files": {}})

        with ThreadPoolExecutor(WRITERS) as pool:
            found = filter(None, pool.map(brief, self.store.children(f"{self.folder}/logs")))
            return sorted(found, key=lambda record: record.log_id)

    def finished(self, log_id: str, key: str) -> Record | None:
        """The log's record, if its files were made from the same and are all there."""
        record = self.record(log_id)
        with ThreadPoolExecutor(WRITERS) as pool:
            return record if record and record.key == key and all(pool.map(self.store.stamp, record.files)) else None

    def _mark(self, file: File) -> str:
        return f"link to {file.link}" if file.link and self.is_local else hashlib.sha256(file.data).hexdigest()

    def _found(self, key: str) -> str | None:
        if self.is_local and (path := Path(self.store.url(key))).is_symlink():
            return f"link to {path.readlink()}"
        if self.is_local and path.exists() and not path.is_file():
            return "no file"
        with suppress(FileNotFoundError):
            return self._mark(File(key, self.store.read(key)))
        return None

    def _put(self, file: File) -> None:
        if not file.link or not self.is_local:
            self.store.write(file.key, file.data)
            return
        path = Path(self.store.url(file.key))
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_name(f".{uuid.uuid4().hex}.partial")).symlink_to(file.link)
        partial.replace(path)

    def write(self, record: Record, files: Iterable[File]) -> Iterator[str]:
        """Replace a part's files, and yield the key of each as it is made. `record.facts` may grow until the end."""
        old, record_key = self.record(record.log_id), self._record_key(record.log_id)
        known = dict(old.files if old else {})
        made: dict[str, list[str]] = {}

        def flush(batch: list[File]) -> None:
            due = []
            for file, found in zip(batch, pool.map(self._found, [file.key for file in batch]), strict=True):
                mark, is_ours = self._mark(file), found is None or found in known.get(file.key, ())
                if not is_ours and found != mark:
                    raise BadInput(
                        f"{self.store.url(file.key)}: is in the way, and this export did not write it, or it was "
                        "changed since; move it, or export to another folder"
                    )
                made[file.key] = [mark] if is_ours else []  # someone else's, even if it is the same, stays theirs
                if found != mark:
                    known[file.key] = [mark, *filter(None, [found])]
                    due.append(file)
            if due:
                self.store.write(record_key, record.model_copy(update={"key": "", "files": known}).encode())
                list(pool.map(self._put, due))
            batch.clear()

        with ThreadPoolExecutor(WRITERS) as pool:
            waiting, size = [], 0
            for file in files:
                waiting.append(file)
                yield file.key
                if (size := size + len(file.data)) >= BATCH_BYTES:
                    flush(waiting)
                    size = 0
            flush(waiting)
        self._delete({key: marks for key, marks in known.items() if key not in made})
        self.store.write(record_key, record.model_copy(update={"files": made}).encode())

    def _delete(self, files: Mapping[str, list[str]]) -> None:
        with ThreadPoolExecutor(WRITERS) as pool:
            ours = [key for key, found in zip(files, pool.map(self._found, files), strict=True) if found in files[key]]
        self.store.delete(ours)
        for top in {key.partition("/")[0] for key in ours if "/" in key} if self.is_local else ():
            with suppress(OSError):
                Path(self.store.url(top)).rmdir()

    def remove(self, log_id: str) -> None:
        if record := self.record(log_id):
            self.store.write(self._record_key(log_id), record.model_copy(update={"key": ""}).encode())
            self._delete(record.files)
            self.store.delete([self._record_key(log_id)])
