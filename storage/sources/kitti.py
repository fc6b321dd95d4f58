"""KITTI raw drives, synced and rectified. The ego frame is the IMU's."""

import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

from ...models.drive import Capture, DriveLog, Frame, Image, Points, Sweep
from ...models.geometry import Pose, angle_of, interpolate_poses, transform
from ..errors import BadInput, reading
from ..store import FolderStore, Stamp, Store, split_address
from .base import LISTERS, MAX_PROBED_FOLDERS, MAX_SINGLE_LOGS, Entry, Pending, Source, needing
from .captures import StoredSensors, checked_image
from .confined import confine
from .dates import date_in
from .kitti_text import CalibrationFile, read_oxts, read_times
from .options import Sampling, SourceSettings
from .trajectory import Trajectory

FLOATS_PER_POINT = 4  # x, y, z, reflectance
LIDAR = "velodyne_points"
CAMERAS = ("image_02", "image_03", "image_00", "image_01")  # they share one view, so colour and left come first
FOLDERS = frozenset(f"{name}/" for name in ("oxts", LIDAR, *CAMERAS))
CALIBRATION = ("calib_cam_to_cam.txt", "calib_imu_to_velo.txt", "calib_velo_to_cam.txt")
HALF_TURN_NS = 51_500_000  # where a drive has no start and end stamps
TURN_STEPS = 1024  # the ego moves 3 mm in one at 30 m/s
POSES = "the vehicle's poses: a GNSS/INS packet for each frame in oxts/data, and their times in oxts/timestamps.txt"
RIG = f"the cameras' intrinsics and mounts beside the drive, in {', '.join(CALIBRATION)}: all three, even without LiDAR"


@dataclass(frozen=True, eq=False)
class TurningSweep(Sweep):
    """A sweep whose points are each in the frame that the sensor had when it measured them."""

    turn_offsets_ns: Int[ndarray, " 3"]  # start, timestamp and end, after the timestamp
    sensor_from_turn: Float[ndarray, "3 4 4"]  # at those times


class KittiSensors(StoredSensors):
    def decode_sweep(self, sweep: Sweep, data: bytes) -> Points:
        assert isinstance(sweep, TurningSweep)
        points = super().decode_sweep(sweep, data)
        xyz_m = points.xyz_m
        # The scanner starts backwards and turns clockwise, so that it faces forwards at the timestamp.
        step = np.rint((0.5 - angle_of(xyz_m) / (2 * np.pi)) * TURN_STEPS).astype(int)
        offsets_ns = np.interp(np.arange(TURN_STEPS + 1), [0, TURN_STEPS / 2, TURN_STEPS], sweep.turn_offsets_ns)
        poses = interpolate_poses(sweep.turn_offsets_ns, sweep.sensor_from_turn, offsets_ns).astype(np.float32)
        return Points(transform(poses[step], xyz_m), (offsets_ns[step] * 1e-9).astype(np.float32), points.intensity)


def _is_drive(folders: list[str]) -> bool:
    return len(folders) == 2 and folders[1].endswith("_sync")


def _drives_in(store: Store, folders: list[str]) -> list[str]:
    with ThreadPoolExecutor(LISTERS) as pool:
        listed = zip(folders, pool.map(store.children, folders), strict=True)
        return [folder + name for folder, names in listed for name in names if name.endswith("_sync/")]


class KittiSource(Source):
    format = "kitti"

    def __init__(self, store: Store, sampling: Sampling, settings: SourceSettings, drives: list[str]) -> None:
        super().__init__(store, sampling, settings)
        self.store, self.drives = confine(store, settings.linked_folders, _is_drive), drives

    @classmethod
    def find(cls, store: Store, sampling: Sampling, settings: SourceSettings) -> Self | None:
        """The address may be a folder of dates, one date or one drive."""
        names = store.children()
        if "oxts/" in names or (store.address.endswith("_sync") and FOLDERS.intersection(names)):
            date, drive = split_address(store.address)
            return cls(date, sampling, settings, [f"{drive}/"])
        folders = [name for name in names if name.endswith("/") and not name.endswith("_sync/")]
        drives = [name for name in names if name.endswith("_sync/")] + _drives_in(store, folders[:MAX_PROBED_FOLDERS])
        if not any(FOLDERS.intersection(store.children(drive)) for drive in drives[:MAX_PROBED_FOLDERS]):
            return None
        return cls(store, sampling, settings, drives + _drives_in(store, folders[MAX_PROBED_FOLDERS:]))

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        folders: dict[str, list[str]] = {}
        for drive in self.drives:
            folders.setdefault(drive.split("/")[-2], []).append(drive)
        return folders

    def log_ids(self) -> list[str]:
        return sorted(self._folders)

    def entries(self, log_ids: Collection[str] | None = None) -> dict[str, Entry]:
        wanted = {log_id: self._folders[log_id] for log_id in (self.log_ids() if log_ids is None else log_ids)}
        files: dict[str, dict[str, Stamp | None]] = {drive: {} for drives in wanted.values() for drive in drives}
        for folder in files if isinstance(self.store, FolderStore) or len(files) <= MAX_SINGLE_LOGS else [""]:
            for key, stamp in self.store.walk(folder).items():
                parts = key.split("/")
                for depth in (1, 2):
                    drive = "/".join(parts[:depth]) + "/"
                    is_wanted = self.sampling.with_lidar or parts[depth : depth + 2] != [LIDAR, "data"]
                    if drive in files and f"{parts[depth]}/" in FOLDERS and parts[-1][0] != "." and is_wanted:
                        files[drive][key] = stamp
        dates = {drive: drive[: drive.rfind("/", 0, -1) + 1] for drive in files}
        rigs = {date: {date + c: self.store.stamp(date + c) for c in CALIBRATION} for date in set(dates.values())}
        entries = {}
        for log_id, drives in wanted.items():
            drive, rig = drives[0], rigs[dates[drives[0]]]
            absent = [key for key in (*rig, f"{drive}oxts/timestamps.txt") if not (rig.get(key) or key in files[drive])]
            unfinished = f"{absent[0]} is not there" if absent else ""
            entries[log_id] = Entry.of(files[drive] | rig, date_in(log_id), unfinished, repr(drives))
        return entries

    def pending(self, log_id: str) -> Pending:
        return Source.pending(KittiSource(self.store, self.sampling, self.settings, self._folders[log_id]), log_id)

    def read(self, log_id: str) -> DriveLog:
        found = self._folders.get(log_id, [])
        if len(found) != 1:
            raise BadInput(f"{self.store.address}: {len(found)} different drives are called {log_id}")
        drive, date = found[0], found[0].removesuffix(f"{log_id}/")
        with needing(POSES):
            numbers, path = self._poses(drive)
        count, sensors = numbers[-1] + 1, self.store.children(drive)
        cameras = self._chosen_cameras([camera for camera in CAMERAS if f"{camera}/" in sensors])
        cameras = cameras if self.sampling.cameras else cameras[:1]
        times = {camera: self._times(f"{drive}{camera}/timestamps.txt", count, path) for camera in cameras}
        with needing(RIG):
            ego_from_lidar = np.linalg.inv(CalibrationFile(self.store, f"{date}calib_imu_to_velo.txt").pose())
            images = [self._images(date, drive, camera, times[camera], path, ego_from_lidar) for camera in cameras]
        # The LiDAR's stamps time the frames even where its sweeps are gone or left out.
        lidar_times, sweeps = {}, {}
        if self.store.stamp(f"{drive}{LIDAR}/timestamps.txt"):
            lidar_times = self._times(f"{drive}{LIDAR}/timestamps.txt", count, path)
        elif self.store.children(f"{drive}{LIDAR}/data"):  # the scanner triggers the cameras as it faces forwards
            lidar_times = times[cameras[0]] if cameras else {}
        if self.sampling.with_lidar:
            sweeps = self._sweeps(drive, lidar_times, count, path, ego_from_lidar)
        frames = []
        for number in numbers:
            own_images = tuple(camera[number] for camera in images if number in camera)
            own_sweeps = (sweeps[number],) if number in sweeps else ()
            if number in lidar_times or own_images:
                time_ns = lidar_times[number] if number in lidar_times else own_images[0].timestamp_ns
                frames.append(Frame(f"{log_id}/{number:010}", time_ns, path.at(time_ns), True, own_images, own_sweeps))
        if not frames:
            raise BadInput(f"{self.store.url(drive)}: has neither images nor sweeps")
        return DriveLog(log_id, tuple(frames), KittiSensors(self.store, FLOATS_PER_POINT))

    def _poses(self, drive: str) -> tuple[list[int], Trajectory]:
        """The frames' numbers, and the vehicle's path."""
        names = self.store.children(f"{drive}oxts/data")
        numbers = [int(name[:10]) for name in names if re.fullmatch(r"\d{10}\.txt", name)]
        if not numbers or numbers[-1] - numbers[0] >= len(numbers):
            raise BadInput(f"{self.store.url(drive)}oxts/data: poses are missing")
        times = read_times(self.store, f"{drive}oxts/timestamps.txt", numbers[-1] + 1)[numbers[0] :]
        if None in times:
            raise BadInput(f"{self.store.url(drive)}oxts/timestamps.txt: not every pose has a time")
        poses = read_oxts(self.store, [f"{drive}oxts/data/{number:010}.txt" for number in numbers])
        return numbers, Trajectory(np.array(times), poses)

    def _times(self, key: str, count: int, path: Trajectory) -> dict[int, int]:
        times = {number: time for number, time in enumerate(read_times(self.store, key, count)) if time is not None}
        if times and (min(times.values()) > path.times_ns[-1] + 1e9 or max(times.values()) < path.times_ns[0] - 1e9):
            raise BadInput(f"{self.store.url(key)}: its times lie outside those of the poses")
        return times

    def _images(
        self, date: str, drive: str, camera: str, times: dict[int, int], path: Trajectory, ego_from_lidar: Pose
    ) -> dict[int, Image]:
        rig = CalibrationFile(self.store, f"{date}calib_cam_to_cam.txt")
        camera_from_lidar = (
            rig.pose("R_rect_00", None) @ CalibrationFile(self.store, f"{date}calib_velo_to_cam.txt").pose()
        )
        projection = rig.numbers(f"P_rect_{camera[-2:]}", 3, 4)
        width, height = (int(side) for side in rig.numbers(f"S_rect_{camera[-2:]}", 2))
        images = {}
        with reading(rig.name):
            # The projection's last column holds this camera's offset from camera 0.
            camera_from_lidar[:3, 3] += np.linalg.solve(projection[:, :3], projection[:, 3])
            ego_from_camera = ego_from_lidar @ np.linalg.inv(camera_from_lidar)
            for number, time in times.items():
                capture = Capture(
                    camera, f"{drive}{camera}/data/{number:010}.png", time, path.at(time), ego_from_camera
                )
                images[number] = checked_image(capture, projection[:, :3], width, height)
        return images

    def _sweeps(
        self, drive: str, times: dict[int, int], count: int, path: Trajectory, ego_from_lidar: Pose
    ) -> dict[int, Sweep]:
        keys = (f"{drive}{LIDAR}/timestamps_{side}.txt" for side in ("start", "end"))
        starts, ends = (self._times(key, count, path) if self.store.stamp(key) else {} for key in keys)
        sweeps: dict[int, Sweep] = {}
        for number, time in times.items():
            turn = np.array([starts.get(number, time - HALF_TURN_NS), time, ends.get(number, time + HALF_TURN_NS)])
            file = f"{drive}{LIDAR}/data/{number:010}.bin"
            if (np.diff(turn) <= 0).any():
                raise BadInput(f"{self.store.url(file)}: its time is not between its start and end stamps")
            world_from_turn = np.stack([path.at(moment) @ ego_from_lidar for moment in turn])
            sensor_from_turn = np.linalg.inv(world_from_turn[1]) @ world_from_turn
            sweeps[number] = TurningSweep(
                LIDAR, file, time, path.at(time), ego_from_lidar, turn - time, sensor_from_turn
            )
        return sweeps
