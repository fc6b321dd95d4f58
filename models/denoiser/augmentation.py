"""Varies training examples, so that the network learns the task and does not learn its few thousand tracks by heart."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy import ndarray
from torch import Tensor

from .. import taxonomy as tax
from ..propose.slots import Slots
from . import crops
from .evidence import PARITY, STILL
from .objective import BatchTargets
from .windows import Batch

_MISTAKEN_FOR = np.array([tax.TRUCK, tax.CAR, tax.TRUCK, tax.BICYCLE, tax.PEDESTRIAN, tax.BICYCLE])
_POINT_PARITY = "xy....m.."
_IMAGE_DROPOUT, _PATCH_DROPOUT = 0.1, 0.08


def shaken(slots: Slots, times_s: Float[ndarray, " frames"], rng: np.random.Generator) -> Slots:
    """Each track moved, turned, resized and now and then misnamed, as a worse proposal would be."""
    tracks = slots.track.max(initial=0) + 1
    force, noise = rng.random(tracks)[slots.track, None], rng.normal(size=(tracks, 12))[slots.track]
    sway = np.sin(times_s[slots.frame, None] * noise[:, 7:9] + 3 * noise[:, 9:11]) * ~slots.still[:, None]
    shift = (noise[:, :2] + sway) * force * (0.12 + 0.14 * slots.size_m[:, :1])
    lost = slots.still & (rng.random(tracks) < 0.4)[slots.track]
    category = np.where((rng.random(tracks) < 0.12)[slots.track], _MISTAKEN_FOR[slots.category], slots.category)
    size = np.where((category == slots.category)[:, None], slots.size_m, tax.TYPICAL_SIZE_M[category])
    size = size * np.exp(0.1 * force * noise[:, 3:6])
    centre = slots.centre_m + np.column_stack([shift, (size - slots.size_m)[:, 2] / 2])
    yaw = slots.yaw_rad + noise[:, 6] * np.where(lost, 1.2, 0.15 * force[:, 0])
    return replace(slots, category=category, centre_m=centre, size_m=size, yaw_rad=yaw)


def reflect(
    batch: Batch, target: BatchTargets, mirror: Bool[Tensor, " b"], turn_round: Bool[Tensor, " b"]
) -> tuple[Batch, BatchTargets]:
    """The same examples in a mirrored world, or with their anchors' fronts turned round, or both."""
    m, x = 1.0 - 2 * mirror, 1.0 - 2 * turn_round
    factors = torch.stack([torch.ones_like(m), x, x * m, m], 1)

    def signed(values: Tensor, parity: str) -> Tensor:
        return values * factors[:, [".xym".index(code) for code in parity]].view(len(m), *[1] * (values.ndim - 2), -1)

    def flipped(grid: Tensor) -> Tensor:
        for axis, sign in ((-3, x), (-2, x * m)):
            grid = torch.where(sign.view(-1, *[1] * (grid.ndim - 1)) < 0, grid.flip(axis), grid)
        return grid

    probes = flipped(batch.rows[..., len(PARITY) :].unflatten(-1, (*crops.PROBES, 2))).flatten(-3)
    rows, box = torch.cat([signed(batch.rows[..., : len(PARITY)], PARITY), probes], -1), signed(target.box, "xy....m")
    box[..., 6] += np.pi * turn_round[:, None]
    batch = batch._replace(
        rows=rows,
        pose=signed(batch.pose, "xy.m."),
        patches=signed(batch.patches, _POINT_PARITY),
        raster=flipped(batch.raster),
    )
    return batch, target._replace(box=box, velocity_mps=signed(target.velocity_mps, "xy"))


def augment(batch: Batch, target: BatchTargets) -> tuple[Batch, BatchTargets]:
    def chance(share: float, *shape: int) -> Tensor:
        return torch.rand(shape, device=batch.rows.device) < share

    b = len(batch.rows)
    # Image features have no mirror image, and a moving anchor always faces the way it goes.
    mirror, turn_round = chance(0.0 if batch.image.numel() else 0.5, b), chance(0.5, b) & (batch.rows[:, 0, STILL] > 0)
    batch, target = reflect(batch, target, mirror, turn_round)
    # Noise that is the same in all frames cannot be averaged away.
    rows = batch.rows + 0.06 * torch.randn_like(batch.rows[:, :1]) * (batch.rows != 0)
    raster = batch.raster * (1 + 0.2 * torch.randn_like(batch.raster))
    patch_valid = batch.patch_valid & ~chance(_PATCH_DROPOUT, *batch.patch_valid.shape)
    image = batch.image * ~chance(_IMAGE_DROPOUT, b, 1, 1, 1)
    return batch._replace(rows=rows, raster=raster, patch_valid=patch_valid, image=image), target
