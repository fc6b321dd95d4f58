"""What several benchmarks use."""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splatlabel.models.drive import DriveLog
    from splatlabel.models.scene import Detections

SPLATLABEL = Path(sys.executable).with_name("splatlabel")


def parser_for(description: str | None) -> ArgumentParser:
    return ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)


def splatlabel(*arguments: object, is_quiet: bool = False) -> float:
    """Runs a command, and returns its peak memory in GB."""
    process = subprocess.Popen([SPLATLABEL, *map(str, arguments)], stdout=subprocess.DEVNULL if is_quiet else None)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    return usage.ru_maxrss / 1e6


def judged(judge: str | Path, truth: str | Path, labels: str | Path) -> dict[str, Any]:
    """The judge is a script that takes annotated tables and labels, and prints nuScenes' metrics as JSON."""
    return dict(json.loads(subprocess.check_output([sys.executable, judge, truth, labels])))


def observed(source: str | Path, cache: str | Path) -> "tuple[DriveLog, Mapping[str, Detections]]":
    """A source's first log and its 2D boxes, as labeling has them with the default settings."""
    from splatlabel.pipelines.labeling.job import Job
    from splatlabel.pipelines.labeling.worker import Worker
    from splatlabel.pipelines.plan import Plan, Request

    with TemporaryDirectory() as out:
        plan = Plan(Request(str(source), out, cache=str(cache)))
        job = next(plan.steps())
        assert isinstance(job, Job)
        return Worker(plan.recipe).evidence(job)[:2]
