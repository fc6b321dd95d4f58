"""Tell Dagster how each log of a run ended. A step's own result would stand for all of its logs, or for none."""

import time
from base64 import b64encode
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from dagster import (
    AssetExecutionContext,
    AssetMaterialization,
    AssetObservation,
    DagsterRunStatus,
    Failure,
    MetadataValue,
    RunsFilter,
    TableColumn,
    TableRecord,
    TableSchema,
)

from ..pipelines.runners.task import Event, Outcome
from ..pipelines.summaries import outcome_lines, problem
from ..storage.output import Output

PLAN_TAG, NIGHTLY_TAG = "splatlabel/plan", "splatlabel/nightly"
PROGRESS_EVERY_S = 60
Metadata = dict[str, Any]


def table(rows: Sequence[Mapping[str, Any]]) -> Any:
    columns = [TableColumn(name, "string" if isinstance(value, str) else "float") for name, value in rows[0].items()]
    return MetadataValue.table([TableRecord(dict(row)) for row in rows], TableSchema(columns))


def _picture(jpeg: bytes) -> Any:
    return MetadataValue.md(f"![Model-labelled boxes](data:image/jpeg;base64,{b64encode(jpeg).decode()})")


def label_metadata(output: Output, facts: Mapping[str, Any]) -> Metadata:
    """`facts` are what `splatlabel status` shows."""
    if not (version := facts["version"]):
        return {}
    accepted, review = version["accepted"], version["review"]
    metadata: Metadata = {"version_id": version["version_id"], "frames": version["frames"], "tracks": version["tracks"]}
    if version["accepted_share"] is not None:
        metadata["accepted_share"] = round(version["accepted_share"], 3)
    if jpeg := output.preview(facts["log_id"], version["version_id"]):
        metadata["preview"] = _picture(jpeg)
    metadata |= {"dagster/row_count": sum(accepted.values()), "accepted": accepted, "review": review}
    if checks := version["checks"]:
        metadata["checks"] = table([{"check": c["name"], "verdict": c["verdict"], "why": c["message"]} for c in checks])
    lineage = {name: value for name, value in version["lineage"].items() if value is not None}
    return metadata | {"seconds": facts["seconds"], "lineage": lineage}


def _with_progress_logged(context: AssetExecutionContext, events: Iterable[Event]) -> Iterator[Outcome]:
    reported = time.monotonic()
    for event in events:
        if isinstance(event, Outcome):
            yield event
            reported = time.monotonic()
        elif time.monotonic() - reported >= PROGRESS_EVERY_S:
            context.log.info("%s", event)
            reported = time.monotonic()


def report_outcomes(
    context: AssetExecutionContext,
    events: Generator[Event, None, None],
    metadata_of: Callable[[Outcome], Mapping[str, Metadata]],
    afterwards: Callable[[Outcome], None] = lambda _: None,
) -> None:
    """Materialize each good log at once, note the cause on each other one, and at the end fail if any was bad.

    `metadata_of` gives a log's metadata for each asset.
    """
    outcomes = []
    with closing(events):
        for outcome in _with_progress_logged(context, events):
            outcomes.append(outcome)
            log = context.log.error if outcome.is_bad else context.log.info
            log("%s", "\n".join([*outcome_lines(outcome), outcome.trace]).strip())
            is_made = not outcome.is_bad and outcome.status != "skipped"
            for asset, metadata in metadata_of(outcome).items():
                metadata = {"status": outcome.status} | ({"cause": outcome.detail} if outcome.detail else {}) | metadata
                kind = AssetMaterialization if is_made else AssetObservation
                context.log_event(kind(asset, outcome.detail or None, partition=outcome.log_id, metadata=metadata))
            afterwards(outcome)
    if any(outcome.status == "stopped" for outcome in outcomes):
        _cancel_siblings(context)
    if causes := {outcome.log_id: outcome.detail for outcome in outcomes if outcome.is_bad}:
        raise Failure(problem(outcomes), {"causes": causes}, allow_retries=False)


def _cancel_siblings(context: AssetExecutionContext) -> None:
    """The runs that wait for the same backfill or night would meet what stopped this one."""
    for tag in {"dagster/backfill", PLAN_TAG} & context.run.tags.keys():
        waiting = RunsFilter(statuses=[DagsterRunStatus.QUEUED], tags={tag: context.run.tags[tag]})
        for run in context.instance.get_runs(waiting):
            context.instance.run_coordinator.cancel_run(run.run_id)
