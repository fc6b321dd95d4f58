"""From a log to its scans."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from .. import video
from ..drive import DriveLog, Frame
from ..geometry import Pose, transform
from ..scene import Detections
from ..threads import in_threads
from . import sight
from .ground import Ground
from .scans import ABOVE_GROUND_M, EMPTY, HEIGHT, OFFSET, REACH_M, TALLEST_M, VOXEL_M, Scan, frame_points, thin
from .surveyed import apply_survey, with_swept_height
from .views import View

_RECURRENCE_S = (-3.0, -1.5, -1.0, 1.0, 1.5, 3.0)
_GROUND_POOL_S = (-8.0, -5.0, -3.0, -1.5, -0.5, 0.5, 1.5, 3.0, 5.0, 8.0)


def _neighbours(scans: list[Scan], offsets_s: tuple[float, ...]) -> list[list[Scan]]:
    """For each scan, the other scans with LiDAR that are nearest to it in time after each offset."""
    times = np.array([scan.time_s for scan in scans])
    usable = np.flatnonzero([scan.has_lidar for scan in scans])
    if not len(usable):
        return [[] for _ in scans]
    nearest = usable[np.interp(times[:, None] + offsets_s, times[usable], np.arange(len(usable))).round().astype(int)]
    return [[scans[j] for j in sorted(set(row) - {i})] for i, row in enumerate(nearest)]


def _low_points(places: ndarray, offsets_s: ndarray, ground: Ground, eye_m: ndarray) -> Float[ndarray, "n 7"]:
    """Even those just over the ground, which stay until the neighbours have had their say about it."""
    height = places[:, 2] - ground.at(places)
    in_range = np.hypot(places[:, 0] - eye_m[0], places[:, 1] - eye_m[1]) < REACH_M
    kept = np.flatnonzero(in_range & (height > 0.08) & (height < TALLEST_M))
    kept = kept[thin(places[kept], VOXEL_M)]
    points = np.zeros((len(kept), 7), np.float32)
    points[:, :3], points[:, OFFSET] = places[kept], offsets_s[kept]
    return points


def _views(frame: Frame, scene_from_world: Pose, detections: Mapping[str, Detections]) -> list[View]:
    return [
        View(
            image,
            np.linalg.inv(scene_from_world @ image.world_from_sensor),
            (image.timestamp_ns - frame.timestamp_ns) * 1e-9,
            detections.get(image.path),
        )
        for image in frame.images
    ]


def _levelled_scans(log: DriveLog, detections: Mapping[str, Detections]) -> list[Scan]:
    """Each sweep is lifted so that its ground meets that of the last."""
    scans: list[Scan] = []
    scene_from_world, previous = np.eye(4), None
    scene_from_world[:3, 3] = -log.frames[0].world_from_ego[:3, 3]
    for frame in log.frames:
        places, offsets_s = frame_points(log, frame, scene_from_world)
        ground = Ground.fit(places, scene_from_world @ frame.world_from_ego)
        step = ground.step_to(previous) if previous else 0.0
        ground.lift(step)
        places[:, 2] += step
        scene_from_world = scene_from_world.copy()
        scene_from_world[2, 3] += step
        previous = ground if len(places) else previous
        mounts = [capture.world_from_sensor[:3, 3] for capture in frame.sweeps or frame.images]
        eye = transform(scene_from_world, max(mounts, key=lambda mount: mount[2], default=frame.world_from_ego[:3, 3]))
        scan = Scan(
            time_s=(frame.timestamp_ns - log.frames[0].timestamp_ns) * 1e-9,
            scene_from_ego=scene_from_world @ frame.world_from_ego,
            scene_from_world=scene_from_world,
            eye_m=eye,
            has_lidar=len(places) > 0,
            ground=ground,
            ranges=sight.range_image(places, eye),
            points=_low_points(places, offsets_s, ground, eye),
            views=_views(frame, scene_from_world, detections),
        )
        scans.append(scan)
    return scans


def scan_log(log: DriveLog, detections: Mapping[str, Detections], survey: video.Survey | None = None) -> list[Scan]:
    """The scene frame is the world, moved to the first pose and levelled so that all frames agree on the ground.

    Frames without sweeps take their geometry from `survey`, which is made from the images if it is not given.
    """
    scans = _levelled_scans(log, detections)
    pools, witnesses = _neighbours(scans, _GROUND_POOL_S), _neighbours(scans, _RECURRENCE_S)

    def consult_neighbours(index: int) -> None:
        scan = scans[index]
        scan.ground.pool([other.ground for other in pools[index]])
        scan.points[:, HEIGHT] = scan.points[:, 2] - scan.ground.at(scan.points[:, :2])
        points = scan.points[scan.points[:, HEIGHT] > ABOVE_GROUND_M]
        scan.points = points[np.argsort(points[:, 0], kind="stable")]
        for other in witnesses[index]:
            scan.points[:, EMPTY:] += sight.recurrence(scan.points, other.ranges, other.eye_m) / len(_RECURRENCE_S)

    list(in_threads(consult_neighbours, range(len(scans))))
    for run in video.unswept_runs(log):
        survey = survey or with_swept_height(video.survey(log, detections), scans)
        apply_survey(log, scans, run, survey)
    return scans
