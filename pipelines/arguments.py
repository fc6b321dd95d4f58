"""The arguments that several commands share, and the parser of a command that has a file of its own."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from datetime import date
from importlib import import_module
from typing import Any


class CommandParser(ArgumentParser):
    """Imports `module` only once its command is chosen. That has `add_arguments(parser)` and `run(args) -> status`."""

    def __init__(self, *args: Any, module: str | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.module = module

    def parse_known_args(self, *args: Any, **options: Any) -> Any:
        if self.module:
            module, self.module = import_module(self.module, __package__), None
            module.add_arguments(self)
            self.set_defaults(command=module.run)
        return super().parse_known_args(*args, **options)


def number(kind: Callable[[str], Any], low: float, high: float = float("inf")) -> Callable[[str], Any]:
    def number(text: str) -> Any:  # argparse shows this name for a value that is no number
        if not low <= kind(text) <= high:
            raise ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    return number


def address(text: str) -> str:
    if not text.strip():  # an unset shell variable would otherwise mean the current folder
        raise ArgumentTypeError("is empty")
    return text


def day(text: str) -> date:
    try:
        return date.fromisoformat(text.strip())
    except ValueError:
        raise ArgumentTypeError(f"{text} is not a day like 2025-03-31") from None


def add_logs(parser: ArgumentParser) -> None:
    parser.add_argument("--log", action="append", default=[], metavar="ID", help="only this log; may be repeated")


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="settings in YAML")


def add_denoiser(parser: ArgumentParser) -> None:
    parser.add_argument("--denoiser", choices=("joint", "boxes-only", "off"), help="default: joint")


def add_inputs(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--preset", choices=("default", "fast"), default="default", help="fast looks at fewer frames")
    parser.add_argument("--sensors", choices=("all", "camera"), help="camera leaves the LiDAR out; default: all")
    add_evidence(parser)


def add_evidence(parser: ArgumentParser) -> None:
    parser.add_argument("--cache", metavar="DIR", help="for 2D detections; default: OUT/cache")
    parser.add_argument("--detections", metavar="COCO.json", help="your own 2D boxes, in place of the detector")
    parser.add_argument("--proposals", metavar="RESULTS", help="your own 3D boxes: a nuScenes submission, or Parquet")


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument("out", type=address, metavar="OUT")


def add_dry_run(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would be done, and write nothing")


def add_ray(parser: ArgumentParser) -> None:
    parser.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster; by default a local Ray is started")


def add_compute(parser: ArgumentParser) -> None:
    add_ray(parser)
    parser.add_argument("--runner", choices=("ray", "inline"), help="inline runs in this process, without Ray")
