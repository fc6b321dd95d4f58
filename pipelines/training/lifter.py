"""Trains the lifter on frustums whose true objects are known."""

from pathlib import Path

import numpy as np
import torch
from numpy import ndarray
from rich.progress import track
from safetensors.torch import save_file

from ...models import taxonomy as tax
from ...models.geometry import box_corners, overlaps_2d, project, transform, turn
from ...models.propose.frustums import candidates
from ...models.propose.lifter import Lifter, Lifters
from ...models.propose.scans import Scan
from ...models.propose.slots import Slots
from ...models.propose.views import View
from ...models.sim.teaching import Lesson, lesson
from .cores import on_all_cores

Examples = tuple[ndarray, ...]  # features, whether the place is right, and regression targets
_NOISE = 0.05


def _view_examples(scan: Scan, view: View, truth: Slots) -> Examples:
    assert view.detections is not None
    found = candidates(scan, view)
    detected = view.detections[found.detection]
    corners = transform(view.camera_from_scene, box_corners(truth.centre_m, truth.size_m, truth.yaw_rad))
    corners[..., 2] = corners[..., 2].clip(0.3)
    pixels = project(view.image.intrinsics, corners)[0]
    projected = np.hstack([pixels.min(1), pixels.max(1)]).clip(0, [view.image.width, view.image.height] * 2)
    iou, covered = overlaps_2d(detected.xyxy_px, projected)
    family = tax.FAMILY[detected.category, None]
    related = (family == tax.FAMILY[truth.category]) | ((family == tax.PERSON) & (truth.attribute == tax.RIDDEN))
    away = truth.centre_m[:, :2] - found.seed_m[:, None]
    on_it = (np.abs(turn(away, -truth.yaw_rad)) < truth.size_m[:, :2] / 2 + 0.2).all(-1)
    # A place without points is right if it is about as far as the object that the 2D box shows best.
    reach = np.linalg.norm(found.seed_m - view.eye_m[:2], axis=1, keepdims=True)
    shown = iou * related
    about = (np.linalg.norm(away, axis=-1) < 0.25 * reach) & (shown == shown.max(1, keepdims=True)) & (iou > 0.3)
    if not scan.has_lidar:  # the guess need not be close, but only an object's best 2D box counts
        merit = shown * detected.score[:, None] ** 2
        about = (
            (np.linalg.norm(away, axis=-1) < 0.6 * reach + 2)
            & (merit == merit.max(0, initial=0))
            & (iou > 0.25)
            & (covered > 0.6)
        )
        on_it = about & (np.abs(turn(away, -truth.yaw_rad)) < truth.size_m[:, :2] / 2 + 0.4).all(-1)
    fit = shown * np.where(found.num_points[:, None] > 0, on_it & (iou > 0.15) & (covered > 0.5), about)
    best, right = truth[fit.argmax(1)], fit.max(1) > 0
    # Where some points are right, a guess without them has nothing to add.
    right &= (found.num_points > 0) | ~np.isin(found.detection, found.detection[right & (found.num_points > 0)])
    angle = 2 * (best.yaw_rad - found.bearing_rad)
    offset = turn(best.centre_m[:, :2] - found.seed_m, -found.bearing_rad) / found.unit_m
    target = np.column_stack(
        [offset, np.cos(angle), np.sin(angle), np.log(best.size_m / tax.TYPICAL_SIZE_M[detected.category])]
    )
    return found.features, right, target.astype(np.float32)


def lifter_examples(lesson: Lesson) -> list[Examples]:
    scans = lesson.scans()
    truth = Slots.from_boxes(lesson.truth, scans, tax.CLASSES)
    return [
        _view_examples(scans[index], view, truth[truth.frame == index])
        for index in np.unique(truth.frame)
        for view in scans[index].views
        if view.detections
    ]


def simulated_places(seed: int) -> list[Examples]:
    return lifter_examples(lesson(seed))


def fit_lifters(examples: list[Examples], steps: int) -> Lifters:
    torch.manual_seed(0)
    lifters = Lifters()
    for lifter in (lifters.lidar, lifters.camera):
        if own := [part for part in examples if part[0].shape[1] == lifter[0].in_features]:
            _train(lifter, own, steps)
    return lifters.eval()


def _train(lifter: Lifter, examples: list[Examples], steps: int) -> None:
    features, right, target = (torch.from_numpy(np.concatenate(column)) for column in zip(*examples, strict=True))
    optimiser = torch.optim.AdamW(lifter.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        rows = torch.randint(len(features), (512,))
        optimiser.zero_grad()
        # Noise keeps it from recognising the few hundred rigs and streets that it has seen.
        noisy = features[rows] + _NOISE * torch.randn(len(rows), features.shape[1])
        lifter.loss(noisy, right[rows], target[rows]).backward()
        optimiser.step()
        schedule.step()


def train_lifter(folder: Path, drives: int, steps: int) -> None:
    """What `splatlabel train lifter` does."""
    simulated = track(on_all_cores(simulated_places, range(drives)), "Simulating", drives)
    examples = [part for drive in simulated for part in drive]
    folder.mkdir(parents=True, exist_ok=True)
    save_file(fit_lifters(examples, steps).state_dict(), folder / "lifter.safetensors")
    print(f"Wrote {folder / 'lifter.safetensors'}")
