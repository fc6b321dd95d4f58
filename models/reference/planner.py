"""Where the objects will go, and where the ego should."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from .batch import Batch
from .config import STEP_S, STEPS, Architecture
from .decoder import PLACE_TRAITS, box_traits, features_at, mlp, silent
from .optics import turned
from .seeds import Instances

_AHEAD_M, _ASIDE_M = (7.0, 10.0, 14.0, 19.0, 25.0, 33.0), (-7.5, -5.0, -2.5, 0.0, 2.5, 5.0, 7.5)
_HEADS = 4
_SPEED_MPS, _CURVATURE_PER_M = 3.0, 0.003  # what an output of one stands for


class Forecaster(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), silent(width, 2 * (STEPS + 1)))

    def forward(self, instances: Instances) -> tuple[Float[Tensor, "b q 2"], Float[Tensor, "b q t 2"]]:
        """Each instance's velocity, and how far it will have moved at each step."""
        own = self.head(instances.features).unflatten(-1, (STEPS + 1, 2))
        velocity, change = turned(own * _SPEED_MPS, instances.boxes[..., 6:].detach()).split([1, STEPS], 2)
        return velocity[:, :, 0], (velocity + 0.3 * change).cumsum(2) * STEP_S


def _coasting_mps(status: Float[Tensor, "b 2"]) -> Float[Tensor, "b t"]:
    """The speed in each step, if the acceleration dies away within a few seconds. Braking ends at rest."""
    middle_s = (torch.arange(STEPS, device=status.device) + 0.5) * STEP_S
    speed, acceleration = status.split(1, 1)
    later = speed + acceleration * 3 * (1 - (-middle_s / 3).exp())
    return torch.where(later * speed >= 0, later, 0.0)


def rollout(speed_mps: Float[Tensor, "b t"], curvature_per_m: Float[Tensor, "b t"]) -> Float[Tensor, "b t 2"]:
    length_m = speed_mps * STEP_S
    bend = curvature_per_m * length_m
    heading = bend.cumsum(1) - bend / 2
    return (length_m[..., None] * torch.stack([heading.cos(), heading.sin()], -1)).cumsum(1)


def blind_plan(status: Float[Tensor, "b 2"]) -> Float[Tensor, "b t 2"]:
    """Straight on: the plan that training starts from, and has to beat."""
    speed = _coasting_mps(status)
    return rollout(speed, torch.zeros_like(speed))


class Planner(nn.Module):
    """Reads the instances, and the road ahead at a lattice of points. It is not told the ego's rate of turn."""

    lattice: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        lattice = [[x, y, architecture.ground_m] for x in _AHEAD_M for y in _ASIDE_M]
        self.register_buffer("lattice", torch.tensor(lattice), persistent=False)
        self.road = mlp(width + 2, width, width + _HEADS)
        self.others = mlp(PLACE_TRAITS + 2, width, width + _HEADS)
        self.status = nn.Sequential(mlp(2, width, width), nn.GELU())
        self.steer, self.pace = silent(width, STEPS + 1), silent(2 * width, STEPS)

    def forward(self, maps: Tensor, instances: Instances, velocity: Tensor, batch: Batch) -> Float[Tensor, "b t 2"]:
        lattice = self.lattice.expand(len(maps), -1, -1)
        road, shown = features_at(maps, lattice, batch)
        others = torch.cat([box_traits(instances.boxes), velocity / _SPEED_MPS], -1).detach()
        tokens = torch.cat([self.road(torch.cat([road, lattice[..., :2] / 10], -1)), self.others(others)], 1)
        trust = torch.cat([shown.float(), instances.scores.detach() ** 2], 1).clamp(min=1e-6).log()
        weights = (tokens[..., :_HEADS] + trust[..., None]).softmax(1)
        scene = (weights[..., None] * tokens[..., _HEADS:].unflatten(-1, (_HEADS, -1))).sum(1).flatten(1)
        steady, changing = self.steer(scene).split([1, STEPS], 1)
        curvature = _CURVATURE_PER_M * (steady + 0.2 * changing.cumsum(1)).clamp(-5, 5).sinh()
        status = self.status(torch.cat([batch.status[:, :1] / 5, batch.status[:, 1:]], 1))
        change = self.pace(torch.cat([status, 0.2 * F.gelu(scene)], 1)).cumsum(1)
        return rollout(_coasting_mps(batch.status) + 0.2 * change, curvature)
