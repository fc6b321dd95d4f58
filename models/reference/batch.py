"""Frames as tensors of fixed shapes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor
from torch.nn import functional as F

from .config import PAST, STEP_S, STRIDE
from .optics import project

MAX_BOXES = 192
POINTS_PER_CAMERA = 3072
_POINT_RANGE_M = 200.0


class Batch(NamedTuple):
    """Frames, or one frame without the first axis. Geometry is in each frame's ego axes."""

    images: UInt8[Tensor, "b c 3 height width"]
    intrinsics: Float[Tensor, "b c 3 3"]
    ego_from_camera: Float[Tensor, "b c 4 4"]
    seen: Bool[Tensor, "b c rows columns"]  # the cells that show what a real camera saw
    world_from_ego: Float[Tensor, "b 4 4"]  # float64
    time_s: Float[Tensor, " b"]  # float64
    status: Float[Tensor, "b 2"]  # the ego's forward speed and acceleration
    # The rest is for training and scoring alone.
    points: Float[Tensor, "b p 3"]  # padded with zeros
    boxes: Float[Tensor, "b n 7"]  # x, y, z, length, width, height, yaw; the nearest first
    category: Int[Tensor, "b n"]  # -1 for padding
    weight: Float[Tensor, "b n"]  # the label's score; 0 for a box that is neither an object nor background
    velocity: Float[Tensor, "b n 2"]
    future: Float[Tensor, "b n t 3"]  # x, y, yaw
    future_valid: Bool[Tensor, "b n t"]
    covered_classes: Bool[Tensor, "b k"]
    covered_range_m: Float[Tensor, " b"]
    ego_future: Float[Tensor, "b t 2"]
    ego_future_valid: Bool[Tensor, "b t"]

    @classmethod
    def stack(cls, frames: Sequence[Self]) -> Self:
        return cls(*map(torch.stack, zip(*frames, strict=True)))

    def unstack(self) -> list[Self]:
        return [type(self)(*fields) for fields in zip(*self, strict=True)]

    def to(self, device: torch.device) -> Self:
        return type(self)(*(field.to(device, non_blocking=True) for field in self))


def _padded(rows: Tensor, count: int, value: float = 0) -> Tensor:
    return torch.cat([rows[:count], rows.new_full((max(count - len(rows), 0), *rows.shape[1:]), value)])


def _view(images: Tensor, ego_from_camera: Tensor, seen: Tensor, cameras: int) -> dict[str, Tensor]:
    """A missing camera gets a harmless pose, so that nothing divides by zero."""
    cells = F.avg_pool2d(seen.float(), STRIDE) > 0.5
    poses = torch.cat([ego_from_camera, ego_from_camera[:1].expand(cameras - len(images), 4, 4)])
    return {"images": _padded(images, cameras), "ego_from_camera": poses, "seen": _padded(cells, cameras)}


def _points(sample: Mapping[str, Any], count: int) -> Tensor:
    """An even choice of those that the cameras face."""
    points, width = sample.get("points", torch.zeros(0, 3))[:, :3], sample["images"].shape[-1]
    pixels, depth = project(points[None], sample["intrinsics"][None], sample["ego_from_camera"][None])
    faced = ((depth > 1) & (depth < _POINT_RANGE_M) & (pixels[..., 0] >= 0) & (pixels[..., 0] < width))[0].any(0)
    order = torch.randperm(int(faced.sum()), generator=torch.Generator().manual_seed(0))
    return _padded(points[faced][order], count).half()


def _labels(sample: Mapping[str, Any]) -> dict[str, Tensor]:
    boxes = torch.cat([sample["boxes"], sample["ignore_boxes"]])
    distance_m, order = boxes[:, :2].norm(dim=1).sort(stable=True)
    # Where boxes do not fit in, coverage ends before the first that is left out.
    range_m = min([sample["covered_range_m"], *distance_m[MAX_BOXES : MAX_BOXES + 1].tolist()])

    def rows(column: Tensor, value: float = 0) -> Tensor:
        return _padded(_padded(column, len(boxes))[order], MAX_BOXES, value)

    return {
        "boxes": rows(boxes, 1),
        "category": rows(torch.cat([sample["labels"], sample["ignore_labels"]]), -1),
        "weight": rows(sample["scores"] * (sample["num_points"] != 0)),  # no LiDAR ray reached it: it is hidden
        "velocity": rows(sample["velocities"]),
        "future": rows(sample["box_future"][:, PAST:]),
        "future_valid": rows(sample["box_future_valid"][:, PAST:]),
        "covered_classes": sample["covered_classes"],
        "covered_range_m": torch.tensor(range_m, dtype=torch.float32),
        "ego_future": sample["ego_future"][PAST:, :2],
        "ego_future_valid": sample["ego_future_valid"][PAST:] & sample["ego_future_valid"][:PAST].all(),
    }


def _status(sample: Mapping[str, Any]) -> Tensor:
    """From the past alone, so that it does not give the plan away. A log's first second has none."""
    older, newer = F.pad(sample["ego_future"][:PAST, 0], (0, 1)).diff() / STEP_S
    is_known: Tensor = sample["ego_future_valid"][:PAST].all()
    return torch.stack([newer + (newer - older) / 2, (newer - older) / STEP_S]) * is_known


def frame_of(sample: Mapping[str, Any], cameras: int) -> Batch:
    """A sample of a `DriveDataset` with MOMENTS_S, padded to so many cameras."""
    images, intrinsics = sample["images"], sample["intrinsics"]
    seen = sample["camera_valid"][:, None, None].expand(-1, *images.shape[2:])
    return Batch(
        intrinsics=torch.cat([intrinsics, intrinsics[:1].expand(cameras - len(images), 3, 3)]),
        world_from_ego=sample["world_from_ego"],
        time_s=torch.tensor(sample["timestamp_ns"] * 1e-9, dtype=torch.float64),
        status=_status(sample),
        points=_points(sample, POINTS_PER_CAMERA * cameras),
        **_view(images, sample["ego_from_camera"], seen, cameras),
        **_labels(sample),
    )


def novel_frame_of(sample: Mapping[str, Any], frame: Batch) -> Batch:
    """The same frame through the sample's moved rig."""
    seen = sample["camera_valid"][:, None, None] & ~sample["novel_unseen"]
    return frame._replace(**_view(sample["novel_images"], sample["novel_ego_from_camera"], seen, len(frame.images)))
