"""Tables in a terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def terminal(stderr: bool = False) -> Console:
    """Names from users' files are text, never markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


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
    terminal().print("", table)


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
