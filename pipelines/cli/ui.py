"""`ui`: Dagster's webserver and daemon, for one source and output."""

import os
import signal
import socket
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path

from ...storage.errors import BadInput
from ...storage.store import open_store, stamps_of
from .arguments import add_inputs, add_ray, number, settings_of
from .demo import DEMO_FOLDER, demo_drive

DEFINITIONS = "splatlabel.dagster_project.definitions"
INSTANCE = {
    "telemetry": {"enabled": False},
    "nux": {"enabled": False},
    "concurrency": {"pools": {"granularity": "run", "default_limit": 1}},  # a local Ray takes the whole machine
    "run_queue": {"dequeue_interval_seconds": 2},  # the machine idles for this long between two runs
    "run_monitoring": {"enabled": True, "max_runtime_seconds": 86_400},  # frees the pool after a power cut
}


def add_ui(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=f"default: a simulated drive in {DEMO_FOLDER}")
    parser.add_argument("--out", help="a folder, or s3://...")
    add_inputs(parser)
    add_ray(parser)
    parser.add_argument("--port", type=number(int, 1, 65535), default=3000, help="on 127.0.0.1; default: %(default)s")


def run_ui(args: Namespace) -> int:
    from ...storage.sources import open_source
    from ..plan import Request, make_recipe

    if bool(args.source) != bool(args.out):
        raise BadInput("ui: give both SOURCE and --out, or neither for a simulated drive")
    try:
        socket.create_server(("127.0.0.1", args.port)).close()
    except OSError as error:
        raise BadInput(f"ui: port {args.port}: {os.strerror(error.errno or 0)}; name another with --port") from None
    if not args.source:
        args.source, args.detections, args.out = demo_drive(DEMO_FOLDER)
    names = "source", "out", "cache", "config", "detections", "proposals"
    addresses = {name: open_store(getattr(args, name)).address for name in names if getattr(args, name)}
    settings = settings_of(args, args.preset)
    open_source(args.source, settings.sampling, settings.source)  # mistakes are better met here than in the daemon
    make_recipe(Request(args.source, args.out, settings, detections=args.detections, dry_run=True))
    for address in filter(None, (args.detections, args.proposals)):
        if not stamps_of(address):
            raise BadInput(f"{address}: no such file")
    options = {name: getattr(args, name) for name in ("preset", "sensors", "ray") if getattr(args, name)}
    command, variables = _dagster_command(addresses | options, args.port)
    page = f"http://127.0.0.1:{args.port}/locations/{DEFINITIONS}/jobs/label_logs"
    print(f"Dagster is starting. In some seconds, open {page}")
    print("Press Materialize all and choose logs, or leave them to the nightly schedule. Ctrl-C ends Dagster.")
    print(f"Its history is in {variables['DAGSTER_HOME']}", flush=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a script's `&` ignores it, and Dagster then ignores SIGTERM too
    os.execve(command[0], command, os.environ | variables)


def dagster_home(out: str) -> Path:
    """DAGSTER_HOME, or else a folder of this output's own. Its dagster.yaml is written only if there is none."""
    import yaml

    from ...storage.digest import digest

    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    home = Path(os.environ.get("DAGSTER_HOME") or state / "splatlabel" / digest(out)[:12]).resolve()
    home.mkdir(parents=True, exist_ok=True)
    if not (home / "dagster.yaml").exists():
        (home / "dagster.yaml").write_text(yaml.safe_dump(INSTANCE))
    return home


def _dagster_command(options: Mapping[str, str], port: int) -> tuple[list[str], dict[str, str]]:
    """The command, and the environment variables from which the definitions take the options."""
    home = str(dagster_home(options["out"]))
    variables = {f"SPLATLABEL_{name.upper()}": value for name, value in options.items()}
    variables |= {"DAGSTER_HOME": home, "DAGSTER_DISABLE_TELEMETRY": "1"}
    variables["DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS"] = "900"  # for the first look at a large source
    # `dagster dev` advises `dg dev`, which is a further package. At the level `info`, each sensor reports each look.
    python = [sys.executable, "-P", "-W", "ignore:Function `dev_command`"]
    server = ["--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"]
    return [*python, "-m", "dagster", "dev", "-m", DEFINITIONS, "-d", home, *server], variables
