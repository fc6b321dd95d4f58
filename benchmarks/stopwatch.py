"""Time and peak memory of work that other processes do. It reads /proc, and wants its cores to itself."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

LOOK_EVERY_S, LOOKING_SHARE = 0.1, 0.01  # at most, and of a core: a look at a large process takes some milliseconds


@dataclass
class Cost:
    wall_s: float = 0.0
    cpu_s: float = 0.0  # of all that ran on this process's cores, servers too
    peak_gb: float = 0.0  # of all its descendants together, with shared pages counted once


def _busy_s() -> float:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [row for row in map(str.split, Path("/proc/stat").read_text().splitlines()) if row[0] in ours]
    return sum(int(row[column]) for row in rows for column in (1, 2, 3, 6, 7)) / os.sysconf("SC_CLK_TCK")


def _descendants_gb() -> float:
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    family, kilobytes = [os.getpid()], 0
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    for member in family[1:]:
        with suppress(OSError, IndexError):
            kilobytes += int(Path(f"/proc/{member}/smaps_rollup").read_text().partition("Pss:")[2].split()[0])
    return kilobytes * 1024 / 1e9


@contextmanager
def measured() -> Iterator[Cost]:
    cost, is_over, started, busy_s = Cost(), threading.Event(), time.monotonic(), _busy_s()

    def watch() -> None:
        pause_s = LOOK_EVERY_S
        while not is_over.wait(pause_s):
            before_s = time.thread_time()
            cost.peak_gb = max(cost.peak_gb, _descendants_gb())
            pause_s = max(LOOK_EVERY_S, (time.thread_time() - before_s) / LOOKING_SHARE)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield cost
    finally:
        cost.wall_s, cost.cpu_s = time.monotonic() - started, _busy_s() - busy_s
        is_over.set()
