"""`splatlabel status` and `compare` in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..summaries import sensors_text
from .console import print_table

LOGS_SHOWN = 50


def _row(facts: Mapping[str, Any]) -> dict[str, Any]:
    version = facts["version"] or {}
    share = version.get("accepted_share")
    return {
        "state": facts["state"],
        "frames": version.get("frames"),
        "LiDAR": f"{version['lidar_share']:.0%}" if version else None,
        "accepted": sum(version["accepted"].values()) if version else None,
        "share": None if share is None else f"{share:.0%}",
        "seconds": round(sum(facts["seconds"].values())) if facts["seconds"] else None,
        "day": facts["time"] and facts["time"][:10],
    }


def _troubles(facts: Mapping[str, Any]) -> list[str]:
    if facts["cause"]:
        stays = f" (version {facts['current']} stays published)" if facts["current"] else ""
        return [f"{facts['state']}: {facts['cause']}{stays}"]
    checks = facts["version"]["checks"] if facts["version"] else []
    return [f"warning: {check['name']}: {check['message']}" for check in checks if not check["passed"]]


def _print_details(facts: Mapping[str, Any]) -> None:
    print(f"\n{facts['log_id']}: {facts['state']}" + (f": {facts['cause']}" if facts["cause"] else ""))
    if facts["run_id"]:
        print(f"Run {facts['run_id']}, at {facts['time'][:19]} UTC")
    if facts["seconds"]:
        print("Seconds: " + ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in facts["seconds"].items()))
    if version := facts["version"]:
        share = f", {version['accepted_share']:.0%} of the boxes accepted" if version["accepted_share"] else ""
        print(f"Version {version['version_id']}: {version['frames']} frames, {version['tracks']} tracks{share}")
        if sensors := sensors_text(version["lidar_share"]):
            print(f"Sensors: {sensors}")
        print(f"Preview: {version['preview']}")
        classes = sorted({*version["accepted"], *version["review"]})
        print_table("class", {c: {part: version[part].get(c, 0) for part in ("accepted", "review")} for c in classes})
        print("\nChecks", *(f"  {c['name']}: {c['verdict']}: {c['message']}" for c in version["checks"]), sep="\n")
        print("\nLineage", *(f"  {name}: {value}" for name, value in version["lineage"].items() if value), sep="\n")
    if facts["history"]:
        print("\nHistory")
    for commit in facts["history"]:
        print(f"  {commit['time'][:19]}  {commit['version_id']} by {commit['run_id'][:8]}: {commit['state']}")


def _print_overview(logs: Sequence[Mapping[str, Any]]) -> None:
    newest = sorted(logs, key=lambda facts: facts["time"] or "", reverse=True)
    shown = sorted(newest, key=lambda facts: facts["state"] not in ("failed", "held"))[:LOGS_SHOWN]
    print_table("log", {facts["log_id"]: _row(facts) for facts in shown})
    if len(logs) > len(shown):
        print(f"and {len(logs) - len(shown)} more, which --json lists")
    if troubles := [f"{facts['log_id']}: {trouble}" for facts in shown for trouble in _troubles(facts)]:
        print("", *troubles, sep="\n")


def print_status(report: Mapping[str, Any]) -> None:
    logs = report["logs"]
    if logs and "history" in logs[0]:
        for facts in logs:
            _print_details(facts)
        return
    _print_overview(logs)
    states = dict(report["states"]) | ({"forgotten": len(report["forgotten"])} if report["forgotten"] else {})
    print("\nLogs: " + (", ".join(f"{count} {state}" for state, count in states.items()) or "none"))
    models = [facts["version"]["lineage"]["model"] for facts in logs if facts["version"]]
    if models:
        print("Models: " + ", ".join(f"{name} for {models.count(name)}" for name in sorted(set(models))))
    if report["pin"]:
        print(f"Nightly runs are pinned to {report['pin']['model']}")
    if report["snapshots"]:
        print(f"Snapshots: {', '.join(report['snapshots'])}")


def print_comparison(report: Mapping[str, Any]) -> None:
    for side, models in report["models"].items():
        print(f"{side.capitalize()}: {', '.join(models) or 'nothing'}")
    for first, rows in (("log", report["by_log"]), ("class", report["by_class"] | {"all": report["all"]})):
        print_table(first, {name: {k.replace("_", " "): v for k, v in row.items()} for name, row in rows.items()})
    print("\nAccepted boxes are the same if they have one class and frame, and centres within 1 m.")
    for log_id, states in report["not_compared"].items():
        print(f"{log_id}: not compared: {states['before']} before, {states['after']} after")
