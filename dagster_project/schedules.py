"""Each night, label what is new or changed. The tick only starts a run, which may take its time to plan."""

import os

from dagster import DefaultScheduleStatus, RunConfig, ScheduleDefinition

from .jobs import Backfill, plan_logs
from .reporting import NIGHTLY_TAG

nightly = ScheduleDefinition(
    name="nightly",
    description="Label the logs that are new or changed, with the pinned model, ahead of any backfill",
    job=plan_logs,
    cron_schedule=os.environ.get("SPLATLABEL_NIGHTLY") or "0 1 * * *",
    execution_timezone=os.environ.get("SPLATLABEL_TIMEZONE") or "UTC",
    run_config=RunConfig({"choose_logs": Backfill(dry_run=False)}),
    tags={NIGHTLY_TAG: "true", "dagster/priority": "10"},
    default_status=DefaultScheduleStatus.RUNNING,
)
