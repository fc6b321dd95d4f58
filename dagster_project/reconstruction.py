"""The fitted scene as an asset. It costs minutes for each log, so the nightly schedule leaves it out."""

from collections.abc import Iterator

from dagster import AssetExecutionContext, AssetSpec, BackfillPolicy, MaterializeResult, multi_asset

from ..pipelines.reconstruction import reconstruct
from ..pipelines.runners.task import Outcome
from .partitions import LOGS_PER_RUN, logs
from .reporting import POOL, Metadata, report_outcomes
from .resources import Labeler, plain_failures

NAME = "fitted_splats"
DESCRIPTION = "The Gaussian scene fitted to the images, for new viewpoints"


def _metadata(outcome: Outcome) -> dict[str, Metadata]:
    seconds = {stage: round(value, 1) for stage, value in outcome.seconds.items()}
    return {NAME: {"version_id": outcome.version_id, "seconds": seconds} if outcome.version_id else {}}


@multi_asset(
    specs=[
        AssetSpec(NAME, deps=["splats"], description=DESCRIPTION, partitions_def=logs, skippable=True, kinds={"ray"})
    ],
    group_name="splatlabel",
    can_subset=True,
    backfill_policy=BackfillPolicy.multi_run(LOGS_PER_RUN),
    pool=POOL,
)
def reconstruction(context: AssetExecutionContext, labeler: Labeler) -> Iterator[MaterializeResult[None]]:
    with plain_failures():
        request = labeler.request()
        events = reconstruct(request.out, context.partition_keys, request.settings, context.run.run_id)
        report_outcomes(context, events, _metadata)
    yield from ()
