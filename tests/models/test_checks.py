import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from splatlabel.models.checks import agreement
from splatlabel.models.checks.agreement import check_agreement
from splatlabel.models.checks.drift import check_drift
from splatlabel.models.checks.faults import mistimed, turned
from splatlabel.models.checks.gaps import check_gaps
from splatlabel.models.checks.trajectory import Trajectory
from splatlabel.models.propose import propose
from splatlabel.models.sim import simulate

CAMERAS = ["CAM_FRONT", "CAM_1", "CAM_2"]


@pytest.fixture(scope="module")
def drive():
    """The first drive with a moving ego, and near objects enough in each camera."""
    for seed in range(100):
        drive = simulate(seed, frames=10, cameras=3)
        near = Counter()
        for image in (image for frame in drive.log.frames for image in frame.images):
            found = drive.detections[image.path]
            slope = (found.xyxy_px[:, 3] - found.xyxy_px[:, 1]) / image.intrinsics[1, 1]
            near[image.sensor] += np.sum((found.score > 0.95) & (slope > 0.07))
        steps_m = np.linalg.norm(np.diff([frame.world_from_ego[:2, 3] for frame in drive.log.frames], axis=0), axis=1)
        if min(near.values()) > 30 and steps_m.min() > 2.5:
            return drive
    pytest.fail("no simulated drive is busy enough")


def checked(drive, log):
    return check_agreement(propose(log, drive.detections))


def estimate(check):
    return float(re.search(r"([\d.]+)(°| ±| ms)", check.message)[1])


def test_a_sound_rig_passes_even_a_degree_and_50_ms_off(drive):
    check = checked(drive, drive.log)
    assert (check.passed, check.conclusive) == (True, True)
    assert check.message.startswith("3 of 3 cameras agree")
    assert checked(drive, mistimed(turned(drive.log, "CAM_1", [0.6, -0.8, 0]), CAMERAS, 0.05)).passed


def test_small_sound_logs_pass(drives):
    assert all(checked(drive, drive.log).passed for drive in drives)


def test_noisy_boxes_are_not_taken_for_a_fault(drive):
    rng, log = np.random.default_rng(0), turned(drive.log, "CAM_1", [0, 1, 0])
    for _ in range(4):
        noisy = {}
        for path, found in drive.detections.items():
            size = np.tile(found.xyxy_px[:, 2:] - found.xyxy_px[:, :2], 2)
            shaken = replace(found, xyxy_px=found.xyxy_px + rng.normal(0, 0.07, size.shape) * size)
            noisy[path] = shaken[rng.random(len(found)) < 0.5]
        assert not check_agreement(propose(log, noisy)).holds_back


@pytest.mark.parametrize(("axis", "turn"), [("pitch", [-3, 0, 0]), ("yaw", [0, 3, 0]), ("roll", [0, 0, 3])])
def test_a_turned_camera_is_held_back_and_named(drive, axis, turn):
    check = checked(drive, turned(drive.log, "CAM_1", turn))
    assert check.holds_back
    assert re.fullmatch(f"CAM_1 is turned against the LiDAR by [^;]* {axis}", check.message)
    assert estimate(check) == pytest.approx(3, abs=0.6)


def test_a_turned_lidar_is_not_blamed_on_the_cameras(drive):
    check = checked(drive, turned(drive.log, "LIDAR_TOP", [0, 0, 3]))
    assert check.holds_back
    assert re.fullmatch("the LiDAR is turned against all cameras [^;]* yaw", check.message)


def test_a_lidar_in_the_wrong_axes_is_held_back(drive):
    check = checked(drive, turned(drive.log, "LIDAR_TOP", [0, 0, 90]))
    assert check.holds_back
    assert "far off" in check.message


@pytest.mark.parametrize("poses_follow", [True, False])
@pytest.mark.parametrize(
    ("sensors", "offset_s", "says"),
    [(["CAM_2"], 0.3, "of CAM_2 .* ahead of"), (CAMERAS, -0.3, "of all cameras .* behind")],
)
def test_a_wrong_clock_is_held_back_and_measured(drive, sensors, offset_s, says, poses_follow):
    check = checked(drive, mistimed(drive.log, sensors, offset_s, poses_follow))
    assert check.holds_back
    assert re.search(says, check.message)
    assert estimate(check) == pytest.approx(300, abs=45)


def test_a_camera_that_is_knocked_late_in_a_long_log_is_caught(drive, monkeypatch):
    monkeypatch.setattr(agreement, "_STRETCH", 4)
    frames = drive.log.frames[:7] + turned(drive.log, "CAM_1", [4, 0, 0]).frames[7:]
    check = checked(drive, replace(drive.log, frames=frames))
    assert check.holds_back
    assert re.match(r"from \d s to \d s, CAM_1 is turned", check.message)


@pytest.mark.parametrize("lacks", ["detections", "images", "sweeps"])
def test_without_evidence_nothing_is_claimed(drive, lacks):
    frames = [replace(frame, **{lacks: ()}) if lacks != "detections" else frame for frame in drive.log.frames[:2]]
    draft = propose(replace(drive.log, frames=tuple(frames)), {} if lacks == "detections" else drive.detections)
    check = check_agreement(draft)
    assert (check.passed, check.holds_back, check.conclusive) == (True, False, False)


def test_a_camera_that_looks_where_the_lidar_does_not_is_not_judged(drive):
    class LeftBlind:
        def points(self, sweep):
            points = drive.points(sweep)
            return points[points.xyz_m @ sweep.ego_from_sensor[1, :3] < 0]

    check = checked(drive, replace(drive.log, sensors=LeftBlind()))
    assert check.passed
    assert "not enough evidence for CAM_1" in check.message


def test_the_path_predicts_poses_between_frames_and_past_the_ends(drive):
    path, after_s = Trajectory.of(drive.log.frames), np.array([-0.3, 0.0, 0.2])
    for frame in drive.log.frames:
        later = [drive.true_pose(frame.timestamp_ns + round(each * 1e9)) for each in after_s]
        true = np.linalg.inv(drive.true_pose(frame.timestamp_ns)) @ later
        assert path.motion(frame.timestamp_ns, after_s)[:, :2] == pytest.approx(true[:, :2], abs=0.2)


def test_gaps_name_silent_lost_and_frozen_sensors(drive):
    log = drive.log
    sha256 = {capture.path: capture.path for frame in log.frames for capture in (*frame.images, *frame.sweeps)}
    assert check_gaps(log, [], sha256).passed
    assert check_gaps(replace(log, frames=log.frames[:1]), [], sha256).passed
    sha256 |= {frame.images[1].path: "same" for frame in log.frames[2:6]}
    frames = log.frames[:7] + tuple(replace(frame, images=frame.images[:2]) for frame in log.frames[7:])
    check = check_gaps(replace(log, frames=frames), [log.frames[3].sweeps[0].path], sha256)
    assert (check.passed, check.holds_back) == (False, False)
    assert check.message.split("; ") == [
        "CAM_1 repeats its last file for 1.5 s",
        "CAM_2 is silent for 1.5 s from 3.0 s",
        "LIDAR_TOP is silent for 1.0 s from 1.0 s",
        "LIDAR_TOP lost 1 of its keyframes' files",
    ]


def test_drift_needs_earlier_logs_and_allows_a_mixed_fleet():
    rng = np.random.default_rng(0)
    earlier = [{"car_ground_m": rng.normal(0, 0.03), "boxes_per_frame": rng.lognormal(2.5, 0.8)} for _ in range(40)]
    assert all(check_drift(each, earlier).passed for each in earlier)
    raised = {"car_ground_m": -0.9, "boxes_per_frame": 12.0}
    assert not check_drift(raised, earlier[:7]).conclusive
    check = check_drift(raised, earlier)
    assert (check.passed, check.holds_back) == (False, False)
    assert check.message.startswith("car_ground_m is -0.9,")
    assert check_drift(raised, earlier + [raised] * 5).passed
