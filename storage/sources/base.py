"""What every log format provides."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import ClassVar, Self

from ...models.drive import DriveLog, Image
from ...models.scene import Boxes
from ..digest import digest
from ..errors import BadInput
from ..store import Stamp, Store
from .confined import confine
from .dates import date_in
from .options import Sampling, SourceSettings

LISTERS = 8
MAX_PROBED_FOLDERS = 64  # to recognise a layout: each costs a request, and an archive may have 100,000
MAX_SINGLE_LOGS = 16  # more are listed sooner by one pass over the whole source


@dataclass(frozen=True)
class Entry:
    """What is known of a log without opening a recording or a sensor file."""

    stamp: str  # changes with its files, tables and calibration; it does not cover settings
    modified_ns: int  # of its newest file
    start: date | None
    size_bytes: int
    unfinished: str = ""  # why its upload is visibly incomplete
    whole: bool = False  # whether the layout proves it complete

    @classmethod
    def of(cls, files: Mapping[str, Stamp | None], start: date | None, unfinished: str = "", also: str = "") -> Self:
        """Without a start, the day on which the first file arrived stands in."""
        found = [stamp for stamp in files.values() if stamp]
        times_ns = [round(stamp.changed_s * 1e9) for stamp in found]
        listed = [(key, stamp and (stamp.size, stamp.tag)) for key, stamp in sorted(files.items())]
        return cls(
            digest(repr(listed), also),
            max(times_ns, default=0),
            start or (day_of(min(times_ns)) if found else None),
            sum(stamp.size for stamp in found),
            unfinished or ("" if found else "none of its files is there"),
        )


@dataclass(frozen=True)
class Pending:
    """A log for another process to read. `scratch` is a folder that lasts as long as the log is used."""

    reader: Callable[[Path], DriveLog] | None = None
    log: DriveLog | None = None  # where reading cost next to nothing

    def read(self, scratch: str | Path) -> DriveLog:
        if self.reader:
            return self.reader(Path(scratch))
        assert self.log
        return self.log

    def read_for_good(self) -> DriveLog:
        """What has to be downloaded or unpacked lasts as long as the log's sensors."""
        if self.log:
            return self.log
        scratch = tempfile.mkdtemp(prefix="splatlabel-")
        try:
            log = self.read(scratch)
        except BaseException:
            shutil.rmtree(scratch)
            raise
        # Unlike weakref's, this finalizer runs when a loader's worker ends, and never in a forked copy.
        Finalize(log.sensors, shutil.rmtree, (scratch, True), exitpriority=0)
        return log


@contextmanager
def needing(what: str) -> Iterator[None]:
    """Say what to supply, after the file and the cause."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{error}; supply {what}") from error


def day_of(time_ns: int) -> date | None:
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(time_ns // 10**9, UTC).date()
    return None


class Source(ABC):
    """An archive of logs in one format."""

    format: ClassVar[str]

    def __init__(self, store: Store, sampling: Sampling, settings: SourceSettings) -> None:
        self.store, self.sampling, self.settings = confine(store, settings.linked_folders), sampling, settings

    @classmethod
    @abstractmethod
    def find(cls, store: Store, sampling: Sampling, settings: SourceSettings) -> Self | None:
        """The source, if the store has this layout."""

    @property
    def address(self) -> str:
        """The folder that paths start from. It holds SOURCE where that is one drive, version or recording."""
        return self.store.address

    @abstractmethod
    def log_ids(self) -> list[str]:
        """Sorted. Cheap, even for a large archive."""

    @abstractmethod
    def read(self, log_id: str) -> DriveLog:
        """A log's rig, times and poses. No image or sweep is opened, and no annotation."""

    def files(self, log_id: str) -> Mapping[str, Stamp | None]:
        """Those that the log is made from: by default the file or the folder that has the log's id."""
        stamp = self.store.stamp(log_id)
        return {log_id: stamp} if stamp else self.store.walk(log_id)

    def entries(self, log_ids: Collection[str] | None = None) -> dict[str, Entry]:
        """Of all logs, or of some. A log's faults are left for `read` to report."""
        wanted = list(self.log_ids() if log_ids is None else log_ids)
        with ThreadPoolExecutor(LISTERS) as pool:
            listed = zip(wanted, pool.map(self.files, wanted), strict=True)
            return {log_id: Entry.of(files, date_in(log_id)) for log_id, files in listed}

    def pending(self, log_id: str) -> Pending:
        return Pending(partial(self._read_with_scratch, log_id))

    def _read_with_scratch(self, log_id: str, scratch: Path) -> DriveLog:
        """A plug-in need not know `sampling.sensors`."""
        return self.read(log_id).only(lambda capture: self.sampling.with_lidar or isinstance(capture, Image))

    def image_paths(self) -> Iterator[str]:
        """Of all logs that can be read."""
        for log_id in self.log_ids():
            with suppress(BadInput):
                yield from (image.path for frame in self.read(log_id).frames for image in frame.images)

    def truth(self, log: DriveLog) -> Boxes:
        """The source's own annotations of a log's keyframes."""
        raise BadInput(f"{self.store.address}: annotations are read from nuScenes tables only")

    def _chosen_cameras(self, present: Sequence[str]) -> list[str]:
        if unknown := set(self.sampling.cameras) - set(present):
            raise BadInput(f"no camera is called {', '.join(sorted(unknown))}; the rig has {', '.join(present)}")
        return list(self.sampling.cameras or present)
