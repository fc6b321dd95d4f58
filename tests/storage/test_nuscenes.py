import shutil
from dataclasses import replace

import numpy as np
import pytest
from nuscenes import NuScenes
from nuscenes.eval.detection.utils import category_to_detection_name
from nuscenes.utils.data_classes import LidarPointCloud
from nuscenes.utils.geometry_utils import view_points
from pyquaternion import Quaternion
from splatlabel.models.geometry import project, transform
from splatlabel.models.sim import simulate
from splatlabel.storage.digest import digest
from splatlabel.storage.errors import BadInput
from splatlabel.storage.export.nuscenes_writer import NuScenesWriter
from splatlabel.storage.sources import Sampling, open_source
from splatlabel.storage.store import FolderStore


@pytest.fixture(params=["simulated", "real"])
def both(request):
    """Our reading of a scene, and the devkit's."""
    is_real = request.param == "real"
    root = request.getfixturevalue("real_data") / "nuscenes" if is_real else request.getfixturevalue("archive").root
    source = open_source(root)
    log = source.read(source.log_ids()[0])
    return log, source.truth(log), NuScenes("v1.0-mini", str(root), verbose=False)


def scored(boxes):
    return [box for box in boxes if category_to_detection_name(box.name)]


def test_boxes_agree_with_the_devkit(both):
    log, truth, nusc = both
    for index in (0, 3):
        sample, ours = nusc.get("sample", log.frames[index].frame_id), truth[truth.frame == index]
        lidar = nusc.get("sample_data", sample["data"]["LIDAR_TOP"])
        ego, theirs = nusc.get("ego_pose", lidar["ego_pose_token"]), scored(nusc.get_boxes(lidar["token"]))
        assert log.frames[index].timestamp_ns == sample["timestamp"] * 1000
        assert len(theirs) == len(ours) > 0
        for i, box in enumerate(theirs):
            box.velocity = np.nan_to_num(nusc.box_velocity(box.token)) * [1, 1, 0]
            box.translate(-np.array(ego["translation"]))
            box.rotate(Quaternion(ego["rotation"]).inverse)
            heading = box.rotation_matrix[:2, 0]
            assert ours.centre_m[i] == pytest.approx(box.center, abs=1e-6)
            assert ours.size_m[i] == pytest.approx(box.wlh[[1, 0, 2]])
            assert np.exp(1j * ours.yaw_rad[i]) == pytest.approx(complex(*heading / np.linalg.norm(heading)))
            assert ours.velocity_mps[i] == pytest.approx(box.velocity[:2], abs=1e-3)
            assert ours.category[i] == category_to_detection_name(box.name)


def test_each_camera_has_its_own_time_and_pose(both):
    log, truth, nusc = both
    frame = log.frames[2]
    centres = transform(frame.world_from_ego, truth[truth.frame == 2].centre_m)
    assert len({image.timestamp_ns for image in frame.images}) > 1
    for image in frame.images:
        token = nusc.get("sample", frame.frame_id)["data"][image.sensor]
        _, boxes, intrinsics = nusc.get_sample_data(token, box_vis_level=2)
        expected = view_points(np.array([box.center for box in scored(boxes)]).T, intrinsics, True)[:2].T
        pixels, depth = project(image.intrinsics, transform(np.linalg.inv(image.world_from_sensor), centres))
        assert pixels[depth > 1] == pytest.approx(expected[depth > 1], abs=1e-3)


def test_points_agree_with_the_devkit(both):
    log, _, nusc = both
    (sweep,) = log.frames[1].sweeps
    record = nusc.get("sample_data", nusc.get("sample", log.frames[1].frame_id)["data"]["LIDAR_TOP"])
    cloud = LidarPointCloud.from_file(nusc.get_sample_data_path(record["token"]))
    for table in ("calibrated_sensor", "ego_pose"):
        pose = nusc.get(table, record[f"{table}_token"])
        cloud.rotate(Quaternion(pose["rotation"]).rotation_matrix)
        cloud.translate(np.array(pose["translation"]))
    ours = transform(sweep.world_from_sensor, log.sensors.points(sweep).xyz_m)
    np.testing.assert_allclose(ours, cloud.points[:3].T, atol=2e-3)


def test_a_written_drive_reads_back(archive, drives):
    source = open_source(archive.root)
    log, original = source.read("sim-2"), drives[1].truth
    truth = source.truth(log)
    truth, original = (boxes[np.lexsort((boxes.size_m[:, 0], boxes.frame))] for boxes in (truth, original))
    np.testing.assert_allclose(truth.centre_m, original.centre_m, atol=1e-6)
    np.testing.assert_allclose(np.exp(1j * truth.yaw_rad), np.exp(1j * original.yaw_rad), atol=1e-6)
    assert list(truth.attribute) == list(original.attribute)


@pytest.fixture(scope="module")
def with_sweeps(tmp_path_factory):
    """Two seconds at 20 Hz, with keyframes at 2 Hz."""
    log = simulate(3, frames=41, rate_hz=20, image_width=32, cameras=2).log
    writer = NuScenesWriter(FolderStore(root := tmp_path_factory.mktemp("sweeps")), "v2-ours")
    writer.add(replace(log, frames=tuple(replace(f, is_key=i % 10 == 0) for i, f in enumerate(log.frames))))
    writer.finish()
    return root


@pytest.mark.parametrize(
    ("rate_hz", "image_rate_hz", "frames", "with_images"),
    [(5, 0, 11, 5), (0, 0, 5, 5), (10, 4, 21, 9), (99, 99, 41, 41)],
)
def test_sweeps_are_thinned_to_the_rates(with_sweeps, rate_hz, image_rate_hz, frames, with_images):
    log = open_source(with_sweeps, Sampling(frame_rate_hz=rate_hz, image_rate_hz=image_rate_hz)).read("sim-3")
    assert (len(log.frames), sum(len(frame.images) == 2 for frame in log.frames)) == (frames, with_images)
    assert sum(frame.is_key for frame in log.frames) == 5
    assert all(frame.sweeps[0].timestamp_ns == frame.timestamp_ns for frame in log.frames)
    assert (np.diff([frame.timestamp_ns for frame in log.frames]) > 0).all()


def test_sweeps_that_were_not_downloaded_do_not_fail_a_log(with_sweeps, label, tiny_detector, tmp_path):
    root = shutil.copytree(with_sweeps, tmp_path / "source", ignore=shutil.ignore_patterns("sweeps"))
    (outcome,) = label(root, tmp_path / "out", settings={"detector": {"model": str(tiny_detector)}}).values()
    assert (outcome.status, len(outcome.lost)) == ("published", 6)


def test_tables_are_parsed_once_and_annotations_never(archive, monkeypatch):
    reads, read = [], FolderStore.read
    monkeypatch.setattr(FolderStore, "read", lambda store, key, *limit: reads.append(key) or read(store, key, *limit))
    source = open_source(archive.root)
    assert [len(source.read(log_id).frames) for log_id in source.log_ids()] == [6, 6]
    assert len(reads) == len(set(reads))
    assert not any("annotation" in key or "instance" in key for key in reads)


def test_a_version_folder_or_s3_gives_the_same_log(archive, bucket, upload):
    addresses = archive.root, archive.root / "v1.0-mini", upload(archive.root, f"{bucket}/logs")
    assert len({digest(open_source(address).read("sim-1").frames) for address in addresses}) == 1


def test_versions_may_share_a_scene_but_not_just_its_name(own_archive):
    shutil.copytree(own_archive.root / "v1.0-mini", own_archive.root / "v1.0-trainval")
    with own_archive.editing("scene") as scenes:
        scenes[1]["token"] = "another"
    source = open_source(own_archive.root)
    assert source.read("sim-1").log_id == "sim-1"
    with pytest.raises(BadInput, match="2 different scenes are called sim-2"):
        source.read("sim-2")


@pytest.mark.parametrize("table", ["sample", "sample_data", "ego_pose", "calibrated_sensor", "scene", "sensor"])
def test_damaged_tables_are_read_or_refused(own_archive, mutations, table):
    path, refused = own_archive.root / "v1.0-mini" / f"{table}.json", 0
    for damaged in mutations(path.read_bytes(), 40):
        path.write_bytes(damaged)
        try:
            source = open_source(own_archive.root)
            assert all(source.read(log_id).frames for log_id in source.log_ids())
        except BadInput:
            refused += 1
    assert refused > 10
