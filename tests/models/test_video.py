"""The survey of posed video, against the simulator's truth."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from splatlabel.models import video
from splatlabel.models.geometry import project, transform
from splatlabel.models.propose.ground import Ground
from splatlabel.models.propose.scanning import scan_log
from splatlabel.models.propose.scans import HEIGHT
from splatlabel.models.sim import raycast, simulate
from splatlabel.models.video.shots import choose_stations

HEIGHTLESS, HIGH_ORIGIN = 6, 21  # seeds: poses without a height, and an ego frame 0.93 m above the road


@cache
def driven(seed, cameras):
    drive = simulate(seed, frames=7, image_width=400, cameras=cameras)
    return drive, replace(drive.log, sensors=SimpleNamespace(pixels=cache(drive.pixels), points=drive.points))


def unswept(log, frames=range(1000)):
    return replace(log, frames=tuple(replace(f, sweeps=()) if i in frames else f for i, f in enumerate(log.frames)))


@cache
def surveyed(seed, cameras):
    drive, log = driven(seed, cameras)
    survey = video.survey(unswept(log), drive.detections)
    return drive, survey, scan_log(unswept(log), drive.detections, survey)


def true_from_scene(drive, view):
    """By way of the camera, which is all that placing an object needs."""
    return drive.view(view.image)[1] @ view.camera_from_scene


def ground_errors(drive, scan, ahead_m=(6, 10, 15, 20, 25)):
    """Heights against the truth, and their deviations."""
    places = transform(scan.scene_from_ego, np.array([[x, y, 0.0] for x in ahead_m for y in (-5, -2, 0, 2, 5)]))
    places[:, 2] = scan.ground.at(places)
    true = transform(true_from_scene(drive, scan.views[0]), places)
    return true[:, 2] - raycast.survey(drive.world.terrain, true[:, :2].copy())[:, 0], scan.ground.std_at(places)


RIGS = pytest.mark.parametrize(("seed", "cameras"), [(HEIGHTLESS, 3), (HIGH_ORIGIN, 1)])


@RIGS
def test_the_ground_and_the_egos_height_are_measured(seed, cameras):
    drive, survey, scans = surveyed(seed, cameras)
    assert drive._heightless if seed == HEIGHTLESS else drive.rig.ego_height_m == 0.93
    assert survey.ego_height_m == pytest.approx(drive.rig.ego_height_m, abs=0.08)
    errors, std = np.hstack([ground_errors(drive, scan) for scan in scans[:4]])
    assert np.median(np.abs(errors)) < 0.05
    assert np.mean(np.abs(errors) < 3 * std) > 0.9
    assert all(not scan.has_lidar and not len(scan.points) and (scan.stereo[:, HEIGHT] > 0.2).all() for scan in scans)


@RIGS
def test_landmarks_lie_on_surfaces_within_their_deviations(seed, cameras):
    drive, _, scans = surveyed(seed, cameras)
    world, shares, scores = drive.world, [], []
    solids = world.solids.copy()
    solids[solids[:, raycast.HALF_Y] > 0.25, raycast.CLEAR] = 0
    for scan in scans:
        for index, view in enumerate(scan.views):
            own, (_, pose, time_s) = scan.landmarks[scan.landmarks.image == index], drive.view(view.image)
            rays = transform(true_from_scene(drive, view), own.place_m) - pose[:3, 3]
            reach, bodies = np.linalg.norm(rays, axis=1), world.bodies(time_s)._replace(solids=solids)
            hits = raycast.cast(world.terrain, bodies, pose[:3, 3].copy(), rays / reach[:, None], 200.0, 0)
            shares += list(np.abs(reach / hits.distance_m - 1))
            scores += list(np.abs(reach - hits.distance_m) / own.std_m)
    assert len(shares) > 50 * len(scans)
    assert np.median(shares) < 0.05
    assert 0.3 < np.median(scores) < 2


def test_the_mended_poses_agree_with_each_other_better_than_the_logs():
    drive, _, scans = surveyed(HEIGHTLESS, 3)
    ahead, errors = np.array([[x, y, 15.0] for x in (-5, 0, 5) for y in (-2, 1)]), []
    for before, after in pairwise(scans):
        for one, two in zip(before.views, after.views, strict=True):
            steps = (
                np.linalg.inv(drive.view(two.image)[1]) @ drive.view(one.image)[1],
                two.camera_from_scene @ np.linalg.inv(one.camera_from_scene),
                np.linalg.inv(two.image.world_from_sensor) @ one.image.world_from_sensor,
            )
            true, *found = (project(one.image.intrinsics, transform(step, ahead))[0] for step in steps)
            errors.append(np.linalg.norm(np.array(found) - true, axis=2).mean(1))
    mended, logged = np.mean(errors, 0)
    assert mended < min(1.0, 0.7 * logged)


@pytest.mark.parametrize("brightness", [0, 6])
def test_at_night_nothing_is_claimed(brightness):
    drive, log = driven(HIGH_ORIGIN, 1)
    rng = np.random.default_rng(0)
    dark = SimpleNamespace(pixels=lambda i: rng.integers(brightness + 1, size=(i.height, i.width, 3), dtype=np.uint8))
    scans = scan_log(replace(unswept(log), sensors=dark), {})
    errors, std = ground_errors(drive, scans[2])
    assert sum(len(scan.landmarks) for scan in scans) < 5
    assert std.min() > 0.1
    assert np.mean(np.abs(errors) < 3 * std) > 0.9


def test_a_standing_camera_triangulates_nothing():
    drive, log = driven(HIGH_ORIGIN, 1)
    first = unswept(log).frames[0]
    frames = tuple(replace(first, timestamp_ns=first.timestamp_ns + step * 10**8) for step in range(60))
    scans = scan_log(replace(log, frames=frames), drive.detections)
    errors, std = ground_errors(drive, scans[30])
    assert not any(len(scan.landmarks) for scan in scans)
    assert np.mean(np.abs(errors) < 3 * std) > 0.9
    assert len(choose_stations(frames)) == 4


def test_frames_with_lidar_are_as_if_there_were_no_survey(monkeypatch):
    drive, log = driven(HEIGHTLESS, 3)
    half = unswept(log, range(3, 7))
    scans = scan_log(half, drive.detections)
    monkeypatch.setattr(video, "unswept_runs", lambda log: [])
    for scan, plain in zip(scans[:3], scan_log(half, drive.detections), strict=False):
        assert np.array_equal(scan.points, plain.points) and np.array_equal(scan.scene_from_ego, plain.scene_from_ego)
        assert np.array_equal(scan.ground.heights_m, plain.ground.heights_m) and not len(scan.stereo)
    ahead = transform(scans[3].scene_from_ego, np.array([[x, 0.0, 0] for x in range(-4, 12, 2)]))
    assert np.abs(scans[2].ground.at(ahead) - scans[3].ground.at(ahead)).mean() < 0.06
    assert all(len(scan.landmarks) for scan in scans[3:])


def test_only_long_gaps_are_surveyed():
    log = driven(HEIGHTLESS, 3)[1]
    assert video.unswept_runs(log) == video.unswept_runs(unswept(log, [3])) == []
    assert video.unswept_runs(unswept(log, [0, 2, 3, 4])) == [range(2, 5)]
    assert video.unswept_runs(unswept(log, [0, 1, 5, 6])) == [range(2), range(5, 7)]


def test_the_ground_follows_a_kerb_ignores_a_wall_and_doubts_what_is_far():
    rng, path = np.random.default_rng(0), np.tile(np.eye(4), (9, 1, 1))
    path[:, 0, 3] = np.linspace(-30, 30, 9)
    xy = rng.uniform([-30, -12], [30, 12], (4000, 2))
    samples = np.column_stack([xy, 0.14 * (xy[:, 1] > 5) + 0.8 * (rng.random(4000) < 0.05), np.full(4000, 0.02)])
    ground, places = Ground.through(samples, np.eye(4), path), np.array([[0, 0.0], [0, 9], [0, 25], [0, 45]])
    assert ground.at(places)[:2] == pytest.approx([0, 0.14], abs=0.02)
    assert ground.std_at(places)[1] < 0.05 < 0.2 < ground.std_at(places)[2] < ground.std_at(places)[3]


def test_one_sweep_levels_the_frames_before_and_after_it():
    drive, log = driven(HIGH_ORIGIN, 1)
    scans = scan_log(unswept(log, [0, 1, 2, 4, 5, 6]), drive.detections)
    drift = [
        scan.scene_from_ego[2, 3] - drive.true_pose(f.timestamp_ns)[2, 3]
        for scan, f in zip(scans, log.frames, strict=True)
    ]
    assert np.ptp(drift) < 0.1


@pytest.mark.parametrize("pictured", [[0], [], [1, 4]])
def test_a_log_of_hardly_any_images_gets_a_doubtful_ground(pictured):
    log = unswept(driven(HIGH_ORIGIN, 1)[1])
    frames = tuple(replace(frame, images=frame.images * (index in pictured)) for index, frame in enumerate(log.frames))
    for scan in scan_log(replace(log, frames=frames[:1] if pictured == [0] else frames), {}):
        assert np.isfinite(scan.ground.heights_m).all() and np.median(scan.ground.std_m) > 0.3
