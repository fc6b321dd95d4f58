"""What Dagster loads: `dagster dev -m splatlabel.dagster_project.definitions`."""

from dagster import Definitions, define_asset_job, in_process_executor

from .assets import labeling
from .resources import Labeler
from .sensors import register_logs

defs = Definitions(
    assets=[labeling],
    jobs=[define_asset_job("label_logs", [labeling])],
    sensors=[register_logs],
    resources={"labeler": Labeler.from_environment()},
    executor=in_process_executor,  # the run's process only drives Ray
)
