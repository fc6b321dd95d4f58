import json
import os

import pytest
from splatlabel.pipelines.stages.ingest import check_captures
from splatlabel.storage.errors import BadInput
from splatlabel.storage.output import Output
from splatlabel.storage.sources import open_source


def test_lost_files_cost_only_their_sensors_frame(own_archive, label, rows, tmp_path):
    images, sweeps = own_archive.files("sim-1", "CAM_FRONT"), own_archive.files("sim-1", "LIDAR_TOP")
    images[0].unlink()
    images[1].write_bytes(images[1].read_bytes()[:-200])
    images[2].write_text("<html>")
    sweeps[3].write_bytes(sweeps[3].read_bytes()[:2000])  # whole points, but too few
    outcome = label(own_archive, tmp_path / "out", "sim-1")["sim-1"]
    assert (outcome.status, outcome.trace) == ("published", "")
    frames = rows(tmp_path / "out", "frames")
    faults = ["".join(sensor["fault"] or "" for sensor in frame["sensors"]) for frame in frames]
    for fault, expected in zip(faults, ["no such file", "truncated", "not a JPEG", "truncated", "", ""], strict=True):
        assert expected in fault and bool(expected) == bool(fault)
    assert [len(frame["working_sensors"]) for frame in frames] == [3, 3, 3, 3, 4, 4]
    assert all(frame["covered_range_m"] > 0 for frame in frames)
    assert Output(tmp_path / "out").current()[0].files.lost == outcome.lost
    without_lidar = [row for row in rows(tmp_path / "out") if row["timestamp_ns"] == frames[3]["timestamp_ns"]]
    assert {row["num_interior_pts"] for row in without_lidar} == {None}


@pytest.mark.parametrize(
    ("table", "row", "change", "cause"),
    [
        ("ego_pose", 5, {"translation": [float("nan"), 0, 0]}, "not three finite numbers"),
        ("ego_pose", 5, {"translation": [-500, 0, 0]}, "the vehicle jumps"),
        ("ego_pose", 5, {"rotation": [0, 1, 0, 0]}, "does not point up"),
        ("ego_pose", 5, {"token": "gone"}, "supply the vehicle's pose at each image"),
        ("sample_data", 1, {"ego_pose_token": None}, "supply the vehicle's pose at each image"),
        ("calibrated_sensor", 1, {"camera_intrinsic": []}, "has no intrinsics; supply each camera's 3x3"),
        ("calibrated_sensor", 0, {"rotation": [0, 0, 0, 0]}, "not a unit quaternion"),
        ("calibrated_sensor", 0, {"translation": [900, 0, 1800]}, "is mounted"),
        ("calibrated_sensor", 1, {"camera_intrinsic": [[0, 0, 0]] * 3}, "broken intrinsics"),
        ("sample_data", 1, {"width": 10**6, "height": 10**6}, "the limit is"),
        ("sample_data", 0, {"filename": "../neighbour.bin"}, "leads outside"),
    ],
)
def test_a_broken_log_fails_alone(own_archive, own_output, label, rows, table, row, change, cause):
    before = rows(own_output)
    with own_archive.editing(table) as content:
        content[row].update(change)
    outcomes = label(own_archive, own_output)
    assert [(outcome.status, outcome.trace) for outcome in outcomes.values()] == [("failed", ""), ("unchanged", "")]
    assert cause in outcomes["sim-1"].detail
    assert rows(own_output) == before


def test_too_many_lost_files_fail_the_log(own_archive, own_output, label, rows):
    before = rows(own_output)
    for path in own_archive.files("sim-1", "CAM_FRONT")[:4]:
        path.write_bytes(path.read_bytes()[:-200])
    assert "4 of 18 images are lost" in label(own_archive, own_output, "sim-1")["sim-1"].detail
    assert rows(own_output) == before


def test_another_log_under_a_taken_id_is_refused_until_its_source_is_named(own_archive, own_output, label):
    with own_archive.editing("scene") as scenes:
        scenes[0]["name"], scenes[1]["name"] = "sim-2", "sim-1"
    assert "another log" in label(own_archive, own_output, "sim-1")["sim-1"].detail
    assert label(own_archive, own_output, "sim-1", settings={"source_name": "b"})["b/sim-1"].status == "published"
    assert Output(own_output).log_ids() == ["b/sim-1", "sim-1", "sim-2"]


def test_a_log_id_stays_inside_the_output(own_archive, label, rows, tmp_path):
    name = "../../k=v [red]"
    with own_archive.editing("scene") as scenes:
        scenes[0]["name"] = name
    label(own_archive, tmp_path / "a/b/out", name)
    assert {row["log_id"] for row in rows(tmp_path / "a/b/out")} == {name}
    assert [path.name for path in (tmp_path / "a").glob("*/*")] == ["out"]
    (manifest,) = (tmp_path / "a/b/out/manifests").glob("*.json")
    assert json.loads(manifest.read_text())["log_id"] == name


def test_files_over_the_limits_are_refused_unread(own_archive):
    os.truncate(own_archive.files("sim-1", "LIDAR_TOP")[0], 300 << 20)
    os.truncate(own_archive.files("sim-1", "LIDAR_TOP")[1], 20 * 10_000_001)
    faults = [check.fault for check in check_captures(open_source(own_archive.root).read("sim-1"), None) if check.fault]
    assert [fault.rpartition("over the limit of ")[2] for fault in faults] == ["268,435,456", "10,000,000"]
    os.truncate(own_archive.root / "v1.0-mini/sample_data.json", 5 << 30)
    with pytest.raises(BadInput, match=r"sample_data.json: 5,368,709,120 bytes is over the limit"):
        open_source(own_archive.root).read("sim-1")


def test_a_link_cannot_bring_in_a_file_from_outside(own_archive, label, tmp_path):
    images = own_archive.files("sim-1", "CAM_FRONT")
    images[0].symlink_to(images[0].rename(tmp_path / "private.jpg"))
    images[1].symlink_to(images[1].rename(own_archive.root / "moved.jpg"))
    images[2].unlink()
    os.mkfifo(images[2])
    lost = label(own_archive, tmp_path / "out", "sim-1")["sim-1"].lost
    assert [cause[:21] for cause in lost.values()] == ["a link leads outside ", "is a pipe or a device"]
