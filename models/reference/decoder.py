"""Corrects each instance from the features at its box's keypoints, from its neighbours and from the memory bank."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional as F

from ..geometry import CORNER_SIGNS
from .batch import Batch
from .config import Architecture
from .memory import Memory
from .optics import bearing, project, sample_at, turned
from .seeds import Instances

_KEYPOINTS = [[0, 0, 0], [0, 0, -0.5], *(CORNER_SIGNS / 2).tolist()]  # in box sizes from its centre
_FALLOFF_PER_M = [0.03, 0.2, 0.6, 1.5]  # of each head's attention, with the distance between two instances
PLACE_TRAITS = 11


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def silent(inputs: int, outputs: int) -> nn.Linear:
    """A layer whose outputs start at zero."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def box_traits(boxes: Float[Tensor, "*n 7"]) -> Float[Tensor, "*n traits"]:
    place, yaw = boxes[..., :2], boxes[..., 6]
    distance, aspect = place.norm(dim=-1, keepdim=True), yaw - bearing(place)
    angles = 2 * torch.stack([yaw, aspect], -1)
    return torch.cat(
        [place / 20, boxes[..., 2:3], (distance + 1).log() - 3, boxes[..., 3:6].log(), angles.cos(), angles.sin()], -1
    )


def error_units(boxes: Float[Tensor, "*n 7"]) -> Float[Tensor, "*n 2"]:
    """About how far a camera misplaces a box, along the line of sight and across it."""
    distance_m = boxes[..., :2].norm(dim=-1)
    return torch.stack([0.04 * distance_m, 0.006 * distance_m], -1) + 0.25


def features_at(
    maps: Float[Tensor, "b c rows columns width"], points: Float[Tensor, "b n 3"], batch: Batch
) -> tuple[Float[Tensor, "b n width"], Bool[Tensor, "b n"]]:
    """The mean over the cameras that show each point, and whether any does."""
    values, shown = sample_at(maps, batch.seen, *project(points, batch.intrinsics, batch.ego_from_camera))
    return values.sum(1) / shown.sum(1).clamp(min=1)[..., None], shown.any(1)


class Keypoints(nn.Module):
    """Samples features at a box's centre, under it, and at its corners."""

    pattern: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("pattern", torch.tensor(_KEYPOINTS), persistent=False)

    def forward(
        self, maps: Tensor, boxes: Float[Tensor, "b q 7"], batch: Batch
    ) -> tuple[Float[Tensor, "b q p width"], Bool[Tensor, "b q p"]]:
        local = self.pattern * boxes[..., None, 3:6]
        points = torch.cat([turned(local[..., :2], boxes[..., 6:]), local[..., 2:]], -1) + boxes[..., None, :3]
        values, shown = features_at(maps, points.flatten(1, 2), batch)
        return values.unflatten(1, points.shape[1:3]), shown.view(points.shape[:3])


class Attention(nn.Module):
    """Attention that prefers what is near, tells where what it read lies, and may read nothing."""

    falloff: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("falloff", torch.tensor(_FALLOFF_PER_M)[:, None, None], persistent=False)
        self.norm, self.query, self.key_value = (
            nn.LayerNorm(width),
            nn.Linear(width, width),
            nn.Linear(width, 2 * width),
        )
        self.out = nn.Linear(width + 3 * len(_FALLOFF_PER_M), width)

    def forward(
        self,
        queries: Float[Tensor, "b q width"],
        places_m: Float[Tensor, "b q 2"],
        others: Float[Tensor, "b m width"],
        other_places_m: Float[Tensor, "b m 2"],
        bias: Float[Tensor, "b q m"],
    ) -> Float[Tensor, "b q width"]:
        heads = len(self.falloff)
        query = self.query(self.norm(queries)).unflatten(-1, (heads, -1)).transpose(1, 2)
        key, value = self.key_value(self.norm(others)).unflatten(-1, (2 * heads, -1)).transpose(1, 2).chunk(2, 1)
        offsets = turned(other_places_m[:, None] - places_m[:, :, None], -bearing(places_m)[..., None])
        prior = bias[:, None] - self.falloff * offsets.norm(dim=-1)[:, None]
        logits = torch.add(prior, query @ key.mT, alpha=query.shape[-1] ** -0.5)
        weights = F.pad(logits, (0, 1), value=-2.0).softmax(-1)[..., :-1]
        where = weights.transpose(1, 2) @ F.pad((offsets / 2).asinh(), (0, 1), value=1.0)
        read: Tensor = self.out(torch.cat([(weights @ value).transpose(1, 2).flatten(2), where.flatten(2)], -1))
        return read


class Layer(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, classes = architecture.width, len(architecture.classes)
        self.keypoints, self.read = Keypoints(), nn.Linear(len(_KEYPOINTS) * width, width)
        self.place = mlp(PLACE_TRAITS, width, width)
        self.among = Attention(width)
        self.feed = nn.Sequential(nn.LayerNorm(width), mlp(width, 3 * width, width))
        self.norm, self.head, self.sizes = nn.LayerNorm(width), silent(width, 7 + classes), [2, 1, 3, 1, classes]
        self.recall = Attention(width) if architecture.memory else None
        self.age = nn.Linear(1, width) if architecture.memory else None

    def forward(self, instances: Instances, maps: Tensor, batch: Batch, memory: Memory) -> Instances:
        x, boxes, logits = instances.features, instances.boxes.detach(), instances.logits.detach()
        places = boxes[..., :2]
        x = x + self.read(self.keypoints(maps, boxes, batch)[0].flatten(2)) + self.place(box_traits(boxes))
        if self.recall and self.age:
            remembered, age_s, valid = memory.seen_from(batch)
            past = memory.features + self.age(age_s[..., None])
            x = x + self.recall(x, places, past, remembered, -1e4 * ~valid[:, None])
        # Likelier instances count for more, so that a duplicate notices the one that it repeats.
        itself = torch.eye(x.shape[1], device=x.device)
        x = x + self.among(x, places, x, places, 1 + F.logsigmoid(logits.amax(-1))[:, None] - 1e4 * itself)
        x = self.norm(x + self.feed(x))
        shift, lift, growth, turn, evidence = self.head(x).split(self.sizes, -1)
        moved = places + turned(shift * error_units(boxes), bearing(places))
        rest = boxes[..., 2:3] + 0.2 * lift, boxes[..., 3:6] * (0.1 * growth).exp(), boxes[..., 6:] + 0.2 * turn
        return Instances(x, torch.cat([moved, *rest], -1), logits + evidence)
