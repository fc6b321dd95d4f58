"""`DriveDataset` against the Parquet tables, the devkit and the simulator."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import torch
from splatlabel.models.render import Cloud
from splatlabel.models.rig import PRESETS, VR_DRIVE, RigChange, RigRange, looking
from splatlabel.storage.dataset import DriveDataset, LabelledLog, collate
from splatlabel.storage.errors import BadInput
from splatlabel.storage.viewpoints import Viewpoints

STRICTER = {"filter": {"threshold": 0.99}}


def assert_same(a, b):
    assert a.keys() == b.keys()
    for name, value in a.items():
        assert torch.equal(value, b[name]) if torch.is_tensor(value) else value == b[name], name


def psnr(a, b, counted):
    return -10 * np.log10(np.square(np.asarray(a, float) - b)[counted].mean() / 255**2)


def test_samples_have_the_tables_boxes_and_the_sources_files(labelled, archive, drives, rows):
    dataset = DriveDataset(labelled)
    assert dataset.spans == {"sim-1": range(6), "sim-2": range(6, 12)} and dataset.classes[0] == "car"
    sample, frame = dataset[-2], drives[1].log.frames[4]
    assert (sample["log_id"], sample["frame"], sample["timestamp_ns"]) == ("sim-2", 4, frame.timestamp_ns)
    for prefix, table in (("", "labels"), ("ignore_", "review")):
        own = [row for row in rows(labelled, table) if row["timestamp_ns"] == frame.timestamp_ns]
        names = "tx_m", "ty_m", "tz_m", "length_m", "width_m", "height_m"
        wanted = [[*(row[name] for name in names), 2 * np.arctan2(row["qz"], row["qw"])] for row in own]
        assert len(own) and np.allclose(sample[f"{prefix}boxes"], wanted, atol=1e-4)
        assert [dataset.classes[label] for label in sample[f"{prefix}labels"]] == [row["category"] for row in own]
        assert sample[f"{prefix}scores"].tolist() == [row["score"] for row in own]
    for number, name in enumerate(sample["cameras"]):
        image = next(image for image in frame.images if image.sensor == name)
        assert np.array_equal(
            sample["images"][number].permute(1, 2, 0), PIL.Image.open(archive.files("sim-2", name)[4])
        )
        pose = sample["world_from_ego"].numpy() @ sample["ego_from_camera"][number].numpy()
        np.testing.assert_allclose(pose, image.world_from_sensor, atol=1e-4)
    xyz_m, mount = (
        np.fromfile(archive.files("sim-2", "LIDAR_TOP")[4], "<f4").reshape(-1, 5)[:, :3],
        frame.sweeps[0].ego_from_sensor,
    )
    np.testing.assert_allclose(sample["points"][:, :3], xyz_m @ mount[:3, :3].T + mount[:3, 3], atol=1e-4)
    with pytest.raises(IndexError):
        dataset[12]


@pytest.mark.parametrize("size", [(96, 54), (80, 32), (24, 12), (300, 200)])
def test_resizing_keeps_pixels_and_intrinsics_together(labelled, size):
    whole, small = (DriveDataset(labelled, "sim-2", image_size=each, depth=True)[1] for each in (None, size))
    picture = PIL.Image.fromarray(whole["images"][0].permute(1, 2, 0).numpy())
    wanted = np.array(picture.resize(size, PIL.Image.Resampling.BILINEAR), float)
    assert np.abs(small["images"][0].permute(1, 2, 0).numpy() - wanted).mean() < 5
    zoom = torch.tensor([[size[0] / picture.width], [size[1] / picture.height], [1]])
    assert torch.allclose(small["intrinsics"], whole["intrinsics"] * zoom)
    row, column = torch.nonzero(small["depth"][0])[-1]
    ray = small["intrinsics"][0].inverse() @ torch.tensor([column + 0.5, row + 0.5, 1])
    point = small["ego_from_camera"][0] @ torch.cat([ray * small["depth"][0, row, column], torch.ones(1)])
    assert (small["points"][:, :3] - point[:3]).norm(dim=1).min() < 0.3


def test_futures_are_where_the_simulator_takes_things(drives):
    drive = drives[1]
    sample = DriveDataset([LabelledLog.of(drive.log, drive.truth)], images=False, future_s=(-0.5, 1, 1.25, 9))[1]
    assert sample["ego_future_valid"].tolist() == [True, True, True, False] and "images" not in sample
    now, later = (drive.log.frames[index].world_from_ego for index in (1, 3))
    step = np.linalg.inv(now) @ later
    np.testing.assert_allclose(sample["ego_future"][1], [*step[:2, 3], np.arctan2(step[1, 0], step[0, 0])], atol=1e-3)
    assert sample["ego_future"][0, 0] < 0 < sample["ego_future"][1, 0] < sample["ego_future"][2, 0]
    np.testing.assert_allclose(sample["ego_velocity"], step[:2, 3], atol=1)
    then = drive.truth[drive.truth.frame == 3]
    known = dict(zip(then.track, then.centre_m @ step[:2, :3].T + step[:2, 3], strict=True))
    assert sample["box_future_valid"][:, 1].tolist() == [track in known for track in sample["track_ids"].tolist()]
    for track, future in zip(sample["track_ids"].tolist(), sample["box_future"], strict=True):
        np.testing.assert_allclose(future[1, :2], known.get(track, 0), atol=1e-3)


def test_a_publish_changes_neither_an_open_data_set_nor_a_pinned_one(archive, own_output, label):
    opened, before = DriveDataset(own_output), DriveDataset(own_output, pin="run-1")[7]
    label(archive, own_output, settings=STRICTER)
    assert len(DriveDataset(own_output)[7]["boxes"]) < len(before["boxes"])
    for same in (opened, DriveDataset(own_output, pin="run-1"), DriveDataset(own_output, snapshot="run-1")):
        assert_same(pickle.loads(pickle.dumps(same))[7], before)


def test_ranks_agree_on_the_versions_of_the_first(archive, own_output, label):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        first = DriveDataset(own_output).versions
        label(archive, own_output, "sim-1", settings=STRICTER)
        assert DriveDataset(own_output).versions == first
    finally:
        torch.distributed.destroy_process_group()
    assert DriveDataset(own_output).versions != first


def test_lost_and_changed_files_and_mistakes(own_archive, label, tmp_path):
    own_archive.files("sim-1", "CAM_1")[2].unlink()
    label(own_archive, out := tmp_path / "out", "sim-1")
    lost = DriveDataset(out, viewpoints=Viewpoints())[2]
    assert lost["camera_valid"].tolist() == [False, True, True] and not lost["images"][0].any()
    assert lost["novel_unseen"][0].all() and not lost["novel_unseen"][1].all()
    batch = collate([lost, DriveDataset(out, cameras=["CAM_2"], viewpoints=Viewpoints())[0]])
    assert batch["camera_valid"].tolist() == [[False, True, True], [True, False, False]] and len(batch["boxes"]) == 2
    first, second = own_archive.files("sim-1", "CAM_2")[:2]
    first.write_bytes(second.read_bytes())
    with pytest.raises(BadInput, match="has changed since it was labelled"):
        DriveDataset(out)[0]
    moved = own_archive.root.rename(tmp_path / "moved")
    assert DriveDataset(out, source=moved, classes=["pedestrian"])[1]["labels"].tolist().count(1) == 0
    for options, message in [
        ({}, "if the source has moved"),
        ({"logs": ["sim-9"]}, "has no log sim-9"),
        ({"snapshot": "none"}, "no such file"),
        ({"source": moved, "cameras": ["CAM_9"]}, "the rig has CAM_1"),
        ({"source": moved, "viewpoints": Viewpoints("fitted")}, "run `splatlabel reconstruct`"),
    ]:
        with pytest.raises(BadInput, match=message):
            DriveDataset(out, **options)[1]


WORKERS = """
import sys, torch
from torch.utils.data import DataLoader
from splatlabel.storage.dataset import DriveDataset
from splatlabel.storage.viewpoints import Viewpoints

local, remote = (DriveDataset(out, "sim-2", source=source, image_size=(64, 36), viewpoints=Viewpoints())
                 for out, source in (sys.argv[1:3], sys.argv[3:5]))
remote[0]  # so that the workers inherit connections and threads
loader, rigs = DataLoader(remote, None, num_workers=2, persistent_workers=True, timeout=300), []
for epoch in (0, 1):
    remote.set_epoch(epoch)
    for index, sample in enumerate(loader):
        own = local.sample(index, epoch)
        assert all(torch.equal(sample[name], value) for name, value in own.items() if torch.is_tensor(value))
        rigs.append(sample["rig_change"][0].item())
assert len(set(rigs)) == 12 and not {"ray", "dagster", "nuscenes"} & sys.modules.keys()
"""


def test_workers_read_from_s3_what_one_process_reads_from_a_folder(labelled, archive, bucket, upload):
    remote = upload(labelled, f"{bucket}/out"), upload(archive.root, f"{bucket}/source")
    subprocess.run([sys.executable, "-c", WORKERS, labelled, archive.root, *remote], check=True)


def test_rig_changes_mean_what_they_say():
    mount = np.eye(4)
    mount[:3, :3] = looking(90).as_matrix()
    np.testing.assert_allclose(mount[:3, :3], [[1, 0, 0], [0, 0, 1], [0, -1, 0]], atol=1e-12)
    changed = RigChange(pitch_deg=30, up_m=1, forward_m=2, left_m=3, yaw_deg=90).apply(mount)
    np.testing.assert_allclose(changed[:3, 2:], [[-(0.75**0.5), 2], [0, 3], [0.5, 1]], atol=1e-12)
    np.testing.assert_allclose(changed[:3, :3], looking(180, 30).as_matrix(), atol=1e-12)
    drawn = np.array([list(vars(RigRange().draw(np.random.default_rng(seed))).values()) for seed in range(200)])
    for change in VR_DRIVE.values():
        assert (drawn.min(0) <= list(vars(change).values())).all() and (
            list(vars(change).values()) <= drawn.max(0)
        ).all()


@pytest.mark.parametrize("name", VR_DRIVE)
def test_pixel_gaussians_show_what_the_changed_rig_would(drives, name):
    drive, change = drives[1], PRESETS[name]
    image = drive.log.frames[2].images[0]
    dataset = DriveDataset([LabelledLog.of(drive.log, drive.truth)], viewpoints=Viewpoints(rigs=[change]))
    sample, (camera, _, time_s) = dataset[2], drive.view(image)
    true = drive.world.picture(
        camera, drive.true_pose(image.timestamp_ns) @ change.apply(camera.ego_from_camera), time_s
    )
    number = sample["cameras"].index(image.sensor)
    seen, new, old = ~sample["novel_unseen"][number].numpy(), sample["novel_images"][number], sample["images"][number]
    assert psnr(new.permute(1, 2, 0), true, seen) > psnr(old.permute(1, 2, 0), true, seen) + 2
    assert seen.mean() > 0.5 and (name != "pitch-10" or not seen[-5:, 60:130].any())


def test_without_lidar_the_published_scene_gives_the_depth(labelled):
    dataset = DriveDataset(labelled, "sim-2", viewpoints=Viewpoints(rigs=[PRESETS["up+1"]]))
    sample, log = dataset[2], dataset._reader()(0).labelled
    blind = dataset.viewpoints.draw(sample | {"points": sample["points"][:0]}, log, dataset.out, 0)
    seen = ~(sample["novel_unseen"] | blind["novel_unseen"])
    assert seen.float().mean() > 0.6 and (blind["novel_depth"] / sample["novel_depth"])[seen].log().abs().median() < 0.1
    with pytest.raises(BadInput, match="never published"):
        dataset.viewpoints.draw(sample | {"points": sample["points"][:0]}, replace(log, version=None), "", 0)


def test_a_feed_forward_networks_gaussians_are_drawn(labelled):
    def red_ball(images, intrinsics, ego_from_camera):
        ahead = ego_from_camera[:, :3, 3] + 10 * ego_from_camera[:, :3, 2]
        return Cloud(ahead, torch.full((1, 3), 0.3), torch.eye(4)[:1], torch.ones(1), torch.eye(3)[:1])

    viewpoints = Viewpoints(red_ball, [RigChange(pitch_deg=5)])
    sample = DriveDataset(labelled, cameras=["CAM_FRONT"], viewpoints=viewpoints)[0]
    (_, _, cx), (_, fy, cy), _ = sample["intrinsics"][0].tolist()
    middle = torch.nonzero(~sample["novel_unseen"][0]).float().mean(0) + 0.5
    np.testing.assert_allclose(middle, [cy + fy * np.tan(np.radians(5)), cx], atol=0.5)
    assert sample["novel_images"][0, :, int(middle[0]), int(middle[1])].tolist() == [255, 0, 0]


def test_a_networks_depth_places_the_pixels(labelled):
    def wall(images, intrinsics, ego_from_camera):
        return torch.full(images[:, 0].shape, 10.0)

    wall.depth_m = wall
    sample = DriveDataset(labelled, cameras=["CAM_FRONT"], viewpoints=Viewpoints(wall, [RigChange(up_m=1)]))[0]
    rows = round(sample["intrinsics"][0, 1, 1].item() / 10)
    new, old = sample["novel_images"][0, :, rows + 2 :].float(), sample["images"][0].float()
    errors = [(new - old[:, 2 + by : old.shape[1] - rows + by]).abs().mean() for by in (0, -2, 2)]
    assert errors[0] < min(errors[1:]) and sample["novel_unseen"][0, : rows - 2].all()
