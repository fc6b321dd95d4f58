"""Find sensors whose timestamps and poses, taken together, do not lie on the LiDAR's path."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ..drive import Capture, DriveLog
from .trajectory import Trajectory

_OFFSETS_S = np.arange(-300, 301) * 0.01
_LEAST_MISS_M = 0.25  # less may come of interpolating the path between sweeps
_MOST_CAPTURES = 200


def by_sensor(captures: Iterable[Capture]) -> dict[str, list[Capture]]:
    result = defaultdict(list)
    for capture in captures:
        result[capture.sensor].append(capture)
    return dict(sorted(result.items()))


def stamp_offsets(log: DriveLog) -> dict[str, float]:
    """How far each camera's timestamps are ahead of the times at which the LiDAR had its poses, where that shows."""
    lidars = by_sensor(sweep for frame in log.frames for sweep in frame.sweeps)
    if not lidars:
        return {}
    path, offsets = Trajectory.of(max(lidars.values(), key=len)), {}
    for camera, images in by_sensor(image for frame in log.frames for image in frame.images).items():
        images = images[:: len(images) // _MOST_CAPTURES + 1]
        times_s = np.array([(image.timestamp_ns - path.start_ns) * 1e-9 for image in images])
        places = np.array([image.world_from_ego[:2, 3] for image in images])
        # The upper quartile: the ego may stand for much of the log, and a few poses may jump.
        misses = np.linalg.norm(path.at(times_s - _OFFSETS_S[:, None])[..., :2] - places, axis=2)
        miss_m = np.quantile(misses, 0.75, axis=1)
        if miss_m[len(_OFFSETS_S) // 2] > max(_LEAST_MISS_M, 3 * miss_m.min()):
            offsets[camera] = float(_OFFSETS_S[miss_m.argmin()])
    return offsets
