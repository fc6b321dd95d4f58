"""Proposals, the shipped denoiser and the scene, against the simulation's truth."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from splatlabel.models.compose import compose, compose_boxes
from splatlabel.models.denoiser import Denoiser
from splatlabel.models.geometry import wrap
from splatlabel.models.propose import propose
from splatlabel.models.scene import Boxes, Detections
from splatlabel.models.sim import simulate


@pytest.fixture(scope="module")
def denoiser():
    return Denoiser("joint", torch.device("cpu"))


@pytest.fixture(scope="module")
def drive():
    return simulate(1_000_101, frames=10, image_width=256, cameras=6)


@pytest.fixture(scope="module")
def draft(drive):
    return propose(drive.log, drive.detections)


@pytest.fixture(scope="module")
def scene(draft, denoiser):
    return compose(denoiser(draft))


def nearest(boxes, others):
    def keys(some):
        return np.column_stack([some.centre_m[:, :2], some.frame * 1e3, (some.category == "pedestrian") * 1e3])

    distance, index = KDTree(keys(others)).query(keys(boxes))
    return distance, others[index]


def clear_cars(drive):
    truth = drive.truth
    return truth[(truth.category == "car") & (truth.num_points > 20) & (np.hypot(*truth.centre_m[:, :2].T) < 40)]


def test_denoising_brings_boxes_closer_to_the_truth(drive, draft, scene):
    cars, before = clear_cars(drive), compose_boxes(draft)
    error, found = nearest(cars, scene.boxes[scene.boxes.score > 0.3])
    assert len(cars) > 40
    assert np.mean(error < 0.5) > 0.85
    assert np.median(error) < 0.8 * np.median(nearest(cars, before[before.score > 0.3])[0])
    assert np.mean(np.abs(wrap(found.yaw_rad - cars.yaw_rad)) < 0.2) > 0.8
    assert np.median(np.abs(found.velocity_mps - cars.velocity_mps)) < 0.2
    assert np.mean(found.attribute == cars.attribute) > 0.7


def test_confident_boxes_are_right(drive, scene):
    assert np.mean(nearest(scene.boxes[scene.boxes.score > 0.8], drive.truth)[0] < 1) > 0.93


def test_a_track_has_one_class_one_size_and_one_box_in_a_frame(scene):
    for track in np.unique(scene.boxes.track):
        own = scene.boxes[scene.boxes.track == track]
        assert len(set(own.category)) == len(np.unique(own.size_m, axis=0)) == 1
        assert len(set(own.frame)) == len(own)


def test_objects_are_completed_in_their_own_frames(drive, draft, scene):
    def gaps(scene):
        cars = clear_cars(drive)
        cars = cars[np.unique(cars.track, return_index=True)[1]]
        error, found = nearest(cars, scene.boxes[scene.boxes.score > 0.3])
        for body, track in zip(cars.track[error < 0.5], found.track[error < 0.5], strict=True):
            yield KDTree(scene.splats.objects[track].mean_m).query(drive.world.surface(body, 800, 0))[0].mean()

    assert np.median(list(gaps(scene))) < min(0.15, 0.6 * np.median(list(gaps(compose(draft)))))


def test_the_ground_takes_its_colours_from_the_images(scene):
    ground = scene.splats.ground
    near = ground[np.hypot(*(ground.mean_m - scene.splats.scene_from_ego[5, :3, 3])[:, :2].T) < 6]
    assert np.abs(near.rgb - [0.27, 0.27, 0.29]).max(1).min() < 0.02
    np.testing.assert_allclose(np.linalg.norm(ground.rotation_wxyz, axis=1), 1, atol=1e-4)


def test_the_same_draft_gives_the_same_boxes(draft, denoiser, scene):
    np.testing.assert_array_equal(compose_boxes(denoiser(draft)).centre_m, scene.boxes.centre_m)


def test_where_the_world_has_its_origin_changes_nothing(drive, draft):
    def moved(capture):
        pose = capture.world_from_ego.copy()
        pose[:3, 3] += [600_000, 5_400_000, 900]
        return replace(capture, world_from_ego=pose)

    frames = [
        replace(moved(f), images=tuple(map(moved, f.images)), sweeps=tuple(map(moved, f.sweeps)))
        for f in drive.log.frames
    ]
    far = compose_boxes(propose(replace(drive.log, frames=tuple(frames)), drive.detections))
    assert np.percentile(nearest(far, compose_boxes(draft))[0], 95) < 0.01


def test_a_users_boxes_of_an_unknown_class_are_tracked_and_kept(drive, denoiser):
    frames, cone = np.arange(10), drive.log.frames[5].world_from_ego @ [6, 0, 0.4, 1]
    centres = np.array([(np.linalg.inv(frame.world_from_ego) @ cone)[:3] for frame in drive.log.frames])
    given = Boxes.of(frames, ["traffic_cone"] * 10, centres, np.tile([0.4, 0.4, 0.8], (10, 1)), frames * 0.0)
    boxes = compose_boxes(denoiser(propose(drive.log, drive.detections, given[frames != 4])))
    cones = boxes[boxes.category == "traffic_cone"]
    assert cones.frame.tolist() == frames.tolist()
    assert len(set(cones.track)) == 1
    np.testing.assert_allclose(cones.centre_m[:, :2], centres[:, :2], atol=0.05)


@pytest.mark.parametrize("case", ["one frame", "nothing detected", "no detector", "LiDAR fails", "no LiDAR", "nothing"])
def test_thin_evidence_gives_a_finite_scene(drive, denoiser, case):
    frames, detections = list(drive.log.frames[: 1 if case == "one frame" else 3]), drive.detections
    if case in ("nothing detected", "no detector", "nothing"):
        detections = dict.fromkeys(detections, Detections.empty()) if case == "nothing detected" else {}
    if case in ("LiDAR fails", "no LiDAR", "nothing"):
        first = 2 * (case == "LiDAR fails")
        frames[first:] = [replace(frame, sweeps=()) for frame in frames[first:]]
    boxes = compose(denoiser(propose(replace(drive.log, frames=tuple(frames)), detections))).boxes
    assert all(np.isfinite(column).all() for column in boxes.columns().values() if column.dtype.kind == "f")
    assert ((boxes.num_points == -1) == np.array([not frames[index].sweeps for index in boxes.frame], bool)).all()
    if detections is drive.detections:
        assert len(boxes) > 5
