"""Runs the operations at sizes that are too slow for the tests.

python benchmarks/operations.py backfill FOLDER      200 logs, 5 of them corrupt, through Dagster's daemon and Ray
python benchmarks/operations.py kills FOLDER         the driver is killed at 20 random moments, while a reader watches
python benchmarks/operations.py disk FOLDER          the disk fills up; needs `unshare --map-root-user --mount` in front
python benchmarks/operations.py plan FOLDER LOGS     discovery and planning with that many done; FOLDER may be in S3
python benchmarks/operations.py ui FOLDER LOGS       after `plan`: how long Dagster takes to answer the UI's queries
"""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import dagster_ui
import pyarrow.dataset
from shared import SPLATLABEL
from splatlabel.pipelines.demo import save_fleet
from splatlabel.pipelines.labeling.discovery import new_logs
from splatlabel.pipelines.plan import Plan, Request
from splatlabel.pipelines.settings import load_settings
from splatlabel.pipelines.status import status
from splatlabel.storage.ledger import Report, report_key, seal_of
from splatlabel.storage.output import TABLES, Output, manifest_key, mirror_keys
from splatlabel.storage.store import open_store


@contextmanager
def timed(what: str) -> Iterator[None]:
    wall, cpu = time.monotonic(), time.process_time()
    yield
    print(f"{what}: {time.monotonic() - wall:.1f} s, of which {time.process_time() - cpu:.1f} s of this process's CPU")


def label(source: Path, out: Path, *more: str) -> list[str]:
    return [SPLATLABEL, "label", str(source), "--out", str(out), "--detections", f"{source}/detections.json", *more]


def tables(out: Path) -> dict[str, bytes]:
    return {str(path.relative_to(out)): path.read_bytes() for top in TABLES for path in out.glob(f"{top}/*.parquet")}


def backfill(folder: Path) -> None:
    source, corrupt = folder / "source", {}
    detections = save_fleet(200, source)
    for number, sensor, damage in (
        (7, "CAM_FRONT", lambda data: data[:-300]),
        (42, "CAM_FRONT", lambda data: b"\xff" * len(data)),
        (43, "CAM_FRONT", lambda data: b"<html>"),
        (120, "CAM_FRONT", lambda data: data[: len(data) // 2]),
        (199, "CAM_FRONT", lambda data: b"\0"),
    ):
        for path in source.glob(f"samples/log-{number:03}/{sensor}/*"):
            corrupt[path] = path.read_bytes()
            path.write_bytes(damage(corrupt[path]))
    with dagster_ui.dagster(folder, source, folder / "out", "--detections", detections):
        with timed("Backfill"):
            dagster_ui.backfill()
        before = status(Output(folder / "out"))["logs"]
        print(
            dagster_ui.partition_counts(),
            *(f"{each['log_id']}: {each['cause']}" for each in before if each["cause"]),
            sep="\n",
        )
        input(f"See http://127.0.0.1:{dagster_ui.PORT}, and press Enter to mend the files and retry")
        for path, data in corrupt.items():
            path.write_bytes(data)
        dagster_ui.backfill(failed=True)
        print(dagster_ui.partition_counts())
    after = status(Output(folder / "out"))["logs"]
    print("Redone:", [new["log_id"] for old, new in zip(before, after, strict=True) if old != new])


def kills(folder: Path) -> None:
    source, out, rng, done = folder / "source", folder / "out", random.Random(0), threading.Event()
    save_fleet(30, source)
    subprocess.run(label(source, folder / "clean", "--denoiser", "off"), check=True, capture_output=True)
    whole = {
        top: Counter(pyarrow.dataset.dataset(folder / "clean" / top).to_table()["log_id"].to_pylist()) for top in TABLES
    }
    reads, published = Counter[bool](), Counter[str]()

    def read() -> None:
        while not done.wait(0.3):
            for top in (top for top in TABLES if any((out / top).glob("*.parquet"))):
                seen = Counter(pyarrow.dataset.dataset(out / top).to_table(["log_id"])["log_id"].to_pylist())
                reads[seen.items() <= whole[top].items()] += 1

    threading.Thread(target=read).start()
    for kill in range(21):
        with subprocess.Popen(label(source, out, "--denoiser", "off"), stdout=subprocess.PIPE, text=True) as driver:
            assert driver.stdout
            first = driver.stdout.readline() if kill % 4 else ""  # every fourth is killed while it starts
            first = (
                next((line for line in driver.stdout if ": published" in line), "") if ": unchanged" in first else first
            )
            if kill < 20:
                time.sleep(rng.uniform(0, 1 if first else 8))
                driver.kill()
            published.update(line.split(":")[0] for line in [first, *driver.stdout] if ": published" in line)
        print(f"After run {kill + 1}: {len(list(out.glob('manifests/*.json')))} logs", flush=True)
    done.set()
    commits = max(len(json.loads(path.read_text())["history"]) for path in out.glob("manifests/*.json"))
    print(f"Same bytes as a clean run: {tables(out) == tables(folder / 'clean')}")
    print(f"{reads[False]} of {reads.total()} reads saw part of a log")
    print(f"A log was published at most {max(published.values())} times, and has at most {commits} commits")


def disk(folder: Path) -> None:
    source, out, options = folder / "source", folder / "small" / "out", ("--denoiser", "off", "--runner", "inline")
    save_fleet(20, source)
    subprocess.run(label(source, folder / "clean", *options), check=True, capture_output=True)
    out.parent.mkdir()
    for mount in ("size=8m", "remount,size=200m"):
        subprocess.run(["mount", "-t", "tmpfs", "-o", mount, "tmpfs", out.parent], check=True)
        done = subprocess.run(label(source, out, *options), capture_output=True, text=True)
        print(
            f"Status {done.returncode}:",
            *(line for line in done.stdout.splitlines() if line.startswith(("Logs", "Not"))),
        )
    print(f"Same bytes as a clean run: {tables(out) == tables(folder / 'clean')}")


def _stand_ins(request: Request, names: list[str], done: int, manifest: bytes, model: Report) -> None:
    source, out = open_store(request.source), Output(request.out)
    out.each(lambda name: source.write(name, b"\x89MCAP0\r\n"), names)
    keys = (key for name in names[:done] for key in (manifest_key(name), *mirror_keys(name)))
    out.each(lambda key: out.store.write(key, manifest if key.endswith(".json") else b""), keys)
    first, stamps = Plan(request), out.store.walk()

    def report(name: str) -> None:
        keys = {
            "seal": seal_of(name, stamps.get),
            "stamp_key": first.stamp_key(name),
            "supplied_key": first.supplied_key,
        }
        standing = model.standing.model_copy(update=keys)
        out.store.write(report_key(name), model.model_copy(update={"log_id": name, "standing": standing}).encode())

    out.each(report, names[:done])


def plan(folder: str, count: int) -> None:
    """The logs are stand-ins for recordings. Each has the manifest and the report of a real log, and empty tables."""
    root, local = open_store(folder), Path(os.environ.get("TMPDIR", "/tmp")) / f"splatlabel-model-{os.getpid()}"
    source, out = open_store(root.url("source")), Output(root.url("out"))
    settings = load_settings(overrides={"discovery": {"quiet_minutes": 0}})
    request = Request(source.address, out.store.address, settings, mode="nightly")
    names = [f"car-{number % 50}/2025-{number // 50:05}x.mcap" for number in range(count + 10)]
    if not source.stamp(names[-1]):
        save_fleet(1, local / "source")
        subprocess.run(label(local / "source", local / "out", "--runner", "inline"), check=True, capture_output=True)
        manifest, report = ((local / "out" / key("log-000")).read_bytes() for key in (manifest_key, report_key))
        shutil.rmtree(local)
        with patch("os.fsync", lambda _: None):
            _stand_ins(request, names, count, manifest, Report.decode("", report))
    out.store.delete(["index.json"])
    with timed("Discovery"):
        assert len(new_logs(source.address, out.store.address, settings, set(names[:count]))[0]) == 10
    for index in ("without", "with"):
        with timed(f"Planning, {index} the index"):
            assert len(Plan(request).due()) == 10
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
    with timed("Status"):
        assert status(out)["states"] == {"published": count}


def ui(folder: Path, count: int) -> None:
    """Dagster's SQLite database gets one materialization of `labels` for each log, without a preview."""
    import sqlalchemy
    from dagster import AssetMaterialization, DagsterInstance
    from splatlabel.pipelines.cli.ui import dagster_home

    os.environ["DAGSTER_HOME"] = str(folder / "home")
    names = Output(folder / "out").log_ids()[:count]
    with DagsterInstance.from_config(str(dagster_home(""))) as instance:
        if not instance.get_dynamic_partitions("logs"):
            for start in range(0, count, 5000):
                instance.add_dynamic_partitions("logs", names[start : start + 5000])
            instance.report_runless_asset_event(AssetMaterialization("labels", partition=names[0]))
            columns = "run_id, dagster_event_type, timestamp, asset_key"
            copy = f"""INSERT INTO event_logs ({columns}, "partition", event)
                SELECT {columns}, :name, replace(event, :first, :name) FROM event_logs WHERE id = 1"""
            with instance.event_log_storage.index_connection() as connection:
                connection.execute(sqlalchemy.text(copy), [{"name": name, "first": names[0]} for name in names[1:]])
            instance.report_runless_asset_event(AssetMaterialization("labels", partition=names[0]))
    with dagster_ui.dagster(folder, folder / "source", folder / "out"):
        for what, fields in (
            ("Counts, first time", "partitionStats {numMaterialized}"),
            ("Counts", "partitionStats {numMaterialized}"),
            ("Each log's state", "assetPartitionStatuses {... on DefaultPartitionStatuses {materializedPartitions}}"),
            ("One log", f'assetMaterializations(partitions: ["{names[count // 2]}"], limit: 1) {{timestamp}}'),
        ):
            with timed(what):
                print(str(dagster_ui.node(fields))[:100])
        input(f"See http://127.0.0.1:{dagster_ui.PORT}, and press Enter to end")


if __name__ == "__main__":
    what, folder, *count = sys.argv[1:]
    if what == "plan":
        plan(folder, int(count[0]))
    else:
        {"backfill": backfill, "kills": kills, "disk": disk, "ui": ui}[what](Path(folder).resolve(), *map(int, count))
