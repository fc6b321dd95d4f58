"""Runs live in the code container, so any that is in progress when it starts died with the last one.

Dagster cannot tell that under its default launcher, and the dead run would keep the next from starting for a day.
"""

from dagster import DagsterInstance, DagsterRunStatus, RunsFilter

IN_PROGRESS = [DagsterRunStatus.STARTING, DagsterRunStatus.STARTED, DagsterRunStatus.CANCELING]

with DagsterInstance.get() as instance:
    for run in instance.get_runs(RunsFilter(statuses=IN_PROGRESS)):
        instance.report_run_failed(run, "The code container stopped during this run.")
