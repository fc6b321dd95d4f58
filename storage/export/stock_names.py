"""The names of sensors and scenes that tools written for nuScenes insist on."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...models.geometry import Pose, wrap
from ..digest import digest
from .base import held_out

LIDAR = "LIDAR_TOP"
CAMERA_YAWS_DEG = {
    "CAM_FRONT": 0,
    "CAM_FRONT_RIGHT": -55,
    "CAM_FRONT_LEFT": 55,
    "CAM_BACK": 180,
    "CAM_BACK_LEFT": 110,
    "CAM_BACK_RIGHT": -110,
}
_WITHIN_RAD = np.radians(45)


def plain(name: str, length: int) -> str:
    """As part of a file's name. Different names stay different."""
    text = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", name)
    return text if text == name and len(text) <= length else f"{text[: length - 9]}-{digest(name)[:8]}"


def channels(mounts: Mapping[str, Pose], own_names: bool) -> dict[str, str]:
    """By camera. One that has no nuScenes name takes that of the nuScenes camera that looks its way, if it is free."""
    named = {name: plain(name, 60) for name in mounts}
    others, free = sorted(mounts.keys() - CAMERA_YAWS_DEG), [name for name in CAMERA_YAWS_DEG if name not in mounts]
    if others and free and not own_names:
        yaws = np.array([np.arctan2(mounts[name][1, 2], mounts[name][0, 2]) for name in others])
        apart = np.abs(wrap(yaws[:, None] - np.radians([CAMERA_YAWS_DEG[name] for name in free])))
        pairs = zip(*linear_sum_assignment(apart.clip(max=_WITHIN_RAD)), strict=True)
        named |= {others[i]: free[j] for i, j in pairs if apart[i, j] < _WITHIN_RAD}
    return named


def scene_names(
    log_ids: Sequence[str], chosen: Sequence[str], own_names: bool, from_mini: bool
) -> tuple[str, dict[str, str], set[str]]:
    """The version folder, each log's scene name, and the logs for validation.

    Stock tools split by the devkit's lists of names. A log that is on the right list keeps its name, and the others
    borrow those that are free.
    """
    from nuscenes.utils import splits  # importing the devkit takes seconds

    is_mini = from_mini and not chosen and set(log_ids) <= {*splits.mini_train, *splits.mini_val}
    train, val = (splits.mini_train, splits.mini_val) if is_mini else (splits.train, splits.val)
    unlisted = sorted(set(log_ids) - {*train, *val})
    held = set(chosen) or held_out(unlisted, ()) | (set(log_ids) & set(val))
    names = {log_id: log_id for log_id in log_ids}
    for listed, is_val in () if own_names else ((train, False), (val, True)):
        wanting = [log_id for log_id in log_ids if (log_id in held) == is_val and log_id not in listed]
        names.update(zip(wanting, (name for name in listed if name not in log_ids), strict=False))
    return "v1.0-mini" if is_mini else "v1.0-trainval", names, held
