"""A pool of Ray actors, each of which holds a worker and labels one log at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from ..storage.errors import BadInput
from .job import Event, Job, Outcome, Progress, Recipe
from .settings import ComputeSettings

CPUS_PER_WORKER = 4
MEMORY_PER_WORKER = 6 << 30
START_TIMEOUT_S = 300  # Ray retries a worker that cannot start for ever. Only a cluster may rightly keep us waiting.
ATTEMPTS = 2  # a log that kills a second actor is the cause


@dataclass(frozen=True)
class PoolShape:
    workers: int
    cpus: int
    gpus: float


def pool_shape(settings: ComputeSettings, nodes: list[dict[str, float]], logs: int) -> PoolShape:
    """`nodes` are the resources of each node. A cluster may be asked for more than it has, because it may grow."""
    cpus, gpus, memory = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU", "memory"))
    gpus_each = settings.gpus_per_worker if settings.gpus_per_worker is not None else float(gpus > 0)
    largest_node = int(max(node.get("CPU", 0) for node in nodes)) or CPUS_PER_WORKER
    cpus_each = settings.cpus_per_worker or min(CPUS_PER_WORKER, largest_node)
    fitting = gpus / gpus_each if gpus_each else min(cpus / cpus_each, memory / MEMORY_PER_WORKER)
    workers = max(1, min(settings.workers or int(fitting), logs))
    if not settings.ray_address and len(nodes) == 1:
        cpus_each = settings.cpus_per_worker or max(1, int(cpus) // workers)
        if cpus_each > cpus or gpus_each > gpus:
            has = f"this machine has {cpus:g} and {gpus:g}"
            raise BadInput(f"compute: a worker needs {cpus_each} CPUs and {gpus_each:g} GPUs, but {has}")
    return PoolShape(workers, cpus_each, gpus_each)


class LabelActor:
    def __init__(self, recipe: Recipe, use_gpu: bool) -> None:
        from .worker import Worker  # the driver needs no torch

        self.worker = Worker(recipe, use_gpu)

    def label(self, job: Job) -> Iterator[Event]:
        yield from self.worker.label(job)


class Pool:
    def __init__(self, recipe: Recipe, logs: int) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.recipe, self.shape = recipe, pool_shape(recipe.settings.compute, nodes, logs)
        self.start_timeout_s = None if recipe.settings.compute.ray_address else START_TIMEOUT_S
        self.idle: list[Any] = []
        self.busy: dict[Any, tuple[Any, Job, int]] = {}  # actor, job and attempt, by the stream of its events

    def _new_actor(self) -> Any:
        threads = str(self.shape.cpus)
        variables = {name: os.environ.get(name, threads) for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")}
        options = {"num_cpus": self.shape.cpus, "num_gpus": self.shape.gpus, "runtime_env": {"env_vars": variables}}
        actor_class: Any = ray.remote(LabelActor)
        return actor_class.options(**options).remote(self.recipe, self.shape.gpus > 0)

    def _start(self, job: Job, attempt: int) -> None:
        actor = self.idle.pop() if self.idle else self._new_actor()
        self.busy[actor.label.remote(job)] = actor, job, attempt

    def _next_events(self) -> Iterator[Event]:
        ready, _ = ray.wait(list(self.busy), timeout=self.start_timeout_s)
        if not ready:
            raise OSError(f"Ray started no worker in {START_TIMEOUT_S} s; see its raylet.err, or use --runner inline")
        self.start_timeout_s = None
        stream: Any = ready[0]
        actor, job, attempt = self.busy[stream]
        try:
            event: Any = ray.get(next(stream))
        except RayError as error:
            del self.busy[stream]
            ray.kill(actor)
            if attempt < ATTEMPTS:
                self._start(job, attempt + 1)
            else:
                cause = f"its worker died {ATTEMPTS} times, perhaps for lack of memory ({type(error).__name__})"
                yield Outcome(job.log.log_id, "failed", cause, trace=str(error))
            return
        if isinstance(event, Outcome):
            del self.busy[stream]
            self.idle.append(actor)
        yield event

    def run(self, steps: Iterator[Job | Outcome]) -> Iterator[Event]:
        """The next log is planned while the actors work. No actor outlives this generator."""
        try:
            for step in steps:
                if isinstance(step, Outcome):
                    yield step
                    continue
                while len(self.busy) >= self.shape.workers:
                    yield from self._next_events()
                self._start(step, 1)
                yield Progress(step.log.log_id, "waiting for a worker")
            while self.busy:
                while self.idle:  # an actor that still waits for resources can have these
                    ray.kill(self.idle.pop())
                yield from self._next_events()
        finally:
            for actor in (*self.idle, *(actor for actor, _, _ in self.busy.values())):
                ray.kill(actor)
