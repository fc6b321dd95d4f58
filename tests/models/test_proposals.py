from dataclasses import replace

import numpy as np
import pytest
from splatlabel.models import taxonomy
from splatlabel.models.geometry import transform
from splatlabel.models.propose.association import associate
from splatlabel.models.propose.observations import LIFTED, Observations
from splatlabel.models.propose.scanning import scan_log
from splatlabel.models.sim import raycast, simulate


def observations(places_by_frame):
    frame = np.array([index for index, places in enumerate(places_by_frame) for _ in places])
    n, xy = len(frame), np.array([place for places in places_by_frame for place in places], float)
    xy += np.random.default_rng(0).normal(0, 0.15, xy.shape)
    return Observations(
        frame, np.full(n, LIFTED), np.arange(n), np.zeros(n, int), np.full(n, 2.0), xy,
        np.tile([0.05, 0, 0.05], (n, 1)), np.zeros((n, 2)), np.ones((n, 3)), np.zeros((n, 9)),
    )  # fmt: skip


@pytest.mark.parametrize("rate_hz", [2, 10])
def test_a_car_that_passes_a_parked_row_and_is_hidden_for_a_while_keeps_one_track(rate_hz):
    times = np.arange(0, 8, 1 / rate_hz)
    seen = observations([[(6 * k, 0) for k in range(12)] + [(12 * t, 3)] * (not 3 < t < 4.6) for t in times])
    tracks = [seen.xy_m[rows] for rows in associate(seen, times, taxonomy.VEHICLE)]
    assert len(tracks) == 13
    assert sum(map(len, tracks)) == len(seen)
    assert sorted(np.ptp(track[:, 0]) > 2 for track in tracks) == [False] * 12 + [True]


def test_the_ground_is_found_and_levelled_when_poses_have_no_height():
    drive = simulate(2, frames=16)

    def flat(capture):
        pose = capture.world_from_ego.copy()
        pose[2, 3] = 0.3 * np.sin(capture.timestamp_ns % 10**11 * 1e-9)
        return replace(capture, world_from_ego=pose)

    frames = [replace(flat(frame), sweeps=tuple(map(flat, frame.sweeps))) for frame in drive.log.frames]
    scans, drift = scan_log(replace(drive.log, frames=tuple(frames)), {}), []
    around = np.random.default_rng(0).uniform([-25, -3, 0], [25, 3, 0], (200, 3))
    for frame, scan in zip(frames, scans, strict=True):
        true_pose = drive.true_pose(frame.timestamp_ns)
        places = transform(true_pose, around)
        places[:, 2] = raycast.survey(drive.world.terrain, places[:, :2].copy())[:, 0]
        places = transform(scan.scene_from_ego @ np.linalg.inv(true_pose), places)
        assert np.percentile(np.abs(scan.ground.at(places) - places[:, 2]), 90) < 0.15
        drift.append(scan.scene_from_ego[2, 3] - true_pose[2, 3])
    assert np.abs(np.diff(drift)).max() < 0.06
