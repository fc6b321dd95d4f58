"""Outcomes in words, for the terminal, Dagster and the webhook."""

from collections import Counter
from collections.abc import Sequence

from rich.filesize import decimal

from .runners.task import Outcome

CAUSES_SHOWN = 3
LOGS_NAMED = 20  # in the summary; a larger run also keeps quiet about the logs that were unchanged


def size_text(size: float) -> str:
    return decimal(round(size))


def duration_text(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"


def sensors_text(lidar_share: float) -> str:
    """Empty for the usual case."""
    if lidar_share == 1:
        return ""
    return f"LiDAR in {min(max(lidar_share, 0.01), 0.99):.0%} of the frames" if lidar_share else "from cameras alone"


def tally(outcomes: Sequence[Outcome]) -> str:
    """How many have each status."""
    return ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in outcomes).items())


def _first(texts: Sequence[str], most: int) -> list[str]:
    return [*texts[:most], "..."] if len(texts) > most else list(texts)


def _cost(outcomes: Sequence[Outcome]) -> str:
    read, written, images = (sum(o.amounts[n] for o in outcomes) for n in ("read_bytes", "written_bytes", "images"))
    seconds = duration_text(sum(sum(outcome.seconds.values()) for outcome in outcomes))
    sizes = f"{size_text(read)} to read, about {size_text(written)} to write"
    return f"{sizes}, up to {images:,} images to detect, about {seconds} of one worker's time"


def estimate(outcomes: Sequence[Outcome]) -> str:
    planned = [outcome for outcome in outcomes if outcome.status == "planned"]
    return f"{len(planned)} of {len(outcomes)} logs need work" + (f": {_cost(planned)}" if planned else "")


def problem(outcomes: Sequence[Outcome]) -> str:
    """What went wrong in a run, in one line."""
    bad = [outcome for outcome in outcomes if outcome.is_bad]
    worst = max(bad, key=lambda outcome: outcome.status == "stopped")
    causes = _first([f"{each.log_id}: {each.detail}" for each in bad], CAUSES_SHOWN)
    cause = worst.detail if worst.status == "stopped" else "; ".join(causes)
    return f"of {len(outcomes)} logs, {tally(bad)}; {cause}"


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
        facts.append(f"{sum(outcome.seconds.values()):.0f} s" + (f" ({stages})" if stages else ""))
    lines = [f"{outcome.log_id}: {outcome.status}: {'; '.join(facts)}"]
    lines += [
        f"  warning: {c.name}: {c.message}" for c in outcome.checks if not c.passed and c.message not in outcome.detail
    ]
    lines += [f"  lost {path}: {cause}" for path, cause in list(outcome.lost.items())[:CAUSES_SHOWN]]
    if len(outcome.lost) > CAUSES_SHOWN:
        lines.append(f"  and {len(outcome.lost) - CAUSES_SHOWN} more lost files, listed in the log's version.json")
    return lines


def summary(outcomes: Sequence[Outcome], out: str) -> str:
    statuses = Counter(outcome.status for outcome in outcomes)
    accepted: Counter[str] = sum((Counter(each.counts.accepted) for each in outcomes if each.counts), Counter())
    lines = [f"Logs: {tally(outcomes)}" if outcomes else "No log fits"]
    if accepted:
        lines.append("Accepted boxes: " + ", ".join(f"{count} {name}" for name, count in accepted.most_common()))
    groups = {
        "Without LiDAR in some or all frames": [each.log_id for each in outcomes if each.lidar_share < 1],
        "Failed": [each.log_id for each in outcomes if each.status == "failed"],
        "Held back, see `splatlabel status` and `release`": [each.log_id for each in outcomes if each.status == "held"],
    }
    for heading, named in groups.items():
        if named:
            lines.append(f"{heading}: {', '.join(_first(named, LOGS_NAMED))}")
    if statuses["stopped"]:
        lines.append(f"Not labelled: {outcomes[-1].detail}")
    if outdated := sum(outcome.outdated for outcome in outcomes):
        lines.append(f"Labelled by other weights or code: {outdated}. Only `splatlabel backfill` redoes those.")
    if statuses["planned"]:
        lines.append(f"Estimate: {estimate(outcomes)}")
    if statuses["published"] or statuses["unchanged"]:
        lines.append(f"Output: {out} (labels/, review/, frames/, splats/)")
    return "\n".join(lines)
