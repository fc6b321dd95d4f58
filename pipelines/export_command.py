"""The arguments of `splatlabel export`, and those that `rerig` shares with it."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from ..storage.errors import BadInput
from .arguments import add_logs, add_out, address

if TYPE_CHECKING:
    from ..storage.export.base import Format
    from .task import Event


def add_shared(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("--to", required=True, type=address, metavar="DIR", help="a folder or s3://...")
    add_logs(parser)
    parser.add_argument("--snapshot", metavar="NAME", help="its versions, in place of the current ones")
    parser.add_argument("--source", type=address, help="where the source is now, if it has moved")
    parser.add_argument(
        "--val", action="append", default=[], metavar="ID", help="a log to validate on; may be repeated"
    )
    parser.add_argument("--copy", action="store_true", help="copy the sensor files, in place of linking to them")
    parser.add_argument("--own-names", action="store_true", help="keep your names of classes, scenes and cameras")
    parser.add_argument("--pad-cameras", action="store_true", help="black images for missing ones of nuScenes' six")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--format", required=True, type=str.lower, choices=("nuscenes", "nuscenes-results", "kitti"))
    add_shared(parser)
    parser.add_argument(
        "--camera", action="append", default=[], help="for KITTI, by default the front one; may be repeated"
    )


def report(events: "Generator[Event, None, None]", logs: int, form: "Format") -> int:
    from .console import follow

    with closing(events):
        outcomes = follow(events, logs)
    counts = Counter(each.status for each in outcomes)
    totals: Counter[str] = Counter()
    for outcome in outcomes:
        totals.update(outcome.amounts)
    amounts = ", ".join(f"{count:,} {name}" for name, count in totals.items())
    print(
        "Logs: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + f"; {amounts}" * bool(amounts)
    )
    print(*form.notes, f"Output: {form.to.store.address}", sep="\n")
    return int(any(outcome.is_bad for outcome in outcomes))


def run(args: Namespace) -> int:
    if args.camera and args.format != "kitti":
        raise BadInput("export: --camera goes with --format kitti; the other formats have every camera")
    if args.pad_cameras and args.format != "nuscenes":
        raise BadInput("export: --pad-cameras goes with --format nuscenes")

    from ..storage.export.base import Options
    from ..storage.published import Published
    from .export import FORMATS, export

    published = Published(args.out, args.source)
    versions = published.versions(args.log, args.snapshot)
    form = FORMATS[args.format](
        published, args.to, Options(args.copy, args.own_names, args.pad_cameras, tuple(args.camera))
    )
    return report(export(form, versions, not args.log, args.val), len(versions), form)
