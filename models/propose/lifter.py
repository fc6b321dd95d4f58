"""A small perceptron, trained on simulation, that judges each place in a frustum and finds the object's middle."""

from functools import cache

import torch
from jaxtyping import Bool, Float
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from ..weights import LIFTER_WEIGHTS
from .frustums import CAMERA_FEATURES, FEATURES

_WIDTH = 128
# Outputs. Offsets are along and across the ray, in the candidate's unit; the axis is the cosine and sine of twice
# the yaw from the ray; the size is the logarithm of its ratio to the detected class's.
RIGHT, OFFSET, LOG_STD, AXIS, SIZE = 0, slice(1, 3), slice(3, 5), slice(5, 7), slice(7, 10)


class Lifter(nn.Sequential):
    def __init__(self, features: int) -> None:
        hidden = [layer for inputs in (features, _WIDTH, _WIDTH) for layer in (nn.Linear(inputs, _WIDTH), nn.SiLU())]
        super().__init__(*hidden, nn.Linear(_WIDTH, 10))

    def loss(
        self, features: Float[Tensor, "n features"], right: Bool[Tensor, " n"], target: Float[Tensor, "n 7"]
    ) -> Tensor:
        """`target` holds the offset, axis and size."""
        out = self(features)
        judged = binary_cross_entropy_with_logits(out[:, RIGHT], right.float())
        out, target = out[right], target[right]
        log_std = out[:, LOG_STD].clamp(-3, 3)
        # Student's t with four degrees of freedom, so that a few wild errors do not widen every estimate.
        placed = 2.5 * torch.log1p(((out[:, OFFSET] - target[:, :2]) / log_std.exp()) ** 2 / 4) + log_std
        shaped = (out[:, AXIS] - target[:, 2:4]).square().mean() + 2 * (out[:, SIZE] - target[:, 4:]).abs().mean()
        return judged + 0.3 * placed.mean() + 0.5 * shaped  # type: ignore[no-any-return]


class Lifters(nn.Module):
    """One for frames with LiDAR, and one for those without."""

    def __init__(self) -> None:
        super().__init__()
        self.lidar, self.camera = Lifter(FEATURES), Lifter(CAMERA_FEATURES)


@cache
def shipped_lifters() -> Lifters:
    lifters = Lifters().eval()
    lifters.load_state_dict(load_file(LIFTER_WEIGHTS))
    return lifters
