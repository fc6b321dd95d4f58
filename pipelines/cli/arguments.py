"""The arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..settings import Settings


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


def local_path(text: str) -> Path:
    if "://" in text:  # Path would make a folder called `s3:` of it
        raise ArgumentTypeError("must be a path on this machine")
    return Path(address(text))


def day(text: str) -> date:
    try:
        return date.fromisoformat(text.strip())
    except ValueError:
        raise ArgumentTypeError(f"{text} is not a day like 2025-03-31") from None


def add_logs(parser: ArgumentParser) -> None:
    parser.add_argument("--log", action="append", default=[], metavar="ID", help="only this log; may be repeated")


def add_prefix(parser: ArgumentParser) -> None:
    parser.add_argument("--prefix", default="", help="only logs whose id starts with this")


def add_moved_source(parser: ArgumentParser) -> None:
    parser.add_argument("--source", type=address, help="where the source is now, if it has moved")


def add_sensors(parser: ArgumentParser) -> None:
    parser.add_argument("--sensors", choices=("all", "camera"), help="camera leaves the LiDAR out; default: all")


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="settings in YAML")


def add_denoiser(parser: ArgumentParser) -> None:
    purpose = "what the network corrects; default: joint, which is boxes and Gaussians"
    parser.add_argument("--denoiser", choices=("joint", "boxes-only", "off"), help=purpose)


def add_inputs(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--preset", choices=("default", "fast"), default="default", help="fast looks at fewer frames")
    add_sensors(parser)
    add_evidence(parser)


def add_evidence(parser: ArgumentParser, cache: str = "OUT/cache") -> None:
    parser.add_argument("--cache", metavar="DIR", help=f"for 2D detections; default: {cache}")
    parser.add_argument("--detections", metavar="COCO.json", help="your own 2D boxes, in place of the detector")
    parser.add_argument("--proposals", metavar="RESULTS", help="your own 3D boxes: a nuScenes submission, or Parquet")


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument("out", type=address, metavar="OUT", help="what `splatlabel label` wrote: a folder, or s3://...")


def add_dry_run(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would be done, and write nothing")


def add_ray(parser: ArgumentParser) -> None:
    parser.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster; by default a local Ray is started")


def add_compute(parser: ArgumentParser) -> None:
    add_ray(parser)
    parser.add_argument("--runner", choices=("ray", "inline"), help="inline runs in this process, without Ray")


def settings_of(args: Namespace, preset: str = "default") -> "Settings":
    """With those of --config, --denoiser, --sensors, --ray and --runner that the command has."""
    from ..settings import load_settings

    given = vars(args).get
    overrides = {
        "denoiser": {"mode": given("denoiser")},
        "sampling": {"sensors": given("sensors")},
        "compute": {"ray_address": given("ray"), "runner": given("runner")},
    }
    return load_settings(given("config"), preset, overrides)
