"""The fitted scene as an asset. It costs minutes for each log, so the nightly schedule leaves it out."""

from collections.abc import Iterator

from dagster import AssetExecutionContext, MaterializeResult, multi_asset

from ..pipelines.reconstruction import reconstruct
from ..pipelines.runners.task import Outcome
from .partitions import ON_RAY, asset_of_logs
from .reporting import Metadata, report_outcomes
from .resources import Labeler, plain_failures

NAME = "fitted_splats"
DESCRIPTION = "The Gaussian scene fitted to the images, for new viewpoints"


def _metadata(outcome: Outcome) -> dict[str, Metadata]:
    seconds = {stage: round(value, 1) for stage, value in outcome.seconds.items()}
    return {NAME: {"version_id": outcome.version_id, "seconds": seconds} if outcome.version_id else {}}


@multi_asset(specs=[asset_of_logs(NAME, ["splats"], DESCRIPTION)], **ON_RAY)
def reconstruction(context: AssetExecutionContext, labeler: Labeler) -> Iterator[MaterializeResult[None]]:
    with plain_failures():
        request = labeler.request()
        events = reconstruct(request.out, context.partition_keys, request.settings, context.run.run_id)
        report_outcomes(context, events, _metadata)
    yield from ()
