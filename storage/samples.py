"""One keyframe of a labelled log as tensors. All geometry is in that frame's ego axes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import torch
from jaxtyping import Float, UInt8
from numpy import ndarray
from torch import Tensor
from torch.utils.data import get_worker_info

from ..models.drive import Frame, Image, Sweep
from ..models.geometry import transform, turn_yaw, wrap
from ..models.views.pictures import resized_intrinsics
from ..models.views.visibility import sevens
from .errors import BadInput
from .published import LabelledLog, VerifiedSensors, is_plain_file, stored_files
from .store import FolderStore

Sample = dict[str, Any]

_JPEG = b"\xff\xd8"
_EGO = -2  # in place of a track
_SLACK_S = 0.06  # by which keyframes may miss their nominal times
_LONGEST_STEP = 2.5  # in the log's usual steps; a path is not drawn across a longer gap


def _floats(array: ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, np.float32))


def _along(times_s: ndarray, path: ndarray, at_s: ndarray, step_s: float) -> tuple[ndarray, ndarray]:
    """A path's rows at other times, and which of these it covers."""
    after = np.searchsorted(times_s, at_s).clip(0, len(times_s) - 1)
    before = (after - 1).clip(0)
    span_s = times_s[after] - times_s[before]
    is_between = (times_s[before] <= at_s) & (at_s <= times_s[after]) & (span_s <= _LONGEST_STEP * step_s)
    is_near = np.minimum(np.abs(times_s[after] - at_s), np.abs(at_s - times_s[before])) <= _SLACK_S
    share = ((at_s - times_s[before]) / np.maximum(span_s, 1e-9))[..., None] * (span_s > 0)[..., None]
    return path[before] + share * (path[after] - path[before]), is_between | is_near


class LogSamples:
    def __init__(
        self,
        labelled: LabelledLog,
        classes: Sequence[str],
        cameras: Sequence[str],
        image_size: tuple[int, int] | None,
        future_s: Sequence[float],
    ) -> None:
        self.labelled = labelled
        self.log = labelled.log
        self.classes = classes
        self.future_s = np.array(future_s, float)
        rig = {image.sensor: image for frame in reversed(self.log.frames) for image in frame.images}
        if unknown := [name for name in cameras if name not in rig]:
            raise BadInput(f"{self.log.log_id}: no camera is called {unknown[0]}; the rig has {', '.join(sorted(rig))}")
        self.rig = {name: rig[name] for name in cameras or sorted(rig)}
        sizes = [(image.width, image.height) for image in self.rig.values()]
        self.size = image_size or max(sizes, key=sizes.count, default=(0, 0))
        self.times_s = (
            np.array([frame.timestamp_ns - self.log.frames[0].timestamp_ns for frame in self.log.frames]) / 1e9
        )
        self.step_s = float(np.median(np.diff(self.times_s))) if len(self.times_s) > 1 else 0.0
        self.poses = np.stack([frame.world_from_ego for frame in self.log.frames])
        names, numbers = np.unique(labelled.boxes.category, return_inverse=True)
        self.labels = np.array([classes.index(name) if name in classes else -1 for name in names], np.int64)[numbers]

    def head(self, number: int) -> Sample:
        frame, version = self.log.frames[number], self.labelled.version
        near = [max(number - 1, 0), min(number + 1, len(self.poses) - 1)]
        moved_m = np.diff(self.poses[near, :3, 3], axis=0)[0] @ frame.world_from_ego[:3, :2]
        return {
            "log_id": self.log.log_id,
            "version_id": version.version_id if version else "",
            "frame_id": frame.frame_id,
            "frame": number,
            "timestamp_ns": frame.timestamp_ns,
            "world_from_ego": torch.tensor(frame.world_from_ego),
            "ego_velocity": _floats(moved_m / max(np.ptp(self.times_s[near]), 1e-9)),
        }

    def boxes(self, number: int) -> Sample:
        """Boxes of other classes than the data set's are left out."""
        boxes, claim = self.labelled.boxes, self.labelled.claims[number]
        here = np.flatnonzero((boxes.frame == number) & (self.labels >= 0))
        kept, ignored = here[self.labelled.accepted[here]], here[~self.labelled.accepted[here]]
        sample: Sample = {}
        for prefix, rows in (("", kept), ("ignore_", ignored)):
            sample |= {f"{prefix}boxes": _floats(sevens(boxes[rows])), f"{prefix}scores": _floats(boxes.score[rows])}
            sample[f"{prefix}labels"] = torch.from_numpy(self.labels[rows])
        return sample | {
            "velocities": _floats(boxes.velocity_mps[kept]),
            "track_ids": torch.from_numpy(boxes.track[kept].astype(np.int64)),
            "num_points": torch.from_numpy(boxes.num_points[kept].astype(np.int64)),
            "covered_classes": torch.tensor([name in claim.classes for name in self.classes]),
            "covered_range_m": float(claim.range_m),
            **(self._futures(number, kept) if len(self.future_s) else {}),
        }

    @cached_property
    def _paths(self) -> dict[int, tuple[ndarray, ndarray]]:
        """The times of each track, and its centres and unwrapped headings in the world. The ego's is under _EGO."""
        boxes, poses = self.labelled.boxes, self.poses[self.labelled.boxes.frame]
        places = np.column_stack([transform(poses, boxes.centre_m), turn_yaw(poses, boxes.yaw_rad)])
        order = np.lexsort((boxes.frame, boxes.track))
        tracks = np.split(order, np.flatnonzero(np.diff(boxes.track[order])) + 1) if len(order) else []
        paths = {int(boxes.track[rows[0]]): (self.times_s[boxes.frame[rows]], places[rows]) for rows in tracks}
        paths[_EGO] = self.times_s, np.column_stack([self.poses[:, :3, 3], turn_yaw(self.poses, 0 * self.times_s)])
        paths.pop(-1, None)  # boxes without an identity
        for _, path in paths.values():
            path[:, 3] = np.unwrap(path[:, 3])
        return paths

    def _futures(self, number: int, rows: ndarray) -> Sample:
        tracks, at_s = [_EGO, *self.labelled.boxes.track[rows].tolist()], self.times_s[number] + self.future_s
        places, valid = np.zeros((len(tracks), len(at_s), 4)), np.zeros((len(tracks), len(at_s)), bool)
        for row, track in enumerate(tracks):
            if track in self._paths:
                places[row], valid[row] = _along(*self._paths[track], at_s, self.step_s)
        ego_from_world = np.linalg.inv(self.poses[number])
        xy_m, yaw_rad = transform(ego_from_world, places[..., :3])[..., :2], turn_yaw(ego_from_world, places[..., 3])
        future, known = _floats(np.dstack([xy_m, wrap(yaw_rad)]) * valid[..., None]), torch.from_numpy(valid)
        return {
            "ego_future": future[0],
            "ego_future_valid": known[0],
            "box_future": future[1:],
            "box_future_valid": known[1:],
        }

    def calibration(self, number: int) -> Sample:
        """A camera that lost its image stands where it is mounted."""
        frame = self.log.frames[number]
        taken = {image.sensor: image for image in frame.images}
        images = [taken.get(name, usual) for name, usual in self.rig.items()]
        poses = [frame.ego_from(i) if i.sensor in taken else i.ego_from_sensor for i in images]
        intrinsics = [resized_intrinsics(image.intrinsics, (image.width, image.height), self.size) for image in images]
        return {
            "cameras": list(self.rig),
            "intrinsics": _floats(np.reshape(intrinsics, (-1, 3, 3))),
            "ego_from_camera": _floats(np.reshape(poses, (-1, 4, 4))),
            "camera_valid": torch.tensor([name in taken for name in self.rig], dtype=torch.bool),
        }

    def sensors(self, number: int, with_images: bool, with_points: bool) -> Sample:
        frame, names = self.log.frames[number], list(self.rig)
        images = np.empty((len(names) if with_images else 0, *self.size[::-1], 3), np.uint8)
        images[~np.isin(names[: len(images)], [image.sensor for image in frame.images])] = 0

        def read(capture: Image | Sweep) -> ndarray | None:
            if isinstance(capture, Sweep):
                return self._points(frame, capture)
            self._read_image(capture, images[names.index(capture.sensor)])
            return None

        wanted: list[Image | Sweep] = [*frame.sweeps] if with_points else []
        wanted += [image for image in frame.images if with_images and image.sensor in self.rig]
        files = stored_files(self.log)
        # Threads hide the latency of S3, and use the cores that no loader's workers do.
        is_threaded = files and not (isinstance(files.store, FolderStore) and get_worker_info())
        with ThreadPoolExecutor(len(wanted) + 1) as pool:
            parts = list(pool.map(read, wanted) if is_threaded else map(read, wanted))
        points = [np.zeros((0, 5), np.float32), *(part for part in parts if part is not None)]
        sample = {"images": torch.from_numpy(images).permute(0, 3, 1, 2)} if with_images else {}
        return sample | ({"points": torch.from_numpy(np.concatenate(points))} if with_points else {})

    def _points(self, frame: Frame, sweep: Sweep) -> Float[ndarray, "n 5"]:
        points = self.log.sensors.points(sweep)
        pose = frame.ego_from(sweep).astype(np.float32)
        after_s = points.offset_s + np.float32((sweep.timestamp_ns - frame.timestamp_ns) / 1e9)
        xyz_m = pose[:3, :3] @ points.xyz_m.T + pose[:3, 3:]
        return np.stack([*xyz_m, points.intensity, after_s], axis=1, dtype=np.float32)

    def _read_image(self, image: Image, into: UInt8[ndarray, "height width 3"]) -> None:
        """A JPEG is decoded at no larger a size than is needed, and if that is the wanted one, in place."""
        sensors, (width, height) = self.log.sensors, self.size
        if not isinstance(sensors, VerifiedSensors) or not is_plain_file(self.log, image):
            pixels = sensors.pixels(image)
        elif not (data := sensors.content(image)).startswith(_JPEG):
            pixels = sensors.decode_image(image, data)
        else:  # it was decoded whole, and had this size, when it was labelled
            from simplejpeg import decode_jpeg

            most = max(min(image.width / width, image.height / height), 1)
            by = next(by for by in (8, 4, 2, 1) if by <= most and image.width % by == image.height % by == 0)
            size = image.width // by, image.height // by
            buffer = into if size == self.size else None
            pixels = decode_jpeg(data, min_width=size[0], min_height=size[1], buffer=buffer, strict=False)
            if buffer is not None:
                return
        would_alias = pixels.shape[1] >= 2 * width or pixels.shape[0] >= 2 * height
        cv2.resize(pixels, self.size, into, interpolation=cv2.INTER_AREA if would_alias else cv2.INTER_LINEAR)
