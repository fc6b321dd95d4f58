"""Which work a run does again, and which it leaves."""

import json
import shutil
from datetime import date

import pytest
from splatlabel.models.detector import Detector
from splatlabel.pipelines import run
from splatlabel.pipelines.labeling import recipe, worker
from splatlabel.pipelines.labeling.discovery import new_logs
from splatlabel.pipelines.plan import Plan, Request, Selection
from splatlabel.pipelines.runners.host import Host
from splatlabel.pipelines.settings import load_settings
from splatlabel.storage import ledger
from splatlabel.storage.errors import BadInput
from splatlabel.storage.output import Output
from splatlabel.storage.store import FolderStore

AT_ONCE = {"discovery": {"quiet_minutes": 0}}
LOWER = {"filter": {"threshold": 0.3}}


def statuses(outcomes):
    return [outcome.status for outcome in outcomes.values()]


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(recipe, "code_digest", lambda: "a later release")


def test_a_new_threshold_redoes_only_the_filter(archive, own_output, label, rows, tmp_path, monkeypatch):
    label(archive, tmp_path / "fresh", "sim-1", settings=LOWER)
    for name in ("check_captures", "propose", "compose"):
        monkeypatch.setattr(worker, name, None)
    assert statuses(label(archive, own_output, "sim-1", settings=LOWER)) == ["published"]
    assert [row for row in rows(own_output) if row["log_id"] == "sim-1"] == rows(tmp_path / "fresh")


def test_a_damaged_stored_scene_is_made_again(archive, own_output, label):
    (scene,) = own_output.glob("work/sim-1/scenes/*")
    scene.write_bytes(scene.read_bytes()[:5000])
    assert "propose" in label(archive, own_output, "sim-1", settings=LOWER)["sim-1"].seconds


def test_a_new_denoiser_reuses_the_2d_evidence(fleet, label, tiny_detector, tmp_path, monkeypatch):
    source, settings = fleet(1), {"detector": {"model": str(tiny_detector)}}
    assert label(source, tmp_path, settings=settings, detections=None)["log-000"].amounts["images"] == 6
    monkeypatch.setattr(Detector, "__init__", None)
    (outcome,) = label(source, tmp_path, settings=settings | {"denoiser": {}}, detections=None).values()
    assert (outcome.status, outcome.amounts["images"], "denoise" in outcome.seconds) == ("published", 0, True)


def test_an_upgrade_relabels_nothing_until_a_backfill(archive, own_archive, own_output, label, upgrade, monkeypatch):
    old = Output(own_output).current()[0].models
    upgrade()
    with monkeypatch.context() as patch:
        patch.setattr(worker, "propose", None)
        for source in (archive, own_archive):  # the second is a copy, whose files are read
            assert [(o.status, o.outdated) for o in label(source, own_output).values()] == [("unchanged", True)] * 2
        assert statuses(label(own_archive, own_output, "sim-1", settings=LOWER)) == ["published"]
    assert [version.models for version in Output(own_output).current()] == [old, old]
    assert statuses(label(own_archive, own_output, "sim-2", mode="backfill")) == ["published"]
    assert [version.models.code for version in Output(own_output).current()] == [old.code, "a later release"]
    assert statuses(label(own_archive, own_output, "sim-2", mode="backfill")) == ["unchanged"]


def test_an_output_of_the_first_release_is_not_relabelled(archive, own_output, label, upgrade, cli, monkeypatch):
    for folder in ("status", "work"):
        shutil.rmtree(own_output / folder)
    for path in own_output.glob("manifests/*.json"):
        manifest = json.loads(path.read_text())
        kept = "format_version", "log_id", "origin", "current", "history", "content_key"
        path.write_text(json.dumps({name: manifest[name] for name in kept} | {"stamp_key": "of another kind"}))
    assert json.loads(cli("status", own_output, "--json")[1])["states"] == {"published": 2}
    upgrade()
    monkeypatch.setattr(worker, "propose", None)
    assert statuses(label(archive, own_output)) == ["unchanged"] * 2
    monkeypatch.setattr(worker, "Worker", None)
    assert statuses(label(archive, own_output)) == ["unchanged"] * 2


def test_a_night_takes_only_finished_uploads_that_are_new_or_changed(fleet, label, tmp_path):
    source = fleet(4)

    def night(settings=AT_ONCE):
        return statuses(label(source, tmp_path, mode="nightly", settings=settings))

    label(source, tmp_path, "log-000", "log-001")
    shutil.copy(*source.files("log-001", "CAM_FRONT")[:2])
    shutil.rmtree(source.root / "samples/log-003/CAM_FRONT")
    assert night({}) == ["unchanged", "skipped", "skipped", "skipped"]
    assert night(AT_ONCE | LOWER) == ["unchanged", "published", "published", "failed"]
    assert night() == ["unchanged", "unchanged", "unchanged", "skipped"]
    shutil.copytree(source.root / "samples/log-002/CAM_FRONT", source.root / "samples/log-003/CAM_FRONT")
    assert night()[3] == "published"
    (tmp_path / "status/log-002.json").unlink()
    assert night({"discovery": {"quiet_minutes": 0, "recheck_days": 0}}) == ["unchanged"]


def test_discovery_waits_for_missing_files(fleet, tmp_path):
    source = fleet(3)
    source.files("log-001", "LIDAR_TOP")[-1].unlink()
    assert new_logs(str(source), str(tmp_path), load_settings(), {"log-000"}) == (["log-002"], 1)
    assert new_logs(str(source), str(tmp_path), load_settings(overrides=AT_ONCE), {"log-000"})[0] == [
        "log-001",
        "log-002",
    ]


def test_a_night_refuses_another_model_than_the_pinned_one(archive, own_output, label, upgrade, cli, tmp_path):
    label(archive, own_output, mode="nightly")
    upgrade()
    with pytest.raises(BadInput, match=r"pinned to the model .* but this is .*a later release"):
        label(archive, own_output, mode="nightly")
    (tmp_path / "s.yaml").write_text("denoiser: {mode: off}")
    assert cli("pin", own_output, "--config", tmp_path / "s.yaml", "--detections", archive.detections)[0] == 0
    assert statuses(label(archive, own_output, mode="nightly")) == ["unchanged"] * 2


def test_a_backfill_selects_and_its_dry_run_estimates_from_earlier_logs(fleet, label, tmp_path):
    source = fleet(12)  # from 2023-11-15

    def chosen(**selection):
        return list(label(source, tmp_path, dry_run=True, mode="backfill", selection=Selection(**selection)))

    assert chosen(since=date(2023, 11, 17), until=date(2023, 11, 18)) == ["log-002", "log-003"]
    assert chosen(prefix="log-01") == ["log-010", "log-011"]
    assert chosen(prefix="log-01", until=date(2023, 11, 25)) == ["log-010"]
    done = label(source, tmp_path, "log-000")["log-000"]
    planned = label(source, tmp_path, "log-001", dry_run=True)["log-001"]
    assert planned.amounts["read_bytes"] == sum(p.stat().st_size for p in source.root.glob("samples/log-001/*/*"))
    written = sum(p.stat().st_size for top in ("splats", "versions", "work") for p in tmp_path.glob(f"{top}/**/*.*"))
    assert planned.amounts["written_bytes"] == pytest.approx(written, rel=0.05)
    assert sum(planned.seconds.values()) == pytest.approx(sum(done.seconds.values()))


def test_planning_many_finished_logs_reads_only_the_index(fleet, label, rows, tmp_path, monkeypatch):
    source, read, reads = fleet(3), FolderStore.read, []
    for module in (ledger, run):
        monkeypatch.setattr(module, "FEW_LOGS", 1)
    label(source, tmp_path)
    before = rows(tmp_path)
    monkeypatch.setattr(
        FolderStore, "read", lambda store, key, *a: reads.append(store.url(key)) or read(store, key, *a)
    )
    settings = load_settings(overrides={"denoiser": {"mode": "off"}})
    assert Plan(Request(str(source), str(tmp_path), settings, detections=str(source.detections))).due() == {}
    assert [key for key in reads if "log-" in key] == []
    (tmp_path / "review/log-001.parquet").write_bytes(b"torn")
    assert statuses(label(source, tmp_path)) == ["unchanged"] * 3
    assert rows(tmp_path) == before


def test_a_worker_with_other_code_than_its_run_labels_nothing(archive, upgrade, tmp_path):
    settings = load_settings(overrides={"compute": {"ray_address": "head"}})
    (job,) = Plan(Request(str(archive), str(tmp_path), settings, ["sim-1"], detections=str(archive.detections))).steps()
    upgrade()
    assert "other code or weights" in list(Host().do(job))[-1].detail


def test_a_log_that_left_the_source_can_be_skipped(archive, own_output, label):
    outcomes = label(archive, own_output, "deleted", "sim-1", selection=Selection(may_be_gone=True))
    assert statuses(outcomes) == ["unchanged", "skipped"]
