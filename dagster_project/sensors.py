"""Keep the partitions in step with the source, launch what was planned, and report failures."""

from collections.abc import Iterator
from typing import Any

from dagster import (
    AssetRecordsFilter,
    DagsterEventType,
    DagsterInstance,
    DagsterRunStatus,
    DefaultSensorStatus,
    RunFailureSensorContext,
    RunRequest,
    RunStatusSensorContext,
    SensorEvaluationContext,
    SensorResult,
    run_failure_sensor,
    run_status_sensor,
    sensor,
)

from ..pipelines.labeling.discovery import new_logs
from ..pipelines.webhook import notify
from ..storage.output import Output
from .checks import CHECKED
from .jobs import DUE, label_logs, plan_logs
from .partitions import logs, materializations, range_tags
from .reporting import NIGHTLY_TAG, PLAN_TAG
from .resources import Labeler, plain_failures

RUNNING = DefaultSensorStatus.RUNNING
MAX_EVENTS = 1000  # of one log


def _purge(instance: DagsterInstance, log_id: str) -> None:
    """Dagster deletes only whole runs. What they say of other logs, if it is the latest, is reported again."""

    observed = instance.fetch_observations(AssetRecordsFilter(CHECKED, asset_partitions=[log_id]), MAX_EVENTS).records
    for run_id in {record.run_id for record in (*materializations(instance, CHECKED, log_id, MAX_EVENTS), *observed)}:
        entries = instance.all_logs(run_id, DagsterEventType.ASSET_MATERIALIZATION)
        made = [each for entry in entries if (each := entry.asset_materialization) and each.partition]
        made = list({(each.asset_key, each.partition): each for each in made if each.partition != log_id}.values())
        made = [
            each for each in made if materializations(instance, each.asset_key, str(each.partition))[0].run_id == run_id
        ]
        instance.delete_run(run_id)
        for materialization in made:
            instance.report_runless_asset_event(materialization)


@sensor(minimum_interval_seconds=60, default_status=RUNNING)
def register_logs(context: SensorEvaluationContext, labeler: Labeler) -> SensorResult:
    """Adds a partition for each log whose upload is over, and removes those of forgotten logs. It starts no runs."""
    known = set(logs.get_partition_keys(dynamic_partitions_store=context.instance))
    with plain_failures():
        request = labeler.request()
        forgotten = sorted(Output(request.out).forgotten() & known)
        new, arriving = new_logs(request.source, request.out, request.settings, known)
    for log_id in forgotten:
        _purge(context.instance, log_id)
    changes: list[Any] = [logs.build_add_request(new)] if new else []
    if forgotten:
        changes.append(logs.build_delete_request(forgotten))
    return SensorResult(None, f"{len(new)} new logs; {arriving} more are still being uploaded", None, changes)


@run_status_sensor(
    run_status=DagsterRunStatus.SUCCESS,
    monitored_jobs=[plan_logs],
    request_job=label_logs,
    minimum_interval_seconds=4,  # the daemon looks about every 5 s, and would pass over a sensor that is not quite due
    default_status=RUNNING,
)
def launch_planned(context: RunStatusSensorContext) -> Iterator[RunRequest]:
    """Starts runs for the logs that a run of plan_logs chose."""
    plan = context.dagster_run
    (entry,) = context.instance.all_logs(plan.run_id, DagsterEventType.STEP_OUTPUT)
    due: Any = entry.get_dagster_event().step_output_data.metadata.get(DUE)
    tags = {PLAN_TAG: plan.run_id[:8]} | {
        tag: plan.tags[tag] for tag in (NIGHTLY_TAG, "dagster/priority") if tag in plan.tags
    }
    resources = {name: config for name, config in plan.run_config.items() if name == "resources"}  # as launched
    keys = logs.get_partition_keys(dynamic_partitions_store=context.instance)
    for number, batch in enumerate(range_tags(keys, due.value if due else {})):
        yield RunRequest(f"{plan.run_id}/{number}", resources, tags=tags | batch)


@run_failure_sensor(default_status=RUNNING)
def report_failures(context: RunFailureSensorContext, labeler: Labeler) -> None:
    """Calls SPLATLABEL_WEBHOOK, if it is set, for each run that fails."""
    failures: list[Any] = [event.step_failure_data.user_failure_data for event in context.get_step_failure_events()]
    failure = next(filter(None, failures), None)
    causes = failure.metadata["causes"].value if failure and "causes" in failure.metadata else {}
    problem = failure.description if failure else context.failure_event.message
    notify(context.dagster_run.run_id, labeler.out, str(problem), causes)
