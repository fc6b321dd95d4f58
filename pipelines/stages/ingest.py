"""Check a log: its poses and mounts must be possible, and each sensor file must decode."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...models.drive import Capture, DriveLog, Image, Sweep
from ...storage.digest import digest
from ...storage.errors import BadInput, reading
from ...storage.records import Inventory
from ...storage.sources.base import needing
from ...storage.sources.captures import MAX_POINTS, EncodedSensors, StoredSensors, check_optics
from ...storage.store import FolderStore, Store

MAX_SPEED_MPS = 100.0
POSE_SLACK_M = 2.0  # a localiser's correction
MAX_MOUNT_DISTANCE_M = 30.0
MIN_UPRIGHT = 0.5  # the cosine of a 60 degree tilt
# A sweep that was cut between two points still decodes, but has far fewer of them than its neighbours.
MIN_SHARE_OF_NEIGHBOURS = 0.6
NEIGHBOURS = 5
READERS = 8


@dataclass(frozen=True)
class Checked:
    capture: Capture
    sha256: str = ""
    size: int = 0
    fault: str = ""
    may_be_cut: bool = False  # a bare file of points, where a message states its own length


def captures(log: DriveLog, keys_only: bool = False) -> list[Capture]:
    return [c for frame in log.frames if frame.is_key or not keys_only for c in (*frame.sweeps, *frame.images)]


def identity_of(log: DriveLog) -> str:
    """Tells another log of the same name from a changed one."""
    return log.identity or digest(log.frames[0].frame_id, log.frames[0].timestamp_ns)


def _check_calibration(capture: Capture) -> None:
    """The built-in readers have done this, and name their own files. A plug-in's may have left something out."""
    for name, what in (("world_from_ego", "the vehicle's pose"), ("ego_from_sensor", "the sensor's mount")):
        matrix = getattr(capture, name)
        if np.shape(matrix) != (4, 4) or not np.isfinite(matrix).all():
            raise BadInput(f"broken pose or calibration at {capture.path}: supply {what} as a finite 4x4 {name}")
    if isinstance(capture, Image):
        with needing("each image's 3x3 intrinsics, width and height"), reading(capture.path):
            check_optics(capture.sensor, np.array(capture.intrinsics, float), capture.width, capture.height)


def check_geometry(log: DriveLog) -> None:
    if not any(frame.is_key for frame in log.frames) or (np.diff([f.timestamp_ns for f in log.frames]) <= 0).any():
        raise BadInput("a log needs a keyframe, and frames in order of increasing time")
    ordered = sorted(captures(log), key=lambda capture: capture.timestamp_ns)
    for capture, before in zip(ordered, ordered[:1] + ordered, strict=False):
        _check_calibration(capture)
        mount_m = np.linalg.norm(capture.ego_from_sensor[:3, 3])
        moved_m = np.linalg.norm(capture.world_from_ego[:3, 3] - before.world_from_ego[:3, 3])
        gap_s = (capture.timestamp_ns - before.timestamp_ns) * 1e-9
        if mount_m > MAX_MOUNT_DISTANCE_M:
            raise BadInput(f"broken calibration: {capture.sensor} is mounted {mount_m:.0f} m from the vehicle")
        if capture.world_from_ego[2, 2] < MIN_UPRIGHT:
            raise BadInput(f"broken pose at {capture.path}: the vehicle's z axis does not point up")
        if moved_m > MAX_SPEED_MPS * gap_s + POSE_SLACK_M:
            raise BadInput(f"broken pose at {capture.path}: the vehicle jumps {moved_m:.1f} m in {gap_s:.3f} s")


def stored_sensors(log: DriveLog) -> StoredSensors:
    assert isinstance(log.sensors, StoredSensors)
    return log.sensors


def spool_for(log: DriveLog, scratch: str | Path) -> Store | None:
    """Where to keep copies of the log's files, if they are not on this machine."""
    is_remote = isinstance(log.sensors, StoredSensors) and not isinstance(log.sensors.store, FolderStore)
    return FolderStore(Path(scratch) / "spool") if is_remote else None


def content_key(image: Image, sha256: str) -> str:
    """Names the pixels that a detector sees."""
    return digest(sha256, image.lens, image.intrinsics, image.width, image.height) if image.lens else sha256


def _content(log: DriveLog, capture: Capture) -> bytes:
    """The stored bytes, once they are known to decode. A plug-in's reader may give only arrays."""
    sensors = log.sensors
    if isinstance(sensors, EncodedSensors):
        data = sensors.content(capture)
        sensors.verify(capture, data)
        return data
    if isinstance(capture, Image):
        pixels = sensors.pixels(capture)
        if pixels.shape != (capture.height, capture.width, 3) or pixels.dtype != np.uint8:
            raise BadInput(f"{pixels.dtype} {pixels.shape} is not uint8 {capture.height, capture.width, 3}")
        return pixels.tobytes()
    assert isinstance(capture, Sweep)
    points = sensors.points(capture)
    if not 0 < len(points) <= MAX_POINTS or points.xyz_m.shape[1:] != (3,) or not np.isfinite(points.xyz_m).all():
        raise BadInput(f"needs from 1 to {MAX_POINTS:,} points, each of three finite numbers")
    return points.xyz_m.tobytes() + points.offset_s.tobytes()


def check_captures(log: DriveLog, spool: Store | None) -> Iterator[Checked]:
    """Read and decode each file once. Good ones are copied to `spool`, so that later stages download nothing."""

    def check(capture: Capture) -> Checked:
        try:
            data = _content(log, capture)
        except BadInput as error:
            return Checked(capture, fault=str(error).removeprefix(f"{capture.path}: "))
        if spool:
            spool.write(capture.path, data)
        return Checked(capture, hashlib.sha256(data).hexdigest(), len(data), "", isinstance(log.sensors, StoredSensors))

    with ThreadPoolExecutor(READERS) as pool:
        yield from pool.map(check, captures(log))


def take_inventory(checks: Sequence[Checked]) -> Inventory:
    lost = {check.capture.path: check.fault for check in checks if check.fault}
    by_lidar = defaultdict(list)
    for check in checks:
        if isinstance(check.capture, Sweep) and check.may_be_cut:
            by_lidar[check.capture.sensor].append(check)
    for sweeps in by_lidar.values():
        for index, check in enumerate(sweeps):
            usual = np.median([near.size for near in sweeps[max(index - NEIGHBOURS, 0) : index + NEIGHBOURS + 1]])
            if check.size < MIN_SHARE_OF_NEIGHBOURS * usual:
                lost[check.capture.path] = f"truncated: {check.size} bytes, where its neighbours have {usual:.0f}"
    return Inventory(sha256={c.capture.path: c.sha256 for c in checks if c.capture.path not in lost}, lost=lost)


def readable(log: DriveLog, scratch: Path, max_lost_share: float) -> DriveLog:
    """All of ingest, for those who need no inventory."""
    spool = spool_for(log, scratch)
    return without_lost(log, take_inventory(list(check_captures(log, spool))), max_lost_share, spool)


def without_lost(log: DriveLog, files: Inventory, max_lost_share: float, spool: Store | None) -> DriveLog:
    """Only the captures that `files` has. Cameras stand in for lost sweeps, but nothing does for lost images.

    Only keyframes count against the limit: many archives list sweeps that were never downloaded.
    """
    kind, name = (Image, "images") if any(frame.images for frame in log.frames) else (Sweep, "sweeps")
    paths = [capture.path for capture in captures(log, keys_only=True) if isinstance(capture, kind)]
    lost = [path for path in paths if path in files.lost]
    if len(lost) > max_lost_share * len(paths):
        raise BadInput(f"{len(lost)} of {len(paths)} {name} are lost, first {lost[0]}: {files.lost[lost[0]]}")
    sensors = log.sensors
    if spool:
        sensors = copy.copy(stored_sensors(log))
        sensors.store = spool
    return replace(log.only(lambda capture: capture.path in files.sha256), sensors=sensors)
