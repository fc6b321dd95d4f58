"""The losses. A label counts by its score. Review boxes, unseen pixels and what lies outside coverage teach nothing."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional as F

from .batch import Batch
from .config import STRIDE
from .decoder import Keypoints, error_units
from .network import Outputs
from .optics import NEAR_M, bearing, focal_and_centre, picked, project, sample_at, turned
from .seeds import OFFSET_CELLS, Cells, Instances

WEIGHTS = {
    "centres": 1.0,
    "cell_boxes": 1.0,
    "surfaces": 2.0,
    "classes": 1.0,
    "boxes": 0.5,
    "motion": 0.1,
    "plan": 0.5,
    "distillation": 1.0,
}
_FAR = 1e6
_LEAST_DEPTH_ERROR = 0.01  # as a share of the depth
_MATCH = 4.0  # the squared distance up to which a query is taken to mean a box
_DISTILLED, _CONFIDENT = 48, 0.2


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


def _trusted(batch: Batch) -> Float[Tensor, "b n"]:
    """Each label's weight. A box with a class but no weight marks a region to ignore."""
    covered = batch.covered_classes.gather(1, batch.category.clamp(min=0))
    covered &= batch.boxes[..., :2].norm(dim=-1) <= batch.covered_range_m[:, None]
    return batch.weight * covered


def _one_hot(category: Int[Tensor, "*n"], classes: int) -> Bool[Tensor, "*n k"]:
    return category[..., None] == torch.arange(classes, device=category.device)


def _cell_losses(cells: Cells, batch: Batch, trust: Float[Tensor, "b n"]) -> dict[str, Tensor]:
    """Each cell answers for the box whose projected centre is nearest, measured in that box's own extent."""
    boxes, (rows, columns) = batch.boxes, batch.seen.shape[2:]
    pixels, depth = project(boxes[..., :3], batch.intrinsics, batch.ego_from_camera)
    aspect = boxes[:, None, :, 6] - bearing(boxes[:, None, :, :2] - batch.ego_from_camera[:, :, None, :2, 3])
    length, width, height = boxes[:, None, :, 3:6].unbind(-1)
    extent_m = torch.stack([length * aspect.sin().abs() + width * aspect.cos().abs(), height.expand_as(aspect)], -1)
    focal, depth = focal_and_centre(batch.intrinsics[:, :, None])[0], depth[..., None]
    centre, half = pixels / STRIDE, extent_m * focal / depth.clamp(min=NEAR_M) / (2 * STRIDE)
    # An object whose centre is just outside the image belongs to the cell at the edge.
    home = torch.stack([centre[..., 0].clamp(0, columns - 0.5), centre[..., 1].clamp(0, rows - 0.5)], -1)
    in_view = (((centre - home).abs() <= 0.7 * half + 0.5) & (depth > 1)).all(-1) & (batch.category >= 0)[:, None]
    positive, spread = in_view & (trust > 0)[:, None], (0.3 * half).clamp(0.5, 3)
    across, down = (
        torch.arange(size, device=boxes.device) - home[..., axis, None].floor()
        for axis, size in enumerate((columns, rows))
    )
    apart = ((down / spread[..., 1:]) ** 2 + _FAR * ~positive[..., None])[..., None]
    apart, owner = (apart + ((across / spread[..., :1]) ** 2)[..., None, :]).flatten(3).min(2)
    closeness, seen, weight = (-apart / 2).exp(), batch.seen.flatten(2), picked(trust, owner.flatten(1)).view_as(apart)
    doubtful, reach = (in_view & ~positive)[..., None], (0.6 * half).clamp(min=1)
    ignored = (doubtful & (down.abs() <= reach[..., 1:])).float().mT @ (across.abs() <= reach[..., :1]).float() > 0

    cells = Cells(*(field.flatten(2, 3) for field in cells))
    of_class = _one_hot(picked(batch.category, owner.flatten(1)).view_as(owner), cells.logits.shape[-1])
    peak, chance = of_class * (weight * seen * (apart == 0))[..., None], cells.logits.sigmoid()
    empty = (seen & ~ignored.flatten(2))[..., None] & batch.covered_classes[:, None, None]
    missed = -F.logsigmoid(cells.logits) * (1 - chance) ** 2 * peak
    invented = F.softplus(cells.logits) * chance**2 * ((1 - of_class * closeness[..., None]) ** 4 * empty)

    angles = torch.stack([aspect.cos(), aspect.sin(), (2 * aspect).cos(), (2 * aspect).sin()], -1)
    log_size = boxes[:, None, :, 3:6].log().expand(-1, aspect.shape[1], -1, -1)
    table = torch.cat([centre, depth.clamp(min=NEAR_M).log(), log_size, angles, spread], -1)
    place, log_depth, log_size, heading, axis, spread = picked(table, owner).split([2, 1, 3, 2, 2, 2], -1)
    cell = torch.arange(rows * columns, device=boxes.device)
    offset = place - torch.stack([cell % columns, cell // columns], -1) - 0.5
    scale = _LEAST_DEPTH_ERROR + 0.2 * cells.doubt.clamp(max=3).exp()
    errors = (
        ((cells.offset * OFFSET_CELLS - offset).abs() / spread.clamp(min=1)).sum(-1) * 0.5
        + ((cells.log_depth - log_depth).abs() / scale + (scale / _LEAST_DEPTH_ERROR).log())[..., 0] * 0.6
        + (cells.log_size - log_size).abs().sum(-1)
        + (cells.axis - axis).abs().sum(-1) * 0.4
        + (cells.heading - heading).abs().sum(-1) * 0.2
    )
    # Large and small objects count alike.
    share = closeness * (closeness > 0.1) * seen
    total = torch.zeros_like(aspect).scatter_add_(2, owner, share).gather(2, owner).clamp(min=1)
    return {
        "centres": (missed + invented).sum() / peak.sum().clamp(min=len(boxes)),
        "cell_boxes": _mean(errors, weight * share / total),
    }


def _surface_loss(cells: Cells, batch: Batch) -> Tensor:
    """Against the LiDAR's points, less those that a nearer point in their cell hides from this camera."""
    points, (rows, columns) = batch.points.float(), batch.seen.shape[2:]
    pixels, depth = project(points, batch.intrinsics, batch.ego_from_camera)
    predicted, shown = sample_at(cells.log_surface_depth, batch.seen, pixels, depth)
    shown = shown & (points != 0).any(-1)[:, None]
    cell = (pixels / STRIDE).long()
    cell = torch.where(shown, cell[..., 1] * columns + cell[..., 0], rows * columns)
    nearest = depth.new_full((*depth.shape[:2], rows * columns + 1), _FAR).scatter_reduce_(2, cell, depth, "amin")
    shown = shown & (depth < 1.2 * nearest.gather(2, cell))
    return _mean((predicted[..., 0] - depth.clamp(min=NEAR_M).log()).abs(), shown)


def _meant(
    seeds: Float[Tensor, "b q 7"], batch: Batch, trust: Tensor
) -> tuple[Int[Tensor, "b q"], Bool[Tensor, "b q"]]:
    """The box that each seed is nearest to, by the errors that cameras make, and whether it is near enough."""
    boxes = batch.boxes[:, None]
    offset = turned(seeds[:, :, None, :2] - boxes[..., :2], -bearing(boxes))
    apart = (offset / (2 * error_units(boxes) + 0.25 * boxes[..., 3:4])).square().sum(-1)
    apart = apart + (seeds[:, :, None, 3] / boxes[..., 3]).log().square()
    apart, meant = (apart + (0.5 * (trust == 0) + _FAR * (batch.category < 0))[:, None]).min(2)
    return meant, apart < _MATCH


def _instance_losses(outputs: Outputs, batch: Batch, trust: Float[Tensor, "b n"]) -> dict[str, Tensor]:
    """All queries that mean a box learn its shape, and only the best of them its class."""
    meant, near = _meant(outputs.stages[0].boxes, batch, trust)
    target, weight = picked(batch.boxes, meant), picked(trust, meant) * near
    of_class = _one_hot(picked(batch.category, meant), batch.covered_classes.shape[1])
    rivals = (meant[:, :, None] == meant[:, None]) & near[:, None]
    share = weight / rivals.sum(2).clamp(min=1)
    limits_m = torch.arange(-1.0, 3.0, device=meant.device).exp2()  # those of nuScenes' AP
    classes, shapes = [], []
    for _, boxes, logits in outputs.stages[1:]:
        offset = turned(boxes[..., :2] - target[..., :2], -bearing(target))
        with torch.no_grad():
            # The score to learn is the share of the limits that the box is within.
            quality = (4 * (1 - offset.norm(dim=-1, keepdim=True) / limits_m)).sigmoid().mean(-1)
            merit = (quality + 0.01) * (logits * of_class).sum(-1).sigmoid()
            best = (weight > 0) & (merit >= (rivals * merit[:, None]).amax(2))
            wanted = of_class * (quality * best)[..., None]
            covered = boxes[..., :2].norm(dim=-1) <= batch.covered_range_m[:, None]
            counted = torch.where(near, weight, covered.float())[..., None] * batch.covered_classes[:, None]
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        classes.append((entropy * counted).sum() / (best * weight).sum().clamp(min=len(boxes)))
        errors = (
            (offset.abs() / error_units(target)).sum(-1)
            + (boxes[..., 2] - target[..., 2]).abs()
            + (boxes[..., 3:6] / target[..., 3:6]).log().abs().sum(-1)
            + (boxes[..., 6] - target[..., 6]).sin().abs()
        )
        shapes.append(_mean(errors, share + best * weight))
    travel = picked(batch.future[..., :2] - batch.boxes[:, :, None, :2], meant)
    motion = _mean((outputs.velocity - picked(batch.velocity, meant)).abs().sum(-1), share)
    motion = motion + _mean(
        (outputs.travel - travel).abs().sum(-1), share[..., None] * picked(batch.future_valid, meant)
    )
    return {"classes": torch.stack(classes).mean(), "boxes": torch.stack(shapes).mean(), "motion": motion}


def distillation(outputs: Outputs, batch: Batch, keypoints: Keypoints) -> Tensor:
    """The batch's second half shows the frames of its first from other viewpoints. At the keypoints of the original
    view's confident boxes, the novel view's features are pulled to the original's, and not the other way."""
    last: Instances = outputs.stages[-1]
    scores, rows = last.scores.detach().chunk(2)[0].topk(min(_DISTILLED, last.boxes.shape[1]))
    boxes = picked(last.boxes.detach().chunk(2)[0], rows)
    values, shown = keypoints(outputs.maps, boxes.repeat(2, 1, 1), batch)
    both = shown & shown.roll(len(rows), 0)
    original, novel = F.layer_norm((values * both[..., None]).sum(2), values.shape[-1:]).chunk(2)
    return _mean((novel - original.detach()).square().mean(-1), (scores > _CONFIDENT) & both.chunk(2)[0].any(-1))


def losses(outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
    trust = _trusted(batch)
    return {
        **_cell_losses(outputs.cells, batch, trust),
        "surfaces": _surface_loss(outputs.cells, batch),
        **_instance_losses(outputs, batch, trust),
        "plan": _mean((outputs.plan - batch.ego_future).abs().sum(-1), batch.ego_future_valid),
    }
