"""Prints the figures of docs/video.md: the survey of a real drive's video, against the LiDAR that it did not see.

    python benchmarks/video.py SOURCE [--cache DIR] [--weights RUN/weights.safetensors]

The ground is compared under a source's own boxes if it has any, and else on a grid ahead of the vehicle. With weights,
their depths are compared instead, in the frames that `train gaussians` holds out.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from numpy import ndarray
from scipy.spatial import KDTree
from shared import observed, parser_for
from splatlabel.models import video
from splatlabel.models.drive import DriveLog, Frame, Image
from splatlabel.models.feedforward.network import Head, Picture
from splatlabel.models.geometry import project, transform
from splatlabel.models.points import containment
from splatlabel.models.propose.scanning import scan_log
from splatlabel.models.propose.scans import Scan, frame_points
from splatlabel.models.scene import Boxes, Detections
from splatlabel.storage.depth_models import load_gaussian_network
from splatlabel.storage.errors import BadInput
from splatlabel.storage.sources import open_source

RANGES_M = (0, 15, 30, 45, 60)
GRID_M = np.array([[x, y, 0.0] for x in range(8, 45, 6) for y in range(-6, 11, 4)])
BESIDE_PX = 8  # a landmark is compared with the returns that lie about this near to it in its image


def spread(values: ndarray, unit: float = 1.0) -> str:
    return " / ".join(f"{value * unit:.2g}" for value in np.percentile(np.abs(values), [50, 90]))


def returns_in(log: DriveLog, frame: Frame, image: Image) -> tuple[ndarray, ndarray]:
    """Their pixels, and their places in the camera's frame."""
    places = frame_points(log, frame, np.linalg.inv(image.world_from_sensor))[0]
    pixels, depth = project(image.intrinsics, places)
    shown = (depth > 1) & (depth < 60) & (pixels > 0).all(1) & (pixels < [image.width, image.height]).all(1)
    return pixels[shown], places[shown]


def ground(swept: list[Scan], seen: list[Scan], truth: Boxes | None) -> None:
    rows = []
    for index, scans in enumerate(zip(swept, seen, strict=True)):
        feet = GRID_M
        if truth is not None:
            boxes = truth[(truth.frame == index) & np.isin(truth.category, ["car", "truck", "pedestrian"])]
            feet = (boxes.centre_m - boxes.size_m * [0, 0, 0.5])[boxes.num_points != 0]
        places = [transform(scan.scene_from_ego, feet) for scan in scans]
        lidar, ours = (scan.ground.at(at) - at[:, 2] for scan, at in zip(scans, places, strict=True))
        rows.append(np.column_stack([feet[:, :2], ours - lidar, scans[1].ground.std_at(places[1]), ours, lidar]))
    x, y, error, std, ours, lidar = np.vstack(rows).T
    tilt = np.median((error / x)[np.abs(x) > 15])
    print(f"Cameras and LiDAR differ in pitch by {np.degrees(tilt):.2f} degrees, which is taken out")
    error, ours = error - tilt * x, ours - tilt * x
    for near, far in pairwise(RANGES_M):
        if (own := (near < np.hypot(x, y)) & (np.hypot(x, y) <= far)).any():
            text = f"Ground at {near} to {far} m: {spread(error[own], 100)} cm, {spread((error / std)[own])} deviations"
            boxed = f"; from the boxes {spread(ours[own], 100)} cm, and the LiDAR's {spread(lidar[own], 100)} cm"
            print(text if truth is None else text + boxed)


def landmarks(log: DriveLog, seen: list[Scan], truth: Boxes | None) -> None:
    rows = []
    for index, (frame, scan) in enumerate(zip(log.frames, seen, strict=True)):
        for number, view in enumerate(scan.views):
            own = scan.landmarks[scan.landmarks.image == number]
            own = own[own.place_m[:, 2] - scan.ground.at(own.place_m) > 0.3]
            places = transform(view.camera_from_scene, own.place_m)
            (pixels, returns) = returns_in(log, frame, view.image)
            apart, near = KDTree(pixels).query(project(view.image.intrinsics, places)[0], 4)
            errors = np.linalg.norm(places, axis=1)[:, None] - np.linalg.norm(returns, axis=1)[near]
            best = np.abs(np.where(apart < 2 * BESIDE_PX, errors, np.inf)).argmin(1)
            error, hit, speed = errors[np.arange(len(own)), best], returns[near[:, 0]], np.full(len(own), -1.0)
            if truth is not None:
                boxes = truth[truth.frame == index]
                hit = transform(frame.ego_from(view.image), hit)
                owner = containment(hit, boxes.centre_m, boxes.size_m + 0.1, boxes.yaw_rad).owner
                speed = np.append(np.nan_to_num(np.hypot(*boxes.velocity_mps.T)), -1)[owner]
            share = error / np.linalg.norm(returns[near[:, 0]], axis=1)
            rows.append(np.column_stack([share, error / own.std_m, speed])[apart[:, 0] < BESIDE_PX])
    share, score, speed = np.vstack(rows).T
    print(f"{np.mean([len(scan.landmarks) for scan in seen]):.0f} landmarks a frame")
    kinds = {"All": speed > -2, "On standing objects": (speed >= 0) & (speed < 0.3), "On moving ones": speed > 0.5}
    for name, own in kinds.items():
        if own.any():
            wrong = np.mean((np.abs(share[own]) > 0.1) & (np.abs(score[own]) > 3))
            print(
                f"{name}: {spread(share[own], 100)}% of the range, {spread(score[own])} deviations, {wrong:.0%} wrong"
            )


@torch.no_grad()
def network_depths(log: DriveLog, weights: Path) -> None:
    network, pairs = load_gaussian_network(weights, torch.device("cpu")), []
    heads = Head(network.backbone.channels), network.head
    for frame in log.frames[int(np.ceil(0.85 * len(log.frames))) :]:
        for image in frame.images:
            colour = torch.from_numpy(log.sensors.pixels(image)).permute(2, 0, 1) / 255
            pixels, returns = returns_in(log, frame, image)
            picture = network(Picture(colour, image.intrinsics, image.ego_from_sensor)).picture
            u, v = (pixels * picture.size / [image.width, image.height]).astype(int).T
            features = network.backbone(picture.colour)
            pairs.append([returns[:, 2], *(head(picture, features).depth_m.numpy()[v, u] for head in heads)])
    true, *found = np.hstack(pairs)
    for name, depth in zip(("Untrained", "Trained"), found, strict=True):
        rmse = np.sqrt(np.mean((depth.clip(max=120) - true) ** 2))
        print(f"{name}: mean relative error {np.mean(np.abs(depth / true - 1)):.3f}, RMSE {rmse:.1f} m")


def survey_figures(log: DriveLog, truth: Boxes | None, detections: Mapping[str, Detections]) -> None:
    unswept = replace(log, frames=tuple(replace(frame, sweeps=()) for frame in log.frames))
    video.survey(replace(unswept, frames=unswept.frames[:2]), detections)  # compiles
    started = time.process_time()
    survey = video.survey(unswept, detections)
    print(f"{time.process_time() - started:.1f} s of CPU; the ego frame is {survey.ego_height_m:.3f} m over the ground")
    seen = scan_log(unswept, detections, survey)
    ground(scan_log(log, detections), seen, truth)
    landmarks(log, seen, truth)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("source")
    parser.add_argument("--cache", default="benchmark-work/cache", help="for 2D detections")
    parser.add_argument("--weights", type=Path)
    args = parser.parse_args()
    source = open_source(args.source)
    drive = source.read(source.log_ids()[0])
    if args.weights:
        network_depths(drive, args.weights)
    else:
        try:
            annotations = source.truth(drive)
        except BadInput:
            annotations = None
        survey_figures(drive, annotations, observed(args.source, args.cache)[1])
