"""Bundle adjustment that stays close to the log's poses, which give it the metre.

Unknown are a turn and a shift of each station, the same of each camera on the rig, a slight turn of each image, and
the inverse depth of each patch. Turns are rotation vectors, and small.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial.transform import Rotation

from ..drive import Frame
from ..geometry import Pose
from ..table import Table
from ..threads import in_threads
from .shots import Shot

# How wrong a log is expected to be, as turns about and shifts along x, y and z.
_POSE_STD = np.array([0.01, 0.01, 0.01, 0.3, 0.3, 30.0])
_STEP_STD = np.array([0.003, 0.003, 0.003, 0.02, 0.02, 0.02])  # from one station to the next
_STEP_STD_PER_M = np.array([0, 0, 0, 0.005, 0.005, 0.02])
_MOUNT_STD = np.array([0.005, 0.005, 0.005, 0.03, 0.03, 0.03])
_IMAGE_STD_RAD = 0.0004
_SHARED_ERRORS = 8.0  # sightings are worth this much less than their number: neighbours err alike
_ROBUST_SCALES = (3.0, 1.5, 0.7, 0.7)
_SHOTS_AT_ONCE = 256


@dataclass(frozen=True)
class Ties(Table):
    """Sightings of patches, for the adjustment. Rays are in their camera's axes, at unit depth."""

    patch: Int[ndarray, " m"]  # from zero within one table
    own: Int[ndarray, " m"]  # Shot.index
    other: Int[ndarray, " m"]
    own_ray: Float[ndarray, "m 3"]
    other_ray: Float[ndarray, "m 2"]
    whitening: Float[ndarray, "m 2 2"]
    nearness: Float[ndarray, " m"]  # the patch's


def _skew(vector: Float[ndarray, " 3"]) -> Float[ndarray, "3 3"]:
    return np.cross(np.eye(3), vector)


def _moved(poses: Float[ndarray, "n 4 4"], by: Float[ndarray, "n 6"]) -> Float[ndarray, "n 4 4"]:
    moved = poses.copy()
    moved[:, :3, :3] = Rotation.from_rotvec(by[:, :3]).as_matrix() @ poses[:, :3, :3]
    moved[:, :3, 3] += by[:, 3:]
    return moved


def _climb(frames: Sequence[Frame]) -> Float[ndarray, " frames"]:
    """For poses that have no height, the one that follows from driving along the ego's own plane."""
    poses = np.array([frame.world_from_ego for frame in frames])
    if np.ptp(poses[:, 2, 3]) > 1e-3:
        return np.zeros(len(frames))
    up, step = poses[1:, :3, 2] + poses[:-1, :3, 2], np.diff(poses[:, :2, 3], axis=0)
    return np.append(0, np.cumsum(-(up[:, :2] * step).sum(1) / up[:, 2]))


def _normal_equations(ties: Ties, poses: Float[ndarray, "shots 4 4"], scale: float) -> tuple[ndarray, ndarray, ndarray]:
    """For the ties of one shot, with the depths solved for and eliminated: the unknowns, their matrix and gradient."""
    shots, column = np.unique(np.append(ties.other, ties.own[0]), return_inverse=True)
    own, turn = poses[ties.own[0]], poses[ties.other, :3, :3]
    ray, baseline = ties.own_ray @ own[:3, :3].T, own[:3, 3] - poses[ties.other, :3, 3]
    nearness, count = ties.nearness, ties.patch[-1] + 1
    for _ in range(2):
        towards = ray + nearness[:, None] * baseline
        local = np.einsum("mji,mj->mi", turn, towards)
        depth = local[:, 2:].clip(1e-3)
        landed = local[:, :2] / depth
        by_place = turn[:, :, :2].transpose(0, 2, 1) - landed[:, :, None] * turn[:, None, :, 2]
        by_place = ties.whitening @ by_place / depth[:, None]
        error = np.einsum("mij,mj->mi", ties.whitening, landed - ties.other_ray)
        rate, weight = np.einsum("mij,mj->mi", by_place, baseline), 1 / (1 + (error**2).sum(1) / scale**2)
        information = np.bincount(ties.patch, weight * (rate**2).sum(1), count) + 1.0
        step = -(np.bincount(ties.patch, weight * (rate * error).sum(1), count) / information)[ties.patch]
        nearness, error = nearness + step, error + rate * step[:, None]
    ties.nearness[:] = nearness
    rows, shift = np.arange(len(ties)), by_place * nearness[:, None, None]
    jacobian = np.zeros((len(ties), 2, len(shots), 6))
    jacobian[:, :, column[-1]] = np.concatenate([np.cross(ray[:, None], by_place), shift], 2)
    jacobian[rows, :, column[:-1]] = -np.concatenate([np.cross(towards[:, None], by_place), shift], 2)
    jacobian = jacobian.reshape(len(ties), 2, -1) * np.sqrt(weight)[:, None, None]
    coupling = np.einsum("mik,mi->mk", jacobian, rate * np.sqrt(weight / information[ties.patch])[:, None])
    coupling = np.add.reduceat(coupling, np.flatnonzero(np.diff(ties.patch, prepend=-1)))
    flat = jacobian.reshape(2 * len(ties), -1)
    gradient = (error * np.sqrt(weight)[:, None]).ravel() @ flat
    return (6 * shots[:, None] + np.arange(6)).ravel(), flat.T @ flat - coupling.T @ coupling, gradient


class Adjustment:
    """Keeps the poses of a run of frames, and of their shots, at the best that is known."""

    def __init__(self, frames: Sequence[Frame], shots: Sequence[Sequence[Shot]], stations: Sequence[int]) -> None:
        self.shots = [shot for of_frame in shots for shot in of_frame]
        self._start_ns = frames[0].timestamp_ns
        times_s, climb = self._seconds([frame.timestamp_ns for frame in frames]), _climb(frames)
        self._egos = np.array([frame.world_from_ego for frame in frames])
        self._egos[:, 2, 3] += climb
        self._cameras = np.array([shot.image.world_from_sensor for shot in self.shots]).reshape(-1, 4, 4)
        self._cameras[:, 2, 3] += np.interp(self._seconds([s.image.timestamp_ns for s in self.shots]), times_s, climb)
        names = sorted({shot.image.sensor for shot in self.shots})
        # Frames between stations take their share of both stations' corrections.
        at = np.interp(times_s, times_s[stations], np.arange(len(stations)))
        before, rows = at.astype(int), np.tile(np.arange(len(frames)), 2)
        columns = np.append(before, np.ceil(at).astype(int))
        shares = sparse.coo_array((np.append(1 - at + before, at - before), (rows, columns)))
        self._to_egos = sparse.kron(shares, sparse.eye(6), "csr")
        frame_of = np.repeat(np.arange(len(frames)), [len(of_frame) for of_frame in shots])
        levers = np.tile(np.eye(6), (len(frame_of), 1, 1))
        mounts = levers.copy()
        for lever, mount, camera, ego in zip(levers, mounts, self._cameras, self._egos[frame_of], strict=True):
            lever[3:, :3] = -_skew(camera[:3, 3] - ego[:3, 3])
            mount[:3, :3] = mount[3:, 3:] = ego[:3, :3]
        count, cameras = len(self.shots), np.array([names.index(shot.image.sensor) for shot in self.shots], int)
        self._to_shots = sparse.hstack(
            [
                sparse.bsr_array((levers, frame_of, np.arange(count + 1)), (6 * count, 6 * len(frames)))
                @ self._to_egos,
                sparse.bsr_array((mounts, cameras, np.arange(count + 1)), (6 * count, 6 * len(names))),
                sparse.kron(sparse.eye(count), sparse.eye(6, 3)),
            ],
            "csr",
        )
        self._prior = self._priors(self._egos[stations], len(names), count)
        self._unknowns = np.zeros(self._to_shots.shape[1])
        self._place()

    def _seconds(self, times_ns: Sequence[int]) -> Float[ndarray, " n"]:
        return (np.array(times_ns, np.int64) - self._start_ns) * 1e-9

    @staticmethod
    def _priors(stations: Float[ndarray, "n 4 4"], cameras: int, shots: int) -> sparse.csr_array:
        count, steps_m = len(stations), np.linalg.norm(np.diff(stations[:, :3, 3], axis=0), axis=1)
        change = sparse.kron(sparse.eye(count - 1, count, 1) - sparse.eye(count - 1, count), sparse.eye(6))
        change = sparse.diags(1 / (_STEP_STD + _STEP_STD_PER_M * steps_m[:, None]).ravel()) @ change
        poses = change.T @ change + sparse.diags(np.tile(_POSE_STD**-2, count))
        # The cameras together define the ego frame, so their corrections have no common part.
        mounts = np.kron(np.eye(cameras) + 1e4, np.diag(_MOUNT_STD**-2))
        return sparse.block_diag([poses, mounts, sparse.eye(3 * shots) / _IMAGE_STD_RAD**2], "csr")

    def _place(self) -> None:
        self.poses = _moved(self._cameras, (self._to_shots @ self._unknowns).reshape(-1, 6))
        for shot, pose in zip(self.shots, self.poses, strict=True):
            shot.pose = pose
        own = self._unknowns[: self._to_egos.shape[1]]
        self.egos: Sequence[Pose] = list(_moved(self._egos, (self._to_egos @ own).reshape(-1, 6)))

    def solve(self, ties: Sequence[Ties]) -> None:
        """Each table holds the ties of one shot, by patch."""
        size = 6 * len(self.shots)
        for scale in _ROBUST_SCALES if ties else ():
            matrix, gradient = sparse.csr_array((size, size)), np.zeros(size)
            equations = partial(_normal_equations, poses=self.poses, scale=scale)
            for first in range(0, len(ties), _SHOTS_AT_ONCE):
                parts = list(in_threads(equations, ties[first : first + _SHOTS_AT_ONCE]))
                rows = np.concatenate([np.repeat(at, len(at)) for at, _, _ in parts])
                columns = np.concatenate([np.tile(at, len(at)) for at, _, _ in parts])
                values = np.concatenate([block.ravel() for _, block, _ in parts])
                matrix += sparse.csr_array((values, (rows, columns)), (size, size))
                for at, _, pull in parts:
                    gradient[at] += pull
            matrix = self._to_shots.T @ matrix @ self._to_shots / _SHARED_ERRORS + self._prior
            gradient = self._to_shots.T @ gradient / _SHARED_ERRORS + self._prior @ self._unknowns
            self._unknowns -= spsolve(matrix.tocsc(), gradient, permc_spec="MMD_AT_PLUS_A")
            self._place()
