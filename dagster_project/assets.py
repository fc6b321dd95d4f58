"""The stages as assets. One run takes a range of logs through them on one pool of Ray actors."""

from collections.abc import Iterator
from typing import Any

from dagster import (
    AssetExecutionContext,
    AssetMaterialization,
    AssetSpec,
    BackfillPolicy,
    Failure,
    MaterializeResult,
    multi_asset,
)

from ..pipelines.console import outcome_lines
from ..pipelines.job import LastStage, Outcome
from ..pipelines.plan import Plan
from ..pipelines.run import run
from .partitions import logs
from .resources import Labeler

# Each asset with the stage that makes it, the asset that it is made from, and its description.
ASSETS: dict[str, tuple[LastStage, list[str], str]] = {
    "drive_log": ("ingest", [], "The log, with its poses checked and every sensor file decoded"),
    "detections": ("observe", ["drive_log"], "2D boxes of each image, cached by content and model"),
    "labels": ("publish", ["detections"], "Tracked, denoised and filtered 3D boxes: labels/, review/ and frames/"),
    "splats": ("publish", ["detections"], "The Gaussian scene, denoised together with the boxes"),
}


def metadata_of(outcome: Outcome, asset: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {"status": outcome.status}
    if asset == "drive_log":
        metadata["lost_files"] = len(outcome.lost)
    if outcome.counts and asset == "labels":
        accepted, review = outcome.counts.accepted, outcome.counts.review
        metadata |= {"dagster/row_count": sum(accepted.values()), "accepted": accepted, "review": review}
        metadata |= {"version_id": outcome.version_id, "frames": outcome.counts.frames, "seconds": outcome.seconds}
    if outcome.counts and asset == "splats":
        metadata |= {"version_id": outcome.version_id, "gaussians": outcome.counts.gaussians}
    return metadata


@multi_asset(
    specs=[
        AssetSpec(name, deps=deps, description=description, partitions_def=logs, skippable=True, kinds={"ray"})
        for name, (_, deps, description) in ASSETS.items()
    ],
    group_name="splatlabel",
    can_subset=True,
    backfill_policy=BackfillPolicy.single_run(),
)
def labeling(context: AssetExecutionContext, labeler: Labeler) -> Iterator[MaterializeResult[None]]:
    """Each log is reported by events of its own. A returned result would stand for all logs of the run, or none."""
    selected = [name for name in ASSETS if context.selected_asset_keys & {AssetSpec(name).key}]
    failed = []
    for event in run(Plan(labeler.request(context.partition_keys, ASSETS[selected[-1]][0]))):
        if not isinstance(event, Outcome):
            continue
        report = context.log.error if event.status == "failed" else context.log.info
        report("\n".join([*outcome_lines(event), event.trace]).strip())
        if event.status == "failed":
            failed.append(event)
        elif event.status != "skipped":
            for name in selected:
                context.log_event(AssetMaterialization(name, partition=event.log_id, metadata=metadata_of(event, name)))
    yield from ()
    if failed:
        causes = {outcome.log_id: outcome.detail for outcome in failed}
        raise Failure(f"{len(failed)} of {len(context.partition_keys)} logs failed", {"causes": causes})
