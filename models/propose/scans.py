"""Each frame's sensors in one levelled scene frame, reduced to what labeling needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float
from numba import njit
from numpy import ndarray

from .. import video
from ..drive import DriveLog, Frame, Image
from ..geometry import Pose, transform
from ..scene import Detections
from ..taxonomy import LABEL_RANGE_M
from . import sight
from .ground import CELL_M, Ground

# Columns of Scan.points. EMPTY and TAKEN are the shares of other sweeps that found the point's place so.
HEIGHT, OFFSET, EMPTY, TAKEN = range(3, 7)
# Columns of Scan.stereo after HEIGHT: the deviation along the ray, the index of the view it runs from, and how many
# images agree on the point.
RAY_STD, VIEW, AGREEING = range(4, 7)
ABOVE_GROUND_M = 0.22
_TALLEST_M = 4.6
_VOXEL_M = 0.1
_EGO_HALF_M = (2.7, 1.15)  # about the highest LiDARs: returns from here are the vehicle's own
_RECURRENCE_S = (-3.0, -1.5, -1.0, 1.0, 1.5, 3.0)
_GROUND_POOL_S = (-8.0, -5.0, -3.0, -1.5, -0.5, 0.5, 1.5, 3.0, 5.0, 8.0)
_GROUND_POOL_M, _GROUND_POOL_FRAMES = 70.0, 48  # of the drive before and after a frame, whose samples shape its ground
_PATH_STD_M, _SWEPT_HEIGHT_STD_M = 0.02, 0.04
_MOST_CLOSURE_M = 0.3


@dataclass(frozen=True)
class View:
    image: Image
    camera_from_scene: Pose
    delay_s: float  # after the frame's time
    detections: Detections | None  # None where no detector looked
    looks: Float[ndarray, "d 9"] | None = None  # each detection's colours, in frames without LiDAR
    # By parallax: the range of each detection, its deviation, and the chance that it holds.
    fixes: Float[ndarray, "d 3"] | None = None

    @property
    def eye_m(self) -> Float[ndarray, " 3"]:
        return np.asarray(-self.camera_from_scene[:3, 3] @ self.camera_from_scene[:3, :3])


@dataclass
class Scan:
    time_s: float
    scene_from_ego: Pose
    scene_from_world: Pose
    eye_m: Float[ndarray, " 3"]  # the highest LiDAR, or else the highest camera
    has_lidar: bool
    ground: Ground
    ranges: ndarray  # see sight.range_image
    points: Float[ndarray, "n 7"]  # those above the ground, thinned, by increasing x
    views: list[View]
    # Without LiDAR: the triangulated points above the ground, by increasing x, and all of them in the scene frame.
    stereo: Float[ndarray, "k 7"] = field(default_factory=lambda: np.zeros((0, 7), np.float32))
    landmarks: video.Landmarks = field(default_factory=video.Landmarks.empty)

    def strip(self, x_m: float, radius_m: float) -> Float[ndarray, "m 7"]:
        """The points whose x is within a distance."""
        first, last = np.searchsorted(self.points[:, 0], np.array([x_m - radius_m, x_m + radius_m], np.float32))
        return self.points[first:last]


@njit(cache=True)
def thin(points: ndarray, voxel_m: float) -> ndarray:
    """The index of the first point in each voxel."""
    size = 1 << int(np.log2(2 * len(points) + 1) + 1)
    table, kept, count = np.full(size, -1), np.empty(len(points), np.int64), 0
    for p in range(len(points)):
        key = 0
        for axis in range(3):
            key = (key << 20) | (int(np.floor(points[p, axis] / voxel_m)) & 0xFFFFF)
        slot = (key * 0x2545F4914F6CDD1D >> 33) & (size - 1)
        while table[slot] not in (-1, key):
            slot = (slot + 1) & (size - 1)
        if table[slot] == -1:
            table[slot], kept[count], count = key, p, count + 1
    return kept[:count]


def frame_points(
    log: DriveLog, frame: Frame, scene_from_world: Pose
) -> tuple[Float[ndarray, "n 3"], Float[ndarray, " n"]]:
    """The returns of all the frame's LiDARs but those from the ego vehicle, and their times after the frame's."""
    places, offsets = [np.zeros((0, 3))], [np.zeros(0)]
    mounts = np.array([sweep.ego_from_sensor[:3, 3] for sweep in frame.sweeps])
    for sweep in frame.sweeps:
        roof_m = mounts[mounts[:, 2] > mounts[:, 2].max() - 0.3].mean(0)
        points = log.sensors.points(sweep)
        ahead, aside, _ = np.abs(transform(sweep.ego_from_sensor, points.xyz_m) - roof_m).T
        outside = (ahead > _EGO_HALF_M[0]) | (aside > _EGO_HALF_M[1])
        places.append(transform(scene_from_world @ sweep.world_from_sensor, points.xyz_m.compress(outside, axis=0)))
        offsets.append(points.offset_s[outside] + (sweep.timestamp_ns - frame.timestamp_ns) * 1e-9)
    return np.concatenate(places), np.concatenate(offsets)


def _neighbours(scans: list[Scan], offsets_s: tuple[float, ...]) -> list[list[Scan]]:
    """For each scan, the other scans with LiDAR that are nearest to it in time after each offset."""
    times = np.array([scan.time_s for scan in scans])
    usable = np.flatnonzero([scan.has_lidar for scan in scans])
    if not len(usable):
        return [[] for _ in scans]
    nearest = usable[np.interp(times[:, None] + offsets_s, times[usable], np.arange(len(usable))).round().astype(int)]
    return [[scans[j] for j in sorted(set(row) - {i})] for i, row in enumerate(nearest)]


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


def _with_swept_height(survey: video.Survey, scans: list[Scan]) -> video.Survey:
    """Where the video could not tell how high the ego frame is, the log's sweeps may."""
    egos = [(scan.scene_from_ego[None, :3, 3], scan.ground) for scan in scans if scan.has_lidar]
    if not egos or survey.ego_height_std_m < _SWEPT_HEIGHT_STD_M:
        return survey
    height_m = float(np.median([ego[:, 2] - ground.at(ego) for ego, ground in egos]))
    return replace(survey, ego_height_m=height_m, ego_height_std_m=_SWEPT_HEIGHT_STD_M)


def _apply_survey(log: DriveLog, scans: list[Scan], run: range, survey: video.Survey) -> None:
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
        in_range = np.hypot(*(places - scan.eye_m)[:, :2].T) < LABEL_RANGE_M + 10
        stereo = np.column_stack([places, height, std_m, image, views]).astype(np.float32)
        stereo = stereo[in_range & (height > ABOVE_GROUND_M) & (height < _TALLEST_M)]
        scan.stereo = stereo[np.argsort(stereo[:, 0], kind="stable")]


def scan_log(log: DriveLog, detections: Mapping[str, Detections], survey: video.Survey | None = None) -> list[Scan]:
    """The scene frame is the world, moved to the first pose and levelled so that all frames agree on the ground.

    Frames without sweeps take their geometry from `survey`, which is made from the images if it is not given.
    """
    scans: list[Scan] = []
    scene_from_world, previous = np.eye(4), None
    scene_from_world[:3, 3] = -log.frames[0].world_from_ego[:3, 3]
    for frame in log.frames:
        places, offsets = frame_points(log, frame, scene_from_world)
        ground = Ground.fit(places, scene_from_world @ frame.world_from_ego)
        step = (ground.step_to(previous) if previous else None) or 0.0
        ground.lift(step)
        places[:, 2] += step
        scene_from_world = scene_from_world.copy()
        scene_from_world[2, 3] += step
        previous = ground if len(places) else previous
        mounts = [capture.world_from_sensor[:3, 3] for capture in frame.sweeps or frame.images]
        eye = transform(scene_from_world, max(mounts, key=lambda mount: mount[2], default=frame.world_from_ego[:3, 3]))
        height = places[:, 2] - ground.at(places)
        in_range = np.hypot(places[:, 0] - eye[0], places[:, 1] - eye[1]) < LABEL_RANGE_M + 10
        # Low points stay until the neighbours have had their say about the ground.
        kept = np.flatnonzero(in_range & (height > 0.08) & (height < _TALLEST_M))
        kept = kept[thin(places[kept], _VOXEL_M)]
        points = np.zeros((len(kept), 7), np.float32)
        points[:, :3], points[:, OFFSET] = places[kept], offsets[kept]
        views = [
            View(
                image,
                np.linalg.inv(scene_from_world @ image.world_from_sensor),
                (image.timestamp_ns - frame.timestamp_ns) * 1e-9,
                detections.get(image.path),
            )
            for image in frame.images
        ]
        time_s = (frame.timestamp_ns - log.frames[0].timestamp_ns) * 1e-9
        poses = scene_from_world @ frame.world_from_ego, scene_from_world
        scans.append(Scan(time_s, *poses, eye, len(places) > 0, ground, sight.range_image(places, eye), points, views))
    for scan, others in zip(scans, _neighbours(scans, _GROUND_POOL_S), strict=True):
        scan.ground.pool([other.ground for other in others])
    for scan, others in zip(scans, _neighbours(scans, _RECURRENCE_S), strict=True):
        scan.points[:, HEIGHT] = scan.points[:, 2] - scan.ground.at(scan.points[:, :2])
        points = scan.points[scan.points[:, HEIGHT] > ABOVE_GROUND_M]
        scan.points = points[np.argsort(points[:, 0], kind="stable")]
        for other in others:
            scan.points[:, EMPTY:] += sight.recurrence(scan.points, other.ranges, other.eye_m) / len(_RECURRENCE_S)
    for run in video.unswept_runs(log):
        survey = survey or _with_swept_height(video.survey(log, detections), scans)
        _apply_survey(log, scans, run, survey)
    return scans
