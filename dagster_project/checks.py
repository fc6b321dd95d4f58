"""The checks, as Dagster's. They are computed before a log is published; here they are only shown."""

import warnings
from typing import Any

from dagster import (
    AssetCheckEvaluation,
    AssetCheckSeverity,
    AssetCheckSpec,
    AssetExecutionContext,
    AssetKey,
    PreviewWarning,
)
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData as Target,
)

from ..models.checks import NAMES, Check
from ..pipelines.status import verdict
from .partitions import logs, materializations

CHECKED = AssetKey("labels")
NOTE = "A log that fails with the severity ERROR is held back before it is published; the others go on."

with warnings.catch_warnings(action="ignore", category=PreviewWarning):  # checks for each partition are new
    SPECS = [
        AssetCheckSpec(name, asset=CHECKED, description=f"{text}. {NOTE}", partitions_def=logs)
        for name, text in NAMES.items()
    ]


def report_checks(context: AssetExecutionContext, log_id: str, checks: list[Check]) -> None:
    """The UI counts only the evaluations that name the partition's last materialization."""
    found = materializations(context.instance, CHECKED, log_id)
    target = next((Target(storage_id=r.storage_id, run_id=r.run_id, timestamp=r.timestamp) for r in found), None)
    selected = {key.name for key in context.selected_asset_check_keys}
    for check in (check for check in checks if check.name in selected):
        severity = AssetCheckSeverity.ERROR if check.holds_back else AssetCheckSeverity.WARN
        metadata: dict[str, Any] = {"log": log_id, "verdict": verdict(check), **check.figures}
        evaluation = AssetCheckEvaluation(
            CHECKED, check.name, check.passed, metadata, target, severity, check.message, partition=log_id
        )
        context.log_event(evaluation)
