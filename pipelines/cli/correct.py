"""`correct`: list, import or undo corrections."""

import getpass
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ...storage.errors import BadInput
from .arguments import add_dry_run, add_logs, add_moved_source, add_out, address, number

if TYPE_CHECKING:
    from ...models.review.edits import Edit
    from ...storage.output import Output
    from ..review import Review


def add_reviewer(parser: ArgumentParser) -> None:
    parser.add_argument("--author", type=address, metavar="NAME", help="of the corrections; default: your login name")
    add_moved_source(parser)


def author_of(args: Namespace) -> str:
    try:
        return str(args.author or getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        raise BadInput("say who you are with --author") from None


def add_correct(parser: ArgumentParser) -> None:
    add_out(parser)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--import", dest="file", type=address, metavar="FILE", help="Parquet with the labels' columns")
    what.add_argument("--undo", type=number(int, 1), metavar="N", help="the correction of this number")
    what.add_argument("--publish", action="store_true", help="bring the labels up to the corrections, after a crash")
    add_logs(parser)
    add_reviewer(parser)
    add_dry_run(parser)


def run_correct(args: Namespace) -> int:
    from ...storage.corrections import corrected_logs
    from ..review import Review
    from ..status import chosen_logs, open_output

    output = open_output(args.out)
    wanted = chosen_logs(output, args.log, output.log_ids()) if args.log else []
    if args.file:
        _import(output, args)
        return 0
    log_ids = wanted or corrected_logs(output)
    if args.undo and len(log_ids) != 1:
        raise BadInput("name one log with --log")
    for log_id in log_ids:
        if not wanted and not ((manifest := output.manifest(log_id)) and manifest.current):
            print(f"{log_id}: is not published; its corrections wait for its next version")
            continue
        review = Review(output, log_id)
        if args.undo and not args.dry_run:
            review.undo(args.undo, author_of(args))
        if (args.undo or args.publish) and not args.dry_run:
            review.publish()
            review.refresh()
        _list(review)
    if not log_ids:
        print(f"{output.store.address}: has no corrections; `splatlabel view` makes them")
    return 0


def _list(review: "Review") -> None:
    behind = "" if review.is_published else "; the labels lack the last ones until --publish"
    print(f"{review.log_id}: {len(review.corrections)} corrections, {len(review.queue())} tracks to review{behind}")
    for line in review.history().values():
        print("  " + "".join(letter if letter.isprintable() else "?" for letter in line))


def _import(output: "Output", args: Namespace) -> None:
    """The whole file is checked before anything is stored."""
    from ...storage.user_files.corrections import CorrectionFile
    from ..replay import Replay
    from ..review import Review

    file = CorrectionFile(args.file)
    if unknown := set(args.log or file.logs) - set(output.log_ids()).intersection(file.logs):
        raise BadInput(f"{args.file}: the log {min(unknown)} must be both in it and in {output.store.address}")

    def edits_of(review: Review) -> "dict[str, Edit]":
        base, gone = review.base, review.state.made_by.keys() - review.tracks.keys()
        return file.edits(base.log, review.labels, base.classes, base.version.naming, gone)

    log_ids = list(dict.fromkeys(args.log or file.logs))
    for log_id in log_ids:  # one at a time, for all logs may not fit the memory
        edits_of(Review(output, log_id))
    for log_id in log_ids:
        edits = edits_of(review := Review(output, log_id))
        tracks = len({name for edit in edits.values() for name in (*edit.before.uuid, *edit.after.uuid)})
        if args.dry_run:
            print(f"{log_id}: would correct {tracks} tracks")
            continue
        review.count_points = Replay(review, args.source).counted
        for author, edit in edits.items():
            review.record(edit, author or author_of(args))
        print(f"{log_id}: corrected {tracks} tracks; its current version is {review.publish()}")
