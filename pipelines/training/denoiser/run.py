"""What `splatlabel train denoiser` does."""

import json
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

import torch
from rich.progress import track

from ....models.denoiser.checkpoint import load_network
from ....models.denoiser.config import PRESETS, Architecture
from ....models.denoiser.evidence import ROW_FEATURES
from ....models.devices import best_device
from ....models.weights import weights_path
from ....storage.errors import BadInput, reading
from ....storage.output import Output
from ...plan import Plan, Request
from ...settings import load_settings
from ..curves import plot_curves
from ..folder import CURVES_FILE, PLOT_FILE, RUN_FILE, WEIGHTS_FILE, print_figures, refuse_other_weights
from .examples import Examples
from .lessons import image_encoder, simulate_examples, source_examples
from .loop import Schedule, Worker, train

_DRAFTER_SHARE = 0.12  # of the drives and of the steps


def _architecture(args: Namespace) -> Architecture:
    if args.start:
        with reading(args.start):
            return load_network(args.start, torch.device("cpu")).architecture
    preset = PRESETS[args.preset]
    encoder = image_encoder(name := args.image_encoder or preset.image_encoder)
    ablated = {"joint": args.mode == "joint", "positional_encoding": not args.no_positional_encoding}
    return replace(preset, image_encoder=name, image_channels=encoder.channels if encoder else 0, **ablated)


def _fit(args: Namespace, files: list[Path], architecture: Architecture, schedule: Schedule, folder: Path) -> Path:
    if not (files := [path for path in files if path.exists()]):
        raise BadInput(f"{args.source or 'the simulation'}: gave no annotated log to train on")
    # A run that is cut off may go on, but only as the same run.
    folder.mkdir(parents=True, exist_ok=True)
    run, record = asdict(architecture) | asdict(schedule) | {"features": ROW_FEATURES}, folder / RUN_FILE
    with reading(record):
        begun = dict(json.loads(record.read_text())) if record.exists() else run
    if begun.get("features") != ROW_FEATURES:
        raise BadInput(
            f"{folder}: holds a run of an earlier release; name another folder, and give its weights to --start"
        )
    if changed := [key for key, value in begun.items() if run[key] != value]:
        raise BadInput(f"{folder}: holds a run with another {changed[0]}; name another folder")
    record.write_text(json.dumps(run, indent=1))
    if args.workers or args.ray:
        from .distributed import train_on_ray  # one machine can train without Ray

        print(f"Training on Ray; the losses go to {folder / CURVES_FILE}", flush=True)
        train_on_ray(files, architecture, schedule, folder, args.start, args.workers or 1, args.ray)
    else:
        examples = Examples.concatenate([Examples.load(path) for path in files])
        train(examples, architecture, schedule, folder, Worker(best_device(), report=print_figures), args.start)
    plot_curves(folder)
    return folder / WEIGHTS_FILE


def _simulated(args: Namespace, architecture: Architecture, schedule: Schedule, examples: Path) -> list[Path]:
    """A short first run gives the drafter, whose half-finished slots the remaining drives' examples include."""
    seeds, encoder = range(args.seed, args.seed + args.drives), architecture.image_encoder
    first, drafter = seeds[: max(round(len(seeds) * _DRAFTER_SHARE), 1)], examples / "drafter" / WEIGHTS_FILE
    files = list(track(simulate_examples(examples, first, None, encoder), "Simulating", len(first)))
    if args.start and architecture.joint:
        drafter = args.start
    elif not drafter.with_name(PLOT_FILE).exists():  # the last file that a run writes
        short = replace(schedule, steps=max(round(schedule.steps * _DRAFTER_SHARE), 1), curriculum=True)
        # It runs on the CPU for every drive, so it is small.
        size = min(architecture, Architecture(), key=lambda each: each.width)
        small = replace(architecture, width=size.width, depth=size.depth, heads=size.heads)
        _fit(args, files, replace(small, joint=True, positional_encoding=True), short, drafter.parent)
    rest = seeds[len(first) :]
    return files + list(track(simulate_examples(examples, rest, drafter, encoder), "Simulating", len(rest)))


def _annotated(args: Namespace, architecture: Architecture, examples: Path) -> list[Path]:
    inputs = {name: vars(args)[name] for name in ("cache", "detections", "proposals")}
    request = Request(args.source, str(examples / "work"), load_settings(args.config), args.log, **inputs)
    plan, files, reviewed = Plan(request), [], Output(args.reviewed) if args.reviewed else None
    results = source_examples(examples, plan, weights_path("joint"), architecture.image_encoder, reviewed)
    for result in track(results, "Reading logs", len(plan.log_ids)):
        if isinstance(result, Path):
            files.append(result)
        else:
            print(f"{result.log_id}: {result.status}: {result.detail}")
    return files


def train_denoiser(args: Namespace) -> None:
    if args.reviewed and not args.source:
        raise BadInput("--reviewed needs --source: the logs that were labelled into that output")
    refuse_other_weights(args.out)
    args.out, args.start = args.out.resolve(), args.start and args.start.resolve()
    architecture = replace(_architecture(args), simulated=not args.source)
    examples = (args.examples or args.out / "examples").resolve()
    examples /= "".join(filter(str.isalnum, architecture.image_encoder or "plain")) + f"-{ROW_FEATURES}"
    autoencoder_steps = min(Schedule.autoencoder_steps, 3 * args.steps)
    schedule = Schedule(args.steps, autoencoder_steps, args.batch, args.learning_rate, not args.no_curriculum)
    if args.source:
        files = _annotated(args, architecture, examples)
    else:
        files = _simulated(args, architecture, schedule, examples)
    weights = _fit(args, files, architecture, schedule, args.out)
    print(f"To label with it, set denoiser.weights to {weights}")
