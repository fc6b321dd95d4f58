"""Check a log: its poses and mounts must be possible, and each sensor file must decode."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from ...models.drive import Capture, DriveLog, Image, Sweep
from ...storage.errors import BadInput
from ...storage.records import Inventory
from ...storage.sources.base import StoredSensors
from ...storage.store import Store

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


def captures(log: DriveLog, keys_only: bool = False) -> list[Capture]:
    return [c for frame in log.frames if frame.is_key or not keys_only for c in (*frame.sweeps, *frame.images)]


def check_geometry(log: DriveLog) -> None:
    ordered = sorted(captures(log), key=lambda capture: capture.timestamp_ns)
    for capture, before in zip(ordered, ordered[:1] + ordered, strict=False):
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


def check_captures(log: DriveLog, spool: Store | None) -> Iterator[Checked]:
    """Read and decode each file once. Good ones are copied to `spool`, so that later stages download nothing."""
    sensors = stored_sensors(log)

    def check(capture: Capture) -> Checked:
        try:
            data = sensors.content(capture)
            if isinstance(capture, Image):
                sensors.decode_image(capture, data)
            elif isinstance(capture, Sweep):
                sensors.decode_sweep(capture, data)
        except BadInput as error:
            return Checked(capture, fault=str(error).removeprefix(f"{capture.path}: "))
        if spool:
            spool.write(capture.path, data)
        return Checked(capture, hashlib.sha256(data).hexdigest(), len(data))

    with ThreadPoolExecutor(READERS) as pool:
        yield from pool.map(check, captures(log))


def take_inventory(checks: Sequence[Checked]) -> Inventory:
    lost = {check.capture.path: check.fault for check in checks if check.fault}
    by_lidar = defaultdict(list)
    for check in checks:
        if isinstance(check.capture, Sweep) and not check.fault:
            by_lidar[check.capture.sensor].append(check)
    for sweeps in by_lidar.values():
        for index, check in enumerate(sweeps):
            usual = np.median([near.size for near in sweeps[max(index - NEIGHBOURS, 0) : index + NEIGHBOURS + 1]])
            if check.size < MIN_SHARE_OF_NEIGHBOURS * usual:
                lost[check.capture.path] = f"truncated: {check.size} bytes, where its neighbours have {usual:.0f}"
    return Inventory(sha256={c.capture.path: c.sha256 for c in checks if c.capture.path not in lost}, lost=lost)


def without_lost(log: DriveLog, files: Inventory, max_lost_share: float, spool: Store | None) -> DriveLog:
    """Only keyframes count against the limit: many archives list sweeps that were never downloaded."""
    for kind, name in ((Sweep, "sweeps"), (Image, "images")):
        paths = [capture.path for capture in captures(log, keys_only=True) if isinstance(capture, kind)]
        lost = [path for path in paths if path in files.lost]
        if len(lost) > max_lost_share * len(paths):
            raise BadInput(f"{len(lost)} of {len(paths)} {name} are lost, first {lost[0]}: {files.lost[lost[0]]}")
    frames = [
        replace(
            frame,
            images=tuple(image for image in frame.images if image.path not in files.lost),
            sweeps=tuple(sweep for sweep in frame.sweeps if sweep.path not in files.lost),
        )
        for frame in log.frames
    ]
    sensors = copy.copy(stored_sensors(log))
    sensors.store = spool or sensors.store
    return DriveLog(
        log.log_id, tuple(frame for frame in frames if frame.is_key or frame.sweeps or frame.images), sensors
    )
