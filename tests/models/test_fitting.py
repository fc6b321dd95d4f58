"""The parts of `reconstruct`, against scipy, OpenCV, the simulator and each other."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.ndimage import binary_erosion
from scipy.spatial.transform import Rotation
from splatlabel.models.geometry import pose_from
from splatlabel.models.reconstruct import field as columns
from splatlabel.models.reconstruct import metrics, optimiser
from splatlabel.models.reconstruct.assets import Piece, Route, Track, View
from splatlabel.models.reconstruct.field import Field, chunked, cloud_of, rows_of
from splatlabel.models.reconstruct.motion import Motion
from splatlabel.models.reconstruct.painter import Painter
from splatlabel.models.reconstruct.photos import take_photos
from splatlabel.models.reconstruct.pieces import stretches
from splatlabel.models.reconstruct.stereo import find_ego, neighbours, rays_of, sweep
from splatlabel.models.render import Camera, Cloud, render
from splatlabel.models.scene import Detections, Gaussians
from splatlabel.models.sim import raycast, simulate

CPU = torch.device("cpu")
INTRINSICS = np.array([[70.0, 0, 40], [0, 70, 30], [0, 0, 1]])
ROUTE = Route(np.array([0, 10**9]), np.stack([np.eye(4)] * 2), np.zeros((2, 3)))


def random_gaussians(rng, n, spread_m):
    rotation = Rotation.random(n, random_state=rng).as_quat()
    return Gaussians(
        rng.normal(0, spread_m, (n, 3)),
        rng.lognormal(-2, 0.6, (n, 3)),
        rotation,
        rng.uniform(0.2, 0.9, n),
        rng.random((n, 3)),
    )


def moving_track(rng):
    start = Rotation.random(random_state=rng)
    poses = pose_from(
        Rotation.concatenate([start, start * Rotation.from_euler("z", 0.2)]), np.array([[-1.0, 0, 6], [1, 0, 7]])
    )
    return Track("car", np.arange(2), poses, np.ones((2, 3)), np.ones(2))


@pytest.mark.parametrize("seed", range(3))
def test_a_piece_is_drawn_like_all_its_gaussians_put_in_place(seed):
    rng = np.random.default_rng(seed)
    static, own, track = random_gaussians(rng, 5000, 8.0), random_gaussians(rng, 300, 0.5), moving_track(rng)
    view = View(
        "", 250_000_000, pose_from(Rotation.from_rotvec(rng.normal(0, 0.1, 3)), np.zeros(3)), INTRINSICS, 80, 60
    )
    turned = Rotation.from_matrix(track.scene_from_box[0, :3, :3]) * Rotation.from_euler("z", 0.05)
    rotation = np.roll((turned * Rotation.from_quat(np.roll(own.rotation_wxyz, -1, 1))).as_quat(), 1, 1)
    placed = replace(own, mean_m=turned.apply(own.mean_m) + np.array([-0.5, 0, 6.25]), rotation_wxyz=rotation)
    camera = Camera(torch.tensor(np.linalg.inv(view.scene_from_camera)).float(), INTRINSICS, 80, 60)
    expected = render(Cloud.of(Gaussians.concatenate([static, placed])), camera).colour
    painter = Painter(Piece(ROUTE, static[:0], static, static[:0], {"car": own}, {"car": track}), CPU)
    assert (painter.paint(view)[0] - expected).abs().max() < 0.01
    assert len(painter.field.in_view(camera, *painter.motion(0))) < len(painter.field.table)


def test_render_and_compare_finds_an_objects_true_pose():
    rng = np.random.default_rng(0)
    own, true = random_gaussians(rng, 200, 0.6), moving_track(rng)
    poses = true.scene_from_box @ pose_from(Rotation.from_euler("z", 0.08), np.zeros(3))
    poses[:, :2, 3] += [0.12, -0.08]
    field, camera = (
        Field(chunked(torch.from_numpy(rows_of(own, columns.FIRST_OBJECT)))[0]),
        Camera(torch.eye(4), INTRINSICS, 80, 60),
    )

    def picture(motion):
        chunks = torch.arange(len(field.table))
        return render(cloud_of(field.placed(field.table.view(-1, 16), chunks, motion(0)[0])), camera).colour

    target, motion = picture(Motion(ROUTE, [true])).detach(), Motion(ROUTE, [replace(true, scene_from_box=poses)])
    adam = torch.optim.Adam(motion.parameters(), 0.01)
    for _ in range(80):
        adam.zero_grad()
        (picture(motion) - target).square().sum().backward()
        adam.step()
    assert motion.refined()[0].scene_from_box[0] == pytest.approx(true.scene_from_box[0], abs=0.02)


def test_both_optimisers_take_the_same_steps_and_leave_the_ground_level():
    rng = np.random.default_rng(0)
    rows = np.concatenate([rows_of(random_gaussians(rng, 128, 3.0), part) for part in (columns.GROUND, 1, 7)])
    rows[:, columns.PIXEL_M] = rng.uniform(0.01, 0.3, len(rows))
    start = chunked(torch.from_numpy(rows))[0]
    ours, theirs = (optimiser.Optimiser(Field(start.clone())) for _ in range(2))
    for step in range(5):
        chunks, pull = torch.tensor([0, 2, 3, 5]), torch.rand(256)
        grad = torch.randn(256, 16) * (torch.rand(256, 1) < 0.7) * (torch.arange(16) < columns.PIXEL_M)
        ours.step(chunks, grad, pull, step / 5)
        state = theirs.field.table.view(-1, 16), theirs.moments, theirs.tally
        optimiser._step_in_torch(*state, chunks, grad, pull, torch.from_numpy(optimiser._rules(step / 5)))
    torch.testing.assert_close(ours.field.table, theirs.field.table, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.tally, theirs.tally)
    assert not torch.equal(ours.field.table[0, :, :2], start[0, :, :2])
    assert torch.equal(ours.field.table[0, :, 2], start[0, :, 2])
    assert torch.equal(ours.field.table[1], start[1])
    ours.densify(400)
    assert len(ours.field.living()) == 400


@pytest.fixture(scope="module")
def ahead():
    """A drive, and the photos of its one camera."""
    drive = simulate(2, frames=8, image_width=400, cameras=1)
    poses = np.array([frame.world_from_ego for frame in drive.log.frames])
    route = Route(np.array([frame.timestamp_ns for frame in drive.log.frames]), poses, np.zeros((8, 3)))
    return drive, list(take_photos(drive.log, route, 1.0, CPU))


def true_view(drive, index):
    """A view in the simulated world's own axes, its picture and what each pixel's ray hits."""
    image = drive.log.frames[index].images[0]
    _, pose, time_s = drive.view(image)
    view = View(image.sensor, 0, pose, image.intrinsics, image.width, image.height)
    rays = rays_of(view, CPU).double().numpy().reshape(-1, 3)
    lengths = np.linalg.norm(rays, axis=1)
    hits = raycast.cast(
        drive.world.terrain, drive.world.bodies(time_s), pose[:3, 3].copy(), rays / lengths[:, None], 200.0, 0
    )
    shape = image.height, image.width
    return view, torch.tensor(hits.body.reshape(shape)), torch.tensor((hits.distance_m / lengths).reshape(shape))


def test_a_bonnet_is_found_and_a_bare_road_is_not_taken_for_one(ahead):
    drive, photos = ahead
    heights_m = [photos[0].ego_from_camera[2, 3] + drive.rig.ego_height_m] * len(photos)
    assert find_ego(photos, heights_m) is None
    v, u = torch.meshgrid(torch.arange(photos[0].view.height), torch.arange(400), indexing="ij")
    bonnet = v > len(v) - 22 + ((u - 200) / 45) ** 2
    paint = torch.tensor([190, 40, 40], dtype=torch.uint8)[:, None, None]
    found = find_ego([replace(photo, pixels=torch.where(bonnet, paint, photo.pixels)) for photo in photos], heights_m)
    assert ((found[3] > 0) & bonnet).sum() > 0.8 * ((found[3] > 0) | bonnet).sum()


def test_the_plane_sweep_finds_the_depth_of_walls(ahead):
    drive, photos = ahead
    view, body, depth_m = true_view(drive, 3)
    small = photos[3].view.resized(view.width // 2, view.height // 2)
    disparity = sweep(photos[3], neighbours(photos, 3), small, torch.zeros(small.height, small.width))
    body, depth_m = (each[1::2, 1::2][: small.height] for each in (body, depth_m))
    walls = (body >= 0) & (torch.from_numpy(drive.world.extent_m[:, 1] > 5)[body]) & (depth_m < 50)
    assert walls.sum() > 200
    assert (disparity * depth_m - 1)[walls].abs().median() < 0.15
    assert (disparity[binary_erosion(body == raycast.SKY, iterations=3)] == 0).float().mean() > 0.8


def test_lane_paint_is_found_where_the_simulator_put_it(ahead):
    drive, photos = ahead
    view, body, depth_m = true_view(drive, 3)
    xy = metrics.paint_patches(drive.world.lane_lines(-20, 100), 0.15)
    paint_m = np.dstack([xy, raycast.survey(drive.world.terrain, xy.reshape(-1, 2))[:, 0].reshape(-1, 4)])

    def overlap(points):
        found, true = metrics.lane_masks(view, photos[3].colour, body == raycast.GROUND, depth_m, points)
        return (found & true).sum() / (found | true).sum()

    assert overlap(paint_m) > 0.5 > 0.1 > overlap(paint_m + np.array([0, 0.5, 0]))


def test_ssim_and_the_frechet_distance_equal_their_textbook_forms():
    rng = np.random.default_rng(0)
    a = cv2.GaussianBlur(rng.random((40, 50, 3)), (5, 5), 1)
    b = a + rng.normal(0, 0.05, a.shape)
    ma, mb, aa, bb, ab = (cv2.GaussianBlur(x, (11, 11), 1.5)[5:-5, 5:-5] for x in (a, b, a * a, b * b, a * b))
    expected = (
        (2 * ma * mb + 1e-4) * (2 * (ab - ma * mb) + 9e-4) / (ma**2 + mb**2 + 1e-4) / (aa + bb - ma**2 - mb**2 + 9e-4)
    )
    assert metrics.ssim(*(torch.tensor(x).permute(2, 0, 1).float() for x in (a, b))) == pytest.approx(
        expected.mean(), abs=1e-4
    )
    one, two = rng.normal(size=(50, 6)), rng.normal(1, 2, (40, 6))
    spreads = np.cov(one.T), np.cov(two.T)
    trace = np.trace(spreads[0] + spreads[1] - 2 * scipy.linalg.sqrtm(spreads[0] @ spreads[1]).real)
    assert metrics.frechet_distance(one, two) == pytest.approx(np.square(one.mean(0) - two.mean(0)).sum() + trace)


def test_a_missed_vehicle_counts_as_no_overlap():
    boxes = np.array([[0, 0, 10, 10], [50, 0, 60, 10.0], [80, 0, 90, 10]])
    found = Detections(np.array([[0, 0, 10, 5], [50, 0, 60, 10.0]]), np.array([0, 3]), np.array([0.9, 0.9]))
    assert metrics.agent_overlaps(boxes, found) == pytest.approx([0.5, 0, 0], abs=1e-4)


@pytest.mark.parametrize(("frames", "rate_hz"), [(1, 2.0), (40, 2.0), (400, 2.0), (600, 10.0)])
def test_pieces_cover_a_log_and_do_not_grow_with_it(frames, rate_hz):
    first = simulate(2, frames=1, cameras=6).log
    (frame,) = first.frames

    def later(each, index):
        pose = each.world_from_ego @ pose_from(Rotation.identity(), np.array([9 * index / rate_hz, 0, 0]))
        return replace(each, timestamp_ns=each.timestamp_ns + round(index * 1e9 / rate_hz), world_from_ego=pose)

    log = replace(
        first,
        frames=tuple(replace(later(frame, i), images=tuple(later(x, i) for x in frame.images)) for i in range(frames)),
    )
    ends = log.frames[0].timestamp_ns - 1, log.frames[-1].timestamp_ns + 1
    parts = stretches(log, *ends, hold_out=None)
    assert [part.from_ns for part in parts] + [ends[1]] == [ends[0]] + [part.until_ns for part in parts]
    assert (len(parts) == 1) == (frames <= 40)
    assert all(0 < sum(len(each.images) for each in part.log.frames) < 500 for part in parts)
