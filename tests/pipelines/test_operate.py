"""The operator's commands."""

import io
import json
import shutil

import PIL.Image
import pyarrow.parquet as pq
import pytest
from splatlabel.pipelines.labeling import recipe, worker
from splatlabel.pipelines.stages.publish import publish_refinement
from splatlabel.storage import removal
from splatlabel.storage.errors import BadInput
from splatlabel.storage.output import Output
from splatlabel.storage.store import open_store

LOWER = {"filter": {"threshold": 0.3}}


@pytest.fixture
def shown(rows):
    """The version of each log that readers of the tables see."""

    def shown(out):
        pairs = {(row["log_id"], row["version_id"]) for row in rows(out, "labels", "review", "frames")}
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    return shown


@pytest.fixture
def relabelled(archive, own_output, label, shown):
    """The versions before and after the run `second-run`, which has another threshold."""
    first = shown(own_output)
    label(archive, own_output, settings=LOWER, run_id="second-run")
    return first, shown(own_output)


def test_status_shows_each_log(own_archive, own_output, label, cli, rows):
    shutil.rmtree(own_archive.root / "samples/sim-2/CAM_FRONT")
    label(own_archive, own_output, "sim-2")
    good, bad = json.loads(cli("status", own_output, "--json")[1])["logs"]
    accepted = [row for row in rows(own_output, "labels") if row["log_id"] == "sim-1"]
    every = [row for row in rows(own_output) if row["log_id"] == "sim-1"]
    assert good["version"]["accepted"]["bicycle"] == sum(row["category"] == "bicycle" for row in accepted)
    assert good["version"]["accepted_share"] == len(accepted) / len(every)
    assert (good["state"], len(good["version"]["checks"]), good["seconds"]["propose"] > 0) == ("published", 5, True)
    assert PIL.Image.open(good["version"]["preview"]).height == 480
    assert (bad["state"], bool(bad["current"])) == ("failed", True)
    assert "sim-2: failed: 6 of 18 images are lost" in cli("status", own_output)[1]
    assert f"{good['current']} by {good['run_id'][:8]}: current" in cli("status", own_output, "--log", "sim-1")[1]
    assert "the nearest is sim-1" in cli("status", own_output, "--log", "sim1")[1]
    assert cli("status", own_archive.root)[0] == 2
    (own_output / "manifests/sim-1.json").write_text("{")
    assert json.loads(cli("status", own_output, "--json")[1])["states"] == {"failed": 2}


def test_a_wrong_clock_holds_a_log_back_until_it_is_released(own_archive, own_output, label, cli, shown, monkeypatch):
    before = shown(own_output)
    own_archive.mistime("sim-2")
    options = "--out", own_output, "--detections", own_archive.detections, "--denoiser", "off", "--runner", "inline"
    for _ in range(2):
        status, text = cli("label", own_archive, *options, "--log", "sim-2")
        assert (status, "sim-2: held: camera_lidar: " in text, shown(own_output)) == (1, True, before)
        monkeypatch.setattr(worker, "propose", None)
    (held,) = json.loads(cli("status", own_output, "--json", "--log", "sim-2")[1])["logs"]
    assert cli("collect", own_output, "--keep-days", 0)[0] == cli("release", own_output, "--log", "sim-2")[0] == 0
    assert shown(own_output)["sim-2"] == held["version"]["version_id"] != before["sim-2"]
    assert label(own_archive, own_output, "sim-2", settings=LOWER)["sim-2"].status == "published"


def test_a_run_stops_when_too_many_logs_are_held_back(fleet, label, tmp_path):
    source = fleet(4)
    for number in range(4):
        source.mistime(f"log-{number:03}")
    outcomes = label(source, tmp_path, settings={"checks": {"stop_after_held": 2}})
    assert [outcome.status for outcome in outcomes.values()] == ["held", "held", "stopped", "stopped"]
    assert not (tmp_path / "labels").exists()
    assert label(source, tmp_path, "log-000", settings={"checks": {"hold": []}})["log-000"].status == "published"


def test_a_retracted_run_stays_out_until_it_is_restored(archive, own_output, relabelled, label, cli, shown):
    first, second = relabelled
    assert cli("retract", own_output, "--run", "second-r", "--dry-run")[0] == 0
    assert shown(own_output) == second
    assert cli("retract", own_output, "--run", "second-r")[0] == 0
    for settings in (LOWER, {}, LOWER):
        label(archive, own_output, settings=settings, mode="backfill")
        assert shown(own_output) == first
    cli("restore", own_output, "--run", "second-run", "--log", "sim-2")
    assert shown(own_output) == first | {"sim-2": second["sim-2"]}


def test_a_log_without_a_version_left_leaves_the_tables(archive, own_output, relabelled, label, cli, shown):
    cli("retract", own_output, "--log", "sim-1")
    assert label(archive, own_output, "sim-1", settings=LOWER)["sim-1"].status == "skipped"
    assert list(shown(own_output)) == ["sim-2"]
    cli("restore", own_output, "--log", "sim-1")
    assert shown(own_output) == relabelled[1]
    assert [cli("retract", own_output, *args)[0] for args in ([], ["--model", "none"], ["--run", "s"])] == [2, 2, 2]


def test_a_trial_is_compared_and_a_model_is_retracted(
    archive, own_output, label, cli, shown, rows, tmp_path, monkeypatch
):
    first = shown(own_output)
    monkeypatch.setattr(recipe, "code_digest", lambda: "new")
    label(archive, tmp_path / "trial", "sim-1", settings={"filter": {"threshold": 0.1}})
    figures = json.loads(cli("compare", own_output, tmp_path / "trial", "--json")[1])["all"]
    accepted, review = (sum(r["log_id"] == "sim-1" for r in rows(own_output, name)) for name in ("labels", "review"))
    assert (figures["same"], figures["new"], figures["gone"], figures["median_shift_m"]) == (accepted, review, 0, 0)
    assert "code new" in cli("compare", own_output, tmp_path / "trial")[1]
    label(archive, own_output, "sim-1", mode="backfill")
    assert shown(own_output) != first
    cli("retract", own_output, "--model", Output(own_output).current()[0].models.name)
    assert shown(own_output) == first


def test_a_restored_version_stays_until_a_backfill(archive, own_output, relabelled, label, cli, shown):
    first, second = relabelled
    cli("restore", own_output, "--version", first["sim-1"])
    label(archive, own_output, settings=LOWER)
    assert shown(own_output) == second | {"sim-1": first["sim-1"]}
    label(archive, own_output, settings=LOWER, mode="backfill")
    assert shown(own_output) == second


def test_a_refinement_stays_current_and_goes_with_its_parent(
    archive, own_output, relabelled, label, cli, shown, splat_files
):
    output = Output(own_output)
    (base,) = output.current(["sim-1"])
    publish_refinement(output, base, "fitted", splat_files(output, base), "third-run")
    label(archive, own_output, settings=LOWER, mode="backfill")
    assert shown(own_output)["sim-1"] == "fitted"
    with pytest.raises(BadInput, match="no longer its current version"):
        publish_refinement(output, base, "late", [], "fourth-run")
    cli("retract", own_output, "--run", "second-run")
    assert shown(own_output) == relabelled[0]


def test_collecting_spares_snapshots_and_recent_versions(archive, own_output, label, cli, shown, monkeypatch):
    def versions(top):
        return {path.name for path in own_output.glob(f"{top}/*/*")}

    first = shown(own_output)
    assert cli("snapshot", own_output, "v1", "--log", "sim-1")[0] == 0
    label(archive, own_output, settings=LOWER)
    second = shown(own_output)
    assert [cli("snapshot", own_output, name)[0] for name in ("v1", "../v2")] == [2, 2]
    for key in ("splats/sim-2/unfinished/ground.ply", "work/sim-2/checkpoint"):
        open_store(own_output).write(key, b"of a run that may still be going")
    cli("collect", own_output)
    cli("collect", own_output, "--keep-days", 0, "--dry-run")
    assert len(versions("splats")) == 5
    cli("collect", own_output, "--keep-days", 0)
    assert versions("versions") == versions("splats") - {"unfinished"} == {first["sim-1"], *second.values()}
    assert cli("restore", own_output, "--version", first["sim-2"])[0] == 2
    (member,) = json.loads((own_output / "snapshots/v1.json").read_text())["logs"]
    assert set(pq.read_table(own_output / member["labels"])["version_id"].to_pylist()) == {first["sim-1"]}
    cli("restore", own_output, "--snapshot", "v1")
    assert shown(own_output)["sim-1"] == first["sim-1"]
    monkeypatch.setattr(removal, "UNCLAIMED_S", 0)
    cli("collect", own_output, "--keep-days", 0)
    assert "unfinished" not in versions("splats")
    assert [path.suffix for path in own_output.glob("work/**/*.*")] == [".npz"] * 2
    assert not (own_output / "work/sim-2/checkpoint").exists()
    assert label(archive, own_output, "sim-2")["sim-2"].version_id == first["sim-2"] == shown(own_output)["sim-2"]


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_forgetting_removes_everything_of_a_log(archive, label, tiny_detector, cli, tmp_path, request, place):
    root = open_store(tmp_path if place == "folder" else request.getfixturevalue("bucket"))
    out, settings = root.url("out"), {"detector": {"model": str(tiny_detector)}}
    label(archive, out, "sim-2", settings=settings, detections=None, cache=root.url("cache"))
    others = set(root.walk())
    label(archive, out, "sim-1", settings=settings, detections=None, cache=root.url("cache"), until="observe")
    label(archive, out, "sim-1")
    root.write("out/work/sim-1/fit/checkpoint", b".")
    cli("snapshot", out, "all")
    assert cli("forget", out, "--log", "sim-1")[0] == 2
    assert Output(out).manifest("sim-1")
    assert cli("forget", out, "--log", "sim-1", "--yes")[0] == 0
    assert label(archive, out, "sim-1", mode="backfill")["sim-1"].status == "skipped"
    left = {key for key in root.walk() if not key.endswith(".lock")} - others
    assert left == {"out/forgotten/sim-1.json", "out/snapshots/all.json"}
    assert others <= set(root.walk())
    assert [member["log_id"] for member in json.loads(root.read("out/snapshots/all.json"))["logs"]] == ["sim-2"]


def test_forgetting_takes_the_logs_own_evaluations(own_output, cli):
    def report(log_id):
        return json.dumps({"versions": {log_id: "a version"}})

    tracks = json.dumps({"results": {"a frame": [{"tracking_id": "sim-1/0"}]}})
    ours = {"scenes.json": report("sim-1"), "scene-sim-1.jpg": "its photos", "tracking.json": tracks}
    others = {"metrics.json": report("sim-2"), "detection.json": "{}", "scene-sim-2.jpg": "its photos"}
    folder = open_store(own_output / "evaluation")
    for name, text in (ours | others).items():
        folder.write(name, text.encode())
    assert cli("forget", own_output, "--log", "sim-1", "--yes")[0] == 0
    assert folder.walk().keys() == others.keys()
    assert cli("forget", own_output, "--log", "sim-2", "--yes")[0] == 0
    assert not folder.walk()


def test_forgetting_asks_at_a_terminal(own_output, cli, monkeypatch):
    for answer, status in (("y\n", 2), ("Forget\n", 0)):
        monkeypatch.setattr("sys.stdin", typed := io.StringIO(answer))
        typed.isatty = lambda: True
        assert cli("forget", own_output, "--log", "sim-1")[0] == status
        assert (own_output / "labels/sim-1.parquet").exists() == bool(status)


def test_a_log_that_is_forgotten_during_its_run_leaves_nothing(fleet, label, tmp_path, monkeypatch):
    def compose(draft, compose=worker.compose):
        removal.forget(Output(tmp_path), "log-000")
        return compose(draft)

    monkeypatch.setattr(worker, "compose", compose)
    assert label(fleet(1), tmp_path)["log-000"].status == "skipped"
    assert sorted(open_store(tmp_path).walk()) == ["forgotten/log-000.json", "splatlabel.json"]


def test_a_failed_run_calls_the_webhook_and_never_shows_its_address(own_archive, cli, webhook, tmp_path):
    shutil.rmtree(own_archive.root / "samples/sim-1/CAM_FRONT")
    options = "--out", tmp_path / "out", "--detections", own_archive.detections, "--runner", "inline"
    assert cli("label", own_archive, *options, "--log", "sim-1")[0] == 1
    (call,) = webhook.calls
    assert "1 failed" in call["text"]
    assert "images are lost" in call["logs"]["sim-1"]
    webhook.status = 500
    status, text = cli("label", tmp_path / "nowhere", *options)
    assert (status, "status 500" in text, "open-sesame" in text) == (2, True, False)
