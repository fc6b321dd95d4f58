"""`release`, `retract`, `restore` and `snapshot`: which versions are in use."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...storage.errors import BadInput
from .arguments import add_dry_run, add_logs, add_out, add_prefix, address

if TYPE_CHECKING:
    from ...storage.history import Choice
    from ...storage.output import Output
    from ...storage.records import Manifest


def add_release(parser: ArgumentParser) -> None:
    add_out(parser)
    add_logs(parser)
    parser.add_argument("--run", type=address, metavar="ID", help="what this run made; its first 8 characters do")
    add_dry_run(parser)


def run_release(args: Namespace) -> int:
    from ...storage.history import released

    return _change(args, released)


def add_retract(parser: ArgumentParser) -> None:
    add_release(parser)
    parser.add_argument("--model", type=address, help="what this model, detector or denoiser made: see status")
    parser.add_argument("--version", type=address, metavar="ID", help="this version")


def run_retract(args: Namespace) -> int:
    from ...storage.history import retracted

    return _change(args, retracted)


def add_restore(parser: ArgumentParser) -> None:
    add_retract(parser)
    parser.add_argument("--snapshot", metavar="NAME", help="the versions of this snapshot")


def run_restore(args: Namespace) -> int:
    from ...storage.history import restored

    return _change(args, restored)


def _change(args: Namespace, change: "Callable[[Output, Manifest, Choice], Manifest | None]") -> int:
    from ...storage.history import Choice
    from ...storage.ledger import Ledger
    from ...storage.snapshots import read_snapshot
    from ..stages.publish_corrections import Publisher
    from ..status import chosen_logs, open_output

    output, options = open_output(args.out), vars(args)
    snapshot = read_snapshot(output, args.snapshot).versions if options.get("snapshot") is not None else None
    version, run, model = (options.get(name) for name in ("version", "run", "model"))
    if not args.log and snapshot is None and not (version or run or model):
        raise BadInput("say which versions you mean, with --log, --run or another of the options")
    choice, ledger = Choice(version, run, model, snapshot), Ledger(output)

    def apply(log_id: str) -> str:
        before = output.manifest(log_id)
        if not before or not (after := change(output, before, choice)):
            return ""
        if not args.dry_run:
            publisher = Publisher(output, log_id)
            after = publisher.update(lambda manifest: change(output, manifest or before, choice) or manifest or before)
            ledger.record(log_id)
        gone = "".join(
            f"retracted {version_id}; " for version_id in after.retracted if version_id not in before.retracted
        )
        moved = "stays" if after.current == before.current else f"was {before.current or 'none'}, and is now"
        return f"{log_id}: {gone}its current version {moved} {after.current or 'none'}"

    lines = list(filter(None, output.each(apply, chosen_logs(output, args.log, output.log_ids()))))
    if not lines:
        raise BadInput(f"{output.store.address}: no version fits; `splatlabel status --log ID` lists a log's versions")
    print(*lines, sep="\n")
    if args.dry_run:
        print("This was a dry run: nothing has changed.")
    return 0


def add_snapshot(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("name", metavar="NAME")
    add_logs(parser)
    add_prefix(parser)
    parser.add_argument("--delete", action="store_true", help="delete the list, and none of its versions")


def run_snapshot(args: Namespace) -> int:
    from ...storage.snapshots import create_snapshot, read_snapshot, snapshot_key
    from ..status import chosen_logs, open_output

    output, key = open_output(args.out), snapshot_key(args.name)
    if args.delete:
        read_snapshot(output, args.name)
        output.store.delete([key])
        print(f"Deleted {output.store.url(key)}. `collect` may now remove its versions.")
        return 0
    log_ids = [each for each in chosen_logs(output, args.log, output.log_ids()) if each.startswith(args.prefix)]
    manifests = output.each(output.manifest, log_ids)
    versions = {manifest.log_id: manifest.current for manifest in manifests if manifest and manifest.current}
    if not versions or (missing := set(args.log) - set(versions)):
        raise BadInput(f"{output.store.address}: {min(missing) if versions else 'no such log'} is not published here")
    create_snapshot(output, args.name, versions)
    print(f"{output.store.url(key)}: the current versions of {len(versions)} logs")
    return 0
