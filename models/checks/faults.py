"""Give a sound log a known fault, to measure what the checks catch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from ..drive import Capture, DriveLog
from ..geometry import pose_from
from .trajectory import Trajectory


def _changed(log: DriveLog, sensors: Collection[str], change: Callable[[Capture], dict]) -> DriveLog:
    def changed[Taken: Capture](captures: tuple[Taken, ...]) -> tuple[Taken, ...]:
        return tuple(replace(each, **change(each)) if each.sensor in sensors else each for each in captures)

    frames = (replace(frame, images=changed(frame.images), sweeps=changed(frame.sweeps)) for frame in log.frames)
    return replace(log, frames=tuple(frames))


def turned(log: DriveLog, sensor: str, rotvec_deg: Sequence[float]) -> DriveLog:
    """The calibration is wrong by a rotation in the sensor's own axes: for a camera pitch, yaw and roll."""
    error = pose_from(Rotation.from_rotvec(rotvec_deg, degrees=True), np.zeros(3))
    return _changed(log, [sensor], lambda capture: {"ego_from_sensor": capture.ego_from_sensor @ error})


def mistimed(log: DriveLog, sensors: Collection[str], offset_s: float, poses_follow: bool = True) -> DriveLog:
    """The sensors' clock is ahead by `offset_s`. With `poses_follow`, their poses were looked up by that clock."""
    path = Trajectory.of(log.frames)

    def change(capture: Capture) -> dict:
        moved = path.motion(capture.timestamp_ns, np.array([offset_s * poses_follow]))[0]
        later_ns = capture.timestamp_ns + round(offset_s * 1e9)
        return {"timestamp_ns": later_ns, "world_from_ego": capture.world_from_ego @ moved}

    return _changed(log, sensors, change)
