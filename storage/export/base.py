"""What the formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from numpy import ndarray

from ...models.drive import Capture, DriveLog, Frame, Image, Points
from ...models.geometry import Pose, transform
from ...models.scene import Boxes
from ...models.views.lidar_depth import dense_disparity, ground_plane
from ...models.views.pictures import resized_intrinsics, size_with
from ...models.views.visibility import probe, sevens
from ..digest import digest
from ..published import LabelledLog, Published, stored_files
from ..records import Version
from ..sources.captures import EncodedSensors
from ..store import FolderStore
from .destination import WRITERS, Destination, File, Record

ONE_IN_VAL = 5
_DEPTH_PIXELS = 30_000


@dataclass(frozen=True)
class Options:
    copy: bool = False  # sensor files, in place of links to them
    own_names: bool = False  # of classes, scenes and sensors, in place of those that stock tools expect
    pad_cameras: bool = False  # nuScenes: a black image for each of its six cameras that a sample lacks
    cameras: tuple[str, ...] = ()  # KITTI


class Format(ABC):
    name: str

    def __init__(self, published: Published, to: str | Path, options: Options) -> None:
        self.published, self.to, self.options = published, Destination(to, self.name), options
        self.notes: list[str] = []  # for the user, once the export is done

    @abstractmethod
    def log_files(self, version: Version, facts: dict[str, Any]) -> Iterator[File]:
        """`facts` get what the shared files and the summary need: at least the numbers of frames and boxes."""

    @abstractmethod
    def shared_files(self, records: Sequence[Record], val: Sequence[str]) -> Iterator[File]:
        """Of all finished logs. `val` has those that the user chose for validation."""


def held_out(log_ids: Sequence[str], chosen: Sequence[str]) -> set[str]:
    """The logs for validation. By default one in five, by its id, so that a log keeps its side as others are added."""
    if chosen:
        return set(chosen)
    val = {log_id for log_id in log_ids if int(digest(log_id), 16) % ONE_IN_VAL == 0}
    return val if 0 < len(val) < len(log_ids) else set(sorted(log_ids, key=digest)[1:2])


def in_turn[Item, Result](work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Side by side, but only a few at a time: results are large."""
    with ThreadPoolExecutor(WRITERS) as pool:
        for start in range(0, len(items), WRITERS):
            yield from pool.map(work, items[start : start + WRITERS])


def named_boxes(labelled: LabelledLog, own_names: bool) -> Boxes:
    return labelled.boxes if own_names else labelled.standard_boxes()


def original(log: DriveLog, capture: Capture, key: str, copy: bool) -> File:
    """A capture that is a file in its source."""
    files = stored_files(log)
    assert files and isinstance(log.sensors, EncodedSensors)
    is_linked = isinstance(files.store, FolderStore) and not copy
    return File(key, log.sensors.content(capture), files.store.url(capture.path) if is_linked else None)


def merged_points(log: DriveLog, frame: Frame, world_from_target: Pose) -> Points:
    """Of all the frame's LiDARs."""
    parts = [Points(np.zeros((0, 3)), np.zeros(0))]
    for sweep in frame.sweeps:
        points, pose = log.sensors.points(sweep), np.linalg.inv(world_from_target) @ sweep.world_from_sensor
        parts.append(Points(transform(pose, points.xyz_m), points.offset_s, points.intensity))
    return Points.concatenate(parts)


def sightings(
    frame: Frame, images: Iterable[Image], boxes: Boxes, points_m: Float[ndarray, "n 3"]
) -> Iterator[tuple[Bool[ndarray, "b probes"], Bool[ndarray, "b probes"]]]:
    """`visibility.probe` for each image, with the depth of the frame's points if it has any."""
    plane = ground_plane(points_m)
    for image in images:
        pose, size = frame.ego_from(image), (image.width, image.height)
        disparity = None
        if len(points_m) and len(boxes):
            width, height = size_with(_DEPTH_PIXELS, size, may_grow=True)
            small = resized_intrinsics(image.intrinsics, size, (width, height))
            blank = np.zeros((1, height, width, 3), np.uint8)
            (disparity,) = dense_disparity(blank, small[None], pose[None], points_m, plane)
        yield probe(sevens(boxes), image.intrinsics, pose, size, disparity)
