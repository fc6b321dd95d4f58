"""Makes one object of all the windows of a track: one class, one rigid size, and one place or smooth path."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from scipy.special import expit, logit, softmax

from .. import taxonomy as tax
from ..geometry import turn
from ..propose.association import motions_of
from ..propose.fitting import STILL_WITHIN_M, heading
from ..propose.slots import Slots
from ..propose.smoothing import blur, oriented, resting_place, smooth_path
from ..table import Table

_OURS, _THEIRS = 0.5, 1.0  # weights of the log odds
_STILL_BELOW_MPS = 0.35
_VELOCITY_STD_MPS = (0.5, 0.3, 0.5)  # of the network's velocities, by family
_AT_REST = ~np.isin(np.arange(len(tax.ATTRIBUTES)), (tax.MOVING, tax.WALKING))


@dataclass(frozen=True)
class Opinions(Table):
    """What one window says of one row, in that row's anchor axes. The columns are those of network.Prediction."""

    row: Int[ndarray, " n"]
    offset_m: Float[ndarray, "n 3"]
    log_size: Float[ndarray, "n 3"]
    axis: Float[ndarray, "n 2"]
    front: Float[ndarray, "n 2"]
    classes: Float[ndarray, "n classes"]
    exists: Float[ndarray, " n"]
    within_reach: Float[ndarray, " n"]
    log_std: Float[ndarray, "n 5"]
    velocity_mps: Float[ndarray, "n 2"]
    attributes: Float[ndarray, "n attributes"]

    def by_row(self) -> "Opinions":
        """One opinion for each row. Surer windows count for more."""
        weight = np.exp(-2 * self.log_std[:, :2].mean(1))

        def mean(column: ndarray, weight: ndarray) -> ndarray:
            sums = [np.bincount(self.row, part * weight) for part in column.reshape(len(self), -1).T]
            return np.asarray(np.stack(sums, 1) / np.bincount(self.row, weight)[:, None]).reshape(-1, *column.shape[1:])

        means = {
            name: mean(column, np.ones(len(self)) if name == "exists" else weight)
            for name, column in self.columns().items()
        }
        return Opinions(**means | {"row": np.arange(self.row.max() + 1)})


def _mean(values: Float[ndarray, "n *d"], weight: Float[ndarray, " n"]) -> Float[ndarray, "*d"]:
    return np.asarray(weight @ values / weight.sum())


def _path(track: Slots, said: Opinions, family: int, times_s: Float[ndarray, " n"]) -> tuple[ndarray, ndarray, bool]:
    exists = expit(said.exists) + 1e-4
    xy = track.centre_m[:, :2] + turn(said.offset_m[:, :2], track.yaw_rad)
    along, across = np.exp(-2 * said.log_std[:, :2]).T * exists / exists.max()
    information = oriented(along, across, track.yaw_rad)
    velocity, weight = track.velocity_mps + turn(said.velocity_mps, track.yaw_rad), np.sqrt(along * across)
    measured = np.column_stack([velocity, exists / exists.max() / _VELOCITY_STD_MPS[family] ** 2])
    path, smoothed = smooth_path(times_s, xy, information, 2 * motions_of(family)[1].acceleration, measured)
    place = resting_place(xy, information)
    strayed, speed = np.sqrt(_mean(np.square(path - place).sum(1), weight)), _mean(np.hypot(*velocity.T), weight)
    if strayed < STILL_WITHIN_M[family] and speed < _STILL_BELOW_MPS:
        return np.tile(place, (len(track), 1)), np.zeros_like(velocity), True
    return path, smoothed, False


def with_second_opinion(
    track: Slots, given_score: Float[ndarray, " n"], looked: Bool[ndarray, " n"], times_s: Float[ndarray, " n"]
) -> Slots:
    """Pool the network's odds with those of the user's detector in the frames where that looked for this class.

    `given_score` is zero where it has no box. Its word on a frame counts half, and that on the nearby frames half.
    """
    if not looked.any():
        return track
    total, count = blur(times_s, np.column_stack([given_score, looked]), 2.0).T
    count += 1e-9
    theirs = np.where(looked, given_score, total / count) / 2 + total / count / 2
    log_odds = _OURS * logit(track.score.clip(1e-4, 1 - 1e-4)) + _THEIRS * logit(theirs.clip(0.03, 0.98))
    return replace(track, score=expit(log_odds + 1))


def _yaw(
    track: Slots, said: Opinions, family: int, times_s: ndarray, velocity: Float[ndarray, "n 2"], still: bool
) -> Float[ndarray, " n"]:
    """The axis that the windows agree on, with the front where they see it or where the track goes."""
    exists = expit(said.exists) + 1e-4
    trust = exists / (np.exp(said.log_std)[:, 4] ** 2 + 0.03**2)
    axis = turn(said.axis, 2 * track.yaw_rad) * trust[:, None]
    if still:
        yaw = np.full(len(track), np.arctan2(*axis.sum(0)[::-1]) / 2)
    else:
        yaw = heading(times_s, axis / (30 if family == tax.VEHICLE else 100), velocity)
    travelled = turn(velocity, -yaw)[:, 0] @ exists
    faces = turn(said.front, track.yaw_rad - yaw)[:, 0] @ np.sqrt(trust * exists) / np.sqrt(trust / exists).mean()
    return np.asarray(yaw + np.pi * (faces + travelled < 0))


def agree(track: Slots, said: Opinions, times_s: Float[ndarray, " n"]) -> Slots:
    n, exists, std = len(track), expit(said.exists) + 1e-4, np.exp(said.log_std)
    weight = exists / std[:, 3] ** 2
    classes = softmax(_mean(said.classes, weight))
    category = int(classes.argmax())
    family, size = tax.FAMILY[category], np.exp(_mean(np.log(track.size_m) + said.log_size.clip(-1.5, 1.5), weight))
    path, velocity, still = _path(track, said, family, times_s)
    # The ground is known a little differently in each frame, so the height above it is what is smoothed.
    floor, lift = track.centre_m[:, 2] - track.size_m[:, 2] / 2, exists / std[:, 2] ** 2
    over_floor = blur(times_s, np.column_stack([(said.offset_m[:, 2] + track.size_m[:, 2] / 2) * lift, lift]), 0.3)
    attributes = blur(times_s, said.attributes * exists[:, None], np.inf if still else 1 / 3)
    allowed = (family == tax.ATTRIBUTE_FAMILY) & (_AT_REST | (not still))
    # Of a still object, the frames that see it best speak for all.
    sure = exists / std[:, :2].prod(1) if still else np.ones(n)
    doubts = np.column_stack([said.within_reach, np.hypot(*std[:, :2].T), std[:, 4], np.ones(n)])
    spread = blur(times_s, doubts * sure[:, None], np.inf if still else 1e-3)
    within, centre_std, yaw_std = (spread[:, :3] / spread[:, 3:]).T
    return Slots(
        track.track,
        track.frame,
        np.full(n, category),
        np.where(allowed, attributes, -np.inf).argmax(1),
        np.column_stack([path, floor + over_floor[:, 0] / over_floor[:, 1]]),
        np.tile(size, (n, 1)),
        _yaw(track, said, family, times_s, velocity, still),
        velocity,
        expit(said.exists) * expit(within) * classes[category],
        np.column_stack([centre_std, np.full(n, _mean(std[:, 3], weight) * size.mean()), yaw_std]),
        np.full(n, still),
    )
