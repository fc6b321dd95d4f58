"""A run in a terminal: its progress, its outcomes and its exit status."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from ..runners.task import Event, Outcome
from ..summaries import LOGS_NAMED, outcome_lines, problem, summary, tally
from ..webhook import notify
from .console import terminal

if TYPE_CHECKING:
    from ...storage.export.base import Format

QUIET_REPORT_EVERY_S = 30  # where there is no terminal to draw bars in


def follow(events: Iterable[Event], logs: int) -> list[Outcome]:
    """Show a run as it goes. Outcomes are printed to standard output, and progress to standard error."""
    console, outcomes, reported = terminal(stderr=True), [], time.monotonic()
    tasks: dict[str, tuple[str, TaskID]] = {}
    note = ""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    is_shared = console.is_terminal and terminal().is_terminal
    with Bars(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=is_shared
    ) as bars:
        overall = bars.add_task("logs", total=logs)
        for event in events:
            if event.log_id in tasks and (isinstance(event, Outcome) or tasks[event.log_id][0] != event.stage):
                bars.remove_task(tasks.pop(event.log_id)[1])
            if isinstance(event, Outcome):
                outcomes.append(event)
                bars.advance(overall)
                if event.status != "stopped" and (event.status != "unchanged" or logs <= LOGS_NAMED):
                    print("\n".join(outcome_lines(event)), flush=True)
                if event.trace:
                    console.out(event.trace)
                continue
            if event.log_id not in tasks:
                tasks[event.log_id] = event.stage, bars.add_task(f"{event.log_id}: {event.stage}", total=event.total)
            bars.update(tasks[event.log_id][1], completed=event.done)
            is_due = not console.is_terminal and time.monotonic() - reported > QUIET_REPORT_EVERY_S
            if is_due or event.note not in ("", note):
                reported, note = time.monotonic(), event.note
                console.out(event)
    return outcomes


def report_run(events: Iterable[Event], logs: int, run_id: str, out: str, alerts: bool = True) -> int:
    """Show a run of any kind of task, call the webhook if it fails, and return the exit status."""
    with alerting(run_id, out, alerts) as alert:
        outcomes = follow(events, logs)
        print(summary(outcomes, out))
        if any(outcome.status == "published" for outcome in outcomes):
            print(f"Run: {run_id}")
        if causes := {outcome.log_id: outcome.detail for outcome in outcomes if outcome.is_bad}:
            alert(problem(outcomes), causes)
    return int(bool(causes))


@contextmanager
def alerting(run_id: str, out: str, alerts: bool) -> Iterator[Callable[[str, dict[str, str]], None]]:
    """Gives a call of the webhook, and makes it for a run that cannot start or go on."""

    def alert(problem: str, causes: dict[str, str]) -> None:
        try:
            if alerts:
                notify(run_id, out, problem, causes)
        except OSError as error:
            print(f"splatlabel: {error}", file=sys.stderr)

    try:
        yield alert
    except Exception as error:
        alert(str(error), {})
        raise


def report_export(events: Generator[Event, None, None], logs: int, form: "Format") -> int:
    with closing(events):
        outcomes = follow(events, logs)
    totals: Counter[str] = Counter()
    for outcome in outcomes:
        totals.update(outcome.amounts)
    amounts = ", ".join(f"{count:,} {name}" for name, count in totals.items())
    print(f"Logs: {tally(outcomes)}" + (f"; {amounts}" if amounts else ""))
    print(*form.notes, f"Output: {form.to.store.address}", sep="\n")
    return int(any(outcome.is_bad for outcome in outcomes))
