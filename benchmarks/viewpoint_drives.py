"""The simulated drives of benchmarks/viewpoints.py. All are recorded by one vehicle, and each is kept as one file."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from splatlabel.models.calibration import Calibration
from splatlabel.models.compose import compose_boxes
from splatlabel.models.denoiser import Denoiser
from splatlabel.models.propose import propose
from splatlabel.models.reference.batch import Batch, frame_of, novel_frame_of
from splatlabel.models.reference.config import MOMENTS_S, PAST, STEPS
from splatlabel.models.rig import VR_DRIVE, RigChange, RigRange
from splatlabel.models.saving import replacing
from splatlabel.models.scene import Boxes
from splatlabel.models.sim import SimulatedDrive, simulate
from splatlabel.models.sim.rig import Rig, random_rig
from splatlabel.models.taxonomy import CLASSES
from splatlabel.models.views.reproject import Surround
from splatlabel.pipelines.settings import FilterSettings
from splatlabel.storage.dataset import DriveDataset, LabelledLog
from torch import Tensor

RIGS = {"original": RigChange()} | VR_DRIVE
CAMERAS, FIELD_OF_VIEW_RAD = 3, np.radians(68)
TRAINING_FRAMES, TEST_FRAMES, NOVEL_VIEWS = 16, 5, 3
FIRST_TRAINING_SEED, FIRST_TEST_SEED = 3_000_000, 4_000_000  # the shipped labeler has seen neither
_VEHICLE_SEED = 3  # its cameras are 1.83 m above the road, under a 32-beam LiDAR
_OVERSAMPLING = 2  # a simulated pixel is one ray, so its edges tell nothing finer than a pixel until it is reduced
_FILTER = FilterSettings()

Drive = dict[str, list[Batch]]  # its frames, by the kind of their labels or view


def vehicle(size: tuple[int, int], change: RigChange = RIGS["original"]) -> Rig:
    """Three cameras that look ahead and 60 degrees to each side, with images that will be reduced to `size`."""
    width, height = (side * _OVERSAMPLING for side in size)
    rig = random_rig(np.random.default_rng(_VEHICLE_SEED), CAMERAS, width)
    focal, cameras = width / 2 / np.tan(FIELD_OF_VIEW_RAD / 2), []
    intrinsics = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
    for camera in rig.cameras:
        true, claimed = change.apply(np.stack([camera.ego_from_camera, camera.calibrated]))
        cameras.append(replace(camera, ego_from_camera=true, calibrated=claimed, intrinsics=intrinsics, height=height))
    return replace(rig, cameras=tuple(cameras))


@cache
def _denoiser() -> Denoiser:
    return Denoiser("joint", torch.device("cpu"), None)


def _samples(drive: SimulatedDrive, boxes: Boxes, accepted: np.ndarray | None = None, **options: Any) -> DriveDataset:
    labelled = LabelledLog.of(drive.log, boxes, accepted)
    claims = [claim._replace(range_m=_FILTER.covered_range_m) for claim in labelled.claims]
    return DriveDataset([replace(labelled, claims=claims)], classes=CLASSES, future_s=MOMENTS_S, **options)


def _save(drive: Drive, path: Path) -> None:
    """Of all kinds but the first, only the fields that differ from it."""
    first, tensors = next(iter(drive.values())), {}
    for kind, frames in drive.items():
        for number, name in enumerate(Batch._fields):
            if frames is first or not all(
                torch.equal(a[number], b[number]) for a, b in zip(frames, first, strict=True)
            ):
                tensors[f"{kind}/{name}"] = torch.stack([frame[number] for frame in frames]).contiguous()
    with replacing(path) as partial:
        save_file(tensors, partial)


def load(path: Path, device: torch.device) -> Drive:
    kinds: dict[str, dict[str, Tensor]] = {}
    for key, value in load_file(path, str(device)).items():
        kinds.setdefault(key.partition("/")[0], {})[key.partition("/")[2]] = value
    whole: Mapping[str, Tensor] = max(kinds.values(), key=len)
    return {kind: Batch(**{**whole, **fields}).unstack() for kind, fields in kinds.items()}


def training_drive(number: int, size: tuple[int, int], folder: Path, until_s: float) -> Path | None:
    """With the labels that `splatlabel label` would publish, with the true ones, and through random rigs."""
    if (path := folder / f"training-{number}.safetensors").exists():
        return path
    if time.time() > until_s:
        return None
    drive = simulate(FIRST_TRAINING_SEED + number, TRAINING_FRAMES, rig=vehicle(size))
    boxes = compose_boxes(_denoiser()(propose(drive.log, drive.detections)))
    boxes, rng = boxes[boxes.score >= _FILTER.floor], np.random.default_rng(number)
    ours = _samples(drive, boxes, boxes.score >= Calibration().threshold, image_size=size)
    true = _samples(drive, drive.truth[drive.truth.num_points > 0], image_size=size, images=False, points=False)
    frames: Drive = {kind: [] for kind in ("ours", "true", *(f"novel{view}" for view in range(NOVEL_VIEWS)))}
    for index in range(TRAINING_FRAMES):
        sample = ours[index]
        frames["ours"].append(frame := frame_of(sample, CAMERAS))
        frames["true"].append(frame_of(sample | true[index], CAMERAS))
        surround = Surround(
            sample["images"], sample["intrinsics"], sample["ego_from_camera"], sample["points"], boxes=sample["boxes"]
        )
        for view in range(NOVEL_VIEWS):
            poses = torch.from_numpy(RigRange().draw(rng).apply(sample["ego_from_camera"].numpy())).float()
            images, unseen, _ = surround.draw(poses)
            novel = {"novel_images": images, "novel_ego_from_camera": poses, "novel_unseen": unseen}
            frames[f"novel{view}"].append(novel_frame_of(sample | novel, frame))
    _save(frames, path)
    return path


def test_drive(number: int, size: tuple[int, int], folder: Path, until_s: float) -> Path | None:
    """True images through each rig, of frames that have a past and a whole future."""
    if (path := folder / f"test-{number}.safetensors").exists():
        return path
    if time.time() > until_s:
        return None
    seed, length, frames = FIRST_TEST_SEED + number, PAST + TEST_FRAMES + STEPS, {}
    truth = simulate(seed, length, rig=vehicle(size)).truth
    for name, change in RIGS.items():
        samples = _samples(simulate(seed, length, rig=vehicle(size, change)), truth, image_size=size, points=False)
        frames[name] = [frame_of(samples[PAST + index], CAMERAS) for index in range(TEST_FRAMES)]
    _save(frames, path)
    return path
