"""What the terminal shows: progress bars, the closing summary and the evaluation's tables."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.table import Table

from .task import Event, Outcome

CAUSES_SHOWN = 3
LOGS_NAMED = 20  # in the summary; a larger run also keeps quiet about the logs that were unchanged
QUIET_REPORT_EVERY_S = 30  # where there is no terminal to draw bars in


def _console(stderr: bool = False) -> Console:
    """Names from users' files are text, never markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def size_text(size: float) -> str:
    return decimal(round(size))


def duration_text(seconds: float) -> str:
    return (
        f"{seconds / 3600:,.1f} h"
        if seconds >= 5400
        else f"{seconds / 60:.0f} min"
        if seconds >= 90
        else f"{seconds:.0f} s"
    )


def sensors_text(lidar_share: float) -> str:
    """Empty for the usual case."""
    if lidar_share == 1:
        return ""
    return f"LiDAR in {min(max(lidar_share, 0.01), 0.99):.0%} of the frames" if lidar_share else "from cameras alone"


def _cost(outcomes: Sequence[Outcome]) -> str:
    read, written, images = (sum(o.amounts[n] for o in outcomes) for n in ("read_bytes", "written_bytes", "images"))
    seconds = duration_text(sum(sum(outcome.seconds.values()) for outcome in outcomes))
    sizes = f"{size_text(read)} to read, about {size_text(written)} to write"
    return f"{sizes}, up to {images:,} images to detect, about {seconds} of one worker's time"


def estimate(outcomes: Sequence[Outcome]) -> str:
    planned = [outcome for outcome in outcomes if outcome.status == "planned"]
    return f"{len(planned)} of {len(outcomes)} logs need work" + f": {_cost(planned)}" * bool(planned)


def problem(outcomes: Sequence[Outcome]) -> str:
    """What went wrong in a run, in one line."""
    bad = [outcome for outcome in outcomes if outcome.is_bad]
    counts = ", ".join(f"{count} {status}" for status, count in Counter(outcome.status for outcome in bad).items())
    worst = max(bad, key=lambda outcome: outcome.status == "stopped")
    causes = [f"{each.log_id}: {each.detail}" for each in bad[:CAUSES_SHOWN]] + ["..."] * (len(bad) > CAUSES_SHOWN)
    cause = worst.detail if worst.status == "stopped" else "; ".join(causes)
    return f"of {len(outcomes)} logs, {counts}; {cause}"


def outcome_lines(outcome: Outcome) -> list[str]:
    facts = list(filter(None, (outcome.detail, sensors_text(outcome.lidar_share))))
    if counts := outcome.counts:
        accepted, review = sum(counts.accepted.values()), sum(counts.review.values())
        facts.append(
            f"{counts.frames} frames, {accepted} boxes accepted, {review} for review, {counts.gaussians:,} Gaussians"
        )
    if outcome.status == "planned":
        facts.append(_cost([outcome]))
    if outcome.status == "published":
        stages = ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in outcome.seconds.items() if seconds >= 0.5)
        facts.append(f"{sum(outcome.seconds.values()):.0f} s" + f" ({stages})" * bool(stages))
    lines = [f"{outcome.log_id}: {outcome.status}: {'; '.join(facts)}"]
    lines += [
        f"  warning: {c.name}: {c.message}" for c in outcome.checks if not c.passed and c.message not in outcome.detail
    ]
    lines += [f"  lost {path}: {cause}" for path, cause in list(outcome.lost.items())[:CAUSES_SHOWN]]
    if len(outcome.lost) > CAUSES_SHOWN:
        lines.append(f"  and {len(outcome.lost) - CAUSES_SHOWN} more lost files, listed in the log's version.json")
    return lines


def follow(events: Iterable[Event], logs: int) -> list[Outcome]:
    """Show a run as it goes. Outcomes are printed to standard output, and progress to standard error."""
    console, outcomes, reported = _console(stderr=True), [], time.monotonic()
    tasks: dict[str, tuple[str, TaskID]] = {}
    note = ""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    is_shared = console.is_terminal and _console().is_terminal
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


def summary(outcomes: Sequence[Outcome], out: str) -> str:
    statuses = Counter(outcome.status for outcome in outcomes)
    accepted: Counter[str] = sum((Counter(each.counts.accepted) for each in outcomes if each.counts), Counter())
    lines = [
        "Logs: " + ", ".join(f"{count} {status}" for status, count in statuses.items()) if outcomes else "No log fits"
    ]
    if accepted:
        lines.append("Accepted boxes: " + ", ".join(f"{count} {name}" for name, count in accepted.most_common()))
    groups = {
        "Without LiDAR in some or all frames": [each.log_id for each in outcomes if each.lidar_share < 1],
        "Failed": [each.log_id for each in outcomes if each.status == "failed"],
        "Held back, see `splatlabel status` and `release`": [each.log_id for each in outcomes if each.status == "held"],
    }
    for heading, named in groups.items():
        if named:
            lines.append(f"{heading}: {', '.join(named[:LOGS_NAMED])}" + ", ..." * (len(named) > LOGS_NAMED))
    if statuses["stopped"]:
        lines.append(f"Not labelled: {outcomes[-1].detail}")
    if outdated := sum(outcome.outdated for outcome in outcomes):
        lines.append(f"Labelled by other weights or code: {outdated}. Only `splatlabel backfill` redoes those.")
    if statuses["planned"]:
        lines.append(f"Estimate: {estimate(outcomes)}")
    if statuses["published"] or statuses["unchanged"]:
        lines.append(f"Output: {out} (labels/, review/, frames/, splats/)")
    return "\n".join(lines)


def _cell(value: float | str | None) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def print_table(first: str, rows: Mapping[str, Mapping[str, float | str | None]]) -> None:
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    table.add_column(first, overflow="fold")
    for heading in next(iter(rows.values())):
        table.add_column(heading, justify="right")
    for name, row in rows.items():
        table.add_row(name, *map(_cell, row.values()))
    _console().print("", table)


def print_evaluation(report: Mapping[str, Any]) -> None:
    detection, tracking = report.get("detection"), report.get("tracking")
    if detection:
        errors = {"trans_err": "ATE", "scale_err": "ASE", "orient_err": "AOE", "vel_err": "AVE"}
        rows = {
            name: {"AP": detection["mean_dist_aps"][name]}
            | {short: detection["label_tp_errors"][name][error] for error, short in errors.items()}
            | ({"AMOTA": tracking["label_metrics"]["amota"].get(name)} if tracking else {})
            | {f"AP\n{band}": ap for band, ap in zip(report["by_range"], by_range, strict=True)}
            for name, by_range in report["ap_by_range"].items()
        }
        print_table("nuScenes\nmetrics", rows)
        whole = (
            f"mAP {detection['mean_ap']:.3f} and NDS {detection['nd_score']:.3f} over all ten classes, present or not"
        )
        print(whole + (f"; AMOTA {_cell(tracking['amota'])}" if tracking else ""))
    groups = {"all": report["all"], **report["by_range"], **report["by_class"]}
    print_table(
        "within 1 m", {name: {key.replace("_", "\n"): v for key, v in row.items()} for name, row in groups.items()}
    )
