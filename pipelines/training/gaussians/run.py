"""What `splatlabel train gaussians` does."""

import json
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ....models.devices import best_device
from ....models.feedforward.network import GaussianNetwork, Head
from ....models.feedforward.objective import LOSSES, Lesson, log_depth_errors, losses
from ....models.render import rendering_device
from ....models.rig import RigRange
from ....storage.depth_models import load_backbone, save_gaussian_network
from ....storage.digest import digest
from ....storage.errors import BadInput, reading
from ....storage.hub import pin_model
from ....storage.sources import Source, open_source
from ...labeling.discovery import named_logs
from ...runners.memory import keep_freed_memory
from ...scratch import scratch_folder
from ...settings import Settings, load_settings
from ...stages.ingest import check_geometry, readable
from ..curves import plot_curves
from ..folder import RUN_FILE, STATE_FILE, WEIGHTS_FILE, add_to_curves, print_figures, refuse_other_weights
from ..state import load_state, save_state
from .footage import held_out, read_lesson, write_footage

FORMAT_VERSION = 1
SAVE_EVERY_S = 120.0
_REPORT_EVERY, _FEWEST_REPORTS, _MOST_HELD_OUT = 500, 8, 48
_WARM_UP_STEPS = 30
_CACHED_MEGAPIXELS = 40  # of the images whose backbone features are kept

Image = tuple[Path, int]


def _settle(folder: Path, run: dict[str, Any]) -> None:
    """A folder holds one run."""
    run = json.loads(json.dumps({"format_version": FORMAT_VERSION, "model": "gaussians"} | run))
    if (record := folder / RUN_FILE).exists():
        with reading(record):
            earlier = dict(json.loads(record.read_bytes()))
            if changed := [name for name in run if earlier.get(name) != run[name]]:
                raise ValueError(f"holds a run that differs in its {changed[0].replace('_', ' ')}; name another folder")
    refuse_other_weights(folder)
    (folder / "footage").mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(run, indent=1))


def _prepare(source: Source, log_id: str, settings: Settings, megapixels: float, path: Path) -> None:
    print(f"Preparing {log_id}", flush=True)
    with scratch_folder() as scratch:
        try:
            log = source.pending(log_id).read(scratch)
            check_geometry(log)
            write_footage(readable(log, scratch, settings.ingest.max_lost_share), megapixels, path)
        except BadInput as error:
            raise BadInput(f"{log_id}: {error}") from error


class Trainer:
    """A step depends only on its number, so a run that was cut off ends as an unbroken one does."""

    def __init__(self, network: GaussianNetwork, images: Sequence[Image], device: torch.device) -> None:
        self.network, self.images, self.device = network, images, device
        self.optimiser = torch.optim.AdamW(network.head.parameters(), betas=(0.9, 0.98), fused=True)
        self.lesson = lru_cache(int(_CACHED_MEGAPIXELS / network.megapixels))(self._lesson)

    def _lesson(self, image: Image) -> tuple[Lesson, list[Tensor]]:
        lesson = read_lesson(*image, self.device)
        return lesson, self.network.backbone(lesson.picture.colour)

    def step(self, number: int, rate: float) -> dict[str, float]:
        rng = np.random.default_rng(number)
        image = self.images[int(rng.integers(len(self.images)))]
        parts = losses(self.network, *self.lesson(image), RigRange().draw(rng))
        torch.stack(list(parts.values())).sum().backward()
        nn.utils.clip_grad_norm_(self.network.head.parameters(), 1.0, error_if_nonfinite=True)
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.step()
        self.optimiser.zero_grad()
        return {name: value.item() for name, value in parts.items()}

    @torch.no_grad()
    def depth_error(self, images: Sequence[Image]) -> float:
        """The mean of |predicted - measured| / measured; NaN if nothing was measured."""
        errors = [torch.zeros(0, device=self.device)]
        for lesson, features in map(self.lesson, images):
            errors.append(log_depth_errors(self.network.head(lesson.picture, features), lesson.depths).expm1().abs())
        return torch.cat(errors).mean().item()


def _images(args: Namespace, backbone: dict[str, Any]) -> tuple[list[Image], list[Image]]:
    """Those to train on, and those that are held out."""
    settings = load_settings(args.config, overrides={"sampling": {"sensors": args.sensors}})
    source = open_source(args.source, settings.sampling, settings.source)
    options = {name: vars(args)[name] for name in ("steps", "learning_rate", "megapixels")}
    log_ids, sampling = sorted(named_logs(source, settings, args.log)[0]), settings.sampling.model_dump()
    _settle(args.out, options | {"backbone": backbone, "sampling": sampling, "logs": log_ids})
    parts: tuple[list[Image], list[Image]] = [], []
    for log_id in log_ids:
        if not (path := args.out / "footage" / f"{digest(log_id)[:16]}.safetensors").exists():
            _prepare(source, log_id, settings, args.megapixels, path)
        for number, is_held in enumerate(held_out(path)):
            parts[is_held].append((path, number))
    if not parts[0]:
        raise BadInput(f"{source.address}: has no images to train on")
    return parts[0], [parts[1][i] for i in np.random.default_rng(0).permutation(len(parts[1]))[:_MOST_HELD_OUT]]


def train_gaussians(args: Namespace) -> None:
    device, folder = rendering_device(best_device()), args.out
    backbone = load_backbone(pinned := pin_model(args.backbone), device)
    images, held = _images(args, asdict(pinned))
    torch.manual_seed(0)
    network = GaussianNetwork(backbone, Head(backbone.channels).to(device), args.megapixels)
    trainer, done = Trainer(network, images, device), 0
    if (state := folder / STATE_FILE).exists():
        try:
            done = load_state(state, network.head, [trainer.optimiser])
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise BadInput(f"{state}: is damaged; delete it to start anew") from error
    print(f"Training on {len(images)} images, from step {done}", flush=True)
    keep_freed_memory()
    totals, saved = defaultdict[str, list[float]](list), time.monotonic()
    every = min(_REPORT_EVERY, -(-args.steps // _FEWEST_REPORTS))
    for step in range(done + 1, args.steps + 1):
        rate = args.learning_rate * min(step / _WARM_UP_STEPS, 1, 1.5 * (1 - step / args.steps) + 0.02)
        for name, value in trainer.step(step, rate).items():
            totals[name].append(value)
        if step % every == 0 or step in (1, args.steps):
            figures = {name: float(np.mean(totals.pop(name, np.nan))) for name in LOSSES}
            figures = {"step": step} | figures | {"held-out depth error": trainer.depth_error(held)}
            print_figures(figures)
            add_to_curves(folder, figures)
        if step == args.steps or time.monotonic() - saved > SAVE_EVERY_S:
            save_gaussian_network(folder / WEIGHTS_FILE, network, pinned)
            save_state(state, network.head, [trainer.optimiser], step)
            saved = time.monotonic()
    plot_curves(folder)
    print(f"To use it, set reconstruct.depth_model to {folder / WEIGHTS_FILE}")
