"""The two training stages: the autoencoders, and then the denoiser in their frozen latent spaces."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from ....models.denoiser.augmentation import augment
from ....models.denoiser.checkpoint import load_network, save_network
from ....models.denoiser.config import Architecture
from ....models.denoiser.flow import add_noise, pure_without_lidar, training_levels
from ....models.denoiser.network import Latents, Network
from ....models.denoiser.objective import losses
from ....models.denoiser.windows import cut_windows
from ..folder import STATE_FILE, WEIGHTS_FILE, add_to_curves
from ..state import load_state, save_state
from .examples import Examples
from .feed import feed

_LOG_EVERY, _SAVE_EVERY_S = 50, 120.0
_AUTOENCODER_TRACKS = 30_000


@dataclass(frozen=True)
class Schedule:
    steps: int
    autoencoder_steps: int = 2500
    batch: int = 128  # windows, for each worker
    learning_rate: float = 3e-3
    curriculum: bool = True


@dataclass(frozen=True)
class Worker:
    """One process of a training run."""

    device: torch.device
    rank: int = 0
    wrap: Callable[[nn.Module], nn.Module] = lambda network: network
    report: Callable[[dict[str, float]], None] = lambda figures: None


def _voxels(examples: Examples, bodies: ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(examples.shapes[bodies]).to(device) / 255


def _fit_autoencoders(network: Network, examples: Examples, steps: int, device: torch.device) -> None:
    rng = np.random.default_rng(0)
    windows = cut_windows(examples.evidence, 0, rng.permutation(len(examples.evidence.rasters))[:_AUTOENCODER_TRACKS])
    parameters = [*network.box_autoencoder.parameters(), *network.shape_autoencoder.parameters()]
    optimiser = torch.optim.AdamW(parameters, weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps + 10, pct_start=0.1)
    for _ in range(steps):
        chosen = windows[rng.integers(len(windows), size=48)]
        target = examples.targets_of(chosen)[0].to(device)
        box, category = target.box.clone(), target.category
        # A quarter get any heading and any class, so that rare ones are coded as well as common ones.
        box[::4, :, 6] += 2 * np.pi * torch.rand(len(box[::4]), 1, device=device)
        category[::4] = torch.randint_like(category[::4, :1], 6)
        loss = network.box_autoencoder.loss(box, category, torch.from_numpy(chosen >= 0).to(device))
        loss = loss + network.shape_autoencoder.loss(
            _voxels(examples, rng.integers(len(examples.shapes), size=24), device)
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    optimiser.zero_grad()


def _optimisers(network: Network) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices, which learns in about half the steps, and AdamW for the rest."""
    named = [(name, value) for name, value in network.named_parameters() if value.requires_grad]
    hidden = {name for name, value in named if name.endswith("weight") and value.ndim == 2 and min(value.shape) >= 32}
    return [
        torch.optim.Muon(
            [value for name, value in named if name in hidden], weight_decay=0.08, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(
            [value for name, value in named if name not in hidden], betas=(0.9, 0.98), weight_decay=0.0, fused=True
        ),
    ]


def train(
    examples: Examples,
    architecture: Architecture,
    schedule: Schedule,
    folder: Path,
    worker: Worker,
    start: Path | None = None,
) -> None:
    """Write `weights.safetensors` and `curves.jsonl` to the folder. A run that was cut off there goes on.

    From the weights in `start`, only the denoiser is trained.
    """
    torch.manual_seed(0)
    device, state_path, first_step = worker.device, folder / STATE_FILE, 0
    network = Network(architecture).to(device)
    if start:
        network.load_state_dict(load_network(start, device).state_dict())
    elif not state_path.exists():
        _fit_autoencoders(network, examples, schedule.autoencoder_steps, device)
    for autoencoder in (network.box_autoencoder, network.shape_autoencoder):
        autoencoder.requires_grad_(False)
    optimisers = _optimisers(network)
    if state_path.exists():
        first_step = load_state(state_path, network, optimisers)
    model = worker.wrap(network)
    chunks = np.array_split(np.arange(len(examples.shapes)), len(examples.shapes) // 512 + 1)
    shapes = torch.cat([network.shape_autoencoder.encode(_voxels(examples, chunk, device)) for chunk in chunks])
    torch.manual_seed(first_step * 1000 + worker.rank)
    batches = feed(examples, schedule.batch, [first_step, worker.rank], device)
    folder.mkdir(parents=True, exist_ok=True)
    totals, started, saved = defaultdict[str, list[Tensor]](list), time.monotonic(), time.monotonic()
    for step in range(first_step, schedule.steps):
        (batch, target, bodies), progress = next(batches), step / schedule.steps
        batch, target = augment(batch, target)
        # A slot without an object borrows another's latents, so that they do not give it away.
        box = torch.where(target.exists[..., None], target.box, target.box.roll(1, 0))
        borrowed = torch.where(bodies >= 0, bodies, bodies.roll(1))
        clean = Latents(network.box_autoencoder.encode(box, target.category, batch.valid), shapes[borrowed])
        sigma = pure_without_lidar(batch, training_levels(len(bodies), progress, schedule.curriculum).to(device))
        parts = losses(batch, target, clean, model(batch, add_noise(clean, sigma), sigma), architecture.joint)
        torch.stack(list(parts.values())).sum().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 2.0, foreach=True)
        rate = schedule.learning_rate * min((step + 1) / 60, 1, 1.4 * (1 - progress) + 0.01)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        for name, value in parts.items():
            totals[name].append(value.detach())
        if (step + 1) % _LOG_EVERY == 0 or step + 1 == schedule.steps:
            means = {name: round(torch.stack(values).mean().item(), 4) for name, values in totals.items()}
            figures = {"step": step + 1, "seconds": round(time.monotonic() - started)} | means
            totals.clear()
            worker.report(figures)
            if worker.rank == 0:
                add_to_curves(folder, figures)
        if worker.rank == 0 and (time.monotonic() - saved > _SAVE_EVERY_S or step + 1 == schedule.steps):
            save_state(state_path, network, optimisers, step + 1)
            save_network(network, folder / WEIGHTS_FILE)
            saved = time.monotonic()
