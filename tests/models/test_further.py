"""Further classes, with cones of known places drawn into a simulated street."""

from dataclasses import replace

import numpy as np
import pytest
from splatlabel.models.calibration import Calibration
from splatlabel.models.compose import compose
from splatlabel.models.further import FurtherClass
from splatlabel.models.further.tracking import marked, with_further
from splatlabel.models.geometry import box_corners, project, transform
from splatlabel.models.propose import propose
from splatlabel.models.scene import Detections
from splatlabel.models.sim import simulate
from splatlabel.models.taxonomy import CLASSES

CONE = FurtherClass("cone", (0.4, 0.4, 0.8), 0.25, 0.7)
SIZE_M = np.array([0.3, 0.3, 0.95])  # not quite the usual one


@pytest.fixture(scope="module")
def draft():
    drive = simulate(2, frames=8, rate_hz=5, image_width=640, cameras=1)
    draft = propose(drive.log, {})
    return replace(draft, slots=draft.slots[:0])


@pytest.fixture(scope="module")
def cones(draft):
    """A row of three beside the lane, in the scene frame."""
    centres = transform(draft.scans[-1].scene_from_ego, np.array([[ahead, 1.4, 0.0] for ahead in (9, 12, 15)]))
    centres[:, 2] = draft.scans[-1].ground.at(centres) + SIZE_M[2] / 2
    return centres


def detected(draft, centres):
    rng, found = np.random.default_rng(0), {}
    corners = box_corners(centres, np.tile(SIZE_M, (len(centres), 1)), np.zeros(len(centres)))
    for view in (view for scan in draft.scans for view in scan.views):
        pixels, _ = project(view.image.intrinsics, transform(view.camera_from_scene, corners))
        xyxy = np.hstack([pixels.min(1), pixels.max(1)]) + rng.normal(0, 0.5, (len(centres), 4))
        found[view.image.path] = Detections(xyxy, np.full(len(centres), len(CLASSES)), np.full(len(centres), 0.9))
    return found


def with_points(draft, places):
    def own(scan):
        rows = np.column_stack([places, places[:, 2] - scan.ground.at(places), np.zeros((len(places), 3))])
        return replace(scan, points=rows[np.argsort(rows[:, 0])].astype(np.float32))

    return replace(draft, scans=list(map(own, draft.scans)))


def last_rows(draft, centres):
    slots = with_further(draft, detected(draft, centres), [CONE])[0].slots
    return slots[slots.frame == len(draft.scans) - 1]


@pytest.mark.parametrize(("points", "within_m"), [(2, 0.25), (0, 0.8)])
def test_each_cone_gets_one_still_track_that_is_left_for_review(draft, cones, points, within_m):
    slots = last_rows(with_points(draft, np.repeat(cones, points, axis=0)), cones)
    apart_m = np.linalg.norm(slots.centre_m[:, None] - cones, axis=2)
    assert sorted(apart_m.argmin(1)) == [0, 1, 2]
    assert apart_m.min(1).max() < within_m and slots.still.all()
    assert slots.score.min() > 0.3 and slots.score.max() < Calibration().threshold
    assert (np.abs(slots.size_m[:, 2] - SIZE_M[2]) < SIZE_M[2] - CONE.size_m[2]).all()


def test_what_is_in_the_air_or_goes_on_upwards_is_no_cone(draft, cones):
    bare = with_points(draft, cones[:0])
    assert not len(last_rows(bare, cones + np.array([0, 0, 2.5])))
    poles = np.concatenate([cones + np.array([0, 0, up]) for up in (0, 0.5, 1, 1.2, 1.4)])
    assert last_rows(with_points(draft, poles), cones).score.max() < last_rows(bare, cones).score.min()


def test_a_box_is_observed_in_the_frames_in_which_it_was_detected(draft, cones):
    blind = replace(draft, log=draft.log.only(lambda capture: "CAM" in capture.sensor))
    found = dict(list(detected(draft, cones[:1]).items())[2:])
    blind, sighted = with_further(with_points(blind, cones[:0]), found, [CONE])
    boxes = marked(compose(blind), sighted).boxes
    assert set(boxes.category) == {"cone"}
    assert boxes.frame[boxes.observed].tolist() == list(range(2, 8))
