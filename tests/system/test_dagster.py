import json
import os
import shutil
import signal
import urllib.request

import pytest
from dagster import (
    AssetKey,
    AssetMaterialization,
    AssetRecordsFilter,
    DagsterEventType,
    DagsterInstance,
    DagsterRunStatus,
    Definitions,
    RunsFilter,
    build_sensor_context,
    instance_for_test,
    materialize,
)
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteRepositoryOrigin
from dagster._core.test_utils import create_run_for_test
from splatlabel.dagster_project import overview
from splatlabel.dagster_project.assets import labeling
from splatlabel.dagster_project.definitions import defs
from splatlabel.dagster_project.jobs import plan_logs
from splatlabel.dagster_project.partitions import range_tags
from splatlabel.dagster_project.reporting import PLAN_TAG
from splatlabel.dagster_project.resources import Labeler
from splatlabel.dagster_project.sensors import register_logs
from splatlabel.storage.errors import BadInput
from splatlabel.storage.output import Output
from splatlabel.storage.removal import forget

NODE = """{assetNodeOrError(assetKey: {path: ["labels"]}) {
    ... on AssetNode {partitionKeys repository {location {name}}}}}"""
BACKFILL = """mutation($what: LaunchBackfillParams!) {
    launchPartitionBackfill(backfillParams: $what) {... on LaunchBackfillSuccess {id: backfillId}}}"""
LAUNCH = """mutation($what: ExecutionParams!) {
    launchRun(executionParams: $what) {__typename ... on LaunchRunSuccess {run {runId}}}}"""
LABELS = AssetKey("labels")
BOTH_LOGS = {"dagster/asset_partition_range_start": "sim-1", "dagster/asset_partition_range_end": "sim-2"}


@pytest.fixture
def instance():
    with instance_for_test({"telemetry": {"enabled": False}, "run_queue": {"max_concurrent_runs": 1}}) as instance:
        instance.add_dynamic_partitions("logs", ["sim-1", "sim-2"])
        yield instance


def inline_labeler(archive, folder):
    (folder / "s.yaml").write_text("compute: {runner: inline}\ndenoiser: {mode: off}")
    files = {"source": archive, "out": folder / "out", "config": folder / "s.yaml", "detections": archive.detections}
    return Labeler(**{name: str(path) for name, path in files.items()})


def last_metadata(fetch, log_id):
    (record,) = fetch(AssetRecordsFilter(LABELS, asset_partitions=[log_id]), 1).records
    return {name: each.value for name, each in record.asset_event.metadata.items()}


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
    labeler = inline_labeler(own_archive, tmp_path)
    options = {"instance": instance, "resources": {"labeler": labeler}, "tags": BOTH_LOGS, "raise_on_error": False}

    assert not materialize([labeling], selection="drive_log", **options).success
    assert instance.get_materialized_partitions(AssetKey("drive_log")) == {"sim-2"}
    assert not (tmp_path / "out/labels").exists()

    result = materialize([labeling], **options)
    assert "images are lost" in str(result.failure_data_for_node("labeling").user_failure_data.metadata["causes"])
    assert instance.get_materialized_partitions(AssetKey("splats")) == {"sim-2"}
    shown = last_metadata(instance.fetch_materializations, "sim-2")
    assert (shown["frames"], shown["lineage"]["source"]) == (6, str(own_archive))
    assert {"accepted", "accepted_share", "seconds", "preview", "checks"} <= set(shown)
    assert "images are lost" in last_metadata(instance.fetch_observations, "sim-1")["cause"]
    entries = instance.all_logs(result.run_id, DagsterEventType.ASSET_CHECK_EVALUATION)
    checks = [entry.dagster_event.event_specific_data for entry in entries]
    assert [check.metadata["verdict"].value for check in checks if check.partition == "sim-1"] == ["inconclusive"] * 5
    assert Output(labeler.out).manifest("sim-2").history[0].run_id == result.run_id


def test_a_held_log_fails_its_check_and_is_not_materialized(own_archive, instance, tmp_path):
    own_archive.mistime("sim-2")
    resources = {"labeler": inline_labeler(own_archive, tmp_path)}
    result = materialize([labeling], instance=instance, resources=resources, tags=BOTH_LOGS, raise_on_error=False)
    entries = instance.all_logs(result.run_id, DagsterEventType.ASSET_CHECK_EVALUATION)
    failed = [each for entry in entries if not (each := entry.dagster_event.event_specific_data).passed]
    assert ("sim-2", "camera_lidar", "ERROR") in [(e.partition, e.check_name, e.severity.value) for e in failed]
    assert (result.success, instance.get_materialized_partitions(LABELS)) == (False, {"sim-1"})


def test_a_run_that_stops_cancels_the_rest_of_its_backfill(fleet, instance, tmp_path):
    source, origin = fleet(2), RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("here"), "repository")
    source.mistime("log-000")
    labeler, queued = inline_labeler(source, tmp_path), {"status": DagsterRunStatus.QUEUED}
    (tmp_path / "s.yaml").write_text((tmp_path / "s.yaml").read_text() + "\nchecks: {stop_after_held: 1}")
    instance.add_dynamic_partitions("logs", ["log-000", "log-001"])
    waiting = [
        create_run_for_test(instance, tags={PLAN_TAG: plan}, remote_job_origin=origin.get_job_origin("job"), **queued)
        for plan in ("ours", "another")
    ]
    (tags,) = range_tags(["log-000", "log-001"], {"log-000": 1, "log-001": 1})
    options = {"instance": instance, "resources": {"labeler": labeler}, "raise_on_error": False}
    assert not materialize([labeling], tags=tags | {PLAN_TAG: "ours"}, **options).success
    assert [instance.get_run_by_id(run.run_id).status.value for run in waiting] == ["CANCELED", "QUEUED"]


def test_a_forgotten_log_leaves_dagster_too(archive, instance, tmp_path):
    resources = {"labeler": inline_labeler(archive, tmp_path)}
    materialize([labeling], instance=instance, resources=resources, tags=BOTH_LOGS)
    for asset, partition in (("overview", None), ("labels", "sim-1"), ("labels", "sim-2")):
        instance.report_runless_asset_event(AssetMaterialization(asset, partition=partition))
    forget(Output(tmp_path / "out"), "sim-1")
    (request,) = register_logs(build_sensor_context(instance=instance, resources=resources)).dynamic_partitions_requests
    assert (type(request).__name__, request.partition_keys) == ("DeleteDynamicPartitionsRequest", ["sim-1"])
    assert instance.get_materialized_partitions(LABELS) == {"sim-2"}
    instance.delete_dynamic_partition("logs", "sim-1")
    assert not register_logs(build_sensor_context(instance=instance, resources=resources)).dynamic_partitions_requests


def test_the_overview_shows_what_the_command_line_did(own_archive, own_output, label, instance, tmp_path, monkeypatch):
    monkeypatch.setattr(overview, "SETTLED_AFTER_S", 0)
    shutil.rmtree(own_archive.root / "samples/sim-1")
    label(own_archive, own_output, "sim-1")
    options = {"instance": instance, "resources": {"labeler": inline_labeler(own_archive, tmp_path)}}
    result = overview.follow_output(build_sensor_context(**options))
    published, summary = result.asset_events
    assert (published.partition, "preview" in published.metadata) == ("sim-2", True)
    assert (summary.metadata["published"].value, summary.metadata["failed"].value) == (1, 1)
    assert "images are lost" in summary.metadata["to look at"].records[0].data["why"]
    assert not overview.follow_output(build_sensor_context(cursor=result.cursor, **options)).asset_events


def test_a_backfill_is_a_dry_run_unless_told_otherwise(archive, instance, tmp_path):
    resources = {"labeler": inline_labeler(archive, tmp_path)}
    config = {"ops": {"choose_logs": {"config": {"prefix": "sim-2"}}}}
    result = plan_logs.execute_in_process(config, instance=instance, resources=resources)
    (metadata,) = [event.step_output_data.metadata for event in result.all_events if event.is_successful_output]
    assert "1 of 1 logs need work" in metadata["estimate"].value
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("size_bytes", "last", "ranges"),
    [
        (10**9, 29, [(0, 0), (2, 26), (27, 29)]),
        (10**7, 199, [(0, 0), (2, 151), (152, 199)]),
        (0, 599, [(0, 0), (2, 501), (502, 599)]),
    ],
)
def test_runs_cover_just_the_wanted_partitions(size_bytes, last, ranges):
    keys = [str(number) for number in range(700)]
    runs = range_tags(keys, dict.fromkeys(["0", *keys[2 : last + 1]], size_bytes))
    assert [tuple(map(int, list(tags.values())[1:])) for tags in runs] == ranges


def test_a_password_in_the_environment_never_becomes_a_setting(monkeypatch):
    monkeypatch.setenv("SPLATLABEL_SOURCE", "s3://id:hunter2@bucket")
    with pytest.raises(BadInput, match=r"^s3://\.\.\.: an address must not hold credentials"):
        Labeler.from_environment()


def test_the_daemon_runs_a_night_and_a_backfill(
    splatlabel, fleet, server, eventually, free_port, webhook, processes, tmp_path
):
    """The backfill labels log-001. The night labels log-002 and fails on log-000. A run on Ray is cancelled."""
    source, port, home, out = fleet(3), free_port(), tmp_path / "home", tmp_path / "out"
    for path in source.files("log-000", "CAM_FRONT"):
        path.write_bytes(b"rubbish")
    (tmp_path / "s.yaml").write_text("denoiser: {mode: off}\ndiscovery: {quiet_minutes: 0}\ncompute: {runner: inline}")

    def ask(query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}/graphql", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=60) as response:
            (answer,) = json.load(response)["data"].values()
        return answer

    def ray_processes():
        return [command for command in processes(str(home)).values() if "ray::" in command or "/ray/" in command]

    options = ["--out", out, "--detections", source.detections, "--config", tmp_path / "s.yaml", "--port", str(port)]
    environment = os.environ | {"DAGSTER_HOME": str(home), "SPLATLABEL_NIGHTLY": "* * * * *"}
    with server([splatlabel, "ui", source.root, *options], tmp_path / "ui.log", signal.SIGINT, env=environment):
        node = eventually(lambda: (found := ask(NODE))["partitionKeys"] and found)
        assert node["partitionKeys"] == ["log-000", "log-001", "log-002"]
        backfill = ask(BACKFILL, what={"assetSelection": [{"path": ["labels"]}], "partitionNames": ["log-001"]})
        selector = {"repositoryLocationName": node["repository"]["location"]["name"], "jobName": "label_logs"}
        elsewhere = {"source": str(source), "out": str(tmp_path / "cancelled"), "detections": str(source.detections)}
        launch = {
            "selector": selector | {"repositoryName": "__repository__"},
            "runConfigData": {"resources": {"labeler": {"config": elsewhere | {"config": None}}}},
            "executionMetadata": {"tags": [{"key": "dagster/partition", "value": "log-001"}]},
        }
        run_id = ask(LAUNCH, what=launch)["run"]["runId"]
        eventually(lambda: any("ray::Actor" in command for command in ray_processes()))
        ask(f'mutation {{terminateRun(runId: "{run_id}") {{__typename}}}}')
        eventually(lambda: not ray_processes(), 30)
        call = eventually(lambda: webhook.calls, 300)[0]
        assert "images are lost" in call["logs"]["log-000"]
        with DagsterInstance.from_config(str(home)) as instance:
            assert instance.get_run_by_id(run_id).status == DagsterRunStatus.CANCELED
            assert instance.get_run_by_id(call["run_id"]).tags["dagster/priority"] == "10"
            eventually(lambda: instance.get_runs(RunsFilter(tags={"dagster/backfill": backfill["id"]}))[0].is_success)
            eventually(lambda: instance.get_materialized_partitions(LABELS) == {"log-001", "log-002"})
    assert (Output(out).log_ids(), bool(Output(out).pin())) == (["log-001", "log-002"], True)
    files = [tmp_path / "ui.log", *(path for path in (*home.rglob("*"), *out.rglob("*")) if path.is_file())]
    assert [path for path in files if b"open-sesame" in path.read_bytes()] == []
