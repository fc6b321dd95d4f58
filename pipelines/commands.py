"""What each command does. Each imports its own dependencies, and returns its exit status."""

import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..storage.errors import BadInput
from ..storage.store import open_store

if TYPE_CHECKING:
    from .plan import Request


def _label(request: "Request") -> int:
    from .console import follow, summary
    from .plan import Plan
    from .run import run

    plan = Plan(request)
    if plan.coco and plan.coco.ignored_categories:
        print(f"{request.detections}: ignoring the categories {', '.join(plan.coco.ignored_categories)}")
    outcomes = follow(run(plan), len(plan.log_ids))
    print(summary(outcomes, plan.recipe.out))
    return int(any(outcome.status == "failed" for outcome in outcomes))


def label(args: Namespace) -> int:
    from .plan import Request
    from .settings import load_settings

    if args.sensors == "camera":
        raise BadInput("--sensors camera: labeling from cameras alone is not supported in this release")
    overrides = {"denoiser": {"mode": args.denoiser}, "compute": {"ray_address": args.ray, "runner": args.runner}}
    settings = load_settings(args.config, args.preset, overrides)
    return _label(
        Request(args.source, args.out, settings, args.log, args.cache, args.detections, args.proposals, args.dry_run)
    )


def _demo_drive(folder: Path) -> tuple[str, str, str]:
    """The addresses of the drive, its 2D boxes and its output."""
    from .demo import DEMO_MARK, save_demo_drive

    store = open_store(folder)
    if store.children() and not store.stamp(DEMO_MARK):
        raise BadInput(f"{folder}: has files that are not a demo's; name another folder")
    store.write(DEMO_MARK, b"A simulated drive in drive/, and its model-labelled output in out/.\n")
    print(f"Simulating a drive into {store.url('drive')}")
    print(
        "Its 2D boxes are simulated too and go in through --detections, so no detector is downloaded or run.",
        flush=True,
    )
    return store.url("drive"), save_demo_drive(store.url("drive")), store.url("out")


def demo(args: Namespace) -> int:
    from .console import print_evaluation
    from .demo import DEMO_SEED, result_picture
    from .evaluation.report import evaluate
    from .plan import Request
    from .settings import load_settings

    source, detections, out = _demo_drive(args.to)
    settings = load_settings(overrides={"denoiser": {"mode": args.denoiser}})
    if status := _label(Request(source, out, settings, detections=detections)):
        return status
    print("\nAgainst the simulation's truth:")
    store = open_store(args.to)
    print_evaluation(evaluate(out, open_store(store.url("evaluation")), tracking=False))
    store.write("result.png", result_picture(out, f"sim-{DEMO_SEED}"))
    print(f"Picture: {store.url('result.png')}")
    return 0


def evaluate(args: Namespace) -> int:
    from .console import print_evaluation
    from .evaluation.report import evaluate

    to = open_store(args.to or open_store(args.out).url("evaluation"))
    print_evaluation(evaluate(args.out, to, args.truth, args.log, not args.no_tracking))
    print(f"Report and plots: {to.address}")
    return 0


def calibrate(args: Namespace) -> int:
    from ..storage.audit import SHEET
    from ..storage.output import Output
    from .evaluation.calibrate import audit_from_sheet, audit_from_truth, draw_frames, save_calibration

    output = Output(args.out)
    if args.draw:
        folder = open_store(args.to)
        draw = draw_frames(output, output.current(args.log), args.draw, args.seed, folder, args.source)
        print(f"Drew {len(draw.frames)} frames with {sum(len(frame.boxes) for frame in draw.frames)} boxes.")
        print(
            f"In {folder.url(SHEET)}, answer yes or no: is a real object of that class centred within 1 m of the box?"
        )
        return 0
    if args.audit:
        audit = audit_from_sheet(open_store(args.audit))
    else:
        audit = audit_from_truth(output, output.current(args.log), args.truth, args.frames, args.seed)
    file = save_calibration(audit, args.precision, args.to)
    threshold = file.calibration.threshold
    accepted = file.calibration(audit.raw_score) >= threshold
    print(f"Calibration {file.calibration.name}, from {file.audited_boxes} boxes in {file.audited_frames} frames.")
    print(f"Threshold {threshold:.3f} accepts {accepted.sum()} of them, {audit.right[accepted].sum()} rightly.")
    print(f"To use it, set filter.calibration to {args.to} and label again.")
    return 0


def train(args: Namespace) -> int:
    from .training.recipe import train_denoiser, train_the_lifter

    return train_denoiser(args) if args.model == "denoiser" else train_the_lifter(args)


def prefetch(args: Namespace) -> int:
    from ..storage.hub import model_folder
    from .settings import load_settings

    name = load_settings(args.config).detector.model
    print(f"{name}: {model_folder(name)}")
    return 0


def ui(args: Namespace) -> int:
    from .plan import Plan, Request
    from .settings import load_settings
    from .ui import dagster_command

    if bool(args.source) != bool(args.out):
        raise BadInput("ui: give both SOURCE and --out, or neither for a simulated drive")
    if not args.source:
        args.source, args.detections, args.out = _demo_drive(args.demo_folder)
    names = "source", "out", "cache", "config", "detections", "proposals"
    addresses = {name: open_store(getattr(args, name)).address for name in names if getattr(args, name)}
    settings = load_settings(args.config, args.preset)
    Plan(Request(args.source, args.out, settings, detections=args.detections, proposals=args.proposals, dry_run=True))
    command, variables = dagster_command(addresses | {"preset": args.preset}, args.port)
    print(f"Dagster: http://127.0.0.1:{args.port}   (its history is in {variables['DAGSTER_HOME']})", flush=True)
    os.execve(command[0], command, os.environ | variables)
