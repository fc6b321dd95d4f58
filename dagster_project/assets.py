"""The stages as assets. One run takes a range of logs through them on one pool of Ray actors."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from dagster import AssetExecutionContext, AssetKey, MaterializeResult, multi_asset

from ..models.checks import NAMES, Check
from ..pipelines.labeling.recipe import LastStage
from ..pipelines.plan import Plan, Selection
from ..pipelines.run import run
from ..pipelines.runners.task import Outcome
from ..pipelines.status import describe
from ..storage.errors import BadInput
from ..storage.ledger import Ledger, Report
from ..storage.output import Output
from .checks import SPECS, report_checks
from .partitions import ON_RAY, asset_of_logs
from .reporting import NIGHTLY_TAG, Metadata, label_metadata, report_outcomes
from .resources import Labeler, plain_failures

# Each asset with the stage that makes it, the asset that it is made from, and its description.
ASSETS: dict[str, tuple[LastStage, list[str], str]] = {
    "drive_log": ("ingest", [], "The log, with its poses checked and every sensor file decoded"),
    "detections": ("observe", ["drive_log"], "2D boxes of each image, cached by content and model"),
    "labels": ("publish", ["detections"], "Tracked, denoised and filtered 3D boxes: labels/, review/ and frames/"),
    "splats": ("publish", ["detections"], "The Gaussian scene, denoised together with the boxes"),
}


def _metadata(output: Output, report: Report, outcome: Outcome, asset: str) -> Metadata:
    if asset == "drive_log":
        return {"lost_files": len(outcome.lost)} if outcome.seconds else {}
    if asset == "detections" or outcome.status not in ("published", "unchanged", "held") or not report.version:
        return {}
    if asset == "splats":
        return {"version_id": report.version.version_id, "gaussians": report.version.counts.gaussians}
    return label_metadata(output, describe(output, report))


@multi_asset(
    specs=[asset_of_logs(name, deps, description) for name, (_, deps, description) in ASSETS.items()],
    check_specs=SPECS,
    **ON_RAY,
)
def labeling(context: AssetExecutionContext, labeler: Labeler) -> Iterator[MaterializeResult[None]]:
    """A run that an operator launched is a backfill: it also redoes the logs that other models labelled."""
    selected = [name for name in ASSETS if AssetKey(name) in context.selected_asset_keys]

    @lru_cache(1)
    def report(log_id: str) -> Report:
        with suppress(BadInput, OSError):
            return Ledger(output).report(log_id)
        return Report(log_id=log_id)

    def metadata_of(outcome: Outcome) -> dict[str, Metadata]:
        return {asset: _metadata(output, report(outcome.log_id), outcome, asset) for asset in selected}

    def show_checks(outcome: Outcome) -> None:
        """Dagster shows a check that a failed run did not evaluate as failed."""
        version, cause = report(outcome.log_id).version, f"not enough evidence: it has no labels ({outcome.status})"
        unjudged = [Check(name, True, False, cause, conclusive=False) for name in NAMES]
        report_checks(context, outcome.log_id, version.checks if version else unjudged)

    with plain_failures():
        output = Output(labeler.request().out)
        if selected:
            mode = "nightly" if NIGHTLY_TAG in context.run.tags else "backfill"
            options = {"until": ASSETS[selected[-1]][0], "mode": mode, "run_id": context.run.run_id}
            plan = Plan(
                labeler.request(log_ids=context.partition_keys, selection=Selection(may_be_gone=True), **options)
            )
            report_outcomes(context, run(plan), metadata_of, show_checks)
        else:
            for log_id in context.partition_keys:
                show_checks(Outcome(log_id, "unchanged"))
    yield from ()
