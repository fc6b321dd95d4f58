"""The way that traffic flows past each place. Parked vehicles mostly face that way."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial import KDTree

from .. import taxonomy as tax
from ..geometry import turn
from .scans import Scan
from .slots import Slots, family_of


def _nearest_lane(xy: ndarray, direction: ndarray, places: Float[ndarray, "n 2"]) -> Float[ndarray, "n 3"]:
    """The direction of travel at the nearest sample, and how far to its left each place lies."""
    if not len(xy):
        return np.zeros((len(places), 3))
    nearest = KDTree(xy).query(places, k=min(12, len(xy)))[1].reshape(len(places), -1)
    offset, heading = places[:, None] - xy[nearest], direction[nearest]
    left = heading[..., 0] * offset[..., 1] - heading[..., 1] * offset[..., 0]
    best = np.arange(len(places)), (np.abs(left) + 0.1 * np.linalg.norm(offset, axis=-1)).argmin(1)
    return np.column_stack([heading[best], left[best]])


def lanes_near(slots: Slots, scans: list[Scan]) -> tuple[Float[ndarray, "n 3"], Float[ndarray, "n 3"]]:
    """For each row, the nearest part of the ego's path and of another vehicle's: direction and distance to the left."""
    poses, speed = np.array([scan.scene_from_ego for scan in scans]), np.hypot(*slots.velocity_mps.T)
    driving = (family_of(slots.category) == tax.VEHICLE) & (speed > 2) & (slots.score > 0.4)
    others = slots.centre_m[driving, :2], slots.velocity_mps[driving] / speed[driving, None]
    places = slots.centre_m[:, :2]
    return _nearest_lane(poses[:, :2, 3], poses[:, :2, 0], places), _nearest_lane(*others, places)


def face_the_flow(slots: Slots, scans: list[Scan]) -> Slots:
    """Turn each still track's front the way that the nearest lane runs."""
    if not len(slots):
        return slots
    votes = sum(
        turn(lane[:, :2], -slots.yaw_rad)[:, 0] * np.exp(-np.abs(lane[:, 2]) / 2) for lane in lanes_near(slots, scans)
    )
    backwards = slots.still & (np.bincount(slots.track, votes) < 0)[slots.track]
    return replace(slots, yaw_rad=slots.yaw_rad + np.pi * backwards)
