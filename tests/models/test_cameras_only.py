"""Labels without LiDAR, against the simulation's truth. The survey of the video is simulated too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from splatlabel.models import taxonomy as tax
from splatlabel.models.compose import compose_boxes
from splatlabel.models.denoiser import Denoiser
from splatlabel.models.propose import silhouettes
from splatlabel.models.propose.appearance import likeness, look_of
from splatlabel.models.propose.matching import match_views
from splatlabel.models.propose.proposal import prepare, propose_from
from splatlabel.models.propose.ranging import measure_ranges
from splatlabel.models.propose.slots import Slots
from splatlabel.models.sim import simulate
from splatlabel.models.sim.video import simulated_looks, simulated_survey
from splatlabel.models.video import SurveyedFrame


@pytest.fixture(scope="module")
def denoiser():
    return Denoiser("joint", torch.device("cpu"))


@pytest.fixture(scope="module")
def drive():
    return simulate(1_000_101, frames=12, cameras=6)


def evidence(drive, swept=0, is_night=False):
    rng, frames = np.random.default_rng(1), drive.log.frames
    log = replace(drive.log, frames=frames[:swept] + tuple(replace(frame, sweeps=()) for frame in frames[swept:]))
    survey = simulated_survey(drive, log, rng)
    if is_night:
        bare = {index: SurveyedFrame(frame.surveyed_from_world) for index, frame in survey.frames.items()}
        survey = replace(survey, frames=bare, ego_height_m=survey.ego_height_m + 0.15, ego_height_std_m=0.2)
    return log, prepare(log, drive.detections, survey, simulated_looks(drive, rng))


def errors(boxes, others):
    def keys(some):
        return np.column_stack([some.centre_m[:, :2], some.frame * 1e3, (some.category == "pedestrian") * 1e3])

    return KDTree(keys(others)).query(keys(boxes))[0]


def clear_cars(drive):
    truth = drive.truth
    return truth[(truth.category == "car") & (truth.num_points > 20) & (np.hypot(*truth.centre_m[:, :2].T) < 30)]


@pytest.fixture(scope="module")
def by_day(drive, denoiser):
    return compose_boxes(denoiser(propose_from(*evidence(drive))))


def test_the_gradient_of_a_sightings_cost_agrees_with_finite_differences():
    rng, n = np.random.default_rng(0), 60
    camera = np.array([[0, -1, 0, 0], [0, 0, -1, 1.6], [1, 0, 0, 0.0]]).ravel()
    category, grounds = rng.integers(6, size=n), rng.normal([0, 0, 0, 0.1], [0.1, 0.02, 0.02, 0.01], (n, 4))
    states = np.column_stack(
        [rng.normal([25, 0, 0], [4, 5, 0.05], (n, 3)), np.log(tax.TYPICAL_SIZE_M[category]), rng.uniform(0, 7, n)]
    )
    x, y, height = states[:, 0], states[:, 1], np.exp(states[:, 5])
    edges = np.column_stack([-y - 1, 1.6 - height, -y + 1, np.full(n, 1.6)]) / x[:, None]
    seen = np.hstack([np.tile(camera, (n, 1)), edges, np.full((n, 4), 0.02), rng.random((n, 4)) * 0.9])

    def misfit(states):
        return silhouettes.misfit(seen, np.ones(n), category, states, grounds, 1.0)

    slopes = np.array([misfit(states + step)[0] - misfit(states - step)[0] for step in 1e-5 * np.eye(7)]).T / 2e-5
    apart = np.linalg.norm(misfit(states)[1] - slopes, axis=1) / np.linalg.norm(slopes, axis=1)
    assert np.percentile(apart, 90) < 0.05


def test_boxes_are_triangulated_from_a_wrong_range_and_know_their_error(drive):
    _, scans = evidence(drive)
    truth = Slots.from_boxes(drive.truth, scans, tax.CLASSES)
    truth = truth[np.lexsort((truth.frame, truth.track))]
    start = replace(truth, centre_m=truth.centre_m + np.array([1.0, -1.0, 0]))
    ranges = measure_ranges(start, match_views(truth, scans), scans)
    error = np.hypot(*(ranges.best.state - truth.centre_m[:, [0, 1, 2, 2, 2, 2, 2]])[:, :2].T)
    std, seen = np.sqrt(ranges.best.covariance[:, ::2].sum(1)), ranges.sightings > 4
    parked = seen & (truth.attribute == tax.PARKED)
    assert ranges.is_still[parked].mean() > 0.85
    assert np.median(error[parked & (std < 0.5)]) < 0.7
    assert np.mean(error[seen] < 3 * np.hypot(std[seen], 0.2)) > 0.85
    hidden = ranges.is_open[:, [0, 2, 3]].sum(1) > 1.5
    assert np.median(std[parked & hidden]) > 1.5 * np.median(std[parked & ~hidden])


def test_colours_tell_two_objects_apart_less_surely_as_time_passes():
    image = np.zeros((40, 120, 3), np.uint8)
    image[:, :40], image[:, 40:80], image[:, 80:] = (200, 30, 30), (185, 29, 27), (40, 60, 90)
    red, dimmer, blue = look_of(image, np.array([[0, 0, 40, 40], [40, 0, 80, 40], [80, 0, 120, 40.0]]))
    assert likeness(red, dimmer, 0.5) > likeness(red, dimmer, 10.0) > 0 > likeness(red, blue, 0.5)


def test_cars_are_found_and_confident_boxes_are_right(drive, by_day):
    assert np.mean(errors(clear_cars(drive), by_day[by_day.score > 0.3]) < 1) > 0.6
    assert np.mean(errors(by_day[by_day.score > 0.75], drive.truth) < 1) > 0.9
    assert (by_day.num_points == -1).all()


def test_at_night_boxes_are_less_sure_and_not_more_wrong(drive, denoiser, by_day):
    boxes = compose_boxes(denoiser(propose_from(*evidence(drive, is_night=True))))
    assert 0 < (boxes.score > 0.75).sum() < (by_day.score > 0.75).sum()
    assert np.mean(errors(boxes[boxes.score > 0.75], drive.truth) < 1) > 0.85


def test_tracks_go_on_where_the_lidar_fails(drive, denoiser, by_day):
    boxes = compose_boxes(denoiser(propose_from(*evidence(drive, swept=6))))
    boxes, cars = boxes[boxes.score > 0.3], clear_cars(drive)
    before, after = (set(boxes.track[boxes.frame == frame]) for frame in (5, 6))
    assert len(before & after) > 0.8 * len(before)
    assert np.mean(errors(cars[cars.frame >= 6], boxes) < 1) > 0.75
