"""`splatlabel evaluate`: one report of the official metrics and of how far scores and accepted boxes can be trusted."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...models.scene import Boxes
from ...storage.errors import BadInput
from ...storage.evaluations import METRICS
from ...storage.output import Output
from ...storage.records import FORMAT_VERSION
from ...storage.store import Store
from .compare import Verdicts, compare, judge, ranges_m
from .official import official_metrics, submission
from .plots import precision_recall_plot, reliability_plot, score_bins

BANDS_M = ((0, 15), (15, 30), (30, 50))


def trust(verdicts: Verdicts, objects: int) -> dict[str, float | None]:
    """Precision and recall are those of the accepted boxes. The calibration error is over all boxes, in ten bins."""
    accepted, hits = int(verdicts.accepted.sum()), int((verdicts.accepted & verdicts.right).sum())
    gaps = np.bincount(score_bins(verdicts), verdicts.right - verdicts.score)
    return {
        "true_boxes": objects,
        "accepted": accepted,
        "precision": hits / accepted if accepted else None,
        "recall": hits / objects if objects else None,
        "calibration_error": float(np.abs(gaps).sum() / len(verdicts)) if len(verdicts) else None,
    }


def evaluate(
    out: str, to: Store, truth_address: str | None = None, log_ids: Sequence[str] = (), tracking: bool = True
) -> dict[str, Any]:
    """Writes metrics.json, two plots and the submissions that were scored."""
    output = Output(out)
    comparisons = compare(output, output.current(log_ids), truth_address)
    judged = [judge(comparison) for comparison in comparisons]
    verdicts, truth = Verdicts.concatenate([v for v, _ in judged]), Boxes.concatenate([t for _, t in judged])
    if not len(truth):
        raise BadInput(f"{comparisons[0].tables.name('sample_annotation')}: has no box to score in these logs")
    tasks = ("detection", "tracking") if tracking else ("detection",)
    submissions = {task: submission(comparisons, task) for task in tasks}
    report = {
        "format_version": FORMAT_VERSION,
        "versions": {each.version.log_id: each.version.version_id for each in comparisons},
        "calibrations": sorted({each.version.calibration.name for each in comparisons}),
        "all": trust(verdicts, len(truth)),
        "by_class": {
            str(name): trust(verdicts[verdicts.category == name], int((truth.category == name).sum()))
            for name in np.union1d(truth.category, verdicts.category)
        },
        "by_range": {
            f"{near}-{far} m": trust(
                verdicts[(verdicts.range_m >= near) & (verdicts.range_m < far)],
                int(((ranges_m(truth) >= near) & (ranges_m(truth) < far)).sum()),
            )
            for near, far in BANDS_M
        },
        **official_metrics(comparisons, submissions, BANDS_M),
    }
    report = json.loads(json.dumps(report), parse_constant=lambda _: None)  # the devkit's NaN is not JSON
    to.write(METRICS, json.dumps(report, indent=1).encode())
    to.write("precision_recall.png", precision_recall_plot(verdicts, truth))
    to.write("reliability.png", reliability_plot(verdicts))
    for task, content in submissions.items():
        to.write(f"{task}.json", json.dumps(content).encode())
    return dict(report)
