"""Published logs as training data: a version's keyframes and boxes, joined to the sensor data in its source."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, UInt8
from numpy import ndarray

from ..models.drive import Capture, DriveLog, Image, Points, Sweep
from ..models.scene import Boxes
from ..models.taxonomy import CLASSES, LABEL_RANGE_M
from .digest import digest
from .errors import BadInput
from .output import Output
from .records import Inventory, Version
from .snapshots import read_snapshot
from .sources import Source, reopen_source
from .sources.captures import EncodedSensors, StoredSensors
from .sources.nuscenes import FLOATS_PER_POINT, NuScenesSource
from .store import open_store
from .tables import logged, table_boxes

IF_MOVED = "if the source has moved, name its new address"


class Claim(NamedTuple):
    """Where a frame's want of a box means that there is no object."""

    classes: tuple[str, ...]
    range_m: float


@dataclass(frozen=True, eq=False)
class LabelledLog:
    log: DriveLog  # its keyframes, without their lost captures
    boxes: Boxes
    accepted: Bool[ndarray, " n"]
    claims: Sequence[Claim]  # by frame
    track_uuids: Sequence[str]  # by track
    version: Version | None = None

    @classmethod
    def of(cls, log: DriveLog, boxes: Boxes | None = None, accepted: Bool[ndarray, " n"] | None = None) -> Self:
        """A log that was never published, such as a simulated one. Without boxes, nothing is claimed."""
        classes = () if boxes is None else tuple(dict.fromkeys([*CLASSES, *sorted(set(boxes.category.tolist()))]))
        boxes = Boxes.of(*[np.zeros(0)] * 5) if boxes is None else boxes
        is_key = np.array([frame.is_key for frame in log.frames])
        kept = is_key[boxes.frame]
        return cls(
            replace(log, frames=tuple(frame for frame in log.frames if frame.is_key)),
            replace(boxes, frame=np.cumsum(is_key)[boxes.frame] - 1)[kept],
            (np.ones(len(boxes), bool) if accepted is None else accepted)[kept],
            [Claim(classes, LABEL_RANGE_M if classes else 0.0)] * int(is_key.sum()),
            [str(track) for track in range(boxes.track.max(initial=-1) + 1)],
        )

    def standard_boxes(self) -> Boxes:
        """With the standard class names, whatever the user's are."""
        if not self.version or not self.version.naming.names:
            return self.boxes
        pairs = zip(self.boxes.category.tolist(), self.boxes.track.tolist(), strict=True)
        names = [self.version.naming.standard(name, self.track_uuids[track]) for name, track in pairs]
        return replace(self.boxes, category=np.array(names, str))


class VerifiedSensors(EncodedSensors):
    """Refuses a file that is not the one that was labelled. Files that were not labelled pass."""

    def __init__(self, sensors: EncodedSensors, sha256: Mapping[str, str], address: str) -> None:
        self.sensors, self.sha256, self.address = sensors, sha256, address

    def content(self, capture: Capture) -> bytes:
        try:
            data = self.sensors.content(capture)
        except BadInput as error:
            raise BadInput(f"{self.address}: {error}; {IF_MOVED}") from error
        if (known := self.sha256.get(capture.path)) and hashlib.sha256(data).hexdigest() != known:
            raise BadInput(f"{self.address}: {capture.path} has changed since it was labelled; label the log again")
        return data

    def decode_image(self, image: Image, data: bytes) -> UInt8[ndarray, "height width 3"]:
        return self.sensors.decode_image(image, data)

    def decode_sweep(self, sweep: Sweep, data: bytes) -> Points:
        return self.sensors.decode_sweep(sweep, data)


def stored_files(log: DriveLog) -> StoredSensors | None:
    """The reader of a log whose captures are files of their own."""
    sensors = log.sensors.sensors if isinstance(log.sensors, VerifiedSensors) else log.sensors
    return sensors if isinstance(sensors, StoredSensors) else None


def is_plain_file(log: DriveLog, capture: Capture) -> bool:
    """Whether any tool can read the capture's file as it is: a pinhole image, or a sweep in nuScenes' format."""
    if not (files := stored_files(log)):
        return False
    if isinstance(capture, Image):
        return not capture.lens and type(files).decode_image is StoredSensors.decode_image
    return type(files).decode_sweep is StoredSensors.decode_sweep and files.floats_per_point == FLOATS_PER_POINT


class Published:
    """Reads OUT, and opens each source once."""

    def __init__(self, out: str | Path, moved_to: str | Path | None = None) -> None:
        self.output, self.moved_to = Output(out), moved_to
        self._sources: dict[str, Source] = {}

    def versions(self, log_ids: Sequence[str] = (), snapshot: str | None = None) -> list[Version]:
        """Of these logs or of all: the current ones, or those of a snapshot."""
        if snapshot:
            return self.named(read_snapshot(self.output, snapshot).versions, log_ids, snapshot)
        return self.named(self.current(log_ids), log_ids)

    def current(self, log_ids: Sequence[str] = ()) -> dict[str, str]:
        """The id of each published log's current version."""
        manifests = self.output.each(self.output.manifest, log_ids or self.output.log_ids())
        return {each.log_id: each.current for each in manifests if each and each.current}

    def named(
        self, version_ids: Mapping[str, str], log_ids: Sequence[str], snapshot: str | None = None
    ) -> list[Version]:
        """In the order of the logs' ids, with the address that each was last read from, and without their files."""
        absent = next((log_id for log_id in log_ids if log_id not in version_ids), None)
        if absent is not None or not version_ids:
            if snapshot:
                raise BadInput(f"{self.output.store.address}: the snapshot {snapshot} has no log {absent or 'at all'}")
            raise self.output.unpublished(absent)

        def version(log_id: str) -> Version:
            whole, manifest = self.output.version(log_id, version_ids[log_id]), self.output.manifest(log_id)
            changes = {"origin": (manifest or whole).origin, "files": Inventory(sha256={}, lost={})}
            return whole.model_copy(update=changes)

        return self.output.each(version, sorted(set(log_ids or version_ids)))

    def classes(self, versions: Sequence[Version]) -> tuple[str, ...]:
        """Those that the labels claim, in their order, and then any others that have boxes."""
        kinds = {(each.models.taxonomy, bool(each.user_inputs)): each for each in versions}.values()
        claims = (self.output.table(each, "frames")["covered_classes"].to_pylist() for each in kinds)
        counted = {name for each in versions for name in (*each.counts.accepted, *each.counts.review)}
        return tuple(dict.fromkeys([*(name for log in claims for frame in log for name in frame), *sorted(counted)]))

    def source(self, version: Version, **sampling: float | str) -> Source:
        """As it was read for this version, but for these fields of its `Sampling`."""
        settings = {"sampling": version.settings["sampling"] | sampling, "source": version.settings.get("source", {})}
        if (key := digest(version.origin.address, version.origin.format, settings)) not in self._sources:
            try:
                self._sources[key] = reopen_source(version.origin, settings, self.moved_to)
            except BadInput as error:
                raise BadInput(f"{error}; {IF_MOVED}") from error
        return self._sources[key]

    def recorded(self, version: Version, **sampling: float | str) -> DriveLog:
        """The log as its source has it now. What has to be downloaded lasts as long as its sensors."""
        return self.source(version, **sampling).pending(version.origin.log_id).read_for_good()

    def labels(self, version: Version) -> LabelledLog:
        """From OUT alone, so its sensors cannot be read."""
        return self._labels(version)[0]

    def _labels(self, version: Version) -> tuple[LabelledLog, dict[str, str]]:
        frames, labels, review = (self.output.table(version, name) for name in ("frames", "labels", "review"))
        log, table, sensors = logged(frames), pa.concat_tables([labels, review]), frames["sensors"].combine_chunks()
        claims = zip(frames["covered_classes"].to_pylist(), frames["covered_range_m"].to_pylist(), strict=True)
        labelled = LabelledLog(
            log,
            table_boxes(log, table),
            np.arange(len(table)) < len(labels),
            [Claim(tuple(classes), range_m) for classes, range_m in claims],
            sorted(set(table["track_uuid"].to_pylist())),
            version,
        )
        return labelled, dict(zip(*(sensors.flatten().field(n).to_pylist() for n in ("path", "sha256")), strict=True))

    def log(self, version: Version, recorded: DriveLog | None = None) -> LabelledLog:
        """With its sensor data. The tables of a nuScenes source, which are slow to parse, are not needed."""
        (labelled, sha256), source = self._labels(version), self.source(version)
        log = labelled.log
        if isinstance(source, NuScenesSource) and not recorded:
            files = StoredSensors(open_store(source.address), FLOATS_PER_POINT)
            return replace(labelled, log=replace(log, sensors=VerifiedSensors(files, sha256, source.address)))
        recorded = recorded or self.recorded(version)
        known = {capture.path: capture for frame in recorded.frames for capture in (*frame.images, *frame.sweeps)}

        def readable(capture: Capture) -> Any:
            """The source's own capture knows its lens, or how to straighten its sweep."""
            if capture.path not in known:
                raise BadInput(f"{source.address}: {version.log_id} no longer has {capture.path}; label it again")
            poses = {"world_from_ego": capture.world_from_ego, "ego_from_sensor": capture.ego_from_sensor}
            return replace(known[capture.path], timestamp_ns=capture.timestamp_ns, **poses)  # type: ignore[arg-type]

        frames = (
            replace(frame, images=tuple(map(readable, frame.images)), sweeps=tuple(map(readable, frame.sweeps)))
            for frame in log.frames
        )
        sensors = recorded.sensors
        if isinstance(sensors, EncodedSensors):
            sensors = VerifiedSensors(sensors, sha256, source.address)
        return replace(labelled, log=DriveLog(log.log_id, tuple(frames), sensors))
