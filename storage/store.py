"""Objects under one address, in a folder or in S3. Every put is atomic."""

import fcntl
import hashlib
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .errors import BadInput, Conflict, redacted

MAX_OBJECT_BYTES = 4 << 30  # nuScenes' largest table has 1.3 GB


@dataclass(frozen=True)
class Stamp:
    """What is known of an object without reading it. It changes whenever the content does."""

    size: int
    tag: str
    changed_s: float = field(default=0.0, compare=False)  # when it arrived here, even if a copy kept its dates


class Store(ABC):
    """Keys are relative paths with forward slashes. Reading a missing key raises FileNotFoundError."""

    address: str

    def url(self, key: str) -> str:
        """The full address of a key, which is refused if it would lead out of the store."""
        if key.startswith("/") or "\0" in key or ".." in key.split("/"):
            raise BadInput(f"{key!r} leads outside {self.address}")
        return f"{self.address.rstrip('/')}/{key}"

    def _check_size(self, key: str, size: int, max_bytes: int) -> None:
        if size > max_bytes:
            raise BadInput(f"{self.url(key)}: {size:,} bytes is over the limit of {max_bytes:,}")

    @abstractmethod
    def read(self, key: str, max_bytes: int = MAX_OBJECT_BYTES) -> bytes: ...

    @abstractmethod
    def read_tagged(self, key: str) -> tuple[bytes, str]:
        """The content, and the tag that `swap` needs to replace exactly this content."""

    @abstractmethod
    def local_file(self, key: str, scratch: Path) -> Path:
        """The object as a file to read: itself if it is one, or else a copy in the folder `scratch`."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def swap(self, key: str, data: bytes, expected_tag: str | None) -> None:
        """Write if the object still has this tag, or for None if there is no object. Otherwise raise Conflict."""

    @abstractmethod
    def stamp(self, key: str) -> Stamp | None:
        """None if there is no such object."""

    @abstractmethod
    def children(self, folder: str = "") -> list[str]:
        """Sorted names directly under a folder. Those of folders end in a slash."""

    @abstractmethod
    def walk(self, folder: str = "") -> dict[str, Stamp]:
        """Every object below a folder, hidden ones too, by its key."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """A key that is missing already is no error."""


def _stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_size, str(status.st_mtime_ns), status.st_ctime)


class FolderStore(Store):
    def __init__(self, root: str | Path) -> None:
        self.address = str(Path(root).expanduser().resolve())

    def read(self, key: str, max_bytes: int = MAX_OBJECT_BYTES) -> bytes:
        path = Path(self.url(key))
        self._check_size(key, path.stat().st_size, max_bytes)
        return path.read_bytes()

    def read_tagged(self, key: str) -> tuple[bytes, str]:
        data = self.read(key)
        return data, hashlib.sha256(data).hexdigest()

    def local_file(self, key: str, scratch: Path) -> Path:
        return Path(self.url(key))

    def write(self, key: str, data: bytes) -> None:
        path = Path(self.url(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        # Arrow and Spark skip names with a leading dot, and a *.parquet pattern skips this ending.
        partial = path.with_name(f".{path.name.encode()[:210].decode(errors='ignore')}.{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def swap(self, key: str, data: bytes, expected_tag: str | None) -> None:
        folder = Path(self.url(key)).parent
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (self.read_tagged(key)[1] if self.stamp(key) else None) != expected_tag:
                raise Conflict(self.url(key))
            self.write(key, data)

    def stamp(self, key: str) -> Stamp | None:
        path = Path(self.url(key))
        return _stamp_of(path.stat()) if path.is_file() else None

    def children(self, folder: str = "") -> list[str]:
        path = Path(self.url(folder))
        if not path.is_dir():
            return []
        return sorted(entry.name + "/" * entry.is_dir() for entry in os.scandir(path) if entry.name[0] != ".")

    def walk(self, folder: str = "") -> dict[str, Stamp]:
        """Links to folders below are not followed."""
        return self._walk(folder)[0]

    def _walk(self, folder: str) -> tuple[dict[str, Stamp], list[str]]:
        """Files, and links to folders."""
        found, links, folders = {}, [], [f"{folder.rstrip('/')}/" if folder else ""]
        for prefix in folders:
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.url(prefix)) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(f"{prefix}{entry.name}/")
                    elif entry.is_symlink() and Path(entry).is_dir():
                        links.append(prefix + entry.name)
                    else:
                        with suppress(OSError):  # gone by now, or a link that leads nowhere
                            if entry.is_file():
                                found[prefix + entry.name] = _stamp_of(entry.stat())
        return found, links

    def delete(self, keys: Iterable[str]) -> None:
        """Folders that become empty go too, but for the top ones, which readers open."""
        for key in keys:
            Path(self.url(key)).unlink(missing_ok=True)
            with suppress(OSError):
                for parent in Path(key).parents[:-2]:
                    Path(self.url(str(parent))).rmdir()


def check_address(address: str) -> str:
    """Addresses are stored and shown, so one with a password is refused."""
    if re.match(r"\w+://([^/]*@|[^/]*:.*@)", address):
        raise BadInput(f"{address.partition(':')[0]}://...: an address must not hold credentials; use the environment")
    return address


def open_store(address: str | Path) -> Store:
    """A folder, or `s3://bucket/prefix`."""
    scheme, has_scheme, _ = str(address).partition("://")
    if not has_scheme:
        if str(address).lower().startswith("s3:"):  # as pathlib leaves it
            raise BadInput(f"{address}: an address in S3 starts with s3://")
        return FolderStore(address)
    check_address(str(address))
    if scheme.lower() != "s3":
        raise BadInput(f"{redacted(address)}: an address is a folder or starts with s3://")
    from .s3 import S3Store  # boto3 takes a third of a second to import

    return S3Store(str(address))


def split_address(address: str | Path) -> tuple[Store, str]:
    """The store that holds a file or folder, and its key there."""
    if "://" not in str(address):
        open_store(address)  # which refuses a mistyped address
        path = Path(address).expanduser().resolve()
        return FolderStore(path.parent), path.name
    parent, _, name = open_store(address).address.rpartition("/")
    if parent.endswith(":/"):
        raise BadInput(f"{address}: names a bucket, and nothing in it")
    return open_store(parent), name


def read_file(address: str | Path) -> bytes:
    store, key = split_address(address)
    return store.read(key)


def stamps_of(address: str | None) -> list[tuple[str, int, str]]:
    """Of a file, or of the files in a folder."""
    if not address:
        return []
    files = open_store(address).walk()
    if not files:
        store, key = split_address(address)
        files = {key: stamp} if (stamp := store.stamp(key)) else {}
    return [(key, stamp.size, stamp.tag) for key, stamp in sorted(files.items())]
