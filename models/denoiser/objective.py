"""What the denoiser should say of each slot, given true boxes, and how far a prediction is from that."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from torch import Tensor
from torch.nn import functional as F

from .. import taxonomy as tax
from ..geometry import turn, wrap
from ..propose.scans import Scan
from ..propose.slots import Slots, groups
from ..table import Table
from .autoencoders import angles
from .network import Latents, Prediction, per_patch
from .windows import Batch

RIGHT_WITHIN_M = 1.0
_RANGE_SLACK = 0.16  # of the range
_BOX_WEIGHT = 5.0  # of the box latents against the shape's


@dataclass(frozen=True)
class Targets(Table):
    """For each row of the slots, in its anchor's axes."""

    body: Int[ndarray, " n"]  # the true track that it stands on, or -1
    box: Float[ndarray, "n 7"]  # as the box autoencoder takes it
    category: Int[ndarray, " n"]
    attribute: Int[ndarray, " n"]  # -1 if unknown
    velocity_mps: Float[ndarray, "n 2"]  # less the anchor's


def _nearest(slots: Slots, truth: Slots, scans: list[Scan], favourite: Int[ndarray, " n"]) -> Int[ndarray, " n"]:
    """The true box that each row can be moved to, or -1. A row prefers the true track given for it.

    Without LiDAR it can be moved further along the ray.
    """
    result = np.full(len(slots), -1)
    for rows in groups(slots.frame):
        theirs = np.flatnonzero(truth.frame == slots.frame[rows[0]])
        if not len(theirs):
            continue
        scan, is_favourite = scans[slots.frame[rows[0]]], truth.track[theirs] == favourite[rows, None]
        x, y, _ = (slots.centre_m[rows, None] - scan.eye_m).transpose(2, 0, 1)
        away = turn(slots.centre_m[rows, None, :2] - truth.centre_m[theirs, :2], -np.arctan2(y, x))
        reach = 0.75 + 0.4 * np.maximum(slots.size_m[rows, :1], truth.size_m[theirs, 0])
        slack = 0 if scan.has_lidar else _RANGE_SLACK * np.hypot(x, y)
        apart = np.hypot(away[..., 0] * reach / np.hypot(reach, slack), away[..., 1])
        apart *= np.where(is_favourite & (not scan.has_lidar), 0.7, 1)
        ours, true = tax.FAMILY[slots.category[rows], None], tax.FAMILY[truth.category[theirs]]
        cost = apart / reach * np.where(ours == true, 1, 1.4)
        cost[(ours == tax.VEHICLE) != (true == tax.VEHICLE)] = np.inf
        best = (np.where(cost < 1, cost, np.inf) * np.where(is_favourite, 0.75, 1)).argmin(1)
        result[rows] = np.where(cost[np.arange(len(rows)), best] < 1, theirs[best], -1)
    return result


def targets_for(slots: Slots, truth: Slots, scans: list[Scan]) -> Targets:
    """`truth` must not be empty."""
    favourite, first = np.full(len(slots), -1), _nearest(slots, truth, scans, np.full(len(slots), -1))
    for rows in groups(slots.track):
        if len(found := first[rows][first[rows] >= 0]):
            favourite[rows] = np.bincount(truth.track[found]).argmax()
    nearest = _nearest(slots, truth, scans, favourite)
    true, exists = truth[nearest], (nearest >= 0)[:, None]
    offset = turn(true.centre_m - slots.centre_m, -slots.yaw_rad) / np.sqrt(slots.size_m[:, 1:2])
    box = np.column_stack([offset, np.log(true.size_m / slots.size_m), wrap(true.yaw_rad - slots.yaw_rad)]) * exists
    velocity = np.nan_to_num(turn(true.velocity_mps - slots.velocity_mps, -slots.yaw_rad)) * exists
    category = np.where(nearest >= 0, true.category, slots.category)
    return Targets(
        np.where(nearest >= 0, true.track, -1),
        box.astype(np.float32),
        category,
        true.attribute,
        velocity.astype(np.float32),
    )


class BatchTargets(NamedTuple):
    exists: Bool[Tensor, "b w"]
    box: Float[Tensor, "b w 7"]
    category: Int[Tensor, "b w"]
    attribute: Int[Tensor, "b w"]
    velocity_mps: Float[Tensor, "b w 2"]

    def to(self, device: torch.device) -> "BatchTargets":
        return BatchTargets(*(tensor.to(device, non_blocking=True) for tensor in self))


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / (weight.sum() + 1)


def _laplace(error: Tensor, log_std: Tensor) -> Tensor:
    """Negative log likelihood, weighted so that doubtful boxes still pull on the network."""
    return (2**0.5 * error.abs() / log_std.exp() + log_std + 4.5) * (log_std.detach().exp() / 0.2).sqrt()


def losses(batch: Batch, target: BatchTargets, clean: Latents, predicted: Prediction, joint: bool) -> dict[str, Tensor]:
    real, valid, boxes, log_std = target.exists.float(), batch.valid.float(), predicted.boxes, predicted.log_std
    offset_m = target.box[..., :3] * batch.size_m[..., 1:2].sqrt()
    error, (axis, front) = predicted.offset_m - offset_m, angles(target.box[..., 6])
    within = (error[..., :2].detach().norm(dim=-1) < RIGHT_WITHIN_M).float()
    turned = (boxes.axis - axis).norm(dim=-1) / 2
    # The way that a standing person faces can hardly be seen, and matters little.
    oriented = real * torch.where(target.category == tax.PEDESTRIAN, 0.3, 1.0)

    def entropy(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten().clamp(min=0), reduction="none").view_as(labels)

    parts = {
        "exists": 4 * _mean(F.binary_cross_entropy_with_logits(predicted.exists, real, reduction="none"), valid),
        "within": _mean(F.binary_cross_entropy_with_logits(predicted.within_reach, within, reduction="none"), real),
        "centre": _mean((_laplace(error, log_std[..., :3]) * error.new_tensor([0.5, 0.5, 0.2])).sum(-1), real),
        "size": 0.8 * _mean(_laplace(boxes.log_size - target.box[..., 3:6], log_std[..., 3:4]).mean(-1), real),
        "axis": 0.5 * _mean(_laplace(turned, log_std[..., 4]), oriented),
        "front": 0.4 * _mean((boxes.front - front).square().sum(-1), oriented),
        "class": _mean(entropy(boxes.classes, target.category), real),
        "velocity": 0.3 * _mean((predicted.velocity_mps - target.velocity_mps).abs().sum(-1), real),
        "attribute": 0.3 * _mean(entropy(predicted.attributes, target.attribute), real * (target.attribute >= 0)),
        "box_flow": 0.1 * _BOX_WEIGHT * _mean((predicted.clean.boxes - clean.boxes).square().mean(-1), real),
    }
    if not joint:
        return parts
    of_frames = torch.cat([offset_m, batch.size_m * target.box[..., 3:6].exp(), front, real[..., None]], -1)
    true = per_patch(of_frames, batch)[:, :, None]
    (x, y, z), cos, sin = (batch.patches[..., :3] - true[..., :3]).unbind(-1), true[..., 6], true[..., 7]
    local = torch.stack([cos * x + sin * y, cos * y - sin * x, z], -1)
    inside = (local.abs() < true[..., 3:6] / 2 + 0.06).all(-1) * true[..., 8]
    seeded = batch.patch_valid[..., None].expand_as(inside).float()
    return parts | {
        "opacity": 2 * _mean(F.binary_cross_entropy_with_logits(predicted.opacity, inside, reduction="none"), seeded),
        "votes": 0.5 * _mean((predicted.votes_m - true[..., :3]).abs().sum(-1), seeded * inside),
        "shape_flow": 0.1 * _mean((predicted.clean.shape - clean.shape).square().mean((1, 2)), real.amax(1)),
    }
