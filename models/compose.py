"""The finished scene of a draft: its boxes in each ego frame, and its Gaussians."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Int
from numpy import ndarray

from . import taxonomy as tax
from .geometry import transform, turn_yaw, wrap
from .points import count_inside
from .propose import Draft
from .propose.matching import match_views
from .propose.scans import frame_points
from .propose.slots import Slots, groups
from .propose.upkeep import silence_overlaps
from .scene import Boxes, Scene
from .seeding import seed_splats
from .threads import in_threads

# A label begins and ends with a frame that has points. Beyond those, a box keeps this share of its score.
_UNCONFIRMED_SHARE = 0.2


def _in_range(draft: Draft) -> Slots:
    slots = silence_overlaps(draft.slots)
    egos = np.array([scan.scene_from_ego[:2, 3] for scan in draft.scans])
    return slots[np.hypot(*(slots.centre_m[:, :2] - egos[slots.frame]).T) <= tax.LABEL_RANGE_M]


def _unconfirmed(slots: Slots, num_points: Int[ndarray, " n"]) -> Bool[ndarray, " n"]:
    """Rows in which a working LiDAR has not yet hit the object, or never hits it again."""
    result = np.asarray(num_points == 0)
    for rows in groups(slots.track):
        if len(hit := rows[num_points[rows] > 0]):
            result[hit[0] : hit[-1]] = False
    return result


def _boxes(draft: Draft, slots: Slots) -> Boxes:
    ego_from_scene = np.linalg.inv([scan.scene_from_ego for scan in draft.scans])
    poses = ego_from_scene[slots.frame]
    centre, yaw = transform(poses, slots.centre_m), wrap(turn_yaw(poses, slots.yaw_rad))
    num_points = np.full(len(slots), -1)

    def count_points(rows: ndarray) -> None:
        index = slots.frame[rows[0]]
        frame, ego_from_world = draft.log.frames[index], ego_from_scene[index] @ draft.scans[index].scene_from_world
        if frame.sweeps:
            points, _ = frame_points(draft.log, frame, ego_from_world)
            num_points[rows] = count_inside(points, centre[rows], slots.size_m[rows], yaw[rows])

    list(in_threads(count_points, groups(slots.frame)))
    return Boxes(
        frame=slots.frame,
        track=slots.track,
        category=np.array(draft.classes)[slots.category],
        attribute=np.array([*tax.ATTRIBUTES, ""])[slots.attribute],
        centre_m=centre,
        size_m=slots.size_m,
        yaw_rad=yaw,
        velocity_mps=np.einsum("nij,nj->ni", poses[:, :2, :2], slots.velocity_mps),
        num_points=num_points,
        score=(slots.score * np.where(_unconfirmed(slots, num_points), _UNCONFIRMED_SHARE, 1)).clip(0, 1),
        centre_std_m=slots.std[:, 0],
        size_std_m=slots.std[:, 1],
        yaw_std_rad=slots.std[:, 2],
        observed=(num_points > 0) | (match_views(slots, draft.scans).score > 0),
    )


def compose_boxes(draft: Draft) -> Boxes:
    return _boxes(draft, _in_range(draft))


def compose(draft: Draft) -> Scene:
    slots = _in_range(draft)
    return Scene(_boxes(draft, slots), seed_splats(replace(draft, slots=slots)))
