import json
import os
import shutil
import signal
import urllib.request

import boto3
import pytest
from botocore.config import Config
from dagster import AssetKey, DagsterInstance, Definitions, build_sensor_context, materialize
from splatlabel.dagster_project.assets import labeling
from splatlabel.dagster_project.definitions import defs
from splatlabel.dagster_project.resources import Labeler
from splatlabel.dagster_project.sensors import register_logs
from splatlabel.storage.store import open_store

BOTH_LOGS = {"dagster/asset_partition_range_start": "sim-1", "dagster/asset_partition_range_end": "sim-2"}


@pytest.fixture
def instance():
    with DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        instance.add_dynamic_partitions("logs", ["sim-1", "sim-2"])
        yield instance


@pytest.fixture
def seaweed(server, eventually, free_port, tmp_path, monkeypatch):
    """A bucket on a real S3 server."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not on PATH; .ci/run installs it")
    parts = "master", "volume", "filer", "s3"
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    options = {"dir": tmp_path, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", **ports}
    options |= {"master.volumeSizeLimitMB": 64, "volume.max": 100, "s3": "true", "s3.port.iceberg": 0}
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
    client = boto3.session.Session().client("s3", config=Config(retries={"max_attempts": 0}))
    with server(["weed", "server", *(f"-{name}={value}" for name, value in options.items())], tmp_path / "weed.log"):
        eventually(lambda: client.create_bucket(Bucket="drives"))
        eventually(lambda: client.put_object(Bucket="drives", Key="ready", Body=b"."))
        yield "s3://drives"


def test_the_definitions_load():
    Definitions.validate_loadable(defs)
    assert {key.to_user_string() for key in labeling.keys} == {"drive_log", "detections", "labels", "splats"}


def test_the_sensor_registers_only_new_logs(archive, instance, tmp_path):
    instance.delete_dynamic_partition("logs", "sim-2")
    resources = {"labeler": Labeler(source=str(archive), out=str(tmp_path))}
    result = register_logs(build_sensor_context(instance=instance, resources=resources))
    assert [request.partition_keys for request in result.dynamic_partitions_requests] == [["sim-2"]]


def test_each_log_of_a_run_succeeds_or_fails_alone(own_archive, instance, tmp_path):
    shutil.rmtree(own_archive.root / "samples/sim-1")
    (tmp_path / "s.yaml").write_text("compute: {runner: inline}\ndenoiser: {mode: off}")
    files = {"source": own_archive, "out": tmp_path / "out", "config": tmp_path / "s.yaml"}
    labeler = Labeler(detections=str(own_archive.detections), **{name: str(path) for name, path in files.items()})
    options = {"instance": instance, "resources": {"labeler": labeler}, "tags": BOTH_LOGS, "raise_on_error": False}

    assert not materialize([labeling], selection="drive_log", **options).success
    assert instance.get_materialized_partitions(AssetKey("drive_log")) == {"sim-2"}
    assert not (tmp_path / "out/labels").exists()

    result = materialize([labeling], **options)
    assert "sweeps are lost" in str(result.failure_data_for_node("labeling").user_failure_data.metadata["causes"])
    assert instance.get_materialized_partitions(AssetKey("splats")) == {"sim-2"}
    event = instance.get_latest_materialization_event(AssetKey("labels"))
    assert event.asset_materialization.metadata["frames"].value == 6


def test_s3_dagster_and_ray_give_the_labels_of_a_folder(
    archive, seaweed, upload, instance, label, rows, assert_same_labels, tmp_path
):
    source, out = upload(archive.root, f"{seaweed}/raw"), open_store(f"{seaweed}/out")
    labeler = Labeler(source=source, out=out.address, detections=f"{source}/detections.json")
    assert materialize([labeling], instance=instance, resources={"labeler": labeler}, tags=BOTH_LOGS).success
    assert instance.get_materialized_partitions(AssetKey("labels")) == {"sim-1", "sim-2"}

    for key in (f"{table}/{name}" for table in ("labels", "review") for name in out.children(table)):
        open_store(tmp_path / "fetched").write(key, out.read(key))
    label(archive, tmp_path / "local", settings={"denoiser": {}})
    assert_same_labels(rows(tmp_path / "fetched"), rows(tmp_path / "local"))
    assert "scene.json" in out.children(f"splats/sim-1/{out.children('splats/sim-1')[0]}")

    again = label(
        source, out.address, settings={"denoiser": {}, "filter": {"threshold": 0.3}}, detections=labeler.detections
    )
    assert [outcome.status for outcome in again.values()] == ["published"] * 2


def test_the_ui_serves_the_sources_logs(splatlabel, archive, server, eventually, free_port, tmp_path):
    port = free_port()
    query = json.dumps({"query": '{assetNodeOrError(assetKey: {path: ["labels"]}) {... on AssetNode {partitionKeys}}}'})
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/graphql", query.encode(), {"Content-Type": "application/json"}
    )

    def partitions():
        with urllib.request.urlopen(request, timeout=30) as response:
            return json.load(response)["data"]["assetNodeOrError"]["partitionKeys"]

    options = ["--out", tmp_path / "out", "--detections", archive.detections, "--port", str(port)]
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with server([splatlabel, "ui", archive.root, *options], tmp_path / "ui.log", signal.SIGINT, env=environment):
        assert eventually(partitions) == ["sim-1", "sim-2"]
