"""Logs in the nuScenes layout: version folders of tables beside the sensor files that they name."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from ...models.drive import Capture, DriveLog, Frame, Image, Sweep
from ...models.geometry import Pose, interpolate_poses
from ...models.scene import Boxes
from ..errors import BadInput, reading
from ..store import Store, split_address
from .base import Sampling, Source, StoredSensors, checked_image
from .nuscenes_tables import Record, Row, Tables, nanoseconds, pose_of
from .nuscenes_truth import read_truth

FLOATS_PER_POINT = 5  # x, y, z, intensity, ring
SAME_TIME_NS = 1_000_000
NEAR_TIME_NS = 60_000_000  # over half the period of a 10 Hz sensor
SENSOR_FOLDERS = ("samples/", "sweeps/", "maps/")


def find_nuscenes(store: Store, sampling: Sampling) -> "NuScenesSource | None":
    """The address may be the archive's root or one of its version folders."""
    names = store.children()
    if "scene.json" in names:
        root, version = split_address(store.address)
        return NuScenesSource(root, sampling, [version])
    folders = [name for name in names if name.endswith("/") and name not in SENSOR_FOLDERS]
    versions = [folder[:-1] for folder in folders if store.stamp(f"{folder}scene.json")]
    return NuScenesSource(store, sampling, versions) if versions else None


def times_between(key_times_ns: Sequence[int], rate_hz: float) -> list[int]:
    """Evenly spread times between keyframes, as many as bring the whole to the rate."""
    times: list[int] = []
    for start, end in pairwise(key_times_ns):
        steps = round((end - key_times_ns[0]) * 1e-9 * rate_hz) - round((start - key_times_ns[0]) * 1e-9 * rate_hz)
        steps = min(steps, 1000)
        times += [start + (end - start) * step // steps for step in range(1, steps)]
    return times


def take_nearest(records: list[Record], time_ns: int, within_ns: float) -> Record | None:
    nearest = min(records, key=lambda record: abs(record.timestamp_ns - time_ns), default=None)
    if nearest is None or abs(nearest.timestamp_ns - time_ns) > within_ns:
        return None
    records.remove(nearest)
    return nearest


class NuScenesSource(Source):
    format = "nuscenes"

    def __init__(self, store: Store, sampling: Sampling, versions: Sequence[str]) -> None:
        super().__init__(store, sampling)
        self.versions = [Tables(store, version) for version in versions]

    @cached_property
    def _scenes(self) -> dict[str, dict[str, Tables]]:
        """By name, then by token. Of versions that share a scene, as mini and trainval do, the first is read."""
        scenes: dict[str, dict[str, Tables]] = defaultdict(dict)
        for tables in self.versions:
            with reading(tables.name("scene")):
                for token, scene in tables.rows("scene").items():
                    scenes[str(scene["name"])].setdefault(token, tables)
        return dict(scenes)

    def log_ids(self) -> list[str]:
        return sorted(self._scenes)

    def scene(self, log_id: str) -> tuple[Tables, list[Row]]:
        """The tables that hold a log, and its samples in order."""
        found = self._scenes.get(log_id, {})
        if len(found) != 1:
            raise BadInput(f"{self.store.address}: {len(found)} different scenes are called {log_id}")
        ((token, tables),) = found.items()
        with reading(tables.name("sample")):
            samples = sorted(tables.samples.get(token, []), key=lambda sample: nanoseconds(sample["timestamp"]))
            if not samples or any(a["timestamp"] == b["timestamp"] for a, b in pairwise(samples)):
                raise ValueError(f"{log_id} has no samples, or two at one time")
        return tables, samples

    def read(self, log_id: str) -> DriveLog:
        tables, samples = self.scene(log_id)
        records = [record for sample in samples for record in tables.records.get(sample["token"], [])]
        sensors = {tables.sensor(record.calibration) for record in records}
        cameras = self._chosen_cameras(sorted(channel for channel, kind in sensors if kind == "camera"))
        lidars = [channel for channel, kind in sensors if kind == "lidar"]
        lidars.sort(key=lambda channel: (channel != "LIDAR_TOP", channel))
        if not cameras and not lidars:
            raise BadInput(f"{tables.name('sample_data')}: {log_id} has neither images nor sweeps")
        frames, channels = [], lidars + cameras
        for sample in samples:
            keys = {tables.sensor(r.calibration)[0]: r for r in tables.records.get(sample["token"], []) if r.is_key}
            chosen, time_ns = [keys[c] for c in channels if c in keys], nanoseconds(sample["timestamp"])
            pose = self._pose_at(tables, time_ns, chosen, records)
            frames.append(self._frame(tables, sample["token"], time_ns, pose, True, chosen))
        frames += self._between(tables, frames, records, lidars, cameras)
        frames.sort(key=lambda frame: frame.timestamp_ns)
        return DriveLog(log_id, tuple(frames), StoredSensors(self.store, FLOATS_PER_POINT))

    def truth(self, log: DriveLog) -> Boxes:
        return read_truth(self.scene(log.log_id)[0], log)

    def _between(
        self, tables: Tables, keys: list[Frame], records: list[Record], lidars: list[str], cameras: list[str]
    ) -> list[Frame]:
        """Frames of the captures between keyframes, timed by the first LiDAR or else the first camera."""
        key_times = [frame.timestamp_ns for frame in keys]
        free = defaultdict(list)
        for record in records:
            if not record.is_key and key_times[0] < record.timestamp_ns < key_times[-1]:
                free[tables.sensor(record.calibration)[0]].append(record)
        leader = (lidars + cameras)[0]
        rate_hz = max(self.sampling.frame_rate_hz * bool(lidars), self.sampling.image_rate_hz)
        wanted_times = times_between(key_times, rate_hz)
        taken = (take_nearest(free[leader], time, max(0.5e9 / rate_hz, NEAR_TIME_NS)) for time in wanted_times)
        leads = {lead.timestamp_ns: lead for lead in taken if lead and lead.timestamp_ns not in key_times}
        image_times = times_between(key_times, self.sampling.image_rate_hz) if leads else []
        with_images = {min(leads, key=lambda time: abs(time - wanted)) for wanted in image_times}
        frames = []
        for time_ns, lead in leads.items():
            others = [c for c in lidars + cameras * (time_ns in with_images) if c != leader]
            chosen = [lead, *filter(None, (take_nearest(free[c], time_ns, NEAR_TIME_NS) for c in others))]
            frames.append(self._frame(tables, lead.path, time_ns, tables.world_from_ego(lead), False, chosen))
        return frames

    def _pose_at(self, tables: Tables, time_ns: int, own: list[Record], records: list[Record]) -> Pose:
        for record in own:
            if abs(record.timestamp_ns - time_ns) <= SAME_TIME_NS:
                return tables.world_from_ego(record)
        by_time = {record.timestamp_ns: record for record in records}
        before, after = [t for t in by_time if t <= time_ns], [t for t in by_time if t > time_ns]
        times = [pick(side) for pick, side in ((max, before), (min, after)) if side]
        poses = np.stack([tables.world_from_ego(by_time[time]) for time in times])
        return np.asarray(interpolate_poses(np.array(times), poses, np.array([time_ns]))[0])

    def _frame(self, tables: Tables, name: str, time_ns: int, pose: Pose, is_key: bool, records: list[Record]) -> Frame:
        images: list[Image] = []
        sweeps: list[Sweep] = []
        for record in records:
            self.store.url(record.path)
            channel, kind = tables.sensor(record.calibration)
            row = tables.row("calibrated_sensor", record.calibration)
            with reading(f"{tables.name('calibrated_sensor')}, for {record.path}"):
                poses = tables.world_from_ego(record), pose_of(row["translation"], row["rotation"])
                capture = Capture(channel, record.path, record.timestamp_ns, *poses)
                if kind == "camera":
                    intrinsics = np.array(row["camera_intrinsic"], float)
                    images.append(checked_image(capture, intrinsics, record.width, record.height))
                else:
                    sweeps.append(Sweep(**vars(capture)))
        return Frame(name, time_ns, pose, is_key, tuple(images), tuple(sweeps))
