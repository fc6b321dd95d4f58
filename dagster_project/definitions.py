"""What Dagster loads: `dagster dev -m splatlabel.dagster_project.definitions`."""

from dagster import Definitions, in_process_executor

from .assets import labeling
from .jobs import label_logs, plan_logs
from .overview import follow_output, overview
from .reconstruction import reconstruction
from .rerig import rerigging
from .resources import Labeler
from .schedules import nightly
from .sensors import launch_planned, register_logs, report_failures

defs = Definitions(
    assets=[overview, labeling, reconstruction, rerigging],
    jobs=[label_logs, plan_logs],
    schedules=[nightly],
    sensors=[register_logs, launch_planned, report_failures, follow_output],
    resources={"labeler": Labeler.from_environment()},
    executor=in_process_executor,  # the run's process only drives Ray
)
