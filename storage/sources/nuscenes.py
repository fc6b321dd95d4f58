"""Logs in the nuScenes layout: version folders of tables beside the sensor files that they name."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from ...models.drive import Capture, DriveLog, Frame, Image, Sweep
from ...models.geometry import Pose, interpolate_poses
from ...models.scene import Boxes
from ..digest import digest
from ..errors import BadInput, reading
from ..store import Stamp, Store, split_address
from .base import LISTERS, MAX_PROBED_FOLDERS, Entry, Pending, Source, day_of, needing
from .captures import StoredSensors, checked_image
from .confined import confine
from .nuscenes_tables import Record, Row, Tables, nanoseconds, pose_of
from .nuscenes_truth import read_truth
from .options import Sampling, SourceSettings, times_between

FLOATS_PER_POINT = 5  # x, y, z, intensity, ring
SAME_TIME_NS = 1_000_000
NEAR_TIME_NS = 60_000_000  # over half the period of a 10 Hz sensor
SENSOR_FOLDERS = ("samples/", "sweeps/", "maps/")
MAX_SINGLE_FILES = 2000  # more are stamped sooner by listing their folders
POSES = "the vehicle's pose at each image and sweep, from GNSS/INS or odometry, as rows of ego_pose.json"
MOUNTS = "each sensor's translation and rotation on the vehicle in calibrated_sensor.json"
INTRINSICS = (
    "each camera's 3x3 camera_intrinsic in calibrated_sensor.json, and its width and height in sample_data.json"
)


class Moment(NamedTuple):
    """The records that make one frame."""

    name: str
    time_ns: int
    is_key: bool
    records: list[Record]


def _is_channel(channels: Collection[str], folders: list[str]) -> bool:
    return len(folders) == 2 and folders[1] in channels


def _take_nearest(records: list[Record], time_ns: int, within_ns: float) -> Record | None:
    nearest = min(records, key=lambda record: abs(record.timestamp_ns - time_ns), default=None)
    if nearest is None or abs(nearest.timestamp_ns - time_ns) > within_ns:
        return None
    records.remove(nearest)
    return nearest


class NuScenesSource(Source):
    format = "nuscenes"

    def __init__(self, store: Store, sampling: Sampling, settings: SourceSettings, versions: Sequence[str]) -> None:
        super().__init__(store, sampling, settings)
        self.versions = [Tables(self.store, version) for version in versions]

    @classmethod
    def find(cls, store: Store, sampling: Sampling, settings: SourceSettings) -> Self | None:
        """The address may be the archive's root or one of its version folders."""
        names = store.children()
        if "scene.json" in names:
            root, version = split_address(store.address)
            return cls(root, sampling, settings, [version])
        folders = [name[:-1] for name in names if name.endswith("/") and name not in SENSOR_FOLDERS]
        likely = sorted(folders, key=lambda folder: not folder.startswith("v1."))[:MAX_PROBED_FOLDERS]
        if not any(store.stamp(f"{folder}/scene.json") for folder in likely):
            return None
        return cls(store, sampling, settings, [folder for folder in folders if store.stamp(f"{folder}/scene.json")])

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
        tables, moments, records = self._moments(log_id)
        frames = tuple(self._frame(tables, moment, records) for moment in moments)
        channels = {tables.sensor(record.calibration)[0] for record in records}
        store = confine(self.store, self.settings.linked_folders, partial(_is_channel, channels))
        return DriveLog(log_id, frames, StoredSensors(store, FLOATS_PER_POINT))

    def pending(self, log_id: str) -> Pending:
        """The tables are parsed already, and are too large to send."""
        return Pending(log=self.read(log_id))

    def entries(self, log_ids: Collection[str] | None = None) -> dict[str, Entry]:
        entries, described = {}, {}
        for log_id in self.log_ids() if log_ids is None else log_ids:
            try:
                tables, moments, records = self._moments(log_id)
            except BadInput as error:
                entries[log_id] = Entry(digest(str(error)), 0, None, 0)
                continue
            used = [record.path for moment in moments for record in self._wanted(tables, moment.records)]
            keys = [(moment.name, moment.time_ns) for moment in moments if moment.is_key]
            rows = digest(repr((keys, list(map(tuple, records)))), tables.geometry(records))
            paths = [record.path for record in self._wanted(tables, records)]
            described[log_id] = paths, used, day_of(moments[0].time_ns), rows
        stamps = self._stamps([path for paths, *_ in described.values() for path in paths])
        for log_id, (paths, used, start, rows) in described.items():
            entry = Entry.of({path: stamps.get(path) for path in paths}, start, also=rows)
            sizes = [stamp.size for path in used if (stamp := stamps.get(path))]
            entries[log_id] = replace(entry, size_bytes=sum(sizes), whole=len(sizes) == len(used) and all(sizes))
        return dict(sorted(entries.items()))

    def _wanted(self, tables: Tables, records: list[Record]) -> list[Record]:
        """A LiDAR that is left out still gives its keyframes their poses."""
        return [r for r in records if self.sampling.with_lidar or tables.sensor(r.calibration)[1] == "camera"]

    def _stamps(self, paths: list[str]) -> dict[str, Stamp | None]:
        def single(path: str) -> dict[str, Stamp | None]:
            with suppress(BadInput):
                return {path: self.store.stamp(path)}
            return {}

        def listed(folder: str) -> dict[str, Stamp | None]:
            with suppress(BadInput):
                return {key: stamp for key, stamp in self.store.walk(folder).items() if key in wanted}
            return {}

        wanted = set(paths)
        # Listings spell a path plainly.
        plain = {p for p in wanted if "/" in p and "//" not in p and "/." not in f"/{p}" and not p.startswith("/")}
        plain = plain if len(plain) > MAX_SINGLE_FILES else set()
        folders = {path.rpartition("/")[0] for path in plain}
        if len(folders) > MAX_PROBED_FOLDERS:
            folders = {folder.partition("/")[0] for folder in folders}
        with ThreadPoolExecutor(LISTERS) as pool:
            parts = [*pool.map(listed, folders), *pool.map(single, wanted - plain)]
        return {key: stamp for part in parts for key, stamp in part.items()}

    def _moments(self, log_id: str) -> tuple[Tables, list[Moment], list[Record]]:
        """In order of time. The records are all of the log's, used or not."""
        tables, samples = self.scene(log_id)
        records = [record for sample in samples for record in tables.records.get(sample["token"], [])]
        with needing(f"{MOUNTS}, with the 3x3 camera_intrinsic of each camera"):
            sensors = {tables.sensor(record.calibration) for record in records}
        cameras = self._chosen_cameras(sorted(channel for channel, kind in sensors if kind == "camera"))
        lidars = [channel for channel, kind in sensors if kind == "lidar"]
        lidars.sort(key=lambda channel: (channel != "LIDAR_TOP", channel))
        if not cameras and not lidars:
            raise BadInput(f"{tables.name('sample_data')}: {log_id} has neither images nor sweeps")
        moments = []
        for sample in samples:
            keys = {tables.sensor(r.calibration)[0]: r for r in tables.records.get(sample["token"], []) if r.is_key}
            chosen = [keys[channel] for channel in lidars + cameras if channel in keys]
            moments.append(Moment(sample["token"], nanoseconds(sample["timestamp"]), True, chosen))
        moments += self._between(tables, moments, records, lidars if self.sampling.with_lidar else [], cameras)
        return tables, sorted(moments, key=lambda moment: moment.time_ns), records

    def truth(self, log: DriveLog) -> Boxes:
        return read_truth(self.scene(log.log_id)[0], log)

    def _between(
        self, tables: Tables, keys: list[Moment], records: list[Record], lidars: list[str], cameras: list[str]
    ) -> list[Moment]:
        """Frames of the captures between keyframes, timed by the first LiDAR or else the first camera."""
        key_times = [moment.time_ns for moment in keys]
        free = defaultdict(list)
        for record in records:
            if not record.is_key and key_times[0] < record.timestamp_ns < key_times[-1]:
                free[tables.sensor(record.calibration)[0]].append(record)
        if not free or not lidars + cameras:
            return []
        leader = (lidars + cameras)[0]
        rate_hz = max(self.sampling.frame_rate_hz if lidars else 0, self.sampling.image_rate_hz)
        wanted_times = times_between(key_times, rate_hz)
        taken = (_take_nearest(free[leader], time, max(0.5e9 / rate_hz, NEAR_TIME_NS)) for time in wanted_times)
        leads = {lead.timestamp_ns: lead for lead in taken if lead and lead.timestamp_ns not in key_times}
        image_times = times_between(key_times, self.sampling.image_rate_hz) if leads else []
        with_images = {min(leads, key=lambda time: abs(time - wanted)) for wanted in image_times}
        moments = []
        for time_ns, lead in leads.items():
            others = [c for c in (lidars + cameras if time_ns in with_images else lidars) if c != leader]
            chosen = [lead, *filter(None, (_take_nearest(free[c], time_ns, NEAR_TIME_NS) for c in others))]
            moments.append(Moment(lead.path, time_ns, False, chosen))
        return moments

    def _pose_at(self, tables: Tables, moment: Moment, records: list[Record]) -> Pose:
        time_ns = moment.time_ns
        for record in moment.records:
            if abs(record.timestamp_ns - time_ns) <= SAME_TIME_NS:
                return tables.world_from_ego(record)
        by_time = {record.timestamp_ns: record for record in records}
        before, after = [t for t in by_time if t <= time_ns], [t for t in by_time if t > time_ns]
        times = [pick(side) for pick, side in ((max, before), (min, after)) if side]
        poses = np.stack([tables.world_from_ego(by_time[time]) for time in times])
        return np.asarray(interpolate_poses(np.array(times), poses, np.array([time_ns]))[0])

    def _frame(self, tables: Tables, moment: Moment, records: list[Record]) -> Frame:
        wanted = self._wanted(tables, moment.records)
        with needing(POSES):
            pose, poses = self._pose_at(tables, moment, records), list(map(tables.world_from_ego, wanted))
        images: list[Image] = []
        sweeps: list[Sweep] = []
        for record, world_from_ego in zip(wanted, poses, strict=True):
            self.store.url(record.path)  # refuses a path that leads out of the source
            channel, kind = tables.sensor(record.calibration)
            row = tables.row("calibrated_sensor", record.calibration)
            name = f"{tables.name('calibrated_sensor')}, for {record.path}"
            with needing(MOUNTS), reading(name):
                mount = pose_of(row["translation"], row["rotation"])
            capture = Capture(channel, record.path, record.timestamp_ns, world_from_ego, mount)
            if kind == "camera":
                with needing(INTRINSICS), reading(name):
                    intrinsics = np.array(row["camera_intrinsic"], float)
                    images.append(checked_image(capture, intrinsics, record.width, record.height))
            else:
                sweeps.append(Sweep(**vars(capture)))
        return Frame(moment.name, moment.time_ns, pose, moment.is_key, tuple(images), tuple(sweeps))
