"""The command line. Nothing heavy is imported before a command is chosen."""

import io
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..storage.errors import BadInput, redacted
from . import commands
from .arguments import (
    CommandParser,
    add_compute,
    add_config,
    add_denoiser,
    add_dry_run,
    add_evidence,
    add_inputs,
    add_logs,
    add_out,
    add_ray,
    address,
    day,
    number,
)

DEMO_FOLDER = Path("splatlabel-demo")
EXIT_STATUS = "Exit status: 0 all logs done, 1 some failed or were held back (the rest are published), 2 wrong usage."


def _backfill(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=address, metavar="SOURCE", help="drive logs: a folder, or s3://...")
    parser.add_argument("--out", type=address, required=True, help="a folder, or s3://...")
    add_logs(parser)
    parser.add_argument("--prefix", default="", help="only logs whose id starts with this")
    parser.add_argument("--since", type=day, metavar="DAY", help="only logs recorded on this day (UTC) or later")
    parser.add_argument("--until", type=day, metavar="DAY", help="only logs recorded on this day or earlier")
    parser.add_argument("--failed", action="store_true", help="only logs whose last try failed")
    add_inputs(parser)
    add_denoiser(parser)
    add_dry_run(parser)
    add_compute(parser)
    parser.set_defaults(mode="backfill")


def _label(parser: ArgumentParser) -> None:
    _backfill(parser)
    purpose = "as the nightly schedule does: only finished uploads that are new or changed, with the pinned model"
    parser.add_argument("--nightly", dest="mode", action="store_const", const="nightly", help=purpose)
    parser.set_defaults(mode="label")


def _status(parser: ArgumentParser) -> None:
    add_out(parser)
    add_logs(parser)
    parser.add_argument("--json", action="store_true", help="for programs")


def _compare(parser: ArgumentParser) -> None:
    _status(parser)
    parser.add_argument("trial", type=address, metavar="TRIAL", help="an output that the new model labelled")


def _pin(parser: ArgumentParser) -> None:
    add_out(parser)
    add_config(parser)
    add_denoiser(parser)
    parser.add_argument("--detections", metavar="COCO.json", help="if the nightly runs are given one")


def _release(parser: ArgumentParser) -> None:
    add_out(parser)
    add_logs(parser)
    parser.add_argument("--run", type=address, metavar="ID", help="what this run made; its first 8 characters do")
    add_dry_run(parser)


def _retract(parser: ArgumentParser) -> None:
    _release(parser)
    parser.add_argument("--model", type=address, help="what this model, detector or denoiser made: see status")
    parser.add_argument("--version", type=address, metavar="ID", help="this version")


def _restore(parser: ArgumentParser) -> None:
    _retract(parser)
    parser.add_argument("--snapshot", metavar="NAME", help="the versions of this snapshot")


def _snapshot(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("name", metavar="NAME")
    add_logs(parser)
    parser.add_argument("--prefix", default="", help="only logs whose id starts with this")
    parser.add_argument("--delete", action="store_true", help="delete the list, and none of its versions")


def _collect(parser: ArgumentParser) -> None:
    add_out(parser)
    purpose = "keep versions that were current this recently; default: %(default)s"
    parser.add_argument("--keep-days", type=number(float, 0), default=7, metavar="N", help=purpose)
    add_dry_run(parser)


def _forget(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("--log", action="append", required=True, metavar="ID", help="may be repeated")
    purpose = "a cache to clear besides those that OUT knows of; may be repeated"
    parser.add_argument("--cache", action="append", default=[], type=address, metavar="DIR", help=purpose)
    parser.add_argument("--yes", action="store_true", help="do not ask")


def _operate(name: str) -> Callable[[Namespace], Any]:
    return lambda args: getattr(import_module(".operator_commands", __package__), name)(args)


def _demo(parser: ArgumentParser) -> None:
    parser.add_argument("--to", type=Path, default=DEMO_FOLDER, metavar="DIR", help="default: %(default)s")
    add_denoiser(parser)


def _reconstruct(parser: ArgumentParser) -> None:
    add_out(parser)
    add_logs(parser)
    add_config(parser)
    parser.add_argument(
        "--preset", choices=("default", "long"), default="default", help="long fits three times as long"
    )
    parser.add_argument("--source", type=address, help="where the source is now, if it has moved")
    add_compute(parser)


def _render(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("--log", metavar="ID", help="may be left out if OUT has one log")
    parser.add_argument("--to", type=address, required=True, metavar="DIR", help="for NAME.png, or CAMERA.mp4")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--views", type=address, metavar="VIEWS.json", help="the pictures to draw")
    what.add_argument("--video", action="store_true", help="drive along the log's path")
    video = parser.add_argument_group("with --video")
    video.add_argument("--camera", help="default: the one that looks ahead")
    for way in ("forward", "left", "up"):
        video.add_argument(
            f"--{way}", type=number(float, -100, 100), default=0.0, metavar="M", help=f"move the camera {way}"
        )
    video.add_argument("--fps", type=number(float, 1, 120), default=12.0, help="default: %(default)g")
    video.add_argument("--width", type=number(int, 32, 3840), default=800, metavar="PX", help="default: %(default)s")


def _evaluate(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("--truth", "--source", metavar="TABLES", help="annotated nuScenes tables; default: the source")
    add_logs(parser)
    parser.add_argument("--to", metavar="DIR", help="for the report and plots; default: OUT/evaluation")
    parser.add_argument("--no-tracking", action="store_true", help="skip the tracking metrics, which are slow")
    scenes = parser.add_argument_group("fitted scenes")
    scenes.add_argument(
        "--scenes", action="store_true", help="score renders against the source's images, and not labels"
    )
    scenes.add_argument("--shift", type=number(float, 0, 20), default=3.0, metavar="M", help="to the side; default: 3")
    scenes.add_argument(
        "--samples",
        type=number(int, 0),
        default=48,
        metavar="N",
        help="views for the metrics that need a network; default: %(default)s",
    )
    scenes.add_argument("--lanes", type=address, metavar="FILE", help="the true lane markings, for NTL-IoU")
    add_config(parser)


def _calibrate(parser: ArgumentParser) -> None:
    add_out(parser)
    step = parser.add_mutually_exclusive_group(required=True)
    step.add_argument("--draw", type=number(int, 1), metavar="N", help="write N random frames to audit")
    step.add_argument("--audit", type=address, metavar="DIR", help="fit to the verdicts in a drawn folder")
    step.add_argument("--truth", type=address, metavar="TABLES", help="fit to annotated nuScenes tables")
    step.add_argument("--reviewed", action="store_true", help="fit to the frames that reviewers have corrected in full")
    parser.add_argument("--to", type=address, required=True, help="the folder to draw into, or the file to write")
    parser.add_argument("--precision", type=number(float, 0, 1), default=0.95, help="to aim at; default: %(default)s")
    parser.add_argument("--frames", type=number(int, 1), metavar="N", help="with --truth, use only N random frames")
    parser.add_argument("--seed", type=number(int, 0), default=0, help="of the random choice of frames")
    parser.add_argument("--source", help="with --draw, where the source is now if it has moved")
    add_logs(parser)


def _ui(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=f"default: a simulated drive in {DEMO_FOLDER}")
    parser.add_argument("--out", help="a folder, or s3://...")
    add_inputs(parser)
    add_ray(parser)
    parser.add_argument("--port", type=number(int, 1, 65535), default=3000, help="on 127.0.0.1; default: %(default)s")
    parser.set_defaults(demo_folder=DEMO_FOLDER)


def _add_training(parser: ArgumentParser, drives: int, steps: int) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the weights")
    parser.add_argument("--drives", type=number(int, 1), default=drives, help="to simulate; default: %(default)s")
    parser.add_argument("--steps", type=number(int, 1), default=steps, help="default: %(default)s")


def _train(parser: ArgumentParser) -> None:
    models = parser.add_subparsers(required=True, metavar="MODEL")
    for name, module, purpose in (
        ("gaussians", ".training.gaussians_command", "the network that predicts Gaussians from images"),
        ("detector", ".training.detector_command", "a reference 3D detector, on published labels"),
    ):
        models.add_parser(name, help=purpose, description=purpose, module=module)
    lifter = models.add_parser("lifter", help="the small network that places 2D boxes in 3D, on simulation")
    _add_training(lifter, drives=240, steps=10000)
    lifter.set_defaults(model="lifter")
    parser = models.add_parser("denoiser", help="on simulation or on your annotated logs; goes on if it was cut off")
    parser.set_defaults(model="denoiser")
    _add_training(parser, drives=460, steps=8000)
    parser.add_argument("--source", type=address, help="annotated logs in the nuScenes layout, in place of simulation")
    purpose = "with --source: take the truth from the logs signed off in this output"
    parser.add_argument("--reviewed", type=address, metavar="OUT", help=purpose)
    add_logs(parser)
    add_config(parser)
    add_evidence(parser)
    parser.add_argument("--examples", type=Path, metavar="DIR", help="to share between runs; default: OUT/examples")
    parser.add_argument("--start", type=Path, metavar="WEIGHTS", help="fine-tune these weights, and keep their size")
    sizes = "tiny", "shipped", "small", "base", "paper"
    parser.add_argument("--preset", choices=sizes, default="shipped", help="the model's size; default: %(default)s")
    parser.add_argument("--image-encoder", metavar="MODEL", help="a vision transformer whose features the model reads")
    parser.add_argument("--mode", choices=("joint", "boxes-only"), default="joint", help="default: %(default)s")
    parser.add_argument("--batch", type=number(int, 1), default=128, help="windows per worker; default: %(default)s")
    parser.add_argument("--learning-rate", type=number(float, 0, 1), default=3e-3, help="default: %(default)s")
    parser.add_argument("--workers", type=number(int, 1), help="train on Ray Train with this many, one for each GPU")
    parser.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster to train on")
    parser.add_argument("--no-positional-encoding", action="store_true", help="an ablation")
    parser.add_argument("--no-curriculum", action="store_true", help="an ablation")


# A command's name, then its module or its arguments and handler, then its purpose.
COMMANDS: tuple[tuple[str, str | tuple[Callable[[ArgumentParser], None], Callable[[Namespace], Any]], str], ...] = (
    ("demo", (_demo, commands.demo), "label and score a simulated drive; needs no data or network"),
    ("label", (_label, commands.label), "label the logs of a source"),
    ("backfill", (_backfill, commands.label), "label, and also redo the logs that other weights or code labelled"),
    ("view", ".view_command", "look at scenes and labels in a browser, and correct them"),
    ("correct", ".correct_command", "list a log's corrections, or import them from Parquet"),
    ("export", ".export_command", "write the labels in nuScenes' or KITTI's format"),
    ("reconstruct", (_reconstruct, commands.reconstruct), "fit published scenes to their images, for new viewpoints"),
    ("render", (_render, commands.render), "draw a scene from any viewpoint, or as a video"),
    ("rerig", ".rerig_command", "render a labelled data set as another camera rig would see it"),
    ("evaluate", (_evaluate, commands.evaluate), "score labels against annotations, or scenes against images"),
    ("calibrate", (_calibrate, commands.calibrate), "refit the score and its threshold to frames that you audit"),
    ("train", (_train, commands.train), "train a model"),
    ("detect", ".detect_command", "predict 3D boxes with a detector from `train detector`"),
    ("prefetch", (add_config, commands.prefetch), "download the configured models, for use without a network"),
    ("ui", (_ui, commands.ui), "start Dagster's webserver and daemon on loopback"),
    ("status", (_status, _operate("status")), "show what was labelled, how well, and what failed and why"),
    ("compare", (_compare, _operate("compare")), "show how a trial's labels differ from those in use"),
    ("pin", (_pin, _operate("pin")), "let nightly runs use the models that are installed and configured now"),
    ("release", (_release, _operate("release")), "publish versions that a check held back"),
    ("restore", (_restore, _operate("restore")), "make earlier or retracted versions current again"),
    ("retract", (_retract, _operate("retract")), "withdraw versions; each log goes back to the last one left"),
    ("snapshot", (_snapshot, _operate("snapshot")), "name the current versions, so that they stay"),
    ("collect", (_collect, _operate("collect")), "delete old versions that no snapshot holds"),
    ("forget", (_forget, _operate("forget")), "delete all that was derived from a log, and never label it again"),
)


def build_parser() -> ArgumentParser:
    description = "Tracked 3D boxes and Gaussian scenes from raw drive logs."
    parser = CommandParser(prog="splatlabel", description=description, epilog=EXIT_STATUS)
    parser.add_argument("--version", action="version", version=f"splatlabel {version('splatlabel')}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, definition, purpose in COMMANDS:
        if isinstance(definition, str):
            choices.add_parser(name, help=purpose, description=purpose, module=definition)
        else:
            choice = choices.add_parser(name, help=purpose, description=purpose)
            definition[0](choice)
            choice.set_defaults(command=definition[1])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a log's name must not end a run in an ASCII locale
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that actors and scratch files are cleared up
    try:
        return int(args.command(args))
    except (BadInput, OSError) as error:
        print(f"splatlabel: {redacted(error)}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt:
        print("splatlabel: interrupted; what was published stays, and a rerun goes on from there", file=sys.stderr)
        return 130
