"""Prints the figures of docs/export.md: `DriveDataset` beside nuscenes-devkit, and the exports against the devkit.

    python benchmarks/dataset.py OUT [--judge score.py]

OUT holds a labelled nuScenes scene. The devkit reads its export, so that both sides load the same files and boxes,
and must give the same arrays. They take turns, with warm files, and their CPU time counts; opening is not timed.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import PIL.Image
import torch
from nuscenes import NuScenes
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.detection.evaluate import DetectionEval
from nuscenes.eval.tracking.evaluate import TrackingEval
from nuscenes.utils.data_classes import LidarPointCloud
from nuscenes.utils.geometry_utils import transform_matrix
from pyquaternion import Quaternion
from shared import judged, parser_for
from splatlabel.pipelines.cli import main
from splatlabel.storage.dataset import DriveDataset
from splatlabel.storage.published import Published

SIZES, SAMPLES = (None, (704, 396), (400, 225)), 20


def by_devkit(nusc, sample, size):
    """Boxes are fetched once, not for each camera as `get_sample_data` would."""

    def pose(table, token):
        row = nusc.get(table, token)
        return transform_matrix(row["translation"], Quaternion(row["rotation"]))

    lidar = nusc.get("sample_data", sample["data"]["LIDAR_TOP"])
    ego = nusc.get("ego_pose", lidar["ego_pose_token"])
    ego_from_world = np.linalg.inv(pose("ego_pose", lidar["ego_pose_token"]))
    cloud = LidarPointCloud.from_file(nusc.get_sample_data_path(lidar["token"]))
    cloud.transform(pose("calibrated_sensor", lidar["calibrated_sensor_token"]))
    boxes = nusc.get_boxes(lidar["token"])
    for box in boxes:
        box.velocity = nusc.box_velocity(box.token)
        box.translate(-np.array(ego["translation"]))
        box.rotate(Quaternion(ego["rotation"]).inverse)
    images, intrinsics, poses = [], [], []
    for channel in sorted(name for name in sample["data"] if name.startswith("CAM")):
        row = nusc.get("sample_data", sample["data"][channel])
        picture, mount = PIL.Image.open(nusc.get_sample_data_path(row["token"])), row["calibrated_sensor_token"]
        images.append(np.asarray(picture.resize(size, PIL.Image.Resampling.BILINEAR) if size else picture))
        zoom = [[images[-1].shape[1] / row["width"]], [images[-1].shape[0] / row["height"]], [1]]
        intrinsics.append(np.multiply(nusc.get("calibrated_sensor", mount)["camera_intrinsic"], zoom))
        poses.append(ego_from_world @ pose("ego_pose", row["ego_pose_token"]) @ pose("calibrated_sensor", mount))
    return {
        "images": torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2),
        "intrinsics": np.stack(intrinsics),
        "ego_from_camera": np.stack(poses),
        "points": cloud.points.T,
        "boxes": np.array([[*b.center, *b.wlh[[1, 0, 2]], b.orientation.yaw_pitch_roll[0]] for b in boxes]),
    }


def speed(out, nusc):
    for size in SIZES:
        dataset, seconds, apart = DriveDataset(out, image_size=size), np.zeros(3), np.zeros(3)
        dataset[0]  # opens the log
        for index, sample in enumerate(nusc.sample[:SAMPLES]):
            start, ours, middle = time.process_time(), dataset[index], time.process_time()
            theirs = by_devkit(nusc, sample, size)
            end = time.process_time()
            for token in sample["data"].values():
                nusc.get_sample_data(token)
            seconds += middle - start, end - middle, time.process_time() - middle
            for name in ("intrinsics", "ego_from_camera"):
                np.testing.assert_allclose(ours[name], theirs[name], atol=1e-3)
            grey = (ours["images"][0].float() - theirs["images"][0]).abs().mean()
            boxes_m, points_m = (
                np.abs(ours[n].numpy()[:, :k] - theirs[n][:, :k]).max() for n, k in (("boxes", 6), ("points", 3))
            )
            apart = np.maximum(apart, [grey, boxes_m, points_m])
        ours_ms, theirs_ms, usual_ms = 1e3 * seconds / min(len(dataset), SAMPLES)
        print(
            f"{size or 'full size'}: {ours_ms:.0f} ms against {theirs_ms:.0f} ms, {theirs_ms / ours_ms:.2f} times; "
            f"with get_sample_data for each sensor {usual_ms:.0f} ms, {usual_ms / ours_ms:.2f} times; "
            f"apart by {apart[0]:.2f} grey levels, {apart[1]:.0e} m in boxes and {apart[2]:.0e} m in points",
            flush=True,
        )


def scores(out, folder, judge):
    source = Published(out).versions()[0].origin.address
    (tables,) = Path(source).glob("v1.0-*")
    main(["export", out, "--format", "nuscenes-results", "--to", folder])
    truth = NuScenes(tables.name, source, verbose=False)
    config, results = config_factory("detection_cvpr_2019"), f"{folder}/detection.json"
    metrics = DetectionEval(truth, config, results, "mini_val", folder, verbose=False).evaluate()[0].serialize()
    for name, own in judged(judge, source, out).items():
        if isinstance(own, dict):
            errors = [round(value, 3) for value in metrics["label_tp_errors"][name].values()][:4]
            print(f"{name}: devkit AP {metrics['mean_dist_aps'][name]:.3f}, errors {errors}; judge {own}")
    config, results = config_factory("tracking_nips_2019"), f"{folder}/tracking.json"
    tracking = TrackingEval(config, results, "mini_val", folder, tables.name, source, verbose=False)
    print("AMOTA", tracking.evaluate()[0].serialize()["label_metrics"]["amota"])


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("out")
    parser.add_argument("--judge", help="as accuracy.py takes it")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    with TemporaryDirectory() as scratch:
        main(["export", args.out, "--format", "nuscenes", "--to", scratch])
        speed(args.out, NuScenes(next(Path(scratch).glob("v1.0-*")).name, scratch, verbose=False))
        if args.judge:
            scores(args.out, scratch, args.judge)
