"""The command line.

A command NAME is `add_NAME(parser)` and `run_NAME(args) -> exit status`, in a module of this package. The module is
imported once its command is chosen, and leaves what is slow to import to `run_NAME`.
"""

import io
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any

from ...storage.errors import BadInput, redacted

EXIT_STATUS = "Exit status: 0 all logs done, 1 some failed or were held back (the rest are published), 2 wrong usage."
INSTALL_DEVKIT = "pip install --no-deps nuscenes-devkit==1.2.0"  # pyproject.toml says why it is no dependency
COMMANDS = (  # name, module and purpose
    ("demo", "demo", "label and score a simulated drive; needs no data or network"),
    ("label", "label", "label the logs of a source"),
    ("backfill", "label", "label, and also redo the logs that other weights or code labelled"),
    ("view", "view", "look at scenes and labels in a browser, and correct them"),
    ("correct", "correct", "list a log's corrections, or import them from Parquet"),
    ("export", "export", "write the labels in nuScenes' or KITTI's format"),
    ("reconstruct", "scenes", "fit published scenes to their images, for new viewpoints"),
    ("render", "scenes", "draw a scene from any viewpoint, or as a video"),
    ("rerig", "export", "render a labelled data set as another camera rig would see it"),
    ("evaluate", "evaluate", "score labels against annotations, or scenes against images"),
    ("calibrate", "calibrate", "refit the score and its threshold to frames that you audit"),
    ("train", "train", "train a model"),
    ("detect", "detect", "predict 3D boxes with a detector from `train detector`"),
    ("prefetch", "models", "download the configured models, for use without a network"),
    ("ui", "ui", "start Dagster's webserver and daemon on loopback"),
    ("status", "status", "show what was labelled, how well, and what failed and why"),
    ("compare", "status", "show how a trial's labels differ from those in use"),
    ("pin", "models", "let nightly runs use the models that are installed and configured now"),
    ("release", "versions", "publish versions that a check held back"),
    ("restore", "versions", "make earlier or retracted versions current again"),
    ("retract", "versions", "withdraw versions; each log goes back to the last one left"),
    ("snapshot", "versions", "name the current versions, so that they stay"),
    ("collect", "removal", "delete old versions that no snapshot holds"),
    ("forget", "removal", "delete all that was derived from a log, and never label it again"),
)


class _Parser(ArgumentParser):
    """A command's parser gets its arguments when it is first used."""

    def __init__(self, *args: Any, command: tuple[str, str] | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._command = command

    def parse_known_args(self, *args: Any, **options: Any) -> Any:
        if self._command:
            (name, module), self._command = self._command, None
            functions = vars(import_module(f".{module}", __name__))
            functions[f"add_{name}"](self)
            self.set_defaults(command=functions[f"run_{name}"])
        return super().parse_known_args(*args, **options)


def build_parser() -> ArgumentParser:
    description = "Tracked 3D boxes and Gaussian scenes from raw drive logs."
    parser = _Parser(prog="splatlabel", description=description, epilog=EXIT_STATUS)
    parser.add_argument("--version", action="version", version=f"splatlabel {version('splatlabel')}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, purpose in COMMANDS:
        choices.add_parser(name, help=purpose, description=purpose, command=(name, module))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser, argv = build_parser(), sys.argv[1:] if argv is None else argv
    if not argv:
        parser.print_help(sys.stderr)
        return 2
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a log's name must not end a run in an ASCII locale
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that actors and scratch files are cleared up
    try:
        return int(args.command(args))
    except (BadInput, OSError) as error:
        print(f"splatlabel: {redacted(error)}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except ModuleNotFoundError as error:
        if error.name != "nuscenes":
            raise
        print(f"splatlabel: this command needs nuScenes' devkit: {INSTALL_DEVKIT}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("splatlabel: interrupted; what was published stays, and a rerun goes on from there", file=sys.stderr)
        return 130
