"""nuScenes' AP, the error of forecasts, and the error and collision rate of plans, for many frames at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional as F

from .batch import Batch
from .config import STEP_S
from .network import Found
from .optics import NEAR_M, bearing, picked, project, turned
from .planner import blind_plan

LIMITS_M = (0.5, 1.0, 2.0, 4.0)
_RANGE_M = {"pedestrian": 40.0, "bicycle": 40.0, "motorcycle": 40.0, "traffic_cone": 30.0, "barrier": 30.0}
_USUAL_RANGE_M = 50.0
_LEAST = 0.1  # of precision and of recall: AP counts only what lies above
_FORECAST_LIMIT = LIMITS_M.index(2.0)
_HORIZONS = [round(seconds / STEP_S) for seconds in (1, 2, 3)]
_EGO_HALF_M, _EGO_AHEAD_M = (2.04, 0.92), 1.0  # a small car, whose middle lies so far before the ego frame's origin


def average_precision(is_right: Bool[Tensor, " n"], true_boxes: int) -> float:
    """Of detections in the order of falling score."""
    if not is_right.any():
        return 0.0
    right = is_right.cumsum(0).cpu().numpy()
    precision = np.interp(np.linspace(0, 1, 101), right / true_boxes, right / np.arange(1, len(right) + 1), right=0)
    return float((precision[round(100 * _LEAST) + 1 :] - _LEAST).clip(0).mean() / (1 - _LEAST))


def match(apart_m: Float[Tensor, "b q n"]) -> Int[Tensor, "limits b q"]:
    """Each detection in turn takes the nearest free box within the limit, or gets -1."""
    limits_m = apart_m.new_tensor(LIMITS_M)[:, None, None]
    taken, matches = apart_m.new_zeros(len(LIMITS_M), len(apart_m), apart_m.shape[2]), []
    for row in apart_m.unbind(1):
        distance_m, nearest = (row + taken).min(2, keepdim=True)
        taken.scatter_add_(2, nearest, torch.where(distance_m < limits_m, torch.inf, 0.0))
        matches.append(torch.where(distance_m < limits_m, nearest, -1))
    return torch.cat(matches, 2)


def _judged(boxes: Tensor, category: Tensor, frames: Batch, classes: Sequence[str], width: int) -> Bool[Tensor, "b n"]:
    """Within the class's range and the frame's coverage, and between the sides of a working camera's view."""
    pixels, depth = project(boxes[..., :3], frames.intrinsics, frames.ego_from_camera)
    faced = (depth > NEAR_M) & (pixels[..., 0] >= 0) & (pixels[..., 0] < width) & frames.seen.any((2, 3))[..., None]
    range_m = boxes.new_tensor([_RANGE_M.get(name, _USUAL_RANGE_M) for name in classes])[category]
    near: Tensor = boxes[..., :2].norm(dim=-1) < torch.minimum(range_m, frames.covered_range_m[:, None])
    return faced.any(1) & near & (category >= 0) & frames.covered_classes.gather(1, category.clamp(min=0))


def _detection(found: Found, frames: Batch, classes: Sequence[str], width: int) -> dict[str, Any]:
    true = _judged(frames.boxes, frames.category, frames, classes, width) & (frames.weight > 0)
    counted = _judged(found.boxes, found.category, frames, classes, width) & (found.score > 0)
    alike = (found.category[:, :, None] == frames.category[:, None]) & counted[..., None] & true[:, None]
    apart_m = (found.boxes[:, :, None, :2] - frames.boxes[:, None, :, :2]).norm(dim=-1)
    matches, order = match(torch.where(alike, apart_m, torch.inf)), found.score.flatten().argsort(descending=True)
    by_limit = {}
    for number, name in enumerate(classes):
        if total := int((true & (frames.category == number)).sum()):
            rows = order[(counted & (found.category == number)).flatten()[order]]
            by_limit[name] = [average_precision(each.flatten()[rows] >= 0, total) for each in matches]
    meant = matches[_FORECAST_LIMIT]
    travel = picked(frames.future[..., :2] - frames.boxes[:, :, None, :2], meant.clamp(min=0))
    known = picked(frames.future_valid, meant.clamp(min=0)) & (meant >= 0)[..., None]
    return {
        "map": float(np.mean(list(by_limit.values()))) if by_limit else np.nan,
        "ap": {name: float(np.mean(values)) for name, values in by_limit.items()},
        "ap_by_limit": by_limit,
        "forecast_error_m": (found.travel - travel).norm(dim=-1)[known].mean().item(),
    }


def collisions(plan: Float[Tensor, "b t 2"], frames: Batch) -> Bool[Tensor, "b t"]:
    """Whether the ego's footprint meets that of a box at each step, by separating axes."""
    step = plan.diff(dim=1, prepend=torch.zeros_like(plan[:, :1]))
    yaw = (bearing(step) * (step[..., 0] > 0.25))[:, None]  # a vehicle that creeps or reverses keeps its heading
    own, theirs = plan.new_tensor(_EGO_HALF_M), frames.boxes[:, :, None, 3:5] / 2
    offset = turned(frames.future[..., :2] - plan[:, None], -yaw) - plan.new_tensor([_EGO_AHEAD_M, 0])
    angle = frames.future[..., 2] - yaw
    cos, sin = angle.cos().abs()[..., None], angle.sin().abs()[..., None]
    along_ours = offset.abs() < own + cos * theirs + sin * theirs.flip(-1)
    along_theirs = turned(offset, -angle).abs() < theirs + cos * own + sin * own.flip(-1)
    return ((along_ours & along_theirs).all(-1) & frames.future_valid).any(1)


def _planning(plan: Float[Tensor, "b t 2"], frames: Batch) -> tuple[float, float]:
    """As VR-Drive and its peers do: the mean over the steps up to 1, 2 and 3 s, and the mean of those three."""
    whole = frames.ego_future_valid.all(1)
    hits = collisions(plan, frames) & ~collisions(frames.ego_future, frames)
    l2_m, rate = (
        torch.stack([values[whole, :steps].mean() for steps in _HORIZONS]).mean().item()
        for values in (F.pairwise_distance(plan, frames.ego_future), hits.float())
    )
    return l2_m, rate


def score(found: Found, frames: Batch, classes: Sequence[str], width: int) -> dict[str, Any]:
    """Against the frames' boxes that have a weight. The frames need no images or points. NaN if nothing applies."""
    (l2_m, rate), (blind_l2_m, blind_rate) = _planning(found.plan, frames), _planning(blind_plan(frames.status), frames)
    plans = {
        "plan_l2_m": l2_m,
        "collision_rate": rate,
        "blind_plan_l2_m": blind_l2_m,
        "blind_collision_rate": blind_rate,
    }
    return _detection(found, frames, classes, width) | plans
