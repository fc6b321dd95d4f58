"""Starts `splatlabel ui`, and asks it what its pages would."""

import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shared import SPLATLABEL

PORT = 3457


def ask(query: str, **variables: Any) -> Any:
    body = json.dumps({"query": query, "variables": variables}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{PORT}/graphql", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as response:
        return next(iter(json.load(response)["data"].values()))


def node(fields: str) -> Any:
    """Of the asset `labels`."""
    return ask(f'{{assetNodeOrError(assetKey: {{path: ["labels"]}}) {{... on AssetNode {{{fields}}}}}}}')


def wait_for(condition: Callable[[], Any]) -> None:
    while True:
        with suppress(OSError, KeyError):
            if condition():
                return
        time.sleep(1)


@contextmanager
def dagster(folder: Path, source: str | Path, out: str | Path, *options: str | Path) -> Iterator[None]:
    """The folder gets its history and its log."""
    command = [SPLATLABEL, "ui", source, "--out", out, "--port", str(PORT), *options]
    variables = os.environ | {"DAGSTER_HOME": str(folder / "home")}
    with (folder / "ui.log").open("w") as log, subprocess.Popen(command, env=variables, stdout=log, stderr=log) as ui:
        try:
            wait_for(lambda: node("partitionKeys")["partitionKeys"])
            yield
        finally:
            ui.terminate()


def backfill(**config: Any) -> None:
    """Launches `plan_logs`, and waits until the runs that it planned have ended."""

    def statuses() -> list[str]:
        runs = ask('{runsOrError(filter: {pipelineName: "label_logs"}) {... on Runs {results {status}}}}')
        return [run["status"] for run in runs["results"]]

    before, location = len(statuses()), node("repository {location {name}}")["repository"]["location"]["name"]
    what = {
        "selector": {"repositoryLocationName": location, "repositoryName": "__repository__", "jobName": "plan_logs"},
        "runConfigData": {"ops": {"choose_logs": {"config": {"dry_run": False, **config}}}},
    }
    ask("mutation($what: ExecutionParams!) {launchRun(executionParams: $what) {__typename}}", what=what)
    wait_for(lambda: len(now := statuses()) > before and set(now) <= {"SUCCESS", "FAILURE"})


def partition_counts() -> dict[str, int]:
    return node("partitionStats {numMaterialized numFailed}")["partitionStats"]
