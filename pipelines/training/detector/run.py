"""What `splatlabel train detector` does: reads published labels, trains, and scores the logs that were kept apart."""

import json
import os
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ....models.devices import best_device
from ....models.reference.batch import Batch, frame_of, novel_frame_of
from ....models.reference.config import MOMENTS_S, Architecture
from ....models.reference.encoder import is_resnet
from ....models.reference.network import Found, Network
from ....models.reference.scoring import score
from ....storage.dataset import DriveDataset
from ....storage.errors import BadInput, reading
from ....storage.hub import model_folder, weights_of
from ....storage.viewpoints import Viewpoints
from ...detection import detect_frames
from ..curves import plot_curves
from ..folder import CURVES_FILE, RUN_FILE, STATE_FILE, WEIGHTS_FILE, print_figures
from .clips import Clips, Draw
from .trainer import Recipe, Trainer

VALIDATION_FILE, FORMAT_VERSION = "validation.json", 1
_REPORT_EVERY, _FEWEST_REPORTS, _SAVE_EVERY_S = 50, 10, 120.0
_SURVEYED_FRAMES = 2000


def pretrained_resnet(name: str) -> tuple[str, dict[str, Tensor]]:
    """timm's name for its architecture, and its weights."""
    config = model_folder(name, needs=("config.json", "model.safetensors")) / "config.json"
    with reading(config):
        architecture = json.loads(config.read_bytes()).get("architecture")
    if not is_resnet(architecture):
        raise BadInput(f"{name}: is not one of timm's ResNets, such as timm/resnet18.tv_in1k")
    try:
        weights = {key: value for key, value in weights_of(name).items() if not key.startswith("fc.")}
        timm.create_model(architecture, num_classes=0).load_state_dict(weights)
    except (SafetensorError, RuntimeError) as error:
        raise BadInput(f"{name}: its weights cannot be read, or do not fit a {architecture}") from error
    return architecture, weights


class _Batches(Dataset[tuple[Batch, Draw] | BadInput]):
    def __init__(self, frames: DriveDataset, cameras: int) -> None:
        self.frames, self.cameras = frames, cameras

    def __getitem__(self, key: Any) -> tuple[Batch, Draw] | BadInput:
        """An error is returned, for a loader would wrap its message in a traceback."""
        step, indices, draw = key
        try:
            samples = [self.frames.sample(index, epoch=step) for index in indices]
        except BadInput as error:
            return error
        views = [frame_of(sample, self.cameras) for sample in samples]
        if self.frames.viewpoints:
            views += list(map(novel_frame_of, samples, views))
        return Batch.stack(views), draw


def _keys(clips: Clips, logs: Sequence[range]) -> Iterator[tuple[int, list[int], Draw]]:
    return ((step, *clips.step(logs)) for step in count())


def _survey(labels: DriveDataset, log_ids: Sequence[str]) -> tuple[dict[str, int], float, float]:
    """The number of cameras of each log that has any, the road's height in the ego frame, and the covered range."""
    cameras, bottoms, range_m = {}, [torch.zeros(0)], 0.0
    for log_id in log_ids:
        for index in labels.spans[log_id][:: len(labels) // _SURVEYED_FRAMES + 1]:
            if count := len((sample := labels[index])["cameras"]):
                cameras[log_id], range_m = count, max(range_m, sample["covered_range_m"])
                bottoms.append(sample["boxes"][:, 2] - sample["boxes"][:, 5] / 2)
    if not sum(map(len, bottoms)):
        raise BadInput(f"{labels.out}: has no log to train on: it takes one with a camera and an accepted box")
    return cameras, round(torch.cat(bottoms).median().item(), 2), range_m


def _settle(args: Namespace, backbone: str, labels: DriveDataset) -> dict[str, Any]:
    """What the run is. One that was cut off keeps its logs and its architecture, whatever was published since."""
    names = "steps", "batch", "learning_rate", "image_size", "backbone", "viewpoints", "no_memory", "no_distillation"
    options = json.loads(
        json.dumps({name: vars(args)[name] for name in (*names, "seed", "log", "validate", "snapshot")})
    )
    if (args.out / STATE_FILE).exists():
        with reading(record := args.out / RUN_FILE):
            run: dict[str, Any] = json.loads(record.read_bytes())
            if run.get("format_version") != FORMAT_VERSION:
                raise ValueError("is not a detector's run of this release; name another folder")
            if changed := [name for name in options if run["options"][name] != options[name]]:
                raise ValueError(f"holds a run with another --{changed[0].replace('_', '-')}; name another folder")
            if gone := [log_id for log_id in run["versions"] if log_id not in labels.versions]:
                raise ValueError(f"the run's log {gone[0]} is no longer published; name another folder")
            if newer := sum(labels.versions[log_id] != version for log_id, version in run["versions"].items()):
                print(f"{newer} of the run's logs have a new version, with which it goes on; --snapshot fixes versions")
        return run
    if (args.out / WEIGHTS_FILE).exists():
        raise BadInput(f"{args.out}: holds weights, but no {STATE_FILE} to go on from; name another folder")
    cameras, ground_m, range_m = _survey(labels, [log_id for log_id in labels.spans if log_id not in args.validate])
    architecture = Architecture(
        labels.classes, args.image_size, backbone, memory=not args.no_memory, ground_m=ground_m, range_m=range_m
    )
    run = {"format_version": FORMAT_VERSION, "options": options, "architecture": asdict(architecture)}
    run |= {"cameras": max(cameras.values()), "versions": {log_id: labels.versions[log_id] for log_id in cameras}}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / CURVES_FILE).unlink(missing_ok=True)
    (args.out / RUN_FILE).write_text(json.dumps(run, indent=1))
    return run


def _train(trainer: Trainer, batches: _Batches, steps: int, loaders: int) -> None:
    keys = islice(_keys(trainer.clips(), list(batches.frames.spans.values())), trainer.done, steps)
    loader = DataLoader(batches, None, sampler=keys, num_workers=loaders, pin_memory=bool(trainer.stream))
    every, saved = min(_REPORT_EVERY, -(-steps // _FEWEST_REPORTS)), time.monotonic()
    for loaded in loader:
        if isinstance(loaded, BadInput):
            raise loaded
        batch, draw = loaded
        trainer.step(batch, draw, (trainer.done + 0.5) / steps)
        is_due = time.monotonic() - saved > _SAVE_EVERY_S
        if is_due or trainer.done % every == 0 or trainer.done == steps:
            print_figures(trainer.report())  # which fails before weights that are not finite replace good ones
        if is_due:
            trainer.save()
            saved = time.monotonic()
    trainer.save()


def _validate(network: Network, frames: DriveDataset, cameras: int, folder: Path) -> None:
    architecture, found, labels = network.architecture, [], []
    for span in frames.spans.values():
        for frame, each in detect_frames(network, frames, span, cameras):
            found.append(each)
            labels.append(frame._replace(images=torch.zeros(0), points=torch.zeros(0)))
    stacked = Found(*map(torch.stack, zip(*found, strict=True)))
    figures = score(stacked, Batch.stack(labels), architecture.classes, architecture.image_size[0])
    figures = {name: None if isinstance(v, float) and np.isnan(v) else v for name, v in figures.items()}
    (folder / VALIDATION_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION} | figures, indent=1))
    print("Against the accepted labels of the logs that were kept apart:")
    print_figures({name: value for name, value in (figures | figures["ap"]).items() if isinstance(value, float)})


def train_detector(args: Namespace) -> None:
    novel_views = args.viewpoints != "off"
    if novel_views and args.batch % 2:
        raise BadInput("--batch must be even, for each frame is shown through two rigs")
    opened = partial(DriveDataset, args.labels, snapshot=args.snapshot, source=args.source)
    labels = opened([*args.log, *args.validate] if args.log else (), images=False, points=False)
    if unknown := [log_id for log_id in args.validate if log_id not in labels.spans]:
        raise BadInput(f"{labels.out}: has no log {unknown[0]} to validate on")
    backbone, resnet = pretrained_resnet(args.backbone)
    run = _settle(args, backbone, labels)
    architecture = Architecture.of(run["architecture"])
    opened = partial(opened, image_size=architecture.image_size, classes=architecture.classes, future_s=MOMENTS_S)
    frames = opened(
        list(run["versions"]), viewpoints=Viewpoints(args.viewpoints, seed=args.seed) if novel_views else None
    )
    recipe = Recipe(args.batch, args.learning_rate, novel_views, not args.no_distillation, args.seed)
    device = best_device()
    trainer = Trainer(architecture, recipe, resnet, args.out, device)
    print(f"Training on {len(frames)} frames of {len(frames.spans)} logs, from step {trainer.done}", flush=True)
    loaders = len(os.sched_getaffinity(0)) - 1 if args.loaders is None else args.loaders
    _train(trainer, _Batches(frames, run["cameras"]), args.steps, loaders)
    plot_curves(args.out)
    if args.validate:
        cameras = max(len(labels[labels.spans[log_id][0]]["cameras"]) for log_id in args.validate)
        _validate(trainer.network.eval(), opened(args.validate, points=False), cameras, args.out)
    print(f"To use it: splatlabel detect SOURCE --weights {args.out / WEIGHTS_FILE} --to results.json")
