"""`demo`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...storage.errors import BadInput
from ...storage.store import open_store
from .arguments import add_denoiser, local_path, settings_of
from .label import label_and_report

DEMO_FOLDER = Path("splatlabel-demo")


def add_demo(parser: ArgumentParser) -> None:
    parser.add_argument("--to", type=local_path, default=DEMO_FOLDER, metavar="DIR", help="default: %(default)s")
    add_denoiser(parser)


def run_demo(args: Namespace) -> int:
    from ..demo import DEMO_SEED, result_picture
    from ..evaluation.report import evaluate
    from ..plan import Request
    from .console import print_evaluation

    source, detections, out = demo_drive(args.to)
    print("Labeling it. The first run after an install also compiles, which takes up to a minute.", flush=True)
    if status := label_and_report(Request(source, out, settings_of(args), detections=detections, mode="backfill")):
        return status
    print("\nAgainst the simulation's truth:")
    store = open_store(args.to)
    print_evaluation(evaluate(out, open_store(store.url("evaluation")), tracking=False))
    store.write("result.png", result_picture(out, f"sim-{DEMO_SEED}"))
    print(f"Picture: {store.url('result.png')}")
    print(f"To see it in 3D and correct it: splatlabel view {shlex.quote(str(args.to / 'out'))}   (or ./run view)")
    return 0


def demo_drive(folder: Path) -> tuple[str, str, str]:
    """The addresses of the drive, its 2D boxes and its output."""
    from ..demo import DEMO_MARK, save_demo_drive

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
