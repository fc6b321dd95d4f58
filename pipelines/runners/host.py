"""Carries out tasks in one process, and keeps their models loaded from one log to the next."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ...storage.output import Output
from ...storage.removal import erase
from ..scratch import scratch_folder
from .memory import keep_freed_memory
from .task import READING, Event, Outcome, Task, failure

if TYPE_CHECKING:
    import torch


class Host:
    def __init__(self, use_gpu: bool = True) -> None:
        self.use_gpu = use_gpu
        self._kept: dict[Hashable, Any] = {}
        self._computing, self._loading = threading.Lock(), threading.RLock()
        self._resources = ExitStack()
        keep_freed_memory()

    @cached_property
    def device(self) -> "torch.device":
        import torch

        from ...models.devices import best_device

        return best_device() if self.use_gpu else torch.device("cpu")

    @cached_property
    def scratch(self) -> Path:
        """For files that must outlast a task. It goes when the host does."""
        return self._resources.enter_context(scratch_folder())

    def kept[Kept](self, key: Hashable, load: Callable[[], Kept]) -> Kept:
        """Loaded when first needed, and once."""
        with self._loading:
            if key not in self._kept:
                self._kept[key] = load()
        return cast(Kept, self._kept[key])

    def do(self, task: Task) -> Iterator[Event]:
        """Progress, and last the outcome. Threads that call this read side by side, and compute in turn."""
        seconds: dict[str, float] = {}
        stage, since = READING, time.monotonic()
        try:
            with scratch_folder() as scratch, ExitStack() as turn:
                has_turn = False
                for event in task.run(self, scratch):
                    seconds[stage] = seconds.get(stage, 0.0) + time.monotonic() - since
                    if isinstance(event, Outcome):
                        outcome = event
                        break
                    if event.stage != READING and not has_turn:
                        has_turn = turn.enter_context(self._computing)
                    stage, since = event.stage, time.monotonic()
                    yield event
        except Exception as error:
            outcome = failure(task.log_id, error)
        with suppress(OSError):  # `collect` erases what a worker may not
            if (output := Output(task.out)).is_forgotten(task.log_id):
                outcome = Outcome(task.log_id, "skipped", "it was forgotten on request")
                erase(output, task.log_id)
        yield replace(outcome, seconds=seconds)
