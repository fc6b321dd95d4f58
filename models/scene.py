"""What labeling consumes and produces: 2D detections, 3D boxes and Gaussians."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy import ndarray

from .table import Table

DETECTOR_VERSION, OPEN_DETECTOR_VERSION = "1", "1"  # of the code around the 2D detectors: part of cache keys


@dataclass(frozen=True)
class Detections(Table):
    """The 2D boxes of one image."""

    xyxy_px: Float[ndarray, "n 4"]
    category: Int[ndarray, " n"]  # index into taxonomy.CLASSES, and after those into the user's further ones
    score: Float[ndarray, " n"]  # the detector's own, in [0, 1]

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.int64), np.zeros(0, np.float32))


@dataclass(frozen=True)
class Boxes(Table):
    """3D boxes of one log, each upright in the ego frame of its own frame."""

    frame: Int[ndarray, " n"]  # index into DriveLog.frames
    track: Int[ndarray, " n"]  # -1 for a detection that has no identity
    category: Shaped[ndarray, " n"]  # str
    attribute: Shaped[ndarray, " n"]  # str, empty where there is none
    centre_m: Float[ndarray, "n 3"]
    size_m: Float[ndarray, "n 3"]  # length, width, height
    yaw_rad: Float[ndarray, " n"]
    velocity_mps: Float[ndarray, "n 2"]  # over the ground, in ego axes
    num_points: Int[ndarray, " n"]  # -1 without LiDAR
    score: Float[ndarray, " n"]
    centre_std_m: Float[ndarray, " n"]
    size_std_m: Float[ndarray, " n"]
    yaw_std_rad: Float[ndarray, " n"]
    observed: Bool[ndarray, " n"]

    @classmethod
    def of(
        cls, frame: ndarray, category: ndarray, centre_m: ndarray, size_m: ndarray, yaw_rad: ndarray, **known: ndarray
    ) -> Self:
        """Boxes from a source that has only some columns. The rest say: certain, at rest, no identity."""
        n = len(frame)
        defaults: dict[str, ndarray] = {
            "track": np.full(n, -1),
            "attribute": np.full(n, ""),
            "velocity_mps": np.zeros((n, 2)),
            "num_points": np.full(n, -1),
            "score": np.ones(n),
            "observed": np.ones(n, bool),
            **{name: np.zeros(n) for name in ("centre_std_m", "size_std_m", "yaw_std_rad")},
        }
        return cls(
            frame=np.asarray(frame, np.int64),
            category=np.asarray(category, str),
            centre_m=np.reshape(centre_m, (n, 3)),
            size_m=np.reshape(size_m, (n, 3)),
            yaw_rad=np.asarray(yaw_rad, float),
            **defaults | known,
        )


@dataclass(frozen=True)
class Gaussians(Table):
    """3D Gaussians with plain values: scales are not logarithms, and opacities are not logits."""

    mean_m: Float[ndarray, "n 3"]
    scale_m: Float[ndarray, "n 3"]
    rotation_wxyz: Float[ndarray, "n 4"]
    opacity: Float[ndarray, " n"]
    rgb: Float[ndarray, "n 3"]  # in [0, 1]


@dataclass(frozen=True)
class Splats:
    """A log's Gaussians. Scene axes are the world's, moved to `origin_m` so that float32 is precise enough."""

    origin_m: Float[ndarray, " 3"]
    # The source's poses less `origin_m`, with their drift in height taken out: where the scene is seen from.
    scene_from_ego: Float[ndarray, "frames 4 4"]
    ground: Gaussians
    background: Gaussians
    objects: dict[int, Gaussians]  # by track, in the box's frame: origin at its centre, x along its length


@dataclass(frozen=True)
class Scene:
    """A labelled log. Boxes cover every frame that served as evidence, not only the keyframes."""

    boxes: Boxes
    splats: Splats
