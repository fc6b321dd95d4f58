"""What objects tell about the ground that they stand on, where the ground itself is hidden or too far to match."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ..drive import DriveLog
from ..geometry import overlaps_2d
from ..scene import Detections
from ..taxonomy import SIZE_SPREAD, TYPICAL_SIZE_M
from .shots import Shot

_SURE = 0.6  # a detector's score
_MOST_HEIGHT_SPREAD = 0.15
_LEAST_POINTS, _LEAST_OBJECTS = 6, 20
_BORDER_PX = 3


def _reliable(found: Detections, height_px: int) -> ndarray:
    """Boxes that the image does not cut short, of classes whose members are about equally tall."""
    whole = (found.xyxy_px[:, 1] > _BORDER_PX) & (found.xyxy_px[:, 3] < height_px - _BORDER_PX)
    return np.asarray(whole & (found.score > _SURE) & (SIZE_SPREAD[found.category, 2] < _MOST_HEIGHT_SPREAD))


def ground_under_objects(
    shot: Shot, pixels: Float[ndarray, "n 2"], depth_m: Float[ndarray, " n"]
) -> Float[ndarray, "m 4"]:
    """A sample of the ground for each 2D box whose triangulated points give it a range and a plausible height."""
    boxes, samples = shot.boxes_px, [np.zeros(4)]
    covers = overlaps_2d(np.column_stack([boxes[:, 0], boxes[:, 3] - 2, boxes[:, 2:] + [0, 2]]), boxes)[1]
    hidden = (covers * (boxes[:, 3] > boxes[:, 3:] + 4)).sum(1) > 0.25
    for row in np.flatnonzero(_reliable(shot.objects, shot.image.height)):
        box, category = boxes[row], shot.objects.category[row]
        length_m, _, height_m = TYPICAL_SIZE_M[category]
        depths = depth_m[(np.abs(pixels - (box[:2] + box[2:]) / 2) < 0.42 * (box[2:] - box[:2])).all(1)]
        if len(depths) < _LEAST_POINTS:
            continue
        near, middle, far = np.percentile(depths, [15, 50, 75])
        rays = shot.rays(np.array([[(box[0] + box[2]) / 2, box[1]], [(box[0] + box[2]) / 2, box[3]]]))
        top, foot = rays * [[middle], [near]] + shot.pose[:3, 3]
        spread = SIZE_SPREAD[category, 2]
        surprise = np.log(max(top[2] - foot[2], 0.01) / height_m) / spread
        if far - near > 0.5 * length_m + 0.04 * middle or not -4 < surprise < 2:
            continue
        # A box that is too low for its class has lost its foot behind something.
        if hidden[row] or surprise < -1.8:
            samples.append(np.array([*top[:2], top[2] - 0.95 * height_m, 2 * spread * height_m]))
        else:
            samples.append(np.array([*top[:2], foot[2], 0.12 + 0.002 * middle]))
    return np.array(samples)[1:]


def ego_height_by_objects(log: DriveLog, detections: Mapping[str, Detections]) -> tuple[float, float]:
    """The ego frame's height and its deviation without any match: from the feet of objects of a typical height."""
    heights, cameras = [np.zeros(0)], []
    for image in (image for frame in log.frames for image in frame.images):
        found = detections.get(image.path) or Detections.empty()
        found = found[_reliable(found, image.height)]
        left, top, right, bottom = found.xyxy_px.T
        to_ray = image.ego_from_sensor[:3, :3] @ np.linalg.inv(image.intrinsics)
        head, foot = (to_ray @ np.stack([(left + right) / 2, row, np.ones(len(row))]) for row in (top, bottom))
        head, foot = (ray[2] / np.hypot(ray[0], ray[1]) for ray in (head, foot))
        near = head - foot > 0.05
        drop = -foot[near] / (head - foot)[near] * TYPICAL_SIZE_M[found.category[near], 2]
        heights.append(drop - image.ego_from_sensor[2, 3])
        cameras.append(image.ego_from_sensor[2, 3])
    if len(every := np.concatenate(heights)) >= _LEAST_OBJECTS:
        return float(np.median(every)), 0.15
    # Nothing tells: the origin is on the ground, unless that leaves the cameras lower than on any car.
    return max(1.5 - max(cameras, default=1.5), 0.0), 0.5
