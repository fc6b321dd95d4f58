"""The commands that look after an output. Each returns its exit status."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ..storage import history, removal
from ..storage.errors import BadInput
from ..storage.ledger import Ledger
from ..storage.output import PIN, Output
from ..storage.records import Manifest, Pin, now
from ..storage.snapshots import create_snapshot, read_snapshot, snapshot_key
from ..storage.store import open_store
from .console import size_text
from .status import chosen_logs, open_output
from .status import status as status_of
from .status_console import print_comparison, print_status

Change = Callable[[Output, Manifest, history.Choice], Manifest | None]


def _show(report: dict[str, Any], as_json: bool, in_words: Callable[[dict[str, Any]], None]) -> int:
    print(json.dumps(report, indent=1)) if as_json else in_words(report)
    return 0


def status(args: Namespace) -> int:
    return _show(status_of(open_output(args.out), args.log), args.json, print_status)


def compare(args: Namespace) -> int:
    from .trial import compare_outputs

    return _show(compare_outputs(open_output(args.out), open_output(args.trial), args.log), args.json, print_comparison)


def pin(args: Namespace) -> int:
    from .recipe import resolve_models
    from .settings import load_settings

    settings = load_settings(args.config, overrides={"denoiser": {"mode": args.denoiser}})
    output, models = Output(args.out), resolve_models(settings, bool(args.detections)).ids
    output.prepare()
    if old := output.pin():
        print(f"Was: {old.models}")
    output.store.write(PIN, Pin(models=models, time=now()).encode())
    print(f"Nightly runs label new and changed logs with {models}. Other logs stay as they are until a backfill.")
    return 0


def _change(args: Namespace, change: Change) -> int:
    from .stages.publish_corrections import Publisher

    output, options = open_output(args.out), vars(args)
    snapshot = read_snapshot(output, args.snapshot).versions if options.get("snapshot") is not None else None
    conditions = [options.get(name) for name in ("version", "run", "model")]
    if not args.log and snapshot is None and not any(conditions):
        raise BadInput("say which versions you mean, with --log, --run or another of the options")
    choice, ledger = history.Choice(conditions[0], conditions[1], conditions[2], snapshot), Ledger(output)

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

    lines = list(filter(None, ledger.each(apply, chosen_logs(output, args.log, output.log_ids()))))
    if not lines:
        raise BadInput(f"{output.store.address}: no version fits; `splatlabel status --log ID` lists a log's versions")
    print(*lines, *["This was a dry run: nothing has changed."] * args.dry_run, sep="\n")
    return 0


def restore(args: Namespace) -> int:
    return _change(args, history.restored)


def retract(args: Namespace) -> int:
    return _change(args, history.retracted)


def release(args: Namespace) -> int:
    return _change(args, history.released)


def snapshot(args: Namespace) -> int:
    output, key = open_output(args.out), snapshot_key(args.name)
    if args.delete:
        read_snapshot(output, args.name)
        output.store.delete([key])
        print(f"Deleted {output.store.url(key)}. `collect` may now remove its versions.")
        return 0
    log_ids = [each for each in chosen_logs(output, args.log, output.log_ids()) if each.startswith(args.prefix)]
    manifests = Ledger(output).each(output.manifest, log_ids)
    versions = {manifest.log_id: manifest.current for manifest in manifests if manifest and manifest.current}
    if not versions or (missing := set(args.log) - set(versions)):
        raise BadInput(f"{output.store.address}: {min(missing) if versions else 'no such log'} is not published here")
    create_snapshot(output, args.name, versions)
    print(f"{output.store.url(key)}: the current versions of {len(versions)} logs")
    return 0


def collect(args: Namespace) -> int:
    versions = size = 0
    for log_id, garbage in removal.collect(open_output(args.out), args.keep_days, args.dry_run):
        own = sum(stamp.size for stamp in garbage.files.values())
        versions, size = versions + len(garbage.versions), size + own
        print(f"{log_id}: {', '.join(garbage.versions) or 'work files'} ({size_text(own)})")
    print(f"{'Would remove' if args.dry_run else 'Removed'} {versions} versions, {size_text(size)} in all.")
    return 0


def forget(args: Namespace) -> int:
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
