"""Times every interface, with its peak memory, and prints the tables of docs/speed.md.

    python benchmarks/speed.py --data DATA --judge score.py --work DIR [PART]...

DATA and the judge are those of accuracy.py. SeaweedFS's `weed` must be on PATH, and the machine idle. On two cores it
takes about 150 minutes. DIR keeps the inputs and the figures: a part that is run again replaces only its own.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import boto3
import dagster_ui
from shared import SPLATLABEL, judged, parser_for
from speed_peers import FLEET, SIMULATED, SNAPSHOTS
from splatlabel.storage.store import open_store
from stopwatch import measured

PEERS = sys.executable, Path(__file__).with_name("speed_peers.py")
VIEWER = Path(__file__).with_name("viewer.py")
S3_PORT = 8333
S3_STARTS = 4  # after some starts, SeaweedFS 4.18 keeps two cores busy for as long as it runs
S3_VARIABLES = {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "testtest",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
SCENE, KITTI = "scene-0103", "KITTI, 10 Hz"
STOCK, BARE = "stock DETR-R50 alone", "a bare loop over the stages"
WORKERS = {1: "label, one one-core worker", 2: "label, two one-core workers"}
RATIOS = (  # a log, and the two cases whose times are divided
    (SCENE, "label, cold", STOCK),
    (SCENE, "label --preset fast, cold", STOCK),
    (SCENE, "label, cached", STOCK),
    (SCENE, "label --sensors camera, cold", "label, cold"),
    (FLEET, "label, Dagster and S3", BARE),
    (FLEET, *WORKERS.values()),
    (SNAPSHOTS, *WORKERS.values()),
)


class Bench:
    def __init__(self, args: Namespace) -> None:
        self.args, self.work, self.file = args, args.work, args.work / "results.json"
        self.results: dict[str, dict[str, Any]] = json.loads(self.file.read_text()) if self.file.exists() else {}

    def fresh(self) -> Path:
        return Path(mkdtemp(dir=self.work / "scratch"))

    def simulated(self, name: str) -> Path:
        if not (folder := self.work / name.replace(" ", "-")).exists():
            subprocess.run([*PEERS, "simulate", name, partial := self.fresh()], check=True)
            partial.rename(folder)
        return folder

    def emptied(self, name: str) -> Path:
        """An output that later parts read."""
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def note(self, log: str, case: str, figures: dict[str, Any]) -> None:
        self.results.setdefault(log, {}).setdefault(case, {}).update(figures)
        self.file.write_text(json.dumps(self.results, indent=1))
        print(f"{log}, {case}: {figures}", flush=True)

    @contextmanager
    def timing(self, log: str, case: str) -> Iterator[None]:
        with measured() as cost:
            yield
        self.note(log, case, {name: round(value, 2) for name, value in asdict(cost).items()})

    def time(self, log: str, case: str, *command: str | Path) -> None:
        with self.timing(log, case):
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def label(self, log: str, case: str, source: str | Path, out: str | Path, *options: str | Path) -> None:
        self.time(log, case, SPLATLABEL, "label", source, "--out", out, *options)
        status = subprocess.run([SPLATLABEL, "status", out, "--json"], check=True, capture_output=True).stdout
        self.note(log, case, {"stages": json.loads(status)["logs"][-1]["seconds"]})

    def label_scene(self, case: str, out: Path, *options: str | Path) -> None:
        self.label(SCENE, case, self.args.data / "nuscenes", out, *options)
        scores = judged(self.args.judge, self.args.data / "nuscenes", out)
        self.note(SCENE, case, {"ap": [scores[name]["AP"] for name in ("car", "pedestrian")]})

    def label_on_workers(self, log: str, *options: str | Path) -> Path:
        for count, case in WORKERS.items():
            (config := self.fresh() / "c.yaml").write_text(f"compute: {{workers: {count}, cpus_per_worker: 1}}")
            source, out = self.simulated(log), self.emptied(f"{log}, labelled")
            self.time(log, case, SPLATLABEL, "label", source, "--out", out, *options, "--config", config)
        return out

    @contextmanager
    def s3(self, source: Path) -> Iterator[tuple[str, str]]:
        """A server with a copy of the source. Gives the addresses of that and of an output."""
        options = f"""-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64
            -volume.max=100 -s3 -s3.port={S3_PORT} -s3.port.iceberg=0""".split()
        files, copy = open_store(source), open_store("s3://drives/source")
        for _ in range(S3_STARTS):
            command = ["weed", "server", f"-dir={self.fresh()}", *options]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
                try:
                    dagster_ui.wait_for(lambda: socket.create_connection(("127.0.0.1", S3_PORT)).close() is None)
                    boto3.client("s3").create_bucket(Bucket="drives")
                    for key in files.walk():
                        copy.write(key, files.read(key))
                    with measured() as idle:
                        time.sleep(2)
                    if idle.cpu_s < 1:
                        yield copy.address, "s3://drives/out"
                        return
                finally:
                    server.kill()
        sys.exit("the machine is busy, although the S3 server has nothing to do")

    def through_dagster(self, log: str, case: str, source: str | Path, out: str | Path, *options: str | Path) -> None:
        """From the launch of a backfill until its last run has ended. The servers run already, as a team's do."""
        with dagster_ui.dagster(self.fresh(), source, out, *options):
            with self.timing(log, case):
                dagster_ui.backfill()
            labelled = dagster_ui.partition_counts()["numMaterialized"]
            assert labelled == len(dagster_ui.node("partitionKeys")["partitionKeys"])

    def read(self, log: str, out: Path) -> None:
        for name in ("nuscenes", "kitti"):
            self.time(log, f"export, {name}", SPLATLABEL, "export", out, "--format", name, "--to", self.fresh())
        self.time(log, "DriveDataset, an epoch", *PEERS, "dataset", out)
        with self.timing(log, case := "view, until the splats show"):
            shown = subprocess.run([sys.executable, VIEWER, out], check=True, capture_output=True, text=True).stdout
        self.note(log, case, {"wall_s": float(re.findall(r"([\d.]+) s;", shown)[-1])})  # without the browser's start

    def fit(self, log: str, labelled: Path) -> None:
        out, narrow = shutil.copytree(labelled, self.fresh() / "out"), ("--width", "400")
        self.time(log, "reconstruct", SPLATLABEL, "reconstruct", out)
        self.time(log, "render --video", SPLATLABEL, "render", out, "--video", *narrow, "--to", self.fresh())
        self.time(log, "rerig", SPLATLABEL, "rerig", out, "--up", "1", *narrow, "--to", self.fresh())


def cold(bench: Bench) -> None:
    """It begins with a run that is not timed, in which numba compiles and the models' files get read."""
    one = bench.simulated("one frame")
    for sensors in ("all", "camera"):
        command = [SPLATLABEL, "label", bench.args.data / "kitti", "--out", bench.fresh(), "--sensors", sensors]
        subprocess.run([*command, "--cache", bench.work / "warm-up"], check=True, stdout=subprocess.DEVNULL)
    bench.time(SCENE, STOCK, *PEERS, "stock", bench.args.data / "nuscenes" / "samples")
    bench.label_scene("label, cold", bench.emptied("scene"))
    bench.label_scene("label --preset fast, cold", bench.fresh(), "--preset", "fast")
    bench.label_scene("label --sensors camera, cold", bench.fresh(), "--sensors", "camera")
    bench.label(KITTI, "label, cold", bench.args.data / "kitti", bench.emptied("kitti"))
    bench.label("one frame", "label, cold", one, bench.fresh())


def cached(bench: Bench) -> None:
    source, cache = bench.args.data / "nuscenes", ("--cache", bench.work / "scene" / "cache")
    bench.label_scene("label, cached", out := bench.fresh(), *cache)
    bench.time(SCENE, "label, nothing to do", SPLATLABEL, "label", source, "--out", out, *cache)
    bench.time("none", "--help", SPLATLABEL, "--help")
    bench.label_scene("label --sensors camera, cached", bench.fresh(), "--sensors", "camera", *cache)
    bench.through_dagster(SCENE, "label, cached, Dagster", source, bench.fresh(), *cache)
    with bench.s3(source) as addresses:
        bench.label(SCENE, "label, cached, S3", *addresses, *cache)
    cache = "--cache", bench.work / "kitti" / "cache"
    bench.label(KITTI, "label, cached", bench.args.data / "kitti", bench.fresh(), *cache)


def lengths(bench: Bench) -> None:
    for log in SIMULATED:
        source, out = bench.simulated(log), bench.emptied(f"{log}, labelled")
        bench.label(log, "label, 2D boxes supplied", source, out, "--detections", source / "detections.json")


def fleet(bench: Bench) -> None:
    source = bench.simulated(FLEET)
    supplied = "--detections", source / "detections.json"
    bench.time(FLEET, BARE, *PEERS, "bare", source, bench.fresh())
    with bench.s3(source) as addresses:
        bench.through_dagster(FLEET, "label, Dagster and S3", *addresses, *supplied)
    out = bench.label_on_workers(FLEET, *supplied)
    bench.time(FLEET, "label, nothing to do", SPLATLABEL, "label", source, "--out", out, *supplied)


def workers(bench: Bench) -> None:
    """With the 2D detector, as most runs are."""
    bench.label_on_workers(SNAPSHOTS)


def reading(bench: Bench) -> None:
    for log in ("one frame", *SIMULATED, FLEET):  # the first compiles, and its figures are replaced
        bench.read(log, bench.work / f"{log}, labelled")
    bench.read(KITTI, bench.work / "kitti")
    bench.read(SCENE, bench.work / "scene")


def scenes(bench: Bench) -> None:
    for _ in range(2):  # as in `reading`
        bench.fit("one frame", bench.work / "one frame, labelled")
    bench.fit(KITTI, bench.work / "kitti")
    bench.fit(SCENE, bench.work / "scene")


def long_scenes(bench: Bench) -> None:
    for log in ("40 frames", "400 frames"):
        bench.fit(log, bench.work / f"{log}, labelled")


def report(results: dict[str, dict[str, Any]]) -> None:
    print("\n| Log | Case | Time (s) | CPU (s) | Peak (GB) | Car and pedestrian AP | Stages (s) |\n" + "|---" * 7 + "|")
    for log, cases in results.items():
        for case, each in cases.items():
            stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in each.get("stages", {}).items())
            costs = f"{each['wall_s']:.1f} | {each['cpu_s']:.1f} | {each['peak_gb']:.1f}"
            print(f"| {log} | {case} | {costs} | {', '.join(map(str, each.get('ap', ())))} | {stages} |")
    for log, ours, other in RATIOS:
        if results.get(log, {}).keys() >= {ours, other}:
            wall, cpu = (results[log][ours][name] / results[log][other][name] for name in ("wall_s", "cpu_s"))
            print(f"\n{log}: {ours} takes {wall:.2f} times as long as {other}, and {cpu:.2f} times the CPU.")


PARTS = {part.__name__: part for part in (cold, cached, lengths, fleet, workers, reading, scenes, long_scenes)}

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}, in this order; default: all")
    for option in ("--data", "--judge", "--work"):
        parser.add_argument(option, type=lambda text: Path(text).resolve(), required=True)
    arguments = parser.parse_args()
    if set(arguments.parts) - set(PARTS):
        parser.error("give only the parts that --help lists")
    os.environ.update(S3_VARIABLES)
    benchmark = Bench(arguments)
    for wanted in arguments.parts or PARTS:
        (arguments.work / "scratch").mkdir(parents=True, exist_ok=True)
        PARTS[wanted](benchmark)
        shutil.rmtree(arguments.work / "scratch")
    report(benchmark.results)
