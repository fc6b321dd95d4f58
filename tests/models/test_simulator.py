import numpy as np
import pytest
from splatlabel.models import taxonomy
from splatlabel.models.geometry import box_corners, overlaps_2d, project, transform, turn
from splatlabel.models.sim import raycast, simulate


@pytest.fixture(scope="module")
def drive():
    return simulate(4, frames=4, image_width=320)


def test_a_seed_fixes_the_drive_whatever_is_asked_first(drive):
    again, frame = simulate(4, frames=4, image_width=320), drive.log.frames[2]
    boxes = again.detections[frame.images[0].path]
    np.testing.assert_array_equal(again.points(frame.sweeps[0]).xyz_m, drive.points(frame.sweeps[0]).xyz_m)
    np.testing.assert_array_equal(boxes.xyxy_px, drive.detections[frame.images[0].path].xyxy_px)


def test_streets_and_rigs_vary():
    drives = [simulate(seed, frames=1) for seed in range(12)]
    assert {category for drive in drives for category in drive.world.category} >= set(range(len(taxonomy.CLASSES)))
    assert len({len(drive.rig.lidar.elevations_rad) for drive in drives}) >= 3
    assert len({len(drive.rig.cameras) for drive in drives}) >= 3


def test_rays_end_on_the_ground_or_within_the_label_of_what_they_hit(drive):
    world, origin = drive.world, drive.world.ego_pose(0.0, 1.8)[:3, 3].copy()
    directions = np.random.default_rng(0).normal(size=(40000, 3)) * [1, 1, 0.08]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    bodies = world.bodies(0.0)
    hits = raycast.cast(world.terrain, bodies, origin, directions, 60.0, 0)
    places = origin + directions * hits.distance_m[:, None]
    ground = places[hits.body == raycast.GROUND]
    assert np.percentile(np.abs(ground[:, 2] - raycast.survey(world.terrain, ground[:, :2].copy())[:, 0]), 95) < 0.011
    on_car = (hits.body >= 0) & (world.category[hits.body] == taxonomy.CAR)
    body = hits.body[on_car]
    local = turn(places[on_car] - bodies.base_m[body], -bodies.yaw_rad[body])
    assert len(local) > 300
    assert (np.abs(local[:, :2]) < world.size_m[body, :2] / 2 + 0.1).all()


def test_a_ray_meets_a_ball_where_geometry_says(drive):
    ball = np.zeros((1, 17))
    ball[0, : raycast.ROUND + 1] = 0, 0, 2, 2, 2, 2, 1
    zero = np.zeros(1)
    bodies = raycast.Bodies(
        np.array([[10, 0, 90.0]]), zero, np.zeros((1, 2)), zero, np.array([[2, 2, 4.0]]), np.arange(2), ball
    )
    angles = np.array([0, 0.1, 0.19, 0.21])
    hits = raycast.cast(drive.world.terrain, bodies, np.array([0, 0, 92.0]), turn(np.eye(3)[[0] * 4], angles), 30.0, 0)
    assert hits.body.tolist() == [0, 0, 0, raycast.SKY]
    np.testing.assert_allclose(
        hits.distance_m[:3], 10 * np.cos(angles[:3]) - np.sqrt(4 - 100 * np.sin(angles[:3]) ** 2)
    )


def test_confident_2d_boxes_lie_on_true_objects_and_doubtful_ones_often_do_not(drive):
    scores, overlaps = [], []
    for index, frame in enumerate(drive.log.frames):
        truth = drive.truth[drive.truth.frame == index]
        for image in frame.images:
            corners = box_corners(truth.centre_m, truth.size_m, truth.yaw_rad)
            corners = transform(np.linalg.inv(image.world_from_sensor) @ frame.world_from_ego, corners)
            pixels = project(image.intrinsics, corners[corners[..., 2].min(1) > 0.5])[0]
            projected = np.hstack([pixels.min(1), pixels.max(1)]).clip(0, [image.width, image.height] * 2)
            scores += drive.detections[image.path].score.tolist()
            overlaps += overlaps_2d(drive.detections[image.path].xyxy_px, projected)[0].max(1, initial=0).tolist()
    scores, overlaps = np.array(scores), np.array(overlaps)
    assert np.mean(overlaps[scores > 0.98] > 0.4) > 0.8
    assert np.mean(overlaps[scores < 0.6] > 0.4) < 0.6


def test_pictures_show_sky_above_and_painted_road_below(drive):
    image = drive.log.frames[0].images[0]
    pixels = drive.pixels(image)
    assert pixels.shape == (image.height, image.width, 3)
    assert (pixels[:5, :, 2] > pixels[:5, :, 0] + 25.0).any()
    road = pixels[-image.height // 4 :]
    assert 0 < (road.min(2) > 200).mean() < 0.2
