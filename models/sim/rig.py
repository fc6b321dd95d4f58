"""Random sensor rigs."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from ..geometry import Pose, pose_from
from ..rig import EGO_FROM_OPENCV


@dataclass(frozen=True)
class Camera:
    name: str
    ego_from_camera: Pose
    calibrated: Pose  # what the log claims it is
    intrinsics: Float[ndarray, "3 3"]
    width: int
    height: int
    delay_s: float  # after the frame's time


@dataclass(frozen=True)
class Lidar:
    ego_from_lidar: Pose
    elevations_rad: Float[ndarray, " beams"]
    columns: int
    range_m: float
    noise_m: float
    loss: float  # how readily weak returns are lost
    period_s: float  # zero for a sensor that takes all points at once


@dataclass(frozen=True)
class Rig:
    cameras: tuple[Camera, ...]
    lidar: Lidar
    ego_height_m: float  # of the ego frame's origin over the ground


def _lidar(rng: Generator, roof_m: float) -> Lidar:
    beams = int(rng.choice([16, 32, 40, 64, 128], p=[0.08, 0.52, 0.08, 0.26, 0.06]))
    if beams == 16:
        degrees = np.linspace(-15, 15, beams)
    elif beams == 32 and rng.random() < 0.8:
        degrees = np.linspace(-30.5, 10.5, beams)
    elif beams == 64 and rng.random() < 0.6:
        degrees = np.linspace(-24, 2.5, beams)
    else:  # closest together near the horizon
        degrees = np.sinh(np.linspace(np.arcsinh(-25 / 4), np.arcsinh(13 / 4), beams)) * 4 - 1
    rotation = Rotation.from_euler("xyz", [*rng.normal(0, 0.012, 2), rng.integers(4) * np.pi / 2])
    return Lidar(
        pose_from(rotation, np.array([rng.uniform(0.7, 1.4), 0.0, roof_m + rng.uniform(0.2, 0.4)])),
        np.radians(degrees + rng.uniform(-0.6, 0.6)),
        int(rng.choice([1024, 1085, 1800], p=[0.2, 0.6, 0.2])),
        rng.uniform(70, 110),
        rng.uniform(0.01, 0.035),
        rng.lognormal(0.35, 0.6),
        float(rng.choice([0.0, 0.1])),
    )


def random_rig(rng: Generator, cameras: int | None, image_width: int | None) -> Rig:
    count, width = int(rng.choice([1, 3, 5, 6, 7], p=[0.16, 0.08, 0.1, 0.56, 0.1])), int(rng.choice([1280, 1600, 1920]))
    count, width = cameras or count, image_width or width
    ego_height = float(rng.choice([0.0, 0.0, 0.35, 0.93]))
    roof = rng.uniform(1.45, 1.65 if rng.random() < 0.7 else 2.1)
    height = round(width * rng.choice([0.5625, 0.5625, 0.66, 0.32]))
    spacing = 2 * np.pi / max(count, 6)
    focal = width / 2 / np.tan(spacing * rng.uniform(1.05, 1.4) / 2)
    rig = []
    for index in range(count):
        yaw = (index + 1) // 2 * spacing * (1 if index % 2 else -1)
        rotation = Rotation.from_euler("xyz", [*rng.normal(0, 0.015, 2), yaw]) * EGO_FROM_OPENCV
        position = np.array([1.0 + 0.7 * np.cos(yaw), 0.5 * np.sin(yaw), roof - ego_height])
        error = Rotation.from_rotvec(rng.normal(0, 0.0025, 3))
        rig.append(
            Camera(
                f"CAM_{index}" if index else "CAM_FRONT",
                pose_from(rotation, position),
                pose_from(error * rotation, position + rng.normal(0, 0.02, 3)),
                np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]]),
                width,
                height,
                round(rng.uniform(-0.045, 0.015), 6),
            )
        )
    return Rig(tuple(rig), _lidar(rng, roof - ego_height), ego_height)
