"""Which logs a source holds, and whose upload is over."""

import time
from collections.abc import Collection, Sequence

from ...storage.errors import BadInput, no_such_log
from ...storage.output import Output
from ...storage.sources import Entry, Source, open_source
from ..settings import DiscoverySettings, Settings

MAX_NEW_AT_ONCE = 5000  # partitions that Dagster's SQLite database takes in one call


def published_id(settings: Settings, log_id: str) -> str:
    return f"{settings.source_name}/{log_id}" if settings.source_name else log_id


def named_logs(
    source: Source, settings: Settings, names: Sequence[str], may_be_gone: bool = False
) -> tuple[list[str], list[str]]:
    """The source's own ids of these logs or of all, and the names that it lacks. Those may start with its name."""
    if not (known := source.log_ids()):
        raise BadInput(f"{source.address}: holds no logs")
    own_ids = {log_id: log_id for log_id in known} | {published_id(settings, log_id): log_id for log_id in known}
    gone = [name for name in names if name not in own_ids]
    if gone and not may_be_gone:
        raise no_such_log(source.address, gone[0], known)
    return list(dict.fromkeys(own_ids[name] for name in names if name in own_ids)) if names else known, gone


def why_wait(entry: Entry, settings: DiscoverySettings) -> str:
    """Empty once no file has arrived for a while. A log that looks unfinished is given longer."""
    quiet_minutes = (time.time() - entry.modified_ns * 1e-9) / 60
    if entry.unfinished and quiet_minutes < settings.unfinished_hours * 60:
        return f"its upload is not finished: {entry.unfinished}"
    if settings.quiet_minutes and quiet_minutes < settings.quiet_minutes:
        return f"its upload may not be finished: a file arrived {max(quiet_minutes, 0):.0f} minutes ago"
    return ""


def new_logs(source_address: str, out: str, settings: Settings, known: Collection[str]) -> tuple[list[str], int]:
    """The published ids of those that are not known or forgotten, oldest first, and how many more are arriving."""
    source, taken = open_source(source_address, settings.sampling, settings.source), {*known, *Output(out).forgotten()}
    new = [log_id for log_id in source.log_ids() if published_id(settings, log_id) not in taken]
    entries = source.entries(new) if new else {}
    ready = [log_id for log_id, entry in entries.items() if entry.whole or not why_wait(entry, settings.discovery)]
    ready.sort(key=lambda log_id: (str(entries[log_id].start), log_id))
    return [published_id(settings, log_id) for log_id in ready[:MAX_NEW_AT_ONCE]], len(entries) - len(ready)
