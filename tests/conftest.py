import json
import os
import shutil
import socket
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from splatlabel.pipelines.runners.cluster import LOOPBACK_ONLY, NO_REPORTS

# No test may reach beyond loopback, or use the credentials of whoever runs it.
for name in [
    name
    for name in os.environ
    if name.startswith("AWS_") or name in ("RAY_ADDRESS", "DAGSTER_HOME", "SPLATLABEL_WEBHOOK")
]:
    del os.environ[name]
os.environ.update(
    NO_REPORTS | LOOPBACK_ONLY,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="testtest",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    DAGSTER_DISABLE_TELEMETRY="1",
)


# Two workers take files in this order. One compiles the kernels of labeling while the other compiles the renderer's and
# goes on to files that need none, so that nothing is compiled twice. Then come the longest, so that both end together.
FIRST = (
    *("test_labeling", "test_render", "test_store", "test_settings", "test_geometry", "test_kitti"),
    *("test_dagster", "test_reconstruct", "test_training", "test_deployment", "test_ray", "test_viewer"),
    *("test_video_scenes", "test_install", "test_offline", "test_real_drive"),
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (*FIRST, item.path.stem).index(item.path.stem))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SPLATLABEL_TEST_DATA"):
        pytest.skip("SPLATLABEL_TEST_DATA does not name a folder of real drives")
    return Path(os.environ["SPLATLABEL_TEST_DATA"]).resolve()


class Archive:
    """A folder in the nuScenes layout."""

    def __init__(self, root):
        self.root, self.detections = root, root / "detections.json"

    def __str__(self):
        return str(self.root)

    def copy(self, to):
        return Archive(shutil.copytree(self.root, to))

    def table(self, name):
        return json.loads((self.root / "v1.0-mini" / f"{name}.json").read_text())

    @contextmanager
    def editing(self, name):
        rows = self.table(name)
        yield rows
        (self.root / "v1.0-mini" / f"{name}.json").write_text(json.dumps(rows))

    def mistime(self, log_id):
        """Sets a camera's clock 300 ms ahead, so that the log is held back if its vehicle moves."""
        with self.editing("sample_data") as rows:
            for row in (row for row in rows if f"/{log_id}/CAM_FRONT/" in row["filename"]):
                row["timestamp"] += 300_000

    def files(self, log_id, sensor):
        return sorted((self.root / "samples" / log_id / sensor).iterdir())


@pytest.fixture(scope="session")
def drives():
    from splatlabel.models.sim import simulate

    return [simulate(seed, frames=6, image_width=192, cameras=3) for seed in (1, 2)]


@pytest.fixture(scope="session")
def archive(drives, tmp_path_factory):
    """The logs sim-1 and sim-2. Shared, so tests that change it take `own_archive`."""
    from splatlabel.pipelines.demo import save_drives

    root = tmp_path_factory.mktemp("archive")
    save_drives(drives, root)
    return Archive(root)


@pytest.fixture
def own_archive(archive, tmp_path):
    return archive.copy(tmp_path / "source")


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """Makes an archive of many very short logs, log-000 and so on. They are one drive, recorded a day apart."""
    from splatlabel.pipelines.demo import save_fleet

    def fleet(count):
        root = tmp_path_factory.mktemp("fleet")
        save_fleet(count, root)
        return Archive(root)

    return fleet


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status and all that it printed."""
    from splatlabel.pipelines.cli import main

    def cli(*args):
        capsys.readouterr()
        return main(list(map(str, args))), "".join(capsys.readouterr())

    return cli


@pytest.fixture
def webhook(monkeypatch):
    """Sets SPLATLABEL_WEBHOOK to a server that keeps what it is sent in `calls`, and answers with `status`."""
    from http.server import BaseHTTPRequestHandler, HTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.calls.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.status = [], 200
        monkeypatch.setenv("SPLATLABEL_WEBHOOK", f"http://127.0.0.1:{server.server_port}/hooks/open-sesame")
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def label():
    """Labels in this process, without the denoiser, and returns the outcomes by log."""
    from splatlabel.pipelines import run
    from splatlabel.pipelines.plan import Request
    from splatlabel.pipelines.settings import load_settings

    def label(source, out, *log_ids, settings=None, **options):
        overrides = {"denoiser": {"mode": "off"}, "compute": {"runner": "inline"}} | (settings or {})
        options.setdefault("detections", str(source.detections) if isinstance(source, Archive) else None)
        request = Request(str(source), str(out), load_settings(overrides=overrides), log_ids, **options)
        return {outcome.log_id: outcome for outcome in run.label(request)}

    return label


@pytest.fixture(scope="session")
def labelled(archive, label, tmp_path_factory):
    """The output for `archive`. Shared, so tests that change it take `own_output`."""
    out = tmp_path_factory.mktemp("labelled")
    outcomes = label(archive, out)
    assert [(outcome.status, outcome.trace) for outcome in outcomes.values()] == [("published", "")] * 2
    return out


@pytest.fixture
def own_output(labelled, tmp_path):
    return shutil.copytree(labelled, tmp_path / "out")


@pytest.fixture(scope="session")
def rows():
    """Reads tables of an output folder as any user would."""
    import pyarrow.dataset

    def rows(out, *names):
        tables = [pyarrow.dataset.dataset(Path(out) / name).to_table() for name in names or ("labels", "review")]
        return [row for table in tables for row in table.to_pylist()]

    return rows


@pytest.fixture(scope="session")
def splat_files():
    """The names and contents of a version's splats, as a refinement hands them in."""

    def splat_files(output, version):
        folder = Path(output.store.url(f"splats/{version.log_id}/{version.uncorrected}"))
        return [(str(path.relative_to(folder)), path.read_bytes()) for path in folder.rglob("*") if path.is_file()]

    return splat_files


@pytest.fixture(scope="session")
def tiny_detector(tmp_path_factory):
    """A folder with an untrained DETR, small enough to run in milliseconds."""
    import torch
    from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig

    torch.manual_seed(0)
    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    config = DetrConfig(backbone_config=backbone, num_queries=3, id2label={0: "car", 1: "person"}, **sizes)
    folder = tmp_path_factory.mktemp("tiny-detector")
    DetrForObjectDetection(config).save_pretrained(folder)
    DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def free_port():
    def free_port():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]

    return free_port


@pytest.fixture(scope="session")
def moto_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(moto_endpoint, monkeypatch):
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    name = uuid.uuid4().hex
    boto3.session.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def upload():
    from splatlabel.storage.store import open_store

    def upload(folder, address):
        store = open_store(address)
        for path in (path for path in folder.rglob("*") if path.is_file()):
            store.write(path.relative_to(folder).as_posix(), path.read_bytes())
        return address

    return upload


@pytest.fixture(scope="session")
def mutations():
    """Seeded damage to a file: bytes cut off, dropped, changed, or replaced by a telling word."""
    import random

    words = [b"null", b"NaN", b"-1", b"[]", b"{}", b'""', b"1e999", b"\xff", b"\n", b"[" * 2000]

    def mutations(data, count=150):
        rng = random.Random(len(data))
        for _ in range(count):
            start = rng.randrange(len(data))
            rest = data[start + rng.randint(1, 12) :]
            digit = next((i for i in range(start, len(data)) if data[i : i + 1].isdigit()), start)
            yield rng.choice(
                [
                    data[:start],
                    data[:start] + rest,
                    data[:start] + rng.choice(words) + rest,
                    data[:digit] + rng.choice([b"0", b"9", b"-1", b"1e99", b"9" * 30]) + data[digit + 1 :],
                ]
            )

    return mutations
