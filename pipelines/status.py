"""How each log stands, as plain values. The terminal, the JSON and Dagster's UI all show these."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..models.checks import Check
from ..models.checks.drift import lidar_share_of
from ..storage.errors import no_such_log
from ..storage.ledger import Ledger, Report
from ..storage.output import MARK, PREVIEW, Output, version_folder
from ..storage.records import FORMAT_VERSION


def open_output(address: str) -> Output:
    output = Output(address)
    if not output.store.stamp(MARK):
        raise output.unpublished()
    return output


def chosen_logs(output: Output, wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    """All if none is named."""
    if unknown := set(wanted) - set(known):
        raise no_such_log(output.store.address, min(unknown), known)
    return list(dict.fromkeys(wanted or known))


def verdict(check: Check) -> str:
    if check.passed:
        return "passed" if check.conclusive else "inconclusive"
    return "failed" if check.holds_back else "warning"


def describe(output: Output, report: Report) -> dict[str, Any]:
    """Counts, checks and the preview are of the held version if there is one, and else of the current one."""
    standing, version, run = report.standing, report.version, report.run
    last = standing.setback or run
    facts: dict[str, Any] = {
        "log_id": report.log_id,
        "state": standing.state,
        "cause": standing.cause,
        "run_id": last and last.run_id,
        "time": last and last.time,
        "current": standing.current,
        "seconds": {stage: round(seconds, 2) for stage, seconds in run.seconds.items()} if run else {},
        "version": None,
    }
    if version:
        facts["version"] = {
            "version_id": version.version_id,
            **version.counts.model_dump(),
            "accepted_share": version.counts.accepted_share,
            "lidar_share": lidar_share_of(version.profile),
            "checks": [asdict(check) | {"verdict": verdict(check)} for check in version.checks],
            "preview": output.store.url(f"{version_folder(report.log_id, version.version_id)}/{PREVIEW}"),
            "lineage": {
                "source": version.origin.address,
                "format": version.origin.format,
                "source_log_id": version.origin.log_id,
                "model": version.models.name,
                **version.models.model_dump(),
                "taxonomy": version.naming.taxonomy,
                "calibration": version.calibration.name,
                "threshold": version.calibration.threshold,
                "splatlabel": version.splatlabel,
                "parent": version.parent,
            },
        }
    return facts


def history(output: Output, log_id: str) -> list[dict[str, Any]]:
    """Oldest first."""
    manifest = output.manifest(log_id)
    if not manifest:
        return []
    states = dict.fromkeys(manifest.retracted, "retracted") | dict.fromkeys(manifest.collected, "collected")
    states |= {manifest.current: "current"} if manifest.current else {}
    return [commit.model_dump() | {"state": states.get(commit.version_id, "kept")} for commit in manifest.history]


def status(output: Output, wanted: Sequence[str] = ()) -> dict[str, Any]:
    """Logs that are named come with their history."""
    ledger, pin = Ledger(output), output.pin()
    logs = [describe(output, report) for report in ledger.reports(chosen_logs(output, wanted, ledger.log_ids()))]
    for facts in logs if wanted else []:
        facts["history"] = history(output, facts["log_id"])
    return {
        "format_version": FORMAT_VERSION,
        "out": output.store.address,
        "states": Counter(facts["state"] for facts in logs),
        "pin": pin and {"model": pin.models.name, **pin.models.model_dump()},
        "snapshots": output.log_ids("snapshots"),
        "forgotten": sorted(output.forgotten()),
        "logs": logs,
    }
