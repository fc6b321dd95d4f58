"""What a runner is given for one log, and what it reports back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from traceback import format_exception
from typing import TYPE_CHECKING, Literal

from ...models.checks import Check
from ...storage.errors import BadInput, redacted
from ...storage.records import Counts

if TYPE_CHECKING:
    from .host import Host

READING = "ingest"  # the stage that runs beside another log's computing


@dataclass(frozen=True)
class Progress:
    log_id: str
    stage: str
    done: int = 0
    total: int | None = None
    note: str = ""  # what the operator should hear of at once

    def __str__(self) -> str:
        stage = f"{self.stage} {self.done}/{self.total}" if self.total else self.stage
        return ": ".join(filter(None, (self.log_id, stage, self.note)))


@dataclass(frozen=True)
class Outcome:
    """`planned` is a dry run's answer, and `prepared` that of a run which ends before publishing.

    A log is `stopped` if its run gave up before the log's turn, and `written` by an export.
    """

    log_id: str
    status: Literal["published", "unchanged", "held", "skipped", "failed", "stopped", "planned", "prepared", "written"]
    detail: str = ""
    version_id: str | None = None
    counts: Counts | None = None
    lost: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # by stage; in a dry run, an estimate
    trace: str = ""  # of a failure that is not the input's fault
    checks: list[Check] = field(default_factory=list)  # only if this run made a version
    amounts: dict[str, int] = field(default_factory=dict)  # frames, images, read_bytes and written_bytes
    lasting: bool = False  # whether a failure is the log's own fault
    outdated: bool = False  # whether other models than the run's made the labels that stay
    lidar_share: float = 1.0  # of the keyframes, if this run made a version

    @property
    def is_bad(self) -> bool:
        return self.status in ("failed", "held", "stopped")


Event = Progress | Outcome


class Task(ABC):
    """Work on one log. It is pickled to an actor, and started again on another if that one dies."""

    log_id: str
    out: str

    @abstractmethod
    def run(self, host: "Host", scratch: Path) -> Iterator[Event]:
        """Progress whenever a stage begins, and last an outcome. An exception becomes the outcome too."""


def failure(log_id: str, error: Exception) -> Outcome:
    if isinstance(error, BadInput | OSError):
        return Outcome(log_id, "failed", redacted(error), lasting=isinstance(error, BadInput))
    cause = f"it ran out of memory: {error}" if isinstance(error, MemoryError) else f"{type(error).__name__}: {error}"
    return Outcome(log_id, "failed", redacted(cause), trace=redacted("".join(format_exception(error))))
