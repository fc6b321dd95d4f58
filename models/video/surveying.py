"""The survey of a log: a rough matching mends the poses, and a close one then measures the scene."""

from collections.abc import Iterator, Mapping
from itertools import count, groupby

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial import KDTree

from ..drive import DriveLog
from ..geometry import transform
from ..scene import Detections
from ..threads import in_threads
from .adjustment import Adjustment, Ties
from .footing import ego_height_by_objects, ground_under_objects
from .matching import Effort, Floor, Matcher, Sightings, Spots
from .results import Landmarks, Survey, SurveyedFrame
from .shots import Shot, choose_partners, choose_stations, pyramids_of

_BRIDGED_S = 0.55  # a sweep this near in time tells a frame's ground
_ROUGH = Effort(cell_px=36, coarser=1, nearest_m=5.0, pose_px=1.0, backing=5, objects=False)
_CLOSE = Effort(cell_px=16, coarser=0, nearest_m=2.5, pose_px=0.35, backing=7, objects=True)
_CAMERA_HEIGHTS_M = (0.4, 4.0)
_KERB_M = 0.3
_BESIDE_PATH_M = 2.0
_LEAST_SAMPLES = 20
_MOST_STD_SHARE = 0.15  # of a landmark's range
_SCALE_STD = 0.006


def unswept_runs(log: DriveLog) -> list[range]:
    """The stretches of frames that have to do without LiDAR."""
    runs, times_ns = [], np.array([frame.timestamp_ns for frame in log.frames])
    for swept, members in groupby(range(len(log.frames)), lambda index: bool(log.frames[index].sweeps)):
        indices = list(members)
        borders = [index for index in (indices[0] - 1, indices[-1] + 1) if 0 <= index < len(times_ns)]
        away_s = np.abs(times_ns[indices, None] - times_ns[borders]) * 1e-9
        if not swept and away_s.min(1, initial=np.inf).max() > _BRIDGED_S:
            runs.append(range(indices[0], indices[-1] + 1))
    return runs


def _stretches(log: DriveLog) -> list[range]:
    """The runs with the frames that border on them. Two that share such a frame are one."""
    found: list[range] = []
    for run in unswept_runs(log):
        start = found.pop().start if found and found[-1].stop >= run.start else max(run.start - 1, 0)
        found.append(range(start, min(run.stop + 1, len(log.frames))))
    return found


def _ties(shot: Shot, spots: Spots, seen: Sightings, intrinsics: Float[ndarray, "shots 3 3"]) -> Ties:
    seen = seen[np.argsort(seen.spot, kind="stable")]
    own = np.column_stack([spots.patch[:, :2], np.ones(len(spots))]) @ shot.from_pixels.T
    theirs = intrinsics[seen.shot]
    other = np.linalg.solve(theirs[:, :2, :2], (seen.pixel - theirs[:, :2, 2])[..., None])[..., 0]
    arrays = own[seen.spot], other, seen.whitening @ theirs[:, :2, :2], spots.nearness[seen.spot]
    return Ties(seen.spot, np.full(len(seen), shot.index), seen.shot, *(array.astype(np.float32) for array in arrays))


def _measure(shot: Shot, spots: Spots, image: int) -> tuple[Landmarks, Float[ndarray, "m 4"]]:
    """The places of the spots that have a useful depth, and the samples of the ground among them."""
    spots = spots[spots.nearness_std < _MOST_STD_SHARE * spots.nearness]
    offsets = shot.rays(spots.patch[:, :2]) / spots.nearness[:, None]
    share, reach = np.hypot(spots.nearness_std / spots.nearness, _SCALE_STD), np.linalg.norm(offsets, axis=1)
    places = shot.pose[:3, 3] + offsets
    height_std = np.hypot(share * offsets[:, 2], 0.001 * reach)
    landmarks = Landmarks(places, share * reach, np.full(len(spots), image), spots.views)
    feet = ground_under_objects(shot, spots.patch[spots.boxed, :2], 1 / spots.nearness[spots.boxed])
    return landmarks, np.vstack([np.column_stack([places, height_std])[spots.flat], feet])


def _camera_heights_m(shot: Shot, ego_height: tuple[float, float] | None) -> tuple[float, float]:
    """The least and the most over the ground, given the ego frame's height and its deviation."""
    if not ego_height:
        return _CAMERA_HEIGHTS_M
    middle, slack = shot.image.ego_from_sensor[2, 3] + ego_height[0], _KERB_M + 2 * ego_height[1]
    return max(middle - slack, 0.2), max(middle + slack, 0.4)


class _Stretch:
    """Consecutive frames under survey."""

    def __init__(self, log: DriveLog, indices: range, detections: Mapping[str, Detections]) -> None:
        self.indices, self.frames, numbers = indices, log.frames[indices.start : indices.stop], count()
        self.shots = [[Shot.of(image, next(numbers), detections) for image in frame.images] for frame in self.frames]
        self.stations = choose_stations(self.frames)
        self.partners = choose_partners([self.frames[index] for index in self.stations])
        self.adjustment = Adjustment(self.frames, self.shots, self.stations)
        self.pyramid_of = pyramids_of(log, self.adjustment.shots)

    def _matches(
        self, effort: Effort, ego_height: tuple[float, float] | None
    ) -> Iterator[tuple[int, int, Spots, Sightings]]:
        """For each image of each station: the frame, the image's place in it, and what was found."""

        def match(station_and_image: tuple[int, int]) -> tuple[int, int, Spots, Sightings] | None:
            station, image = station_and_image
            index, (near, far) = self.stations[station], self.partners[station]
            groups = [self.shots[self.stations[other]] for other in near] + [self.shots[index]]
            farther = [shot for other in far for shot in self.shots[self.stations[other]]]
            shot = self.shots[index][image]
            floor = Floor(self.adjustment.egos[index][:3, 2], _camera_heights_m(shot, ego_height))
            found = Matcher(shot, self.pyramid_of, effort).match(groups, farther, floor)
            return (index, image, *found) if found else None

        images = [(at, image) for at, index in enumerate(self.stations) for image in range(len(self.shots[index]))]
        return filter(None, in_threads(match, images))

    def _under_ego(self, ground_m: Float[ndarray, "n 4"]) -> Float[ndarray, " m"]:
        """How far the samples on the driven path lie under the ego frame's origin."""
        egos = np.array(self.adjustment.egos)
        apart_m, nearest = KDTree(egos[:, :2, 3]).query(ground_m[:, :2])
        on_path = apart_m < max(_BESIDE_PATH_M, np.sort(apart_m)[: 2 * _LEAST_SAMPLES].max(initial=0))
        return np.asarray(-transform(np.linalg.inv(egos)[nearest[on_path]], ground_m[on_path, :3])[:, 2])

    def mend_poses(self) -> Float[ndarray, " n"]:
        """Gives rough measurements of the ego frame's height."""
        ties, flat, intrinsics = [], [], np.array([shot.intrinsics for shot in self.adjustment.shots])
        for index, image, spots, seen in self._matches(_ROUGH, None):
            if len(spots):
                ties.append(_ties(self.shots[index][image], spots, seen, intrinsics))
                flat.append((self.shots[index][image], spots[spots.flat]))
        self.adjustment.solve(ties)
        return self._under_ego(np.vstack([np.zeros((0, 4)), *(_measure(*pair, 0)[1] for pair in flat)]))

    def measure(self, ego_height: tuple[float, float]) -> tuple[dict[int, SurveyedFrame], Float[ndarray, " n"]]:
        """The frames, and measurements of the ego frame's height."""
        found = [[(Landmarks.empty(), np.zeros((0, 4)))] for _ in self.frames]
        for index, image, spots, _ in self._matches(_CLOSE, ego_height):
            found[index].append(_measure(self.shots[index][image], spots, image))
        surveyed = {}
        for index, frame, ego, shots, parts in zip(
            self.indices, self.frames, self.adjustment.egos, self.shots, found, strict=True
        ):
            correction = ego @ np.linalg.inv(frame.world_from_ego)
            mounts = [np.linalg.solve(correction @ shot.image.world_from_sensor, shot.pose) for shot in shots]
            landmarks, ground = zip(*parts, strict=True)
            surveyed[index] = SurveyedFrame(
                correction, Landmarks.concatenate(landmarks), np.vstack(ground), np.reshape(mounts, (-1, 4, 4))
            )
        return surveyed, self._under_ego(np.vstack([frame.ground_m for frame in surveyed.values()]))


def _ego_height(measured_m: Float[ndarray, " n"], otherwise: tuple[float, float]) -> tuple[float, float]:
    """The middle of the densest third of the measurements, if they are many and agree, and its deviation."""
    if len(measured_m) < _LEAST_SAMPLES:
        return otherwise
    ordered, third = np.sort(measured_m), len(measured_m) // 3
    first = np.argmin(ordered[third:] - ordered[:-third])
    width = ordered[first + third] - ordered[first]
    middle = np.median(ordered[np.abs(ordered - ordered[first + third // 2]) <= 3 * width])
    std = float(np.hypot(0.01, width * (0.3 + 4 / np.sqrt(third))))
    return (float(middle), std) if std < otherwise[1] else otherwise


def survey(log: DriveLog, detections: Mapping[str, Detections]) -> Survey:
    """Of the frames that have to do without LiDAR. `detections` keeps what may move out of the poses and the ground."""
    frames: dict[int, SurveyedFrame] = {}
    guess, measured = ego_height_by_objects(log, detections), np.zeros(0)
    for indices in _stretches(log):
        stretch = _Stretch(log, indices, detections)
        surveyed, heights = stretch.measure(_ego_height(np.append(measured, stretch.mend_poses()), guess))
        frames, measured = frames | surveyed, np.append(measured, heights)
    return Survey(frames, *_ego_height(measured, guess))
