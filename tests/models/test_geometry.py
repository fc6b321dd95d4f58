import numpy as np
import pytest
from nuscenes.utils.data_classes import Box
from nuscenes.utils.geometry_utils import points_in_box, view_points
from pyquaternion import Quaternion
from scipy.spatial.transform import Rotation
from splatlabel.models import geometry
from splatlabel.models.points import containment
from splatlabel.models.propose.scans import thin
from splatlabel.models.propose.smoothing import blur, invert, oriented, resting_place, smooth_path, squared_distance

seeds = pytest.mark.parametrize("seed", range(5))


def random_boxes(rng, count):
    return rng.uniform(-6, 6, (count, 3)), rng.uniform(0.5, 6, (count, 3)), rng.uniform(-7, 7, count)


def devkit_box(centre, size, yaw):
    return Box(centre, size[[1, 0, 2]], Quaternion(axis=[0, 0, 1], angle=yaw))


@seeds
def test_corners_and_containment_agree_with_the_devkit(seed):
    rng = np.random.default_rng(seed)
    boxes, points = random_boxes(rng, 12), rng.uniform(-8, 8, (3000, 3))
    theirs = [devkit_box(*box) for box in zip(*boxes, strict=True)]
    inside = np.array([points_in_box(box, points.T) for box in theirs])
    found = containment(points, *boxes)
    assert found.counts.tolist() == inside.sum(1).tolist()
    assert found.claims.tolist() == inside.sum(0).tolist()
    assert found.owner.tolist() == np.where(inside.any(0), inside.argmax(0), -1).tolist()
    for corners, box in zip(geometry.box_corners(*boxes), theirs, strict=True):
        np.testing.assert_allclose(np.sort(corners, 0), np.sort(box.corners().T, 0), atol=1e-9)


@seeds
def test_projection_agrees_with_the_devkit(seed):
    points = np.random.default_rng(seed).uniform([-9, -9, 1], 9, (50, 3))
    intrinsics = np.array([[900.0, 0, 800], [0, 950, 450], [0, 0, 1]])
    np.testing.assert_allclose(geometry.project(intrinsics, points)[0], view_points(points.T, intrinsics, True)[:2].T)


@seeds
def test_interpolated_poses_follow_a_steady_turn(seed):
    rng = np.random.default_rng(seed)
    spin, velocity = rng.normal(0, 0.4, 3), rng.normal(0, 9, 3)

    def poses(times_ns):
        seconds = (times_ns - 10**18)[:, None] * 1e-9
        return geometry.pose_from(Rotation.from_rotvec(spin * seconds), velocity * seconds + 4e6)

    known, wanted = 10**18 + np.arange(5) * 10**9, 10**18 + rng.integers(4 * 10**9, size=20)
    np.testing.assert_allclose(
        geometry.interpolate_poses(known, poses(known), wanted), poses(wanted), atol=1e-6, rtol=0
    )


def test_overlaps_count_pixels():
    rng = np.random.default_rng(0)
    low = rng.integers(20, size=(9, 2))
    boxes, masks = np.hstack([low, low + rng.integers(1, 20, (9, 2))]), np.zeros((9, 40, 40), bool)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes, strict=True):
        mask[y1:y2, x1:x2] = True
    shared = (masks[:, None] & masks).sum((2, 3))
    iou, covered = geometry.overlaps_2d(boxes.astype(float), boxes.astype(float))
    np.testing.assert_allclose(iou, shared / (masks[:, None] | masks).sum((2, 3)), atol=1e-5)
    np.testing.assert_allclose(covered, shared / masks.sum((1, 2))[:, None], atol=1e-5)
    middles = np.argwhere(np.ones((40, 40)))[:, ::-1] + 0.5
    assert geometry.in_any_2d(middles, boxes).tolist() == masks.any(0).ravel().tolist()


@seeds
def test_thinning_keeps_the_first_point_of_each_voxel(seed):
    points = np.random.default_rng(seed).normal(0, 1, (5000, 3))
    assert thin(points, 0.25).tolist() == sorted(np.unique(np.floor(points / 0.25), axis=0, return_index=True)[1])


@seeds
def test_a_path_is_recovered_through_gaps_and_wild_positions(seed):
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.uniform(0.1, 0.6, 40))
    true = np.outer(times, [7.0, -2.0]) + 3000
    seen, information = true + rng.normal(0, 0.1, true.shape), np.tile([100.0, 0, 100], (40, 1))
    seen[20] += 3
    information[8:12], seen[8:12] = 0, seen[0]
    path, velocity = smooth_path(times, seen, information, 0.02)
    assert np.abs(path - true).max() < 0.3
    assert np.abs(velocity - [7, -2]).max() < 0.3


def test_distances_count_the_deviations_along_and_across_a_heading():
    yaw = np.linspace(-4, 4, 9)
    information = invert(oriented(np.full(9, 3.0**2), np.full(9, 0.5**2), yaw))
    offsets = geometry.turn(np.tile([6.0, -0.5], (9, 1)), yaw)
    np.testing.assert_allclose(squared_distance(offsets, information), 2**2 + 1**2)


def test_two_bearings_meet_where_the_object_rests():
    information = np.array([[100.0, 0, 1e-4], [1e-4, 0, 100]])
    np.testing.assert_allclose(resting_place(np.array([[3.0, 9], [-2, 4]]), information), [3, 4], atol=0.01)


def test_blur_is_the_sum_it_stands_for():
    rng = np.random.default_rng(0)
    times, values = np.sort(rng.uniform(0, 9, 30)), rng.normal(size=(30, 2))
    np.testing.assert_allclose(blur(times, values, 0.7), np.exp(-np.abs(times[:, None] - times) / 0.7) @ values)


def test_angles_do_not_depend_on_where_in_memory_they_land(monkeypatch):
    memory, arctan2 = np.random.default_rng(0).normal(size=3001), np.arctan2
    vectors = memory[:2000].reshape(-1, 2)
    apart = geometry.angle_of(vectors)
    np.testing.assert_allclose(apart, np.angle(vectors @ [1, 1j]), atol=1e-14)
    monkeypatch.setattr(np, "arctan2", lambda y, x: arctan2(y, x, out=memory[2001:]))
    np.testing.assert_array_equal(geometry.angle_of(vectors), apart)
