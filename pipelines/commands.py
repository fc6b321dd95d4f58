"""What each command does. Each imports its own dependencies, and returns its exit status."""

import os
import signal
import sys
import uuid
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..storage.errors import BadInput
from ..storage.store import open_store, stamps_of

if TYPE_CHECKING:
    from .plan import Request
    from .task import Event


def report_run(events: "Iterable[Event]", logs: int, run_id: str, out: str, alerts: bool = True) -> int:
    """Show a run of any kind of task, call the webhook if it fails, and return the exit status."""
    from .console import follow, problem, summary

    with _alerting(run_id, out, alerts) as alert:
        outcomes = follow(events, logs)
        print(summary(outcomes, out))
        if any(outcome.status == "published" for outcome in outcomes):
            print(f"Run: {run_id}")
        if causes := {outcome.log_id: outcome.detail for outcome in outcomes if outcome.is_bad}:
            alert(problem(outcomes), causes)
    return int(bool(causes))


@contextmanager
def _alerting(run_id: str, out: str, alerts: bool) -> Iterator[Callable[[str, dict[str, str]], None]]:
    """Also for a run that cannot start or go on."""
    from .webhook import notify

    def alert(problem: str, causes: dict[str, str]) -> None:
        try:
            if alerts:
                notify(run_id, out, problem, causes)
        except OSError as error:
            print(f"splatlabel: {error}", file=sys.stderr)

    try:
        yield alert
    except Exception as error:
        alert(str(error), {})
        raise


def _label(request: "Request") -> int:
    from .plan import Plan
    from .run import run

    with _alerting(request.run_id, request.out, not request.dry_run):
        plan = Plan(request)
    if plan.coco and plan.coco.ignored_categories:
        print(f"{request.detections}: ignoring the categories {', '.join(plan.coco.ignored_categories)}")
    with closing(run(plan)) as events:
        return report_run(events, len(plan.log_ids), request.run_id, plan.recipe.out, not request.dry_run)


def label(args: Namespace) -> int:
    from .plan import Request, Selection
    from .settings import load_settings

    if args.since and args.until and args.since > args.until:
        raise BadInput(f"--since {args.since} is after --until {args.until}")
    overrides = {"denoiser": {"mode": args.denoiser}, "compute": {"ray_address": args.ray, "runner": args.runner}}
    settings = load_settings(args.config, args.preset, overrides | {"sampling": {"sensors": args.sensors}})
    options = {name: getattr(args, name) for name in ("cache", "detections", "proposals", "dry_run", "mode")}
    selection = Selection(args.prefix, args.since, args.until, args.failed)
    return _label(Request(args.source, args.out, settings, args.log, selection=selection, **options))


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
    if status := _label(Request(source, out, settings, detections=detections, mode="backfill")):
        return status
    print("\nAgainst the simulation's truth:")
    store = open_store(args.to)
    print_evaluation(evaluate(out, open_store(store.url("evaluation")), tracking=False))
    store.write("result.png", result_picture(out, f"sim-{DEMO_SEED}"))
    print(f"Picture: {store.url('result.png')}")
    return 0


def reconstruct(args: Namespace) -> int:
    from ..storage.output import Output
    from .reconstruction import reconstruct
    from .settings import load_settings

    settings = load_settings(args.config, args.preset, {"compute": {"ray_address": args.ray, "runner": args.runner}})
    output, run_id = Output(args.out), str(uuid.uuid4())
    log_ids = [version.log_id for version in output.current(args.log)]
    with closing(reconstruct(args.out, log_ids, settings, run_id, args.source)) as events:
        return report_run(events, len(log_ids), run_id, output.store.address)


def render(args: Namespace) -> int:
    from ..storage.views import read_views

    views, to = read_views(args.views) if args.views else [], open_store(args.to)
    offset_m = args.forward, args.left, args.up
    if views and (any(offset_m) or args.camera):
        raise BadInput("render: --camera, --forward, --left and --up go with --video; a view has its own pose")

    from .rendering import Renderer, render_video, render_views

    renderer = Renderer(args.out, args.log)
    if args.video:
        print(f"Video: {render_video(renderer, args.camera, offset_m, args.fps, args.width, to)}")
        return 0
    print(f"Pictures: {len(list(render_views(renderer, views, args.views, to)))}, in {to.address}")
    if not renderer.scene.document.fitted:
        print("They show the coloured LiDAR scene. `splatlabel reconstruct` fits it to the images.")
    return 0


def _evaluate_scenes(args: Namespace) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it lists the unused tensors of each model
    from .console import print_table
    from .evaluation.scenes import SceneTest, evaluate_scenes
    from .settings import load_settings

    to = open_store(args.to or open_store(args.out).url("evaluation"))
    test = SceneTest(args.truth, args.shift, args.samples, args.lanes, load_settings(args.config).detector.model)
    report = evaluate_scenes(args.out, args.log, test, to)
    for log_id, groups in report["logs"].items():
        print(f"\n{log_id}", end="")
        print_table(
            "", {name: {kind: row[name] for kind, row in groups.items()} for name in groups[next(iter(groups))]}
        )
    print(*report["not_measured"], f"Report and pictures: {to.address}", sep="\n")
    return 0


def evaluate(args: Namespace) -> int:
    if args.scenes:
        return _evaluate_scenes(args)

    from .console import print_evaluation
    from .evaluation.report import evaluate

    to = open_store(args.to or open_store(args.out).url("evaluation"))
    print_evaluation(evaluate(args.out, to, args.truth, args.log, not args.no_tracking))
    print(f"Report and plots: {to.address}")
    return 0


def calibrate(args: Namespace) -> int:
    from ..storage.audit import SHEET
    from ..storage.output import Output
    from .evaluation.calibrate import (
        audit_from_reviews,
        audit_from_sheet,
        audit_from_truth,
        draw_frames,
        save_calibration,
    )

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
    elif args.reviewed:
        audit = audit_from_reviews(output, output.current(args.log))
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
    from ..storage.depth_models import pin_depth_model
    from ..storage.hub import model_folder
    from .settings import load_settings

    settings = load_settings(args.config)
    if depth_model := settings.reconstruct.depth_model:
        print(f"{depth_model}: {pin_depth_model(depth_model).files_digest[:12]}")
    for name in (settings.detector.model, *[settings.detector.open_model] * bool(settings.classes.further)):
        print(f"{name}: {model_folder(name)}")
    return 0


def ui(args: Namespace) -> int:
    from ..storage.sources import open_source
    from .plan import Request, make_recipe
    from .settings import load_settings
    from .ui import dagster_command

    if bool(args.source) != bool(args.out):
        raise BadInput("ui: give both SOURCE and --out, or neither for a simulated drive")
    if not args.source:
        args.source, args.detections, args.out = _demo_drive(args.demo_folder)
    names = "source", "out", "cache", "config", "detections", "proposals"
    addresses = {name: open_store(getattr(args, name)).address for name in names if getattr(args, name)}
    settings = load_settings(args.config, args.preset, {"sampling": {"sensors": args.sensors}})
    open_source(args.source, settings.sampling, settings.source)  # mistakes are better met here than in the daemon
    make_recipe(Request(args.source, args.out, settings, detections=args.detections, dry_run=True))
    for address in filter(None, (args.detections, args.proposals)):
        if not stamps_of(address):
            raise BadInput(f"{address}: no such file")
    options = {name: getattr(args, name) for name in ("preset", "sensors", "ray") if getattr(args, name)}
    command, variables = dagster_command(addresses | options, args.port)
    print(f"Dagster: http://127.0.0.1:{args.port}   (its history is in {variables['DAGSTER_HOME']})", flush=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a script's `&` ignores it, and Dagster then ignores SIGTERM too
    os.execve(command[0], command, os.environ | variables)
