"""`collect` and `forget`."""

import sys
from argparse import ArgumentParser, Namespace

from ...storage.errors import BadInput
from ...storage.store import open_store
from .arguments import add_dry_run, add_out, address, number


def add_collect(parser: ArgumentParser) -> None:
    add_out(parser)
    purpose = "keep versions that were current this recently; default: %(default)s"
    parser.add_argument("--keep-days", type=number(float, 0), default=7, metavar="N", help=purpose)
    add_dry_run(parser)


def run_collect(args: Namespace) -> int:
    from ...storage import removal
    from ..status import open_output
    from ..summaries import size_text

    versions = size = 0
    for log_id, garbage in removal.collect(open_output(args.out), args.keep_days, args.dry_run):
        own = sum(stamp.size for stamp in garbage.files.values())
        versions, size = versions + len(garbage.versions), size + own
        print(f"{log_id}: {', '.join(garbage.versions) or 'work files'} ({size_text(own)})")
    print(f"{'Would remove' if args.dry_run else 'Removed'} {versions} versions, {size_text(size)} in all.")
    return 0


def add_forget(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("--log", action="append", required=True, metavar="ID", help="may be repeated")
    purpose = "a cache to clear besides those that OUT knows of; may be repeated"
    parser.add_argument("--cache", action="append", default=[], type=address, metavar="DIR", help=purpose)
    parser.add_argument("--yes", action="store_true", help="do not ask")


def run_forget(args: Namespace) -> int:
    from ...storage import removal
    from ..status import open_output
    from ..summaries import size_text

    output, caches = open_output(args.out), [open_store(address).address for address in args.cache]
    for log_id in dict.fromkeys(args.log):
        files, cached = removal.own_files(output, log_id), removal.cached_images(output, log_id, caches)
        size = size_text(sum(stamp.size for stamp in files.values()))
        print(f"{log_id}: {len(files)} files ({size}), its place in snapshots, and its 2D boxes in {', '.join(cached)}")
        if not files:
            print("  Nothing here is derived from a log of this id. Forgetting it only keeps it from being labelled.")
    if not args.yes:
        if not sys.stdin.isatty():
            raise BadInput("nothing was removed: confirm with --yes")
        if input("This cannot be undone. Type `forget` to go on: ").strip().lower() != "forget":
            raise BadInput("nothing was removed")
    for log_id in dict.fromkeys(args.log):
        removal.forget(output, log_id, caches)
    print("Forgotten. The source's own files, and copies that you exported, are yours to delete.")
    return 0
