"""A recording, or a tree of them."""

from collections.abc import Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

from ....models.drive import DriveLog
from ...errors import BadInput
from ...store import Stamp, Store, open_store, split_address
from ..base import Entry, Pending, Source
from ..dates import date_in
from ..options import Sampling, SourceSettings
from .catalog import Recording, catalog, family, is_part

VEHICLE_FILES = ("vehicle.yaml", "vehicle.yml")


class VehicleFile(NamedTuple):
    store: Store
    key: str
    stamp: Stamp


def _read(
    store: Store,
    recording: Recording,
    file: VehicleFile | None,
    sampling: Sampling,
    settings: SourceSettings,
    scratch: Path,
) -> DriveLog:
    from .reading import read_recording  # discovery need not wait for the readers' libraries
    from .vehicle import Vehicle, read_vehicle

    vehicle = read_vehicle(file.store, file.key) if file else Vehicle()
    return read_recording(store, recording, vehicle, sampling, settings, scratch)


class RecordingSource(Source):
    format = "recording"

    def __init__(self, store: Store, sampling: Sampling, settings: SourceSettings, only: str | None = None) -> None:
        """`only` is the one recording in the store that was asked for."""
        super().__init__(store, sampling, settings)
        self.only = only

    @classmethod
    def find(cls, store: Store, sampling: Sampling, settings: SourceSettings) -> Self | None:
        """The address may be a file, a ROS 2 bag's folder or a tree of either."""
        names = store.children()
        has_parent = "/" in store.address.removeprefix("s3://")
        if has_parent and (not names or any(map(is_part, names))):
            parent, name = split_address(store.address)
            # The folder's own name tells a ROS 2 bag that lacks its metadata.
            here = catalog({f"{name}/{n}": Stamp(1, "") for n in names if not n.endswith("/")}, settings.join_splits)
            if list(here) == [name] or (not names and is_part(name) and parent.stamp(name)):
                return cls(parent, sampling, settings, name)
        source = cls(store, sampling, settings)
        return source if source._recordings else None

    @cached_property
    def _listing(self) -> Mapping[str, Stamp]:
        return self._around(self.only) if self.only else self.store.walk()

    def _around(self, log_id: str) -> dict[str, Stamp]:
        """The files of one log and its vehicle files, without a listing of the whole tree."""
        folder, name = log_id[: log_id.rfind("/") + 1], log_id.rpartition("/")[2]
        ancestors = [folder[: end + 1] for end in range(-1, len(folder)) if end < 0 or folder[end] == "/"]
        keys = [ancestor + file for ancestor in ancestors for file in VEHICLE_FILES]
        if is_part(name):
            keys += [folder + n for n in self.store.children(folder) if family(n.removesuffix("-wal")) == family(name)]
        return {key: stamp for key in keys if (stamp := self.store.stamp(key))} | self.store.walk(log_id)

    def _find(self, log_id: str, files: Mapping[str, Stamp]) -> Recording | None:
        """A later part of a split recording, asked for by its name, is a log of its own."""
        whole = catalog(files, self.settings.join_splits)
        return whole.get(log_id.removesuffix(".active")) or catalog(files, join_splits=False).get(log_id)

    @cached_property
    def _recordings(self) -> dict[str, Recording]:
        if not self.only:
            return catalog(self._listing, self.settings.join_splits)
        found = self._find(self.only, self._listing)
        return {found.log_id: found} if found else {}

    @cached_property
    def _named_vehicles(self) -> dict[str, VehicleFile]:
        """Those of the setting: a folder's by their stem, or the one file under an empty name."""
        if not (address := self.settings.vehicle):
            return {}
        folder = open_store(address)
        if names := [name for name in folder.children() if name.lower().endswith((".yaml", ".yml"))]:
            return {Path(n).stem: VehicleFile(folder, n, stamp) for n in names if (stamp := folder.stamp(n))}
        store, key = split_address(address)
        if stamp := store.stamp(key):
            return {"": VehicleFile(store, key, stamp)}
        raise BadInput(f"{address}: source.vehicle is neither a file nor a folder of .yaml files")

    def _vehicle(self, log_id: str, files: Mapping[str, Stamp]) -> VehicleFile | None:
        """The setting wins over a file in the source, and a deeper folder over a higher one."""
        folders = log_id.split("/")
        for name in ("", *reversed(self.store.url(log_id).split("/")[:-1])):
            if name in self._named_vehicles:
                return self._named_vehicles[name]
        for depth in range(len(folders), -1, -1):
            for key in ("/".join([*folders[:depth], name]) for name in VEHICLE_FILES):
                if key in files:
                    return VehicleFile(self.store, key, files[key])
        return None

    def log_ids(self) -> list[str]:
        return sorted(self._recordings)

    def entries(self, log_ids: Collection[str] | None = None) -> dict[str, Entry]:
        entries = {}
        for log_id in self.log_ids() if log_ids is None else log_ids:
            recording, vehicle = self._recordings[log_id], self._vehicle(log_id, self._listing)
            described = repr((vehicle.stamp.size, vehicle.stamp.tag)) if vehicle else ""
            start = date_in(recording.parts[0])
            entries[log_id] = Entry.of(recording.files, start, recording.unfinished, described)
        return entries

    def pending(self, log_id: str) -> Pending:
        recording = self._recordings.get(log_id) if "_listing" in vars(self) else None
        files = self._listing if recording else self._around(log_id)
        if not (recording := recording or self._find(log_id, files)):
            raise BadInput(f"{self.store.url(log_id)}: no such recording")
        options = self.sampling, self.settings
        return Pending(partial(_read, self.store, recording, self._vehicle(log_id, files), *options))

    def read(self, log_id: str) -> DriveLog:
        return self.pending(log_id).read_for_good()
