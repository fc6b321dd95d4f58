"""How Dagster's webserver and daemon are started for one source and output."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import yaml

from ..storage.digest import digest

DEFINITIONS = "splatlabel.dagster_project.definitions"
INSTANCE = {
    "telemetry": {"enabled": False},
    "nux": {"enabled": False},
    "concurrency": {"pools": {"granularity": "run", "default_limit": 1}},  # a local Ray takes the whole machine
    "run_monitoring": {"enabled": True, "max_runtime_seconds": 86_400},  # frees the pool after a power cut
}


def dagster_home(out: str) -> Path:
    """DAGSTER_HOME, or else a folder of this output's own. Its dagster.yaml is written only if there is none."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    home = Path(os.environ.get("DAGSTER_HOME") or state / "splatlabel" / digest(out)[:12]).resolve()
    home.mkdir(parents=True, exist_ok=True)
    if not (home / "dagster.yaml").exists():
        (home / "dagster.yaml").write_text(yaml.safe_dump(INSTANCE))
    return home


def dagster_command(options: Mapping[str, str], port: int) -> tuple[list[str], dict[str, str]]:
    """The command, and the environment variables from which the definitions take the options."""
    home = str(dagster_home(options["out"]))
    variables = {f"SPLATLABEL_{name.upper()}": value for name, value in options.items()}
    variables |= {"DAGSTER_HOME": home, "DAGSTER_DISABLE_TELEMETRY": "1"}
    variables["DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS"] = "900"  # for the first look at a large source
    address = ["--host", "127.0.0.1", "--port", str(port)]
    return [sys.executable, "-P", "-m", "dagster", "dev", "-m", DEFINITIONS, "-d", home, *address], variables
