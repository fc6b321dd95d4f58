"""Keeps the partitions in step with the source. It starts no runs."""

from dagster import DefaultSensorStatus, SensorEvaluationContext, SensorResult, sensor

from .partitions import logs
from .resources import Labeler


@sensor(minimum_interval_seconds=60, default_status=DefaultSensorStatus.RUNNING)
def register_logs(context: SensorEvaluationContext, labeler: Labeler) -> SensorResult:
    known = set(logs.get_partition_keys(dynamic_partitions_store=context.instance))
    new = [log_id for log_id in labeler.log_ids() if log_id not in known]
    if not new:
        return SensorResult(skip_reason="The source has no new logs")
    return SensorResult(dynamic_partitions_requests=[logs.build_add_request(new)])
