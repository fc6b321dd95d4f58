"""Sensors that fall silent or repeat themselves, and files that are lost."""

from collections.abc import Collection, Mapping
from itertools import pairwise

import numpy as np

from ..drive import DriveLog
from .result import Check
from .stamps import by_sensor

# A silence is a gap if it is longer than the sensor's usual period both by this share and by this time.
_LATE_SHARE, _LATE_S = 0.75, 0.3
_FROZEN_S = 1.0


def check_gaps(log: DriveLog, lost: Collection[str], sha256: Mapping[str, str]) -> Check:
    """`log` still has its lost captures. This only warns: the frames table says which sensors worked in each frame."""
    keyed = {capture.path for frame in log.frames if frame.is_key for capture in (*frame.sweeps, *frame.images)}
    sensors = by_sensor(capture for frame in log.frames for capture in (*frame.sweeps, *frame.images))
    start_ns, end_ns = log.frames[0].timestamp_ns, log.frames[-1].timestamp_ns
    faults, longest_s = [], 0.0
    for sensor, captures in sensors.items():
        read = [capture for capture in captures if capture.path not in lost]
        if not read:
            faults.append(f"{sensor} lost all its {len(captures)} files")
            longest_s = (end_ns - start_ns) * 1e-9
            continue
        times_s = (np.sort([start_ns, *(capture.timestamp_ns for capture in read), end_ns]) - start_ns) * 1e-9
        silences_s = np.diff(times_s)
        usual_s = np.median(silences_s[1:-1]) if len(read) > 2 else times_s[-1] / len(log.frames)
        longest_s = max(longest_s, silences_s.max())
        if silences_s.max() - usual_s > max(_LATE_SHARE * usual_s, _LATE_S):
            faults.append(f"{sensor} is silent for {silences_s.max():.1f} s from {times_s[silences_s.argmax()]:.1f} s")
        # Many archives list files between keyframes that were never downloaded.
        if count := sum(capture.path in lost and capture.path in keyed for capture in captures):
            faults.append(f"{sensor} lost {count} of its keyframes' files")
        repeats = (b.timestamp_ns - a.timestamp_ns for a, b in pairwise(read) if sha256[a.path] == sha256[b.path])
        if (frozen_s := sum(repeats) * 1e-9) >= _FROZEN_S:
            faults.append(f"{sensor} repeats its last file for {frozen_s:.1f} s")
    figures = {"longest_silence_s": round(float(longest_s), 3), "lost_files": float(len(keyed.intersection(lost)))}
    return Check("sensor_gaps", not faults, False, "; ".join(faults) or f"no gap in {len(sensors)} sensors", figures)
