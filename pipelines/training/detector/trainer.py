"""Trains the reference detector, a step at a time. On a GPU a step is one CUDA graph."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ....models.reference.augmentation import augment
from ....models.reference.batch import Batch
from ....models.reference.checkpoint import save_detector
from ....models.reference.config import Architecture
from ....models.reference.memory import Memory
from ....models.reference.network import Network
from ....models.reference.objective import WEIGHTS, distillation, losses
from ....storage.errors import BadInput
from ..folder import STATE_FILE, WEIGHTS_FILE, add_to_curves
from ..state import load_state, save_state
from .clips import Clips, Draw
from .muon import Muon

_EAGER_STEPS = 3  # before the capture, in which the optimisers make their state and cuDNN picks its kernels
_WARM_UP, _COOL_DOWN = 0.02, 0.7  # shares of the run
_BACKBONE_RATE, _WEIGHT_DECAY, _LONGEST_GRADIENT = 0.3, 0.05, 10.0
_MUON_SIDES = range(32, 257)  # thinner matrices are heads, and thicker ones take a CPU too long


@dataclass(frozen=True)
class Recipe:
    batch: int = 8  # with novel views, half as many frames that are each shown twice
    learning_rate: float = 2e-3
    novel_views: bool = True
    distillation: bool = True
    seed: int = 0
    compiled: bool = False  # takes a C++ compiler and some minutes, and then saves a small network's CPU a third


def _optimisers(network: Network, device: torch.device) -> list[torch.optim.Optimizer]:
    by_shape, others = defaultdict[tuple, list[Tensor]](list), defaultdict[tuple, list[Tensor]](list)
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            share = _BACKBONE_RATE if name.startswith("encoder.resnet.") else 1.0
            is_hidden = weight.ndim > 1 and min(len(weight), weight[0].numel()) in _MUON_SIDES
            (by_shape[share, weight.shape] if is_hidden else others[share, None]).append(weight)

    def groups(kinds: Mapping[tuple, list[Tensor]]) -> list[dict[str, Any]]:
        return [{"params": own, "share": key[0], "lr": torch.zeros((), device=device)} for key, own in kinds.items()]

    adam = torch.optim.AdamW(
        groups(others), betas=(0.9, 0.98), weight_decay=0.0, fused=True, capturable=device.type == "cuda"
    )
    return [Muon(groups(by_shape), _WEIGHT_DECAY), adam]


def _with_all_banks(trainer: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    """A state of 0.3.0 has the memory banks of one turn only. It goes on with empty ones."""
    for name, empty in trainer.named_buffers(recurse=False):
        if len(state[name]) != len(empty):
            state[name] = empty


class Trainer(nn.Module):
    """Goes on from the state in `folder`, if there is one. Trainers on one GPU run side by side, each on its stream."""

    def __init__(
        self,
        architecture: Architecture,
        recipe: Recipe,
        resnet: Mapping[str, Tensor],
        folder: Path,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.recipe, self.folder, self.device = recipe, folder, device
        torch.manual_seed(recipe.seed)
        self.network = Network(architecture)
        self.network.encoder.resnet.load_state_dict(resnet)
        self.network.to(device)
        self._losses = torch.compile(losses, dynamic=False) if recipe.compiled else losses
        if recipe.compiled:
            self.network.encoder.compile(dynamic=False)
        self.memory = Memory.empty(architecture, recipe.batch * self.clips().turns, device)  # in the order of turns
        nn.Module.register_load_state_dict_pre_hook(self, _with_all_banks)
        for name, field in self.memory._asdict().items():
            self.register_buffer(f"memory_{name}", field)
        self.optimisers = _optimisers(self.network, device)
        self.done = load_state(folder / STATE_FILE, self, self.optimisers) if (folder / STATE_FILE).exists() else 0
        self.names = [
            name for name in WEIGHTS if name != "distillation" or (recipe.distillation and recipe.novel_views)
        ]
        self._totals, self._rate = torch.zeros(len(self.names), device=device), torch.zeros((), device=device)
        self._first_step = self._reported = self.done
        self._inputs: tuple[Batch, Draw] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self.stream = None
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            torch.set_float32_matmul_precision("high")
            self.stream = torch.cuda.Stream(device)
            self.stream.wait_stream(torch.cuda.current_stream(device))
        folder.mkdir(parents=True, exist_ok=True)

    def clips(self) -> Clips:
        """From the run's first step."""
        views = 2 if self.recipe.novel_views else 1
        return Clips(self.recipe.batch // views, views, self.network.architecture.memory, self.recipe.seed)

    def _learn(self, batch: Batch, draw: Draw) -> None:
        batch, banks = augment(batch, draw.mirrored, draw.dice), self.recipe.batch
        memory = Memory(*(field[:banks] for field in self.memory)).cleared(draw.fresh)
        outputs = self.network(batch, memory)
        parts = self._losses(outputs, batch)
        if "distillation" in self.names:
            parts["distillation"] = distillation(outputs, batch, self.network.keypoints)
        weighted = torch.stack([WEIGHTS[name] * parts[name] for name in self.names])
        self.network.zero_grad()
        weighted.sum().backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), _LONGEST_GRADIENT, foreach=True)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                torch.mul(self._rate, group["share"], out=group["lr"])
            optimiser.step()
        self._totals += weighted.detach()
        if self.network.architecture.memory:
            later = memory.after(Memory.of(outputs.stages[-1], batch).swapped(draw.swapped))
            for field, value in zip(self.memory, later, strict=True):
                field.copy_(torch.cat([field[banks:], value]))

    def step(self, batch: Batch, draw: Draw, progress: float) -> None:
        """The batch lies on the host, or was made on this trainer's stream. `progress` runs from 0 to 1."""
        with torch.cuda.stream(self.stream):
            self._rate.fill_(self.recipe.learning_rate * min(progress / _WARM_UP, 1, (1 - progress) / _COOL_DOWN))
            if self._inputs is None:
                like = partial(torch.empty_like, device=self.device, memory_format=torch.contiguous_format)
                self._inputs = Batch(*map(like, batch)), Draw(*map(like, draw))
            for field, value in zip((*self._inputs[0], *self._inputs[1]), (*batch, *draw), strict=True):
                field.copy_(value, non_blocking=True)
            if self.stream and self.done == self._first_step + _EAGER_STEPS:
                self.network.zero_grad()
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=self.stream, capture_error_mode="thread_local"):
                    self._learn(*self._inputs)
            if self._graph:
                self._graph.replay()
            else:
                self._learn(*self._inputs)
        self.done += 1

    def report(self) -> dict[str, float]:
        """Each loss since the last report, which is also added to the curves."""
        with torch.cuda.stream(self.stream):
            means = (self._totals / (self.done - self._reported)).cpu()
            self._totals.zero_()
        if not means.isfinite().all():
            raise BadInput(f"{self.folder}: the loss is not finite at step {self.done}; lower --learning-rate")
        self._reported = self.done
        values = zip(["loss", *self.names], [means.sum().item(), *means.tolist()], strict=True)
        figures = {"step": self.done} | {name: round(value, 4) for name, value in values}
        add_to_curves(self.folder, figures)
        return figures

    def save(self) -> None:
        with torch.cuda.stream(self.stream):
            save_state(self.folder / STATE_FILE, self, self.optimisers, self.done)
            save_detector(self.network, self.folder / WEIGHTS_FILE)
