from dataclasses import replace

import numpy as np
from splatlabel.models import taxonomy as tax
from splatlabel.models.denoiser.registration import _CELL_M, _HEADINGS, _totals, register
from splatlabel.models.geometry import turn, wrap
from splatlabel.models.propose.scanning import scan_log
from splatlabel.models.propose.slots import Slots


def test_parked_cars_that_lie_across_their_places_are_turned_back(drives):
    errors = []
    for drive in drives:
        scans, tracks, surfaces, chosen = scan_log(drive.log, {}), [], [], []
        for track in Slots.from_boxes(drive.truth, scans, tax.CLASSES).tracks():
            body, own = track.track[0], drive.truth[drive.truth.track == track.track[0]]
            if track.attribute[0] != tax.PARKED:
                continue
            if track.category[0] == tax.CAR and own.num_points.sum() > 150 and body % 2:
                chosen.append((len(tracks), track))
                moved = track.centre_m + turn(np.array([1.0, 1.0, 0]), track.yaw_rad[0])
                track = replace(track, centre_m=moved, yaw_rad=track.yaw_rad + np.pi / 2, score=track.score / 2)
            tracks.append(track)
            surfaces.append((2 * drive.world.surface(body, 3000, 0) / track.size_m[0]).clip(-1, 1))
        placed = register(tracks, surfaces, scans)
        for index, true in chosen:
            turned = abs(wrap(2 * (placed[index].yaw_rad[0] - true.yaw_rad[0]))) / 2
            errors.append([np.linalg.norm(placed[index].centre_m[0] - true.centre_m[0]), turned])
    assert len(errors) >= 5
    assert (np.array(errors) < [0.7, 0.3]).all(1).mean() > 0.7


def test_the_search_sums_the_worth_of_the_points_at_each_heading_and_shift():
    rng = np.random.default_rng(0)
    points, worth, reach = rng.uniform([-3, -3, 0], [3, 3, 0.59], (200, 3)), rng.normal(size=(13, 6, 4)), 7
    for (heading, ahead, aside), total in np.ndenumerate(_totals(points, worth, reach)):
        cells = turn(points, -2 * np.pi * heading / _HEADINGS) / _CELL_M - [ahead - reach, aside - reach, 0]
        cells = np.floor(cells + np.multiply(worth.shape, [0.5, 0.5, 0])).astype(int)
        assert abs(total - worth[*cells[((cells >= 0) & (cells < worth.shape)).all(1)].T].sum()) < 1e-4
