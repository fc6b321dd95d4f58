"""The images that a survey looks at, and which of them it compares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from threading import Lock

import cv2
import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ..drive import DriveLog, Frame, Image
from ..geometry import Pose
from ..scene import Detections
from .patches import Pyramid

_IMAGES_PER_S = 12.0  # of a moving rig, unless that leaves more than the longest step between its frames
_LONGEST_STEP_M, _SHORTEST_STEP_M, _STANDING_STEP_S = 4.0, 0.25, 2.0
_NEAR_M, _FAR_M, _LONGEST_WAIT_S = 1.0, 3.0, 4.0
_WORKING_FOCAL_PX, _WORKING_WIDTH_PX = 900, 1400  # images are halved until they are under both
_CACHED_PIXELS = 4e8
_OBJECT_SCORE = 0.3


@dataclass(eq=False)
class Shot:
    image: Image
    index: int  # among all images of the frames under survey
    pose: Pose  # surveyed_from_camera, as far as it is known
    objects: Detections
    skipped: int  # halvings from the image to its pyramid's first level
    level: int  # the one that is worked on, but for small objects

    @classmethod
    def of(cls, image: Image, index: int, detections: Mapping[str, Detections]) -> "Shot":
        found = detections.get(image.path) or Detections.empty()
        excess = max(image.intrinsics[0, 0] / _WORKING_FOCAL_PX, image.width / _WORKING_WIDTH_PX, 1)
        halvings = int(np.ceil(np.log2(excess)))
        skipped = max(halvings - 1, 0)
        objects = found[found.score > _OBJECT_SCORE]
        return cls(image, index, image.world_from_sensor, objects, skipped, halvings - skipped)

    @cached_property
    def intrinsics(self) -> Float[ndarray, "3 3"]:
        """To indices of the pyramid's first level."""
        scale = 0.5**self.skipped
        return np.asarray([[scale, 0, -scale / 2], [0, scale, -scale / 2], [0, 0, 1]] @ self.image.intrinsics)

    @cached_property
    def from_pixels(self) -> Float[ndarray, "3 3"]:
        return np.linalg.inv(self.intrinsics)

    @cached_property
    def boxes_px(self) -> Float[ndarray, "n 4"]:
        return np.asarray((self.objects.xyxy_px - 0.5) * 0.5**self.skipped)

    def rays(self, pixels: Float[ndarray, "n 2"]) -> Float[ndarray, "n 3"]:
        """In the surveyed frame's axes, as long as one metre of depth."""
        to_ray = self.pose[:3, :3] @ self.from_pixels
        return np.asarray(pixels @ to_ray[:, :2].T + to_ray[:, 2])

    def pixel_of(self, place_m: Float[ndarray, " 3"]) -> Float[ndarray, " 3"]:
        """Homogeneous."""
        return np.asarray(self.intrinsics @ ((place_m - self.pose[:3, 3]) @ self.pose[:3, :3]))

    def warp_to(self, other: "Shot") -> Float[ndarray, "3 4"]:
        """From a pixel, one and an inverse depth, to the other's homogeneous pixel."""
        turn = other.intrinsics @ other.pose[:3, :3].T @ self.pose[:3, :3] @ self.from_pixels
        return np.column_stack([turn, other.pixel_of(self.pose[:3, 3])])


def pyramids_of(log: DriveLog, shots: Sequence[Shot]) -> Callable[[Shot], Pyramid]:
    """Reads each shot when it is asked for, and remembers the latest."""
    largest = max((shot.image.width * shot.image.height >> 2 * shot.skipped for shot in shots), default=1)

    @lru_cache(maxsize=int(_CACHED_PIXELS / largest))
    def pyramid(shot: Shot) -> Pyramid:
        grey = cv2.cvtColor(log.sensors.pixels(shot.image), cv2.COLOR_RGB2GRAY)
        for _ in range(shot.skipped):
            grey = cv2.pyrDown(grey)
        return Pyramid.of(grey)

    turns = {shot: Lock() for shot in shots}

    def once(shot: Shot) -> Pyramid:
        with turns[shot]:  # the threads of one station all ask for the same images
            return pyramid(shot)

    return once


def choose_stations(frames: Sequence[Frame]) -> list[int]:
    """The frames whose images are matched. The last is always one."""
    chosen: list[int] = []
    for index, frame in enumerate(frames):
        if chosen and index < len(frames) - 1:
            last = frames[chosen[-1]]
            waited_s = (frame.timestamp_ns - last.timestamp_ns) * 1e-9
            moved_m = np.linalg.norm((frame.world_from_ego - last.world_from_ego)[:3, 3])
            due_s = 0.75 * len(frame.images) / _IMAGES_PER_S if moved_m > _SHORTEST_STEP_M else _STANDING_STEP_S
            if not frame.images or (waited_s < due_s and moved_m < _LONGEST_STEP_M):
                continue
        chosen.append(index)
    return chosen


def choose_partners(stations: Sequence[Frame]) -> list[tuple[list[int], list[int]]]:
    """For each station, those before and after it that are far enough to triangulate with, and a farther pair."""
    times_s = np.array([frame.timestamp_ns - stations[0].timestamp_ns for frame in stations]) * 1e-9
    places, partners = np.array([frame.world_from_ego[:3, 3] for frame in stations]), []
    for index, time_s in enumerate(times_s):
        first, last = np.searchsorted(times_s, [time_s - _LONGEST_WAIT_S, time_s + _LONGEST_WAIT_S])
        near, far = [], []
        for side in (np.arange(index - 1, first - 1, -1), np.arange(index + 1, last)):
            apart_m = np.linalg.norm(places[side] - places[index], axis=1)
            if apart_m.max(initial=0) > _SHORTEST_STEP_M:
                nearest = np.argmax(apart_m >= min(_NEAR_M, apart_m.max()))
                near.append(int(side[nearest]))
                far += side[apart_m >= max(_FAR_M, 1.6 * apart_m[nearest])][:1].tolist()
        partners.append((near, far))
    return partners
