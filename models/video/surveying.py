"""The survey of a log."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np

from ..drive import DriveLog
from ..scene import Detections
from .results import Survey, SurveyedFrame

_BRIDGED_S = 1.1  # sweeps this close together tell the ground of the frames between them


def unswept_runs(log: DriveLog) -> list[range]:
    """The stretches of frames that have to do without LiDAR."""
    runs = []
    for swept, members in groupby(range(len(log.frames)), lambda index: bool(log.frames[index].sweeps)):
        indices = list(members)
        before, after = indices[0] - 1, indices[-1] + 1
        enclosed = before >= 0 and after < len(log.frames)
        if not swept and not (
            enclosed and log.frames[after].timestamp_ns - log.frames[before].timestamp_ns < _BRIDGED_S * 1e9
        ):
            runs.append(range(before + 1, after))
    return runs


def survey(log: DriveLog, detections: Mapping[str, Detections]) -> Survey:
    return Survey({index: SurveyedFrame(np.eye(4)) for run in unswept_runs(log) for index in run}, 0.0, 0.5)
