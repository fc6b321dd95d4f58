"""`label` and `backfill`."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from typing import TYPE_CHECKING

from ...storage.errors import BadInput
from .arguments import (
    add_compute,
    add_denoiser,
    add_dry_run,
    add_inputs,
    add_logs,
    add_prefix,
    address,
    day,
    settings_of,
)

if TYPE_CHECKING:
    from ..plan import Request


def add_backfill(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=address, metavar="SOURCE", help="drive logs: a folder, or s3://...")
    parser.add_argument("--out", type=address, required=True, help="a folder, or s3://...")
    add_logs(parser)
    add_prefix(parser)
    parser.add_argument("--since", type=day, metavar="DAY", help="only logs recorded on this day (UTC) or later")
    parser.add_argument("--until", type=day, metavar="DAY", help="only logs recorded on this day or earlier")
    parser.add_argument("--failed", action="store_true", help="only logs whose last try failed")
    add_inputs(parser)
    add_denoiser(parser)
    add_dry_run(parser)
    add_compute(parser)
    parser.set_defaults(mode="backfill")


def add_label(parser: ArgumentParser) -> None:
    add_backfill(parser)
    purpose = "as the nightly schedule does: only finished uploads that are new or changed, with the pinned model"
    parser.add_argument("--nightly", dest="mode", action="store_const", const="nightly", help=purpose)
    parser.set_defaults(mode="label")


def run_label(args: Namespace) -> int:
    from ..plan import Request, Selection

    if args.since and args.until and args.since > args.until:
        raise BadInput(f"--since {args.since} is after --until {args.until}")
    settings = settings_of(args, args.preset)
    options = {name: getattr(args, name) for name in ("cache", "detections", "proposals", "dry_run", "mode")}
    selection = Selection(args.prefix, args.since, args.until, args.failed)
    return label_and_report(Request(args.source, args.out, settings, args.log, selection=selection, **options))


run_backfill = run_label  # they differ in `mode`


def label_and_report(request: "Request") -> int:
    from ..plan import Plan
    from ..run import run
    from .outcomes import alerting, report_run

    with alerting(request.run_id, request.out, not request.dry_run):
        plan = Plan(request)
    if plan.coco and plan.coco.ignored_categories:
        print(f"{request.detections}: ignoring the categories {', '.join(plan.coco.ignored_categories)}")
    with closing(run(plan)) as events:
        return report_run(events, len(plan.log_ids), request.run_id, plan.recipe.out, not request.dry_run)
