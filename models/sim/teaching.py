"""Simulated drives as training material, with the faults and extras that real logs have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from numpy.random import Generator
from scipy.special import expit

from .. import taxonomy as tax
from ..drive import DriveLog
from ..geometry import transform
from ..propose.proposal import prepare
from ..propose.scans import Scan
from ..propose.slots import groups
from ..scene import Boxes, Detections
from ..video import Survey
from .drive import SimulatedDrive, simulate
from .video import simulated_looks, simulated_survey

_WITHOUT_LIDAR, _LIDAR_FAILS = 0.4, 0.07  # shares of the lessons


@dataclass(frozen=True)
class Lesson:
    """A log with labels."""

    log: DriveLog
    detections: Mapping[str, Detections]
    truth: Boxes
    user_boxes: Boxes | None = None
    # Points on a true track's whole surface, in its box's frame. Without it, its own LiDAR points stand in.
    surface: Callable[[int], Float[ndarray, "n 3"]] | None = None
    # In place of what the images of frames without LiDAR would give:
    survey: Survey | None = None
    looks: Mapping[str, ndarray] | None = None

    def scans(self) -> list[Scan]:
        return prepare(self.log, self.detections, self.survey, self.looks)


def third_party_boxes(drive: SimulatedDrive, rng: Generator) -> Boxes:
    """What a supervised LiDAR detector would report: sure and exact with many points, and fooled by some clutter."""
    truth, world, skill = drive.truth, drive.world, rng.normal(0, 0.4)
    parts = [truth]
    decoy_class = np.array([shape.looks_like if shape.category < 0 else -1 for shape in world.street.shapes])
    decoys = np.flatnonzero(decoy_class >= 0)
    for index, frame in enumerate(drive.log.frames):
        chosen = decoys[rng.random(len(decoys)) < 0.25]
        size = tax.TYPICAL_SIZE_M[decoy_class[chosen]]
        centre = transform(
            np.linalg.inv(drive.true_pose(frame.timestamp_ns)), world.bodies(0.0).base_m[chosen] + size * [0, 0, 0.5]
        )
        names, yaw = np.array(tax.CLASSES)[decoy_class[chosen]], rng.uniform(0, 7, len(chosen))
        parts.append(Boxes.of(np.full(len(chosen), index), names, centre, size, yaw, track=chosen))
    boxes = Boxes.concatenate(parts)
    # A second, weaker box often lies beside the first, above all on people.
    doubled = np.flatnonzero(rng.random(len(boxes)) < np.where(boxes.size_m[:, 0] < 2.5, 0.2, 0.04))
    echoes = boxes[doubled]
    aside = rng.normal(0, 0.4, (len(echoes), 3)) * np.sqrt(echoes.size_m[:, :1]) * [1, 1, 0]
    boxes = Boxes.concatenate(
        [boxes, replace(echoes, centre_m=echoes.centre_m + aside, num_points=echoes.num_points * 0)]
    )
    n, points = len(boxes), boxes.num_points.clip(0)
    habit = rng.normal(0, 1, (len(world.category), 7))[boxes.track]
    noise = 0.6 * habit + 0.7 * rng.standard_t(4, (n, 7))
    logit = (
        np.where(boxes.num_points < 0, -2.3, np.minimum(0.75 * np.log(points + 0.3) - 0.6, 1.7))
        + 0.55 * noise[:, 6]
        + skill
    )
    spread = (0.025 + 0.13 / np.sqrt(points + 0.5))[:, None] * np.exp(-skill / 2)
    along = (
        np.stack([np.cos(boxes.yaw_rad), np.sin(boxes.yaw_rad), np.zeros(n)], 1)
        * rng.normal(0, 0.35, (n, 1))
        * boxes.size_m[:, :1]
    )
    flipped = rng.random(n) < 0.03 + 0.25 / np.sqrt(points + 1)
    boxes = Boxes.of(
        boxes.frame,
        boxes.category,
        boxes.centre_m + spread * (noise[:, :3] * np.sqrt(boxes.size_m[:, [1, 1, 1]]) * [1, 1, 0.6] + along),
        boxes.size_m * np.exp(noise[:, 3:6].clip(-3, 3) * np.where(boxes.size_m < 1, 0.12, 0.045)),
        boxes.yaw_rad + rng.standard_t(3, n) * spread[:, 0] * 1.5 / boxes.size_m[:, 0] + np.pi * flipped,
        score=expit(logit),
    )
    return boxes[(boxes.score > 0.1) & (np.hypot(*boxes.centre_m[:, :2].T) < 56) & (rng.random(n) < 0.97)]


def _as_annotated(truth: Boxes, rng: Generator) -> Boxes:
    """Annotators label an object from the first to the last frame in which they make it out among the points."""
    kept = np.zeros(len(truth), bool)
    for rows in groups(truth.track):
        if len(seen := truth.frame[rows][truth.num_points[rows] > rng.lognormal(0.1, 0.9)]):
            kept[rows] = (truth.frame[rows] >= seen.min()) & (truth.frame[rows] <= seen.max())
    return truth[kept]


def lesson(seed: int) -> Lesson:
    rng = np.random.default_rng([seed, 1])
    rate_hz = float(rng.choice([1.0, 2.0, 5.0, 10.0], p=[0.03, 0.67, 0.15, 0.15]))
    lidar = rng.choice(
        ["absent", "fails", "works"], p=[_WITHOUT_LIDAR, _LIDAR_FAILS, 1 - _WITHOUT_LIDAR - _LIDAR_FAILS]
    )
    # Cameras need a longer stretch of road, to see things from several sides.
    lengths = [0.03, 0.42, 0.4, 0.15] if lidar == "works" else [0.03, 0.17, 0.45, 0.35]
    drive = simulate(seed, int(rng.choice([3, 14, 20, 32], p=lengths)), rate_hz)
    frames, detections = list(drive.log.frames), dict(drive.detections)
    if lidar != "works":
        first, end = rng.integers(len(frames)) * (lidar == "fails"), len(frames)
        first, end = (0, first + 1) if first and rng.random() < 0.3 else (first, end)
        frames[first:end] = [replace(frame, sweeps=()) for frame in frames[first:end]]
    elif rate_hz > 2 and rng.random() < 0.5:  # sweeps between keyframes, whose images are not looked at
        stride = round(rate_hz / 2)
        frames = [
            frame if index % stride == 0 else replace(frame, images=(), is_key=False)
            for index, frame in enumerate(frames)
        ]
    user_boxes = third_party_boxes(drive, rng) if rng.random() < (0.25 if lidar == "works" else 0.08) else None
    if user_boxes:
        user_boxes = user_boxes[np.array([frame.is_key for frame in frames])[user_boxes.frame]]
    log = replace(drive.log, frames=tuple(frames))
    truth, surface = _as_annotated(drive.truth, rng), partial(drive.world.surface, count=3000, seed=seed)
    if lidar == "works":
        return Lesson(log, detections, truth, user_boxes, surface)
    return Lesson(
        log, detections, truth, user_boxes, surface, simulated_survey(drive, log, rng), simulated_looks(drive, rng)
    )
