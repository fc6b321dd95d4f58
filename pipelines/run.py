"""Carry out tasks. The command line and Dagster both come through here."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from itertools import chain

from ..storage.errors import BadInput
from ..storage.ledger import FEW_LOGS
from .plan import Plan, Request
from .runners.cluster import ray_session
from .runners.host import Host
from .runners.task import Event, Outcome, Task
from .settings import ComputeSettings

RECENT_OUTCOMES = 20  # among which held logs are counted
FAULTS_IN_A_ROW = 10  # of the machines or the storage, such as a full disk


def execute(
    steps: Iterable[Task | Outcome], logs: int, compute: ComputeSettings, gives_way: bool = True
) -> Generator[Event, None, None]:
    """Progress, and one outcome for each step. Neither Ray nor a model is started unless there is a task."""
    remaining = iter(steps)
    for done, step in enumerate(remaining):
        if isinstance(step, Outcome):
            yield step
        elif compute.runner == "inline":
            host = Host(use_gpu=compute.gpus_per_worker != 0)
            for each in chain([step], remaining):
                yield from host.do(each) if isinstance(each, Task) else [each]
        else:
            with ray_session(compute.ray_address):
                from .runners.actors import Pool

                yield from Pool(compute, logs - done, gives_way).run(chain([step], remaining))


def _why_stop(recent: Sequence[Outcome], max_held: int) -> str:
    held = sum(outcome.status == "held" for outcome in recent)
    if held >= max_held:
        return f"the run stopped because {held} of its last {len(recent)} logs were held back"
    last = list(recent)[-FAULTS_IN_A_ROW:]
    if sum(outcome.status == "failed" for outcome in last) == FAULTS_IN_A_ROW:
        return f"the run stopped because {FAULTS_IN_A_ROW} logs in a row failed through no fault of their own"
    return ""


def run(plan: Plan) -> Generator[Event, None, None]:
    """Label the plan's logs, and record how each ended."""
    settings, waiting, cause, made = plan.request.settings, dict.fromkeys(plan.log_ids), "", 0
    recent: deque[Outcome] = deque(maxlen=RECENT_OUTCOMES)
    with closing(execute(plan.steps(), len(waiting), settings.compute, plan.request.mode != "nightly")) as events:
        for event in events:
            if isinstance(event, Outcome):
                event = _recorded(plan, event)
                del waiting[event.log_id]
                made += bool(event.seconds) and event.status != "planned"
                if event.checks or (event.status == "failed" and not event.lasting):
                    recent.append(event)
                    cause = _why_stop(recent, settings.checks.stop_after_held)
            yield event
            if cause:
                break
    if made > FEW_LOGS:  # else the next plan would read all their reports
        with suppress(OSError):
            plan.ledger.indexed(plan.log_ids, write=True)
    yield from (Outcome(log_id, "stopped", cause) for log_id in waiting)


def _recorded(plan: Plan, outcome: Outcome) -> Outcome:
    with suppress(OSError, BadInput):  # the next run rebuilds a report that could not be written
        if outcome.checks and not plan.output.manifest(outcome.log_id) and not plan.output.is_forgotten(outcome.log_id):
            outcome = Outcome(
                outcome.log_id, "failed", f"the worker's {plan.recipe.out} is not shared with this machine"
            )
        plan.record(outcome)
    return outcome


def label(request: Request) -> list[Outcome]:
    return [event for event in run(Plan(request)) if isinstance(event, Outcome)]
