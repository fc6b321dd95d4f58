"""`label_logs` labels partitions. `plan_logs` finds which need it, and the sensor `launch_planned` starts those."""

from collections.abc import Iterator
from datetime import date

from dagster import Config, Failure, Nothing, OpExecutionContext, Out, Output, define_asset_job, job, op
from pydantic import Field

from ..pipelines.labeling.discovery import MAX_NEW_AT_ONCE
from ..pipelines.plan import Plan, Selection
from ..pipelines.runners.task import Outcome
from ..pipelines.summaries import estimate, outcome_lines
from .assets import labeling
from .partitions import logs
from .reporting import NIGHTLY_TAG
from .resources import Labeler, plain_failures

DUE = "bytes_by_log"
LOGS_LISTED = 200

label_logs = define_asset_job("label_logs", [labeling], description="Label the chosen partitions")


class Backfill(Config):
    dry_run: bool = Field(default=True, description="Only estimate the compute and the bytes")
    since: str = Field(default="", description="Recorded on this day or later, as YYYY-MM-DD in UTC")
    until: str = Field(default="", description="Recorded on this day or earlier")
    prefix: str = Field(default="", description="Whose id starts with this")
    log_ids: list[str] = Field(default=[], description="Only these")
    failed: bool = Field(default=False, description="Only those whose last try failed")

    def selection(self) -> Selection:
        try:
            since, until = (date.fromisoformat(day.strip()) if day else None for day in (self.since, self.until))
        except ValueError as error:
            raise Failure(f"since and until are days like 2025-03-31: {error}") from None
        return Selection(self.prefix, since, until, self.failed, uploaded=True)


@op(out=Out(Nothing))
def choose_logs(context: OpExecutionContext, config: Backfill, labeler: Labeler) -> Iterator[Output[None]]:
    mode = "nightly" if NIGHTLY_TAG in context.run.tags else "backfill"
    with plain_failures():
        options = {"log_ids": config.log_ids, "selection": config.selection(), "dry_run": config.dry_run}
        plan = Plan(labeler.request(mode=mode, **options))
        if config.dry_run:
            outcomes = [step for step in plan.steps() if isinstance(step, Outcome)]
            lines = [outcome_lines(outcome)[0] for outcome in outcomes if outcome.status != "unchanged"]
            context.log.info("%s", "\n".join([*lines[:LOGS_LISTED], "", estimate(outcomes)]))
            yield Output(None, metadata={"selected": len(outcomes), "estimate": estimate(outcomes)})
            return
        due = plan.due()
    known = set(context.instance.get_dynamic_partitions(str(logs.name)))
    new = [log_id for log_id in due if log_id not in known]
    for start in range(0, len(new), MAX_NEW_AT_ONCE):
        context.instance.add_dynamic_partitions(str(logs.name), new[start : start + MAX_NEW_AT_ONCE])
    context.log.info(f"{len(due)} of {len(plan.log_ids)} logs will be labelled by the model {plan.recipe.models.ids}")
    yield Output(None, metadata={"selected": len(plan.log_ids), "due": len(due), DUE: due})


@job(description="Start or estimate a backfill by date, prefix or id")
def plan_logs() -> None:
    choose_logs()
