"""What a set of weights was built for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

STRIDE = 8  # pixels along the side of a cell of the feature map
COARSEST_STRIDE, MAX_SIDE_PX = 32, 4096
STEP_S, STEPS = 0.5, 6  # of forecasts and plans
PAST = 2  # steps from which the ego's speed and acceleration are taken
MOMENTS_S = tuple(STEP_S * step for step in range(-PAST, STEPS + 1) if step)  # the `future_s` to ask a data set for


@dataclass(frozen=True)
class Architecture:
    classes: tuple[str, ...]
    image_size: tuple[int, int]  # width and height, both multiples of COARSEST_STRIDE
    backbone: str = "resnet18"  # timm's name for the ResNet
    width: int = 128
    queries: int = 160
    layers: int = 2
    memory: bool = True
    ground_m: float = 0.0  # the road's height in the ego frame
    range_m: float = 50.0  # up to which the labels were complete

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        """From JSON, which has no tuples."""
        values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
        return cls(**values)
