"""A source folder whose symbolic links cannot be used to read the rest of the machine."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import BadInput
from ..store import MAX_OBJECT_BYTES, FolderStore, Stamp, Store

LEADS_OUTSIDE = "a link leads outside %s; to allow that, set source.linked_folders"


class ConfinedFolder(FolderStore):
    """Follows the links with which operators spread an archive over disks, or mirror it.

    Those are links to folders directly in the root or where `is_mount` says, and links to a path that ends as their
    own does. Any other link must stay inside such a folder, the root or `linked_folders`.
    """

    def __init__(self, root: str, linked_folders: Sequence[str], is_mount: Callable[[list[str]], bool]) -> None:
        super().__init__(root)
        self.linked_folders = [Path(folder).expanduser().resolve() for folder in linked_folders]
        self.is_mount = is_mount

    def _real(self, key: str) -> Path:
        return Path(os.path.realpath(self.url(key)))

    def _allows(self, key: str, is_folder: bool = False) -> bool:
        real, parts = self._real(key), [part for part in key.split("/") if part not in ("", ".")]
        folders = (parts[:depth] for depth in range(len(parts) + is_folder))
        mounts = (self._real("/".join(folder)) for folder in folders if len(folder) < 2 or self.is_mount(folder))
        is_mirror = list(real.parts[-len(parts) :]) == parts
        return is_mirror or any(map(real.is_relative_to, mounts)) or any(map(real.is_relative_to, self.linked_folders))

    def _checked(self, key: str) -> Path:
        path = Path(self.url(key))
        if not self._allows(key):
            raise BadInput(f"{key}: {LEADS_OUTSIDE % self.address}")
        if path.exists() and not path.is_file() and not path.is_dir():
            raise BadInput(f"{key}: is a pipe or a device, not a file")
        return path

    def read(self, key: str, max_bytes: int = MAX_OBJECT_BYTES) -> bytes:
        self._checked(key)
        return super().read(key, max_bytes)

    def local_file(self, key: str, scratch: Path) -> Path:
        return self._checked(key)

    def walk(self, folder: str = "") -> dict[str, Stamp]:
        """A folder is listed once, so neither a loop nor a link such as `latest` repeats it."""
        found, links = self._walk(folder)
        listed = {self._real(folder)} if links else set()
        links.sort()
        for link in links:
            real = self._real(link)
            if not listed.isdisjoint((real, *real.parents)) or self._real(folder).is_relative_to(real):
                continue
            if self._allows(link, is_folder=True):
                files, more = self._walk(link)
                found |= files
                links += sorted(more)
                listed.add(real)
            else:
                logging.getLogger(__name__).warning(f"%s is left out: {LEADS_OUTSIDE}", link, self.address)
        return found


def nowhere(folders: list[str]) -> bool:
    return False


def confine(store: Store, linked_folders: Sequence[str], is_mount: Callable[[list[str]], bool] = nowhere) -> Store:
    return ConfinedFolder(store.address, linked_folders, is_mount) if isinstance(store, FolderStore) else store
