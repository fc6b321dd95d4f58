"""Where each object stands at any time, and the corrections to that which the images ask for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from ..geometry import pose_from
from .assets import Route, Track
from .field import COLUMNS, FIRST_OBJECT, MEAN, ROTATION

_STILL_WITHIN_M = 0.1
_OVERHANG_S = 0.3  # an object is shown for this long before its first frame and after its last
# Multiplying by the quaternion e_k is the matrix _PRODUCT[k], for rows of w, x, y, z.
_PRODUCT = np.array(
    [
        [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]],
        [[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1], [0, 0, -1, 0]],
        [[0, 0, 1, 0], [0, 0, 0, -1], [-1, 0, 0, 0], [0, 1, 0, 0]],
        [[0, 0, 0, 1], [0, 0, 1, 0], [0, -1, 0, 0], [-1, 0, 0, 0]],
    ]
)


def is_still(track: Track) -> bool:
    return bool(np.ptp(track.scene_from_box[:, :2, 3], axis=0).max() < _STILL_WITHIN_M)


def settled(track: Track, frames: slice) -> Track:
    """A parked object gets one pose, and stands there in all frames, also where it is too far away to be labelled."""
    if not is_still(track):
        return track
    best = np.argsort(track.scene_from_box[:, 2, 3])[len(track.frame) // 2]
    frame = (
        track.frame if track.category == "pedestrian" or len(track.frame) == 1 else np.arange(frames.start, frames.stop)
    )
    rows = np.full(len(frame), best)
    score = np.interp(frame, track.frame, track.score, 0, 0)
    return Track(track.category, frame, track.scene_from_box[rows], track.size_m[rows], score)


class Motion(nn.Module):
    """Has a correction in each frame for each moving track: a shift, and a turn about its box's own z axis."""

    moves: Tensor

    def __init__(self, route: Route, tracks: Sequence[Track]) -> None:
        super().__init__()
        self.times_ns, self.tracks = route.times_ns, tracks
        self.span_ns = np.reshape([route.times_ns[track.frame[[0, -1]]] for track in tracks], (-1, 2))
        self.register_buffer("moves", torch.tensor([not is_still(track) for track in tracks]).float()[:, None])
        self.corrections = nn.ParameterList(torch.zeros(len(tracks), 4) for _ in route.times_ns)
        self.paths = [
            (
                (route.times_ns[track.frame] - route.times_ns[0]) * 1e-9,
                np.hstack(
                    [track.scene_from_box[:, :3, 3], Rotation.from_matrix(track.scene_from_box[:, :3, :3]).as_quat()]
                ),
            )
            for track in tracks
        ]

    def present(self, time_ns: int) -> Bool[ndarray, " tracks"]:
        return np.asarray(np.abs(time_ns - np.clip(time_ns, *self.span_ns.T)) <= _OVERHANG_S * 1e9)

    def boxes(self, time_ns: int) -> tuple[Float[ndarray, "tracks 3"], Rotation]:
        """The tracks' own poses. Past its ends, a track goes on at its last velocity."""
        time_s = (time_ns - self.times_ns[0]) * 1e-9
        poses = np.tile([0.0, 0, 0, 0, 0, 0, 1], (len(self.tracks), 1))
        for index in np.flatnonzero(self.present(time_ns)):
            times_s, path = self.paths[index]
            after = min(max(int(np.searchsorted(times_s, time_s)), 1), len(times_s) - 1)
            share = (time_s - times_s[after - 1]) / (times_s[after] - times_s[after - 1] + 1e-9) if after else 0.0
            start, end = path[after - 1], path[after].copy()
            end[3:] *= np.sign(start[3:] @ end[3:]) or 1
            poses[index] = start + share * (end - start)
        return poses[:, :3], Rotation.from_quat(poses[:, 3:])

    def _uncorrected(self, time_ns: int) -> Float[Tensor, "tracks 17 16"]:
        (place, rotation), maps = self.boxes(time_ns), np.tile(np.eye(COLUMNS + 1, COLUMNS), (len(self.tracks), 1, 1))
        maps[:, MEAN, MEAN], maps[:, COLUMNS, MEAN] = rotation.as_matrix().transpose(0, 2, 1), place
        maps[:, ROTATION, ROTATION] = np.tensordot(rotation.as_quat(scalar_first=True), _PRODUCT, 1)
        return self.moves.new_tensor(maps)

    def _correction(self, time_ns: int) -> Float[Tensor, "tracks 4"]:
        place = np.interp(time_ns - self.times_ns[0], self.times_ns - self.times_ns[0], np.arange(len(self.times_ns)))
        near = [(index, 1 - abs(place - index)) for index in {int(place), int(np.ceil(place))}]
        # A frame that counts for little here is left to its own photos.
        return self.moves * sum(
            share * (self.corrections[i] if share > 0.25 else self.corrections[i].detach()) for i, share in near
        )

    def forward(self, time_ns: int) -> tuple[Float[Tensor, "parts 17 16"], Bool[Tensor, " parts"]]:
        """Each part's placement, as `Field.placed` takes it, and whether the part is there."""
        still = torch.eye(COLUMNS + 1, COLUMNS, device=self.moves.device).expand(FIRST_OBJECT, -1, -1)
        present = torch.from_numpy(np.append([True] * FIRST_OBJECT, self.present(time_ns))).to(self.moves.device)
        maps = self._uncorrected(time_ns)
        shift, yaw = self._correction(time_ns).split([3, 1], 1)
        cos, sin, half_cos, half_sin = yaw.cos(), yaw.sin(), (yaw / 2).cos(), (yaw / 2).sin()
        x, y, same, qw, qx, qy, qz, rest, offset = maps.split([1, 1, 4, 1, 1, 1, 1, 6, 1], 1)
        cos, sin, c, s = (value[:, None] for value in (cos, sin, half_cos, half_sin))
        turned = [
            cos * x + sin * y,
            cos * y - sin * x,
            same,
            c * qw + s * qz,
            c * qx + s * qy,
            c * qy - s * qx,
            c * qz - s * qw,
        ]
        moved = offset + nn.functional.pad(shift, (0, COLUMNS - 3))[:, None]
        return torch.cat([still, torch.cat([*turned, rest, moved], 1)]), present

    @torch.no_grad()
    def refined(self) -> list[Track]:
        corrections = (torch.stack(list(self.corrections)) * self.moves).cpu().double().numpy()
        tracks = []
        for index, track in enumerate(self.tracks):
            own = corrections[track.frame, index]
            poses = track.scene_from_box @ pose_from(Rotation.from_rotvec(own[:, 3:] * [0, 0, 1]), 0 * own[:, :3])
            poses[:, :3, 3] += own[:, :3]
            tracks.append(replace(track, scene_from_box=poses))
        return tracks
