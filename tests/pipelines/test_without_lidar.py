import json
import shutil

import pytest
from splatlabel.storage.output import Output
from splatlabel.storage.sources import reopen_source
from splatlabel.storage.store import FolderStore


@pytest.fixture
def call(own_archive, cli, tmp_path):
    def call(*args, out=tmp_path / "out"):
        options = "--detections", own_archive.detections, "--denoiser", "off", "--runner", "inline", "--log", "sim-1"
        return cli("label", own_archive, "--out", out, *options, *args)

    return call


def boxes(rows):
    return [{name: value for name, value in row.items() if name not in ("version_id", "track_uuid")} for row in rows]


def test_missing_sweeps_and_the_option_give_the_same_labels(call, cli, own_archive, labelled, rows, tmp_path):
    assert call("--sensors", "camera", out=tmp_path / "chosen")[0] == 0
    shutil.rmtree(own_archive.root / "samples/sim-1/LIDAR_TOP")
    status, text = call()
    assert status == 0
    assert "sim-1: published: from cameras alone" in text
    assert "warning: sensor_gaps: LIDAR_TOP lost all its 6 files" in text
    assert {row["num_interior_pts"] for row in rows(tmp_path / "out")} == {None}
    assert boxes(rows(tmp_path / "out")) == boxes(rows(tmp_path / "chosen"))

    with_lidar = [frame for frame in rows(labelled, "frames") if frame["log_id"] == "sim-1"]
    for out, verdict in ((tmp_path / "out", "warning"), (tmp_path / "chosen", "passed")):
        for frame, other in zip(rows(out, "frames"), with_lidar, strict=True):
            assert all(frame[name] == other[name] for name in ("timestamp_ns", "world_from_ego", "covered_classes"))
            assert frame["working_sensors"] == other["working_sensors"][1:]
        version = json.loads(cli("status", out, "--json")[1])["logs"][0]["version"]
        verdicts = {check["name"]: check["verdict"] for check in version["checks"]}
        assert (version["lidar_share"], verdicts["camera_lidar"], verdicts["sensor_gaps"]) == (
            0,
            "inconclusive",
            verdict,
        )


def test_with_cameras_alone_no_sweep_is_read_then_or_later(call, own_archive, tmp_path, monkeypatch):
    keys, read = [], FolderStore.read
    monkeypatch.setattr(FolderStore, "read", lambda self, key, *args: keys.append(key) or read(self, key, *args))
    assert call("--sensors", "camera")[0] == 0
    assert any("CAM_FRONT" in key for key in keys) and not any("LIDAR" in key for key in keys)
    (version,) = Output(tmp_path / "out").current()
    assert reopen_source(version.origin, version.settings).read("sim-1").lidar_share == 0
    own_archive.files("sim-1", "LIDAR_TOP")[0].unlink()
    assert "sim-1: planned" in call("--dry-run")[1]
    assert "sim-1: unchanged" in call("--sensors", "camera", "--dry-run")[1]


def test_a_lidar_that_fails_halfway_is_used_while_it_works(call, own_archive, rows, tmp_path):
    for path in own_archive.files("sim-1", "LIDAR_TOP")[3:]:
        path.rename(tmp_path / path.name)
    status, text = call()
    assert (status, "LiDAR in 50% of the frames" in text, "LIDAR_TOP is silent" in text) == (0, True, True)
    frames = rows(tmp_path / "out", "frames")
    assert ["LIDAR_TOP" in frame["working_sensors"] for frame in frames] == [True] * 3 + [False] * 3
    counted = {(row["timestamp_ns"], row["num_interior_pts"] is not None) for row in rows(tmp_path / "out")}
    assert counted == {(frame["timestamp_ns"], number < 3) for number, frame in enumerate(frames)}


def test_labels_made_with_lidar_are_not_replaced_unasked(call, own_archive, own_output, rows):
    before = rows(own_output)
    shutil.rmtree(own_archive.root / "samples/sim-1/LIDAR_TOP")
    status, text = call()
    assert (status, "bring the sweeps back" in text, rows(own_output)) == (1, True, before)
    assert "sim-1: published: from cameras alone" in call("--sensors", "camera")[1]
