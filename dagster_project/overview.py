"""The page to open in the morning. It follows the output, so it also shows what the command line did there."""

import json
import time
from collections import Counter
from collections.abc import Mapping

from dagster import (
    AssetKey,
    AssetMaterialization,
    AssetObservation,
    AssetSpec,
    DagsterInstance,
    DefaultSensorStatus,
    SensorEvaluationContext,
    SensorResult,
    sensor,
)

from ..pipelines.status import describe
from ..storage.ledger import Ledger, Report, Standing
from ..storage.output import Output
from .checks import CHECKED
from .partitions import logs, materializations
from .reporting import Metadata, label_metadata, table
from .resources import Labeler, plain_failures

LOGS_AT_ONCE = 200
SETTLED_AFTER_S = 10  # a run reports its own logs within this time

overview = AssetSpec(
    "overview", deps=[CHECKED], group_name="splatlabel", description="How all logs stand, and why any failed or is held"
)


def _summary(standings: Mapping[str, Standing]) -> Metadata:
    states = Counter(standing.state for standing in standings.values())
    metadata: Metadata = {state: states[state] for state in ("published", "failed", "held", "skipped", "retracted")}
    troubles = [
        {"log": log_id, "state": standing.state, "why": standing.cause}
        for log_id, standing in standings.items()
        if standing.state in ("failed", "held")
    ]
    counts = [standing.counts for standing in standings.values() if standing.counts]
    accepted: Counter[str] = Counter()
    for each in counts:
        accepted.update(each.accepted)
    metadata |= {"to look at": table(troubles[-LOGS_AT_ONCE:])} if troubles else {}
    return metadata | {"frames": sum(each.frames for each in counts), "accepted": dict(accepted.most_common())}


def _news(instance: DagsterInstance, output: Output, report: Report) -> AssetMaterialization | AssetObservation | None:
    """Unless the UI shows this version already."""
    found = materializations(instance, CHECKED, report.log_id)
    shown = next((each.metadata.get("version_id") for record in found if (each := record.asset_materialization)), None)
    standing = report.standing
    if standing.state == "published" and (not shown or shown.value != standing.current):
        metadata = {"status": "published", **label_metadata(output, describe(output, report))}
        return AssetMaterialization(CHECKED, partition=report.log_id, metadata=metadata)
    if standing.state == "retracted":
        return AssetObservation(CHECKED, partition=report.log_id, metadata={"status": "retracted"})
    return None


@sensor(minimum_interval_seconds=60, default_status=DefaultSensorStatus.RUNNING)
def follow_output(context: SensorEvaluationContext, labeler: Labeler) -> SensorResult:
    """Updates the asset `overview`, and the logs that were published or restored outside Dagster."""
    seen_s, seen_log, seen_count = json.loads(context.cursor or '[0, "", 0]')
    with plain_failures():
        ledger = Ledger(Output(labeler.request().out))
        stamps, settled_s = ledger.report_stamps(), time.time() - SETTLED_AFTER_S
        order = sorted((stamp.changed_s, log_id) for log_id, stamp in stamps.items())
        changed = [each for each in order if (seen_s, seen_log) < each < (settled_s, "")][:LOGS_AT_ONCE]
        if not changed and len(stamps) >= seen_count:
            return SensorResult(skip_reason="The output has not changed")
        news = [_news(context.instance, ledger.output, ledger.stored(log_id)) for _, log_id in changed]
        indexed = ledger.indexed(stamps, write=True)
    summary = _summary({log_id: indexed[log_id] for _, log_id in order if log_id in indexed})
    known = set(logs.get_partition_keys(dynamic_partitions_store=context.instance))
    new = [str(event.partition) for event in news if event and event.partition not in known]
    return SensorResult(
        asset_events=[*filter(None, news), AssetMaterialization(AssetKey("overview"), metadata=summary)],
        dynamic_partitions_requests=[logs.build_add_request(new)] if new else [],
        cursor=json.dumps([*(changed[-1] if changed else (seen_s, seen_log)), len(stamps)]),
    )
