import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from splatlabel.models.detector import Detector
from splatlabel.models.sim import simulate
from splatlabel.pipelines.labeling import worker
from splatlabel.pipelines.stages.observe import images_to_observe
from splatlabel.storage.output import Output
from splatlabel.storage.store import FolderStore

COLUMNS = """log_id version_id track_uuid timestamp_ns category attribute tx_m ty_m tz_m qw qx qy qz length_m width_m
height_m vx_mps vy_mps num_interior_pts score centre_std_m size_std_m yaw_std_rad observed origin"""


def test_the_threshold_splits_labels_from_review(labelled, rows):
    threshold = Output(labelled).current()[0].calibration.threshold
    assert min(row["score"] for row in rows(labelled, "labels")) >= threshold
    assert all(0.1 <= row["score"] < threshold for row in rows(labelled, "review"))
    schemas = [pq.read_schema(path) for name in ("labels", "review") for path in (labelled / name).iterdir()]
    assert [schema.names for schema in schemas] == [COLUMNS.split()] * 4
    assert all(schema.equals(schemas[0]) and schema.metadata[b"splatlabel.format_version"] for schema in schemas)


def test_frames_hold_the_sources_poses_and_files(labelled, archive, drives, rows):
    frames = [row for row in rows(labelled, "frames") if row["log_id"] == "sim-2"]
    for row, frame in zip(frames, drives[1].log.frames, strict=True):
        np.testing.assert_allclose(np.reshape(row["world_from_ego"], (4, 4)), frame.world_from_ego, atol=1e-9)
        assert row["timestamp_ns"] == frame.timestamp_ns
        assert all((archive.root / sensor["path"]).is_file() for sensor in row["sensors"])
        assert len(row["working_sensors"]) == 4
        assert "car" in row["covered_classes"]


def test_a_copy_without_annotations_gives_the_same_labels(own_archive, labelled, label, rows, tmp_path):
    for table in ("sample_annotation", "instance", "category", "attribute"):
        (own_archive.root / f"v1.0-mini/{table}.json").unlink()
    label(own_archive, tmp_path / "out", "sim-2")
    assert rows(tmp_path / "out") == [row for row in rows(labelled) if row["log_id"] == "sim-2"]


def test_an_unchanged_log_is_not_redone_but_its_mirror_is_mended(archive, own_output, label, rows, monkeypatch):
    before = rows(own_output)
    (own_output / "labels/sim-1.parquet").unlink()
    (own_output / "review/sim-2.parquet").write_bytes(b"torn")
    monkeypatch.setattr(worker, "Worker", None)
    assert [outcome.status for outcome in label(archive, own_output).values()] == ["unchanged"] * 2
    assert rows(own_output) == before


def test_a_moved_source_is_unchanged_but_a_changed_file_is_not(own_archive, own_output, label):
    images = own_archive.files("sim-2", "CAM_FRONT")
    shutil.copy(images[0], images[1])
    assert [outcome.status for outcome in label(own_archive, own_output).values()] == ["unchanged", "published"]
    assert Output(own_output).manifest("sim-1").origin.address == str(own_archive)


def test_a_new_threshold_makes_a_version_with_the_same_tracks(archive, labelled, own_output, label, rows):
    label(archive, own_output, "sim-1", settings={"filter": {"threshold": 0.1}})
    assert not [row for row in rows(own_output, "review") if row["log_id"] == "sim-1"]
    assert {row["track_uuid"] for row in rows(own_output)} == {row["track_uuid"] for row in rows(labelled)}
    assert len(list((own_output / "versions/sim-1").glob("*/labels.parquet"))) == 2


@pytest.mark.parametrize("key", ["scene.json", "frames.parquet", "manifests/sim-1.json", "review/sim-1.parquet"])
def test_a_failed_write_tears_nothing_and_a_rerun_finishes(archive, own_output, label, rows, monkeypatch, key):
    write, settings = FolderStore.write, {"filter": {"threshold": 0.1}}

    def full(store, written, data):
        if written.endswith(key):
            raise OSError("No space left on device")
        write(store, written, data)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "write", full)
        assert label(archive, own_output, "sim-1", settings=settings)["sim-1"].detail == "No space left on device"
    assert len({row["version_id"] for row in rows(own_output, "labels")}) == 2
    assert Output(own_output).table(Output(own_output).current()[0], "frames").num_rows == 6
    outcome = label(archive, own_output, "sim-1", settings=settings)["sim-1"]
    found = [row for row in rows(own_output, "labels", "review", "frames") if row["log_id"] == "sim-1"]
    assert {row["version_id"] for row in found} == {outcome.version_id}
    assert len(found) == 6 + sum(outcome.counts.accepted.values())


def test_a_log_without_objects_publishes_its_empty_frames(own_archive, label, rows, tmp_path):
    own_archive.detections.write_text(json.dumps(json.loads(own_archive.detections.read_text()) | {"annotations": []}))
    outcome = label(own_archive, tmp_path / "out", "sim-1")["sim-1"]
    assert (outcome.status, outcome.trace) == ("published", "")
    assert (rows(tmp_path / "out", "labels"), len(rows(tmp_path / "out", "frames"))) == ([], 6)


def test_no_image_is_detected_twice(archive, label, tiny_detector, tmp_path, monkeypatch):
    seen, detect = [], Detector.__call__
    monkeypatch.setattr(Detector, "__call__", lambda self, images: seen.extend(images) or detect(self, images))

    def observe(out, model, **detector):
        settings = {"detector": {"model": str(model), **detector}}
        options = {"detections": None, "cache": str(tmp_path / "cache"), "until": "observe"}
        assert label(archive, tmp_path / out, "sim-1", settings=settings, **options)["sim-1"].status == "prepared"
        return len(seen)

    assert observe("a", tiny_detector, max_rate_hz=1) == 10
    assert observe("b", tiny_detector, batch_size=4) == 18
    other = shutil.copytree(tiny_detector, tmp_path / "other")
    next((tmp_path / "cache").rglob("*.json")).write_text("{torn")
    assert observe("c", other) == 19
    (other / "config.json").write_text((other / "config.json").read_text() + "\n")
    assert observe("d", other) == 37


def test_a_rate_limit_tolerates_jitter(drives):
    assert len(images_to_observe(drives[0].log, 2.0 * 0.95)) == 18


def test_under_a_rate_limit_neighbouring_cameras_take_turns():
    log = simulate(5, frames=6, cameras=6).log
    chosen = {image.path for image in images_to_observe(log, 1.0)}
    seen = [{image.sensor for image in frame.images if image.path in chosen} for frame in log.frames]
    ours, others = {"CAM_FRONT", "CAM_3", "CAM_4"}, {"CAM_1", "CAM_2", "CAM_5"}
    assert seen == [ours | others, others, ours, others, ours, others]


def test_detections_do_not_depend_on_the_number_of_threads(archive, label, tiny_detector, tmp_path):
    before, caches = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        try:
            settings, out = {"detector": {"model": str(tiny_detector)}}, tmp_path / str(threads)
            assert label(archive, out, "sim-1", settings=settings, detections=None, until="observe")["sim-1"].seconds
            assert torch.get_num_threads() == threads
        finally:
            torch.set_num_threads(before)
        caches.append({path.name: path.read_bytes() for path in out.glob("cache/**/*.json")})
    assert caches[0] == caches[1] and len(caches[0]) == 18


def test_a_detector_that_lacks_weights_is_refused(tiny_detector, tmp_path):
    folder = shutil.copytree(tiny_detector, tmp_path / "cut")
    weights = load_file(folder / "model.safetensors")
    save_file({name: value for name, value in weights.items() if "bbox" not in name}, folder / "model.safetensors")
    with pytest.raises(ValueError, match="has no weights for bbox"):
        Detector(str(folder), torch.device("cpu"))


def test_proposals_of_any_class_come_out(archive, labelled, label, rows, tmp_path):
    table = pq.read_table(labelled / "labels/sim-1.parquet")
    table = table.set_column(table.column_names.index("category"), "category", [["forklift"] * len(table)])
    pq.write_table(table, tmp_path / "theirs.parquet")
    outcome = label(archive, tmp_path / "out", "sim-1", proposals=str(tmp_path / "theirs.parquet"))["sim-1"]
    assert (outcome.status, outcome.trace) == ("published", "")
    assert "forklift" in {row["category"] for row in rows(tmp_path / "out")}
    assert "forklift" in rows(tmp_path / "out", "frames")[0]["covered_classes"]


def test_a_model_that_gives_nan_publishes_nothing(archive, label, tmp_path, monkeypatch):
    def compose(draft, compose=worker.compose):
        scene = compose(draft)
        return replace(scene, boxes=replace(scene.boxes, yaw_rad=scene.boxes.yaw_rad * np.nan))

    monkeypatch.setattr(worker, "compose", compose)
    assert "yaw_rad that is not finite" in label(archive, tmp_path, "sim-1")["sim-1"].detail
    assert Output(tmp_path).log_ids() == []
