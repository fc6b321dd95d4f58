"""The whole model."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .batch import Batch
from .config import Architecture
from .decoder import Keypoints, Layer
from .encoder import Encoder
from .memory import Memory
from .optics import picked
from .planner import Forecaster, Planner
from .seeds import Cells, Instances, Seeder

_OVERLAP = 0.8  # of its width: no two objects of a class have their centres so close


class Outputs(NamedTuple):
    maps: Float[Tensor, "b c rows columns width"]
    cells: Cells
    stages: list[Instances]  # the seeds, and the result of each layer
    velocity: Float[Tensor, "b q 2"]
    travel: Float[Tensor, "b q t 2"]
    plan: Float[Tensor, "b t 2"]


class Found(NamedTuple):
    """The likeliest first. A duplicate, or a box beyond the range that the model learnt, scores zero."""

    boxes: Float[Tensor, "b q 7"]
    category: Int[Tensor, "b q"]
    score: Float[Tensor, "b q"]
    velocity: Float[Tensor, "b q 2"]
    travel: Float[Tensor, "b q t 2"]
    plan: Float[Tensor, "b t 2"]


class Network(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder, self.seeder, self.keypoints = Encoder(architecture), Seeder(architecture), Keypoints()
        self.layers = nn.ModuleList(Layer(architecture) for _ in range(architecture.layers))
        self.forecaster, self.planner = Forecaster(architecture), Planner(architecture)
        self.encoder.to(memory_format=torch.channels_last)

    def forward(self, batch: Batch, memory: Memory) -> Outputs:
        maps = self.encoder(batch)
        cells, seeds = self.seeder(maps, batch)
        stages = [seeds]
        for layer in self.layers:
            stages.append(layer(stages[-1], maps, batch, memory))
        velocity, travel = self.forecaster(stages[-1])
        return Outputs(maps, cells, stages, velocity, travel, self.planner(maps, stages[-1], velocity, batch))

    @torch.no_grad()
    def detect(self, batch: Batch, memory: Memory | None = None) -> tuple[Found, Memory]:
        """Also returns the memory for each log's next frame."""
        memory = memory or Memory.empty(self.architecture, len(batch.images), batch.images.device)
        outputs: Outputs = self(batch, memory)
        last = outputs.stages[-1]
        score, order = last.scores.sort(descending=True, stable=True)
        boxes, category = picked(last.boxes, order), picked(last.logits.argmax(-1), order)
        apart_m = (boxes[:, :, None, :2] - boxes[:, None, :, :2]).norm(dim=-1)
        repeats = (apart_m < _OVERLAP * boxes[..., 4:5]) & (category[:, :, None] == category[:, None])
        score = score * (~repeats.triu(1).any(1) & (boxes[..., :2].norm(dim=-1) <= self.architecture.range_m))
        motion = picked(outputs.velocity, order), picked(outputs.travel, order)
        return Found(boxes, category, score, *motion, outputs.plan), memory.after(Memory.of(last, batch))
