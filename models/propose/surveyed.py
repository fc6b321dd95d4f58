"""Gives the scans without LiDAR what a survey of the video found, at the level of those that have it."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from .. import video
from ..drive import DriveLog
from ..geometry import transform
from .ground import CELL_M, Ground
from .scans import ABOVE_GROUND_M, REACH_M, TALLEST_M, Scan

_GROUND_POOL_M, _GROUND_POOL_FRAMES = 70.0, 48  # of the drive before and after a frame, whose samples shape its ground
_PATH_STD_M, _SWEPT_HEIGHT_STD_M = 0.02, 0.04
_MOST_CLOSURE_M = 0.3


def _levels(scans: list[Scan], run: range, survey: video.Survey) -> Float[ndarray, "run 3"]:
    """For each frame of a run, the shift from the surveyed frame to the scene that joins it to the LiDAR's frames."""
    shift, ends = scans[run[0]].scene_from_world[:3, 3], []
    for border, own in ((run[0] - 1, run[0]), (run[-1] + 1, run[-1])):
        if 0 <= border < len(scans):
            world_from_ego = np.linalg.solve(scans[border].scene_from_world, scans[border].scene_from_ego)
            surveyed = survey.frames.get(border, survey.frames[own]).surveyed_from_world @ world_from_ego
            ends.append(scans[border].scene_from_ego[2, 3] - surveyed[2, 3])
    ends = ends or [shift[2]]
    # A wider gap means that the sweeps after the run share no ground with those before it, and start a level anew.
    last = ends[-1] if abs(ends[-1] - ends[0]) < _MOST_CLOSURE_M else ends[0]
    return np.asarray(np.linspace([*shift[:2], ends[0]], [*shift[:2], last], len(run) + 2)[1:-1])


def _ground_samples(scan: Scan, measured_m: Float[ndarray, "n 4"], survey: video.Survey) -> Float[ndarray, "m 4"]:
    """Those of a frame's survey or sweep, and the ground under the wheels."""
    if scan.has_lidar:
        cells = np.argwhere(scan.ground.weights > 0.3)
        heights = scan.ground.measured_m[tuple(cells.T)]
        return np.column_stack(
            [(cells + scan.ground.corner + 0.5) * CELL_M, heights, scan.ground.std_m[tuple(cells.T)]]
        )
    wheels = transform(scan.scene_from_ego, np.array([[x, y, -survey.ego_height_m] for x in (0, 2) for y in (-1, 1)]))
    return np.vstack([measured_m, np.column_stack([wheels, [np.hypot(_PATH_STD_M, survey.ego_height_std_m)] * 4])])


def with_swept_height(survey: video.Survey, scans: list[Scan]) -> video.Survey:
    """Where the video could not tell how high the ego frame is, the log's sweeps may."""
    egos = [(scan.scene_from_ego[None, :3, 3], scan.ground) for scan in scans if scan.has_lidar]
    if not egos or survey.ego_height_std_m < _SWEPT_HEIGHT_STD_M:
        return survey
    height_m = float(np.median([ego[:, 2] - ground.at(ego) for ego, ground in egos]))
    return replace(survey, ego_height_m=height_m, ego_height_std_m=_SWEPT_HEIGHT_STD_M)


def apply_survey(log: DriveLog, scans: list[Scan], run: range, survey: video.Survey) -> None:
    """Give the frames of a run their corrected poses, their ground and their triangulated points."""
    samples = {}
    for index, shift in zip(run, _levels(scans, run, survey), strict=True):
        scan, frame, found = scans[index], log.frames[index], survey.frames[index]
        scene_from_world = found.surveyed_from_world.copy()
        scene_from_world[:3, 3] += shift
        scan.eye_m = transform(scene_from_world @ np.linalg.inv(scan.scene_from_world), scan.eye_m)
        scan.scene_from_world, scan.scene_from_ego = scene_from_world, scene_from_world @ frame.world_from_ego
        mounts = [np.eye(4)] * len(scan.views) if found.mounts is None else found.mounts
        scan.views = [
            replace(view, camera_from_scene=np.linalg.inv(scene_from_world @ view.image.world_from_sensor @ mount))
            for view, mount in zip(scan.views, mounts, strict=True)
        ]
        scan.landmarks = replace(found.landmarks, place_m=(found.landmarks.place_m + shift).astype(np.float32))
        samples[index] = _ground_samples(scan, found.ground_m + np.append(shift, 0), survey)
    pooled = range(max(run[0] - 1, 0), min(run[-1] + 2, len(scans)))
    samples |= {index: _ground_samples(scans[index], np.zeros((0, 4)), survey) for index in pooled if index not in run}
    path = np.array([scans[index].scene_from_ego for index in pooled])
    path[:, 2, 3] -= survey.ego_height_m
    driven_m = np.append(0, np.linalg.norm(np.diff(path[:, :2, 3], axis=0), axis=1).cumsum())
    # However long the ego stands or however fast the cameras run, a stretch of the road gives its richest frame.
    stretch = (driven_m * _GROUND_POOL_FRAMES / (2 * _GROUND_POOL_M)).astype(int)
    richest = np.lexsort([[-len(samples[index]) for index in pooled], stretch])
    richest = richest[np.unique(stretch[richest], return_index=True)[1]]
    for index in run:
        scan, at = scans[index], index - pooled[0]
        near = richest[np.abs(driven_m[richest] - driven_m[at]) < _GROUND_POOL_M]
        pool = np.vstack([samples[pooled[other]] for other in near])
        scan.ground = Ground.through(pool, scan.scene_from_ego, path[near])
        places, std_m, image, views = scan.landmarks.columns().values()
        height = places[:, 2] - scan.ground.at(places)
        in_range = np.hypot(*(places - scan.eye_m)[:, :2].T) < REACH_M
        stereo = np.column_stack([places, height, std_m, image, views]).astype(np.float32)
        stereo = stereo[in_range & (height > ABOVE_GROUND_M) & (height < TALLEST_M)]
        scan.stereo = stereo[np.argsort(stereo[:, 0], kind="stable")]
