"""Each fault must end in the labels of a clean run, and readers must never see part of a log."""

import errno
import itertools
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.config import Config
from botocore.retries.standard import ExponentialBackoff
from splatlabel.pipelines import run
from splatlabel.pipelines.labeling import worker
from splatlabel.pipelines.plan import Selection
from splatlabel.storage import s3
from splatlabel.storage.output import Output
from splatlabel.storage.store import FolderStore, open_store

TABLES = "labels", "review", "frames"


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def source(fleet):
    return fleet(3)


@pytest.fixture(scope="module")
def clean(source, label, tmp_path_factory):
    out = tmp_path_factory.mktemp("clean")
    label(source, out)
    return out


def tables(out):
    store = open_store(out)
    return {key: store.read(key) for top in TABLES for key in store.walk(top) if key.endswith(".parquet")}


@pytest.fixture
def proposed(monkeypatch):
    """How often the model ran on each log."""
    counts, propose = Counter(), worker.propose
    monkeypatch.setattr(worker, "propose", lambda log, *rest: counts.update([log.log_id]) or propose(log, *rest))
    return counts


def test_a_crash_at_any_write_loses_no_finished_work(source, clean, label, proposed, tmp_path, monkeypatch):
    write, expected = FolderStore.write, {key: data for key, data in tables(clean).items() if "log-000" in key}
    for crash in itertools.count(2):  # the first two writes mark the output and store the scene
        out, written = tmp_path / str(crash), []

        def dying(store, key, data, written=written, crash=crash):
            if len(written) == crash:
                raise Killed
            if "/objects/" not in key:
                written.append(key)
            write(store, key, data)

        with monkeypatch.context() as patch:
            patch.setattr(FolderStore, "write", dying)
            try:
                label(source, out, "log-000")
                break
            except Killed:
                assert tables(out).items() <= expected.items()
        proposed.clear()
        label(source, out, "log-000")
        assert (tables(out), proposed, len(Output(out).manifest("log-000").history)) == (expected, {}, 1)
        shutil.rmtree(out)
    assert crash > 12


def test_a_full_disk_stops_the_run_and_the_next_one_finishes(source, clean, label, proposed, tmp_path, monkeypatch):
    def fsync(_):
        if (tmp_path / "status/log-000.json").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fsync)
        patch.setattr(run, "FAULTS_IN_A_ROW", 1)
        outcomes = label(source, tmp_path)
    assert [outcome.status for outcome in outcomes.values()] == ["published", "failed", "stopped"]
    assert "No space left" in outcomes["log-001"].detail
    assert not list(tmp_path.rglob("*.partial"))
    label(source, tmp_path)
    assert (tables(tmp_path), proposed["log-000"]) == (tables(clean), 1)


def test_two_runs_on_one_log_publish_it_once(source, clean, label, tmp_path, monkeypatch):
    both, alone, propose, publish = threading.Barrier(2), threading.Lock(), worker.propose, worker.publish

    def in_turn(*args):
        both.wait(120)
        with alone:  # numba's threads are not to be shared
            return propose(*args)

    monkeypatch.setattr(worker, "propose", in_turn)
    monkeypatch.setattr(worker, "publish", lambda *args: (both.wait(120), publish(*args))[1])
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: label(source, tmp_path, "log-000")["log-000"], range(2)))
    assert [(outcome.status, outcome.trace) for outcome in results] == [("published", "")] * 2
    assert tables(tmp_path) == {key: data for key, data in tables(clean).items() if "log-000" in key}
    assert len(Output(tmp_path).manifest("log-000").history) == 1


def test_corrupt_logs_are_retried_alone(source, clean, label, proposed, tmp_path):
    broken = source.copy(tmp_path / "source")
    for path in broken.files("log-001", "CAM_FRONT"):
        path.write_bytes(b"rubbish")
    assert [outcome.status for outcome in label(broken, tmp_path / "out").values()] == [
        "published",
        "failed",
        "published",
    ]
    shutil.copytree(source.root / "samples", broken.root / "samples", dirs_exist_ok=True)
    assert list(label(broken, tmp_path / "out", selection=Selection(failed=True))) == ["log-001"]
    assert (tables(tmp_path / "out"), set(proposed.values())) == (tables(clean), {1})


@pytest.fixture
def unreliable_s3(moto_endpoint, monkeypatch):
    """A proxy before the S3 server that spoils one request in five. A lost answer is to a request that took effect."""
    rng, faults, done = random.Random(0), Counter(), threading.Event()

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = rng.choices([None, 500, 503, "timeout", "lost answer", "cut"], [80, 7, 7, 1, 3, 2])[0]
            if "/manifests/" in self.path and self.command == "PUT" and not faults["commit"]:
                fault, faults["commit"] = "lost answer", 1
            faults[fault] += 1
            self.close_connection = True
            if fault in (500, 503):
                return self.send_error(fault)
            if fault == "timeout":
                return done.wait(5)
            server = HTTPConnection(moto_endpoint.removeprefix("http://"))
            server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = server.getresponse()
            data = response.read()
            if fault != "lost answer":
                self.send_response_only(response.status)
                for header in response.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

        do_GET = do_PUT = do_HEAD = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,)).start()
        monkeypatch.setattr(s3, "CONFIG", s3.CONFIG.merge(Config(read_timeout=1)))
        monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda *_: 0)
        yield f"http://127.0.0.1:{proxy.server_port}", faults
        done.set()
        proxy.shutdown()


def test_s3_timeouts_and_errors_change_nothing(
    source, clean, bucket, upload, unreliable_s3, label, proposed, monkeypatch
):
    raw, (endpoint, faults) = upload(source.root, f"{bucket}/raw"), unreliable_s3
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        outcomes = label(raw, f"{bucket}/out", detections=str(source.detections))
    assert [(outcome.status, outcome.detail, outcome.lost) for outcome in outcomes.values()] == [
        ("published", "", {})
    ] * 3
    assert (tables(f"{bucket}/out"), set(proposed.values())) == (tables(clean), {1})
    assert len(faults) == 7
    assert len(Output(f"{bucket}/out").manifest("log-000").history) == 1
