"""A recording, whose images and sweeps are no files, as a data set and as an export."""

from dataclasses import replace

import numpy as np
import PIL.Image
from nuscenes import NuScenes
from splatlabel.models.scene import Detections
from splatlabel.storage.dataset import DriveDataset
from splatlabel.storage.user_files.coco import encode_coco


def test_images_are_undistorted_and_sweeps_between_keyframes_are_exported(tape, read, label, cli, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tape.changed("/cam_front/camera_info", d=[-0.2, 0, 0, 0, 0]).mcap(source / "car 7/drive.mcap")
    log = read(source, {"frame_rate_hz": 10}, keyframe_rate_hz=5)
    images = [image for frame in log.frames for image in frame.images]
    recorded = [replace(i, width=(i.lens or i).width, height=(i.lens or i).height) for i in images]
    (boxes := tmp_path / "boxes.json").write_bytes(encode_coco(recorded, {i.path: Detections.empty() for i in images}))
    outcomes = label(source, out, detections=str(boxes), settings={"source": {"keyframe_rate_hz": 5}})
    assert [(outcome.status, outcome.detail) for outcome in outcomes.values()] == [("published", "")]
    front = next(image for image in images if image.lens)
    sample = DriveDataset(out, cameras=[front.sensor])[0]
    assert np.array_equal(sample["images"][0].permute(1, 2, 0), log.sensors.pixels(front))
    np.testing.assert_allclose(sample["intrinsics"][0], front.intrinsics, rtol=1e-6)

    assert cli("export", out, "--format", "nuscenes", "--to", tmp_path / "to")[0] == 0
    nusc = NuScenes("v1.0-trainval", str(tmp_path / "to"), verbose=False)
    path, _, intrinsics = nusc.get_sample_data(nusc.sample[0]["data"]["CAM_FRONT"])
    assert PIL.Image.open(path).size == (front.width, front.height) and np.allclose(intrinsics, front.intrinsics)
    before = nusc.get("sample_data", nusc.get("sample_data", nusc.sample[1]["data"]["LIDAR_TOP"])["prev"])
    assert not before["is_key_frame"] and before["filename"].startswith("sweeps/LIDAR_TOP/car_7_drive.mcap")
    points = np.fromfile(tmp_path / "to" / before["filename"], "<f4").reshape(-1, 5)
    np.testing.assert_allclose(points[:, :3], log.sensors.points(log.frames[1].sweeps[0]).xyz_m, atol=1e-4)
