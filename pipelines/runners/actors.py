"""A pool of Ray actors. Each keeps its models loaded, and reads its next log while it computes one."""

import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from ...storage.errors import BadInput, redacted
from ..settings import ComputeSettings
from .host import Host
from .task import READING, Event, Outcome, Progress, Task

CPUS_PER_WORKER = 4  # on a cluster
MEMORY_PER_WORKER = 6 << 30
START_TIMEOUT_S = 300  # Ray retries a worker that cannot start for ever. Only a cluster may rightly keep us waiting.
ATTEMPTS = 3  # an actor may be lost with its node, but a log that loses three is the cause
EXCHANGE_S = 0.25
WAITING = "waiting for a Ray worker"


@dataclass(frozen=True)
class PoolShape:
    workers: int
    cpus: int
    gpus: float


def pool_shape(settings: ComputeSettings, nodes: list[dict[str, float]], logs: int) -> PoolShape:
    """`nodes` are the resources of each node. A cluster may be asked for more than it has, because it may grow.

    One machine gets as many workers as fit, for logs side by side use its cores better than the threads of one do.
    """
    is_local = not settings.ray_address and len(nodes) == 1
    cpus, gpus, memory = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU", "memory"))
    gpus_each = settings.gpus_per_worker if settings.gpus_per_worker is not None else float(gpus > 0)
    largest_node = int(max(node.get("CPU", 0) for node in nodes)) or CPUS_PER_WORKER
    cpus_each = settings.cpus_per_worker or (1 if is_local else min(CPUS_PER_WORKER, largest_node))
    fitting = gpus / gpus_each if gpus_each else min(cpus / cpus_each, memory / MEMORY_PER_WORKER)
    workers = max(1, min(settings.workers or int(fitting), logs))
    if is_local:
        cpus_each = settings.cpus_per_worker or max(1, int(cpus) // workers)
        if cpus_each > cpus or gpus_each > gpus:
            has = f"this machine has {cpus:g} and {gpus:g}"
            raise BadInput(f"compute: a worker needs {cpus_each} CPUs and {gpus_each:g} GPUs, but {has}")
    return PoolShape(workers, cpus_each, gpus_each)


class Actor:
    """Plain calls, and no streams, so that Ray Client can make them too."""

    def __init__(self, use_gpu: bool) -> None:
        self.host, self.threads = Host(use_gpu), ThreadPoolExecutor(2)
        self.events: SimpleQueue[Event] = SimpleQueue()

    def _do(self, task: Task) -> None:
        try:
            for event in self.host.do(task):
                self.events.put(event)
        except BaseException:  # such as a reader's sys.exit(): the driver must not wait for an outcome for ever
            os._exit(1)

    def exchange(self, task: Task | None) -> list[Event]:
        """Start a task, and return what has happened since the last call."""
        if task:
            self.threads.submit(self._do, task)
        events = []
        with suppress(Empty):
            events.append(self.events.get(timeout=EXCHANGE_S))
            while True:
                events.append(self.events.get_nowait())
        return events


@dataclass(eq=False)
class Ticket:
    task: Task
    deaths: int = 0  # after one, it has an actor to itself, so that the blame falls on the right log
    is_computing: bool = False


@dataclass(eq=False)
class Member:
    actor: Any
    tickets: dict[str, Ticket] = field(default_factory=dict)  # by log
    ready_at: float | None = None
    is_leaving: bool = False


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class Pool:
    def __init__(self, compute: ComputeSettings, logs: int, gives_way: bool = True) -> None:
        """On a cluster, a pool that gives way hands each actor's resources back now and then, to whoever waits."""
        self.compute, self.logs, self.shape = compute, logs, pool_shape(compute, _nodes(), logs)
        self.node_wait_minutes, self.fitted_at = compute.node_wait_minutes, time.monotonic()
        self.start_by = None if compute.ray_address else time.monotonic() + START_TIMEOUT_S
        self.lease_s = compute.give_way_minutes * 60 if gives_way and compute.ray_address else float("inf")
        self.queue: deque[Ticket] = deque()
        self.members: dict[Any, Member] = {}  # by their open call
        self.stillborn = 0

    def run(self, steps: Iterator[Task | Outcome]) -> Iterator[Event]:
        """The next logs are planned while the actors work. No actor outlives this generator."""
        is_planned = False
        try:
            while not is_planned or self.queue or any(member.tickets for member in self.members.values()):
                is_full = is_planned or len(self.queue) >= self.shape.workers
                if not is_full:
                    step = next(steps, None)
                    is_planned = step is None
                    if isinstance(step, Task):
                        self.queue.append(Ticket(step))
                        yield Progress(step.log_id, WAITING)
                    elif step:
                        yield step
                self._staff(is_planned)
                if self.members:
                    ready, _ = ray.wait(list(self.members), timeout=1 if is_full else 0)
                    if not ready and is_full and self.queue:  # no actor has started yet
                        self._shrink_to_fit()
                        yield Progress(self.queue[0].task.log_id, WAITING, note=self._why_none())
                    for call in ready:
                        yield from self._hear(call)
        finally:
            for member in self.members.values():
                ray.kill(member.actor)

    def _shrink_to_fit(self) -> None:
        """Workers are sized for the largest node, and that may have been lost since."""
        shape = pool_shape(self.compute, _nodes(), self.logs) if self.compute.ray_address else self.shape
        if shape.cpus < self.shape.cpus and shape.gpus == self.shape.gpus:
            self.shape = shape
            for call in [call for call, member in self.members.items() if member.ready_at is None]:
                ray.kill(self.members.pop(call).actor)

    def _why_none(self) -> str:
        """Empty if the cluster is only busy. One without a fitting node is given time to grow."""
        cpus, gpus = self.shape.cpus, self.shape.gpus
        if any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in _nodes()):
            self.fitted_at = time.monotonic()
            return ""
        cause, minutes = f"no node of the Ray cluster has {cpus} CPUs and {gpus:g} GPUs", self.node_wait_minutes
        if time.monotonic() - self.fitted_at > minutes * 60:
            advice = "start a worker node, or lower compute.cpus_per_worker or gpus_per_worker"
            raise OSError(f"{cause}, and none came in {minutes:g} minutes; {advice}")
        return f"{cause}; the run fails unless one joins within {minutes:g} minutes"

    def _staff(self, is_planned: bool) -> None:
        if self.start_by and time.monotonic() > self.start_by:
            raise OSError(f"Ray started no worker in {START_TIMEOUT_S} s; see its raylet.err, or use --runner inline")
        idle = [call for call, member in self.members.items() if not member.tickets]
        for call in idle if is_planned and not self.queue else []:
            ray.kill(self.members.pop(call).actor)
        for _ in range(min(self.shape.workers - len(self.members), len(self.queue) - len(idle))):
            threads = str(self.shape.cpus)
            variables = {name: os.environ.get(name, threads) for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")}
            options = {"num_cpus": self.shape.cpus, "num_gpus": self.shape.gpus, "runtime_env": {"env_vars": variables}}
            actor_class: Any = ray.remote(Actor)
            actor = actor_class.options(**options).remote(self.shape.gpus > 0)
            self.members[actor.exchange.remote(None)] = Member(actor)

    def _hear(self, call: Any) -> Iterator[Event]:
        member = self.members[call]
        try:
            events: Any = ray.get(call)
        except (RayActorError, OutOfMemoryError, RayTaskError) as error:
            del self.members[call]
            yield from self._bury(member, error)
            return
        self.start_by, self.stillborn, self.fitted_at = None, 0, time.monotonic()
        member.ready_at = member.ready_at or time.monotonic()
        for event in events:
            if isinstance(event, Outcome):
                del member.tickets[event.log_id]
                # After an unforeseen error, such as CUDA's, the process may be of no use to the next log.
                member.is_leaving |= bool(event.trace) or time.monotonic() - member.ready_at > self.lease_s
            else:
                member.tickets[event.log_id].is_computing |= event.stage != READING
        del self.members[call]
        if member.is_leaving and not member.tickets:
            ray.kill(member.actor)
        else:
            self.members[member.actor.exchange.remote(self._assign(member))] = member
        yield from events

    def _assign(self, member: Member) -> Task | None:
        """A busy actor gets a second log to read only while enough are left for the others."""
        if not self.queue or member.is_leaving:
            return None
        held = [*member.tickets.values(), self.queue[0]]
        can_share = len(held) == 2 and held[0].is_computing and not any(ticket.deaths for ticket in held)
        if member.tickets and not (can_share and len(self.queue) >= self.shape.workers):
            return None
        ticket = self.queue.popleft()
        member.tickets[ticket.task.log_id] = ticket
        return ticket.task

    def _bury(self, member: Member, error: Exception) -> Iterator[Outcome]:
        ray.kill(member.actor)
        self.stillborn += member.ready_at is None
        if self.stillborn > ATTEMPTS * self.shape.workers:
            raise OSError(f"Ray's workers die as they start: {redacted(error)}")
        for log_id, ticket in reversed(member.tickets.items()):
            if ticket.deaths + 1 < ATTEMPTS:
                self.queue.appendleft(Ticket(ticket.task, ticket.deaths + 1))
            else:
                cause = f"its worker died {ATTEMPTS} times, perhaps for lack of memory ({type(error).__name__})"
                yield Outcome(log_id, "failed", cause, trace=redacted(error))
