"""How the accepted boxes of a trial differ from those in use. Without annotations, it cannot say which are right."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy import ndarray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from ...storage.errors import BadInput
from ...storage.ledger import Ledger
from ...storage.output import Output
from ...storage.records import FORMAT_VERSION
from ...storage.tables import CENTRE
from ..status import chosen_logs

SAME_WITHIN_M = 1.0


def _centres(table: pa.Table) -> dict[tuple[str, int], ndarray]:
    """From above, by class and frame."""
    groups = defaultdict(list)
    for row in table.select(["category", "timestamp_ns", *CENTRE[:2]]).to_pylist():
        groups[row["category"], row["timestamp_ns"]].append([row[name] for name in CENTRE[:2]])
    return {key: np.array(centres) for key, centres in groups.items()}


class Difference:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.shifts_m: list[float] = []

    def add(self, before: int, after: int, shifts_m: ndarray) -> None:
        self.counts.update(before=before, after=after)
        self.shifts_m += shifts_m.tolist()

    def figures(self) -> dict[str, Any]:
        before, after, same = self.counts["before"], self.counts["after"], len(self.shifts_m)
        counts = {"before": before, "after": after, "same": same, "gone": before - same, "new": after - same}
        return counts | {"median_shift_m": float(np.median(self.shifts_m)) if same else None}


def compare_outputs(in_use: Output, trial: Output, wanted: Sequence[str]) -> dict[str, Any]:
    """Of the trial's logs. Those that either side has not published are listed with their states."""
    by_log: dict[str, Difference] = {}
    by_class: dict[str, Difference] = defaultdict(Difference)
    models: tuple[set[str], set[str]] = set(), set()
    total, ledgers, others = Difference(), (Ledger(in_use), Ledger(trial)), {}
    for log_id in chosen_logs(trial, wanted, ledgers[1].log_ids()):
        standings = [ledger.report(log_id).standing for ledger in ledgers]
        if any(standing.state != "published" for standing in standings):
            others[log_id] = {"before": standings[0].state, "after": standings[1].state}
            continue
        versions = [output.current([log_id])[0] for output in (in_use, trial)]
        if versions[0].origin.identity != versions[1].origin.identity:
            raise BadInput(f"{log_id}: the two outputs have different logs under this id")
        for seen, version in zip(models, versions, strict=True):
            seen.add(str(version.models))
        before, after = _centres(in_use.table(versions[0], "labels")), _centres(trial.table(versions[1], "labels"))
        by_log[log_id] = Difference()
        for key in before.keys() | after.keys():
            old, new = (side.get(key, np.zeros((0, 2))) for side in (before, after))
            distances_m = cdist(old, new)
            shifts_m = distances_m[linear_sum_assignment(np.where(distances_m <= SAME_WITHIN_M, distances_m, 1e6))]
            for difference in (by_log[log_id], by_class[key[0]], total):
                difference.add(len(old), len(new), shifts_m[shifts_m <= SAME_WITHIN_M])
    return {
        "format_version": FORMAT_VERSION,
        "models": {"before": sorted(models[0]), "after": sorted(models[1])},
        "all": total.figures(),
        "by_class": {name: by_class[name].figures() for name in sorted(by_class)},
        "by_log": {name: difference.figures() for name, difference in by_log.items()},
        "not_compared": others,
    }
