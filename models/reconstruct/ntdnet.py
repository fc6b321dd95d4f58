"""ReconDreamer++'s NTDNet: a change to each Gaussian for views off the driven path.

It takes up what restored views disagree on with the real photos, so that they do not spoil the driven path.
"""

from itertools import pairwise
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from torch import Tensor, nn

from ..geometry import Pose
from .assets import Route, View
from .field import COLUMNS, MEAN, PIXEL_M

SIZES = {"small": (32, 2), "paper": (256, 8)}  # width and depth
_ON_PATH_M, _FULL_FROM_M, _LENGTH_M = 0.1, 1.0, 4.0
_WAVELENGTHS_M, _PERIODS = (80.0, 16.0, 4.0), (2.0, 0.5, 0.125)
_STEP = np.repeat([0.05, 0.2, 0.1, 0.5, 0.05], [3, 3, 4, 1, 3]).astype(np.float32)  # a unit of output, by column


def _mlp(inputs: int, width: int, depth: int) -> nn.Sequential:
    sizes = pairwise([inputs] + [width] * depth)
    return nn.Sequential(*[layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())][:-1])


def _waves(values: Float[Tensor, "n d"], periods: tuple[float, ...]) -> Float[Tensor, "n features"]:
    angles = torch.cat([values * (2 * np.pi / period) for period in periods], 1)
    return torch.cat([angles.sin(), angles.cos()], 1)


class NTDNet(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.of_pose, self.out = _mlp(3, width, depth), nn.Linear(width, PIXEL_M, bias=False)
        self.of_gaussian = _mlp(6 * len(_WAVELENGTHS_M) + 2 * len(_PERIODS) + PIXEL_M - 3, width, depth)
        nn.init.zeros_(self.out.weight)

    @classmethod
    def of(cls, weights: dict[str, ndarray]) -> Self:
        network = cls(weights["out.weight"].shape[1], (len(weights) - 1) // 4)
        network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        return network

    def forward(
        self, rows: Float[Tensor, "n 16"], view: View, route: Route, ego_from_camera: Pose
    ) -> Float[Tensor, "n 16"]:
        """`rows` are in the scene's frame."""
        offset_m = (np.linalg.inv(route.ego_at(view.time_ns)) @ view.scene_from_camera - ego_from_camera)[:3, 3]
        strength = float(np.interp(np.linalg.norm(offset_m[1:]), [_ON_PATH_M, _FULL_FROM_M], [0, 1]))
        if not strength:
            return rows
        given, when = rows.detach(), (view.time_ns - route.times_ns[0]) / max(np.ptp(route.times_ns), 1)
        time = _waves(given.new_tensor([[when]]), _PERIODS).expand(len(rows), -1)
        features = torch.cat([_waves(given[:, MEAN], _WAVELENGTHS_M), time, given[:, MEAN.stop : PIXEL_M].tanh()], 1)
        hidden = self.of_gaussian(features) + self.of_pose(given.new_tensor(offset_m / _LENGTH_M))
        change = self.out(hidden.relu()) * given.new_tensor(strength * _STEP)
        return rows + nn.functional.pad(change, (0, COLUMNS - PIXEL_M))
