"""Carry out a plan. The command line and Dagster both come through here."""

from collections.abc import Iterator
from itertools import chain

from .cluster import ray_session
from .job import Event, Job, Outcome
from .plan import Plan, Request


def run(plan: Plan) -> Iterator[Event]:
    """Progress, and one outcome for each log. Neither Ray nor a model is started unless some log needs work."""
    steps = plan.steps()
    for done, step in enumerate(steps):
        if isinstance(step, Outcome):
            yield step
        elif plan.request.settings.compute.runner == "inline":
            yield from _inline(plan, chain([step], steps))
        else:
            yield from _on_ray(plan, chain([step], steps), len(plan.log_ids) - done)


def label(request: Request) -> list[Outcome]:
    return [event for event in run(Plan(request)) if isinstance(event, Outcome)]


def _inline(plan: Plan, steps: Iterator[Job | Outcome]) -> Iterator[Event]:
    from .worker import Worker

    worker = Worker(plan.recipe, use_gpu=plan.request.settings.compute.gpus_per_worker != 0)
    for step in steps:
        yield from worker.label(step) if isinstance(step, Job) else [step]


def _on_ray(plan: Plan, steps: Iterator[Job | Outcome], logs: int) -> Iterator[Event]:
    with ray_session(plan.request.settings.compute.ray_address):
        from .actors import Pool

        for event in Pool(plan.recipe, logs).run(steps):
            if isinstance(event, Outcome) and event.status == "published" and not plan.output.manifest(event.log_id):
                event = Outcome(
                    event.log_id, "failed", f"the worker's {plan.recipe.out} is not shared with this machine"
                )
            yield event
