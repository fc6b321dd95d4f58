"""Recordings through the whole pipeline, against the simulator's truth."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
from rosbags.rosbag1 import Reader
from scipy.spatial.transform import Rotation
from splatlabel.models.geometry import pose_from, transform
from splatlabel.models.sim import simulate
from splatlabel.pipelines.stages.ingest import captures
from splatlabel.storage.output import Output
from splatlabel.storage.sources import reopen_source
from splatlabel.storage.user_files.coco import encode_coco
from tape import MS, add_sweep, pose_times, record

LOG_ID = "car7/2024-05-01/run_0.bag"
DISTORTION = [1e-6, 0, 0, 0, 0]  # the simulator's images and boxes have none


@pytest.fixture(scope="module")
def drive():
    return simulate(2, frames=6, rate_hz=2, image_width=192, cameras=3)


@pytest.fixture(scope="module")
def source(drive, read, tmp_path_factory):
    """Two LiDARs out of step, of which one sees the left of the street and the other the right."""
    root, top = tmp_path_factory.mktemp("recordings"), drive.rig.lidar.ego_from_lidar
    tape = record(drive, every=1000, compressed=True).without("/top/points")
    for side, sign, delay_ns, driver in (("left", 1, 0, "velodyne"), ("right", -1, 30 * MS, "hesai")):
        turn = Rotation.from_euler("z", sign)
        mount = pose_from(turn, top[:3, 3] + [0, 0.5 * sign, 0.05 * sign])
        tape.transform(pose_times(drive)[0], "base_link", side, mount)
        for time_ns in (frame.timestamp_ns + delay_ns for frame in drive.log.frames):
            time_s = (time_ns - drive.log.frames[0].timestamp_ns) * 1e-9
            lidar = replace(drive.rig.lidar, period_s=0.0)
            xyz_m = drive.world.sweep(lidar, drive.true_pose(time_ns) @ mount, time_s, 0).xyz_m
            seen_m = xyz_m[sign * transform(mount, xyz_m)[:, 1] > 0]
            add_sweep(tape, drive, f"/{side}/points", side, time_ns, mount, seen_m, driver)
    for number, part in enumerate(tape.changed("/cam_front/camera_info", d=DISTORTION).split(2)):
        part.ros1(root / LOG_ID.replace("_0", f"_{number}"))
    true = {(i.sensor.lower(), i.timestamp_ns): i for frame in drive.log.frames for i in frame.images}
    images = {i.path: true[i.sensor, i.timestamp_ns] for frame in read(root).frames for i in frame.images}
    boxes = {path: drive.detections[image.path] for path, image in images.items()}
    (root / "boxes.json").write_bytes(encode_coco([replace(i, path=path) for path, i in images.items()], boxes))
    return root


@pytest.fixture(scope="module")
def out(source, label, tmp_path_factory):
    out = tmp_path_factory.mktemp("labelled")
    outcome = label(source, out, detections=str(source / "boxes.json"))[LOG_ID]
    assert (outcome.status, outcome.trace, outcome.lost) == ("published", "", {}), outcome.detail
    return out


def test_cars_are_found_by_each_of_two_lidars(drive, out, rows):
    truth, labels = drive.truth, [row for row in rows(out) if row["category"] == "car"]
    x, y, _ = truth.centre_m.T
    clear = truth[(truth.category == "car") & (truth.num_points > 30) & (x > 0) & (np.hypot(x, y) < 35)]
    misses_m = []
    for frame, centre in zip(clear.frame, clear.centre_m, strict=True):
        own = [row for row in labels if row["timestamp_ns"] == drive.log.frames[frame].timestamp_ns]
        misses_m.append(min(np.hypot(row["tx_m"] - centre[0], row["ty_m"] - centre[1]) for row in own))
    for side in (clear.centre_m[:, 1] > 0, clear.centre_m[:, 1] < 0):
        assert side.sum() >= 3 and (np.array(misses_m)[side] < 1).mean() >= 0.8


def test_frames_names_each_message_and_its_recorded_calibration(drive, source, out, rows):
    frames = rows(out, "frames")
    assert [row["working_sensors"][:2] for row in frames] == [["left_points", "right_points"]] * 6
    for sensor in frames[0]["sensors"] + frames[-1]["sensors"]:
        file, _, message = sensor["path"].rpartition("#")
        topic, arrival_ns = message.split("@")
        with Reader(source / file) as bag:
            ((*_, data),) = bag.messages(bag.topics[topic].connections, int(arrival_ns), int(arrival_ns) + 1)
        assert hashlib.sha256(data).hexdigest() == sensor["sha256"]
    front, camera = next(s for s in frames[0]["sensors"] if s["name"] == "cam_front"), drive.rig.cameras[0]
    assert (front["distortion_model"], front["distortion"]) == ("plumb_bob", DISTORTION)
    assert (front["width"], front["height"]) == (camera.width, camera.height)
    assert front["intrinsics"] == camera.intrinsics.ravel().tolist()


def test_a_published_log_is_reopened_as_it_was(source, out):
    (version,) = Output(out).current()
    log = reopen_source(version.origin, version.settings).read(version.origin.log_id)
    assert {capture.path for capture in captures(log)} == version.files.sha256.keys()


def test_only_a_changed_vehicle_file_relabels(source, out, label):
    def status():
        return label(source, out, detections=str(source / "boxes.json"))[LOG_ID].status

    assert status() == "unchanged"
    (source / "car7/vehicle.yaml").write_text("lidars: {/left/points: {clock_offset_s: 0.002}}")
    assert status() == "published"
