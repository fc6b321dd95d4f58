"""Adam for the Gaussians that a view saw, and the splitting of those that cannot please all their pixels."""

import numpy as np
import torch
from jaxtyping import Float, Int
from numba import njit, prange
from numpy import ndarray
from torch import Tensor
from torch.nn import functional as F

from ..render.lanes import any_positive, if_above, load, magnitude, root, store
from .field import (
    CHUNK,
    COLUMNS,
    DEAD,
    FIRST_OBJECT,
    GROUND,
    MEAN,
    OPACITY,
    PART,
    PIXEL_M,
    RGB,
    ROTATION,
    SCALE,
    Field,
    chunked,
)

_BETAS, _EPSILON = (0.8, 0.99), 1e-12
# Step sizes, for means in pixels.
_RATES = (MEAN, 0.7), (SCALE, 0.08), (ROTATION, 0.035), (slice(OPACITY, OPACITY + 1), 0.22), (RGB, 0.012)
_LEAST_PX, _MOST_PX = 0.25, 25.0
_FAINTEST = -3.5  # logit
_SPLIT_FROM_PX = 0.8
_PULL, _VIEWS, _STEPS = range(3)


def _rules(progress: float) -> Float[ndarray, "4 parts 16"]:
    """Step sizes, lower bounds, upper bounds, and which columns of a step are in pixels. Scale bounds are in pixels."""
    rules, slowing = np.zeros((4, FIRST_OBJECT + 1, COLUMNS), np.float32), 0.08 ** (progress**2)
    rate, low, high, in_pixels = rules
    for columns, first in _RATES:
        rate[:, columns] = first
    rate[:, MEAN] *= 0.1**progress
    rate *= slowing
    low[:], high[:], in_pixels[:, MEAN] = -1e30, 1e30, 1
    low[:, SCALE], high[:, SCALE] = np.log(_LEAST_PX), np.log(_MOST_PX)
    low[:, OPACITY], high[:, OPACITY], low[:, RGB], high[:, RGB] = -8, 5.5, 0, 1
    # The ground keeps its height and thickness, and stays level: its discs only slide, stretch and turn on it.
    fixed = [MEAN.stop - 1, SCALE.stop - 1, ROTATION.start + 1, ROTATION.start + 2]
    rate[GROUND, fixed], low[GROUND, fixed], high[GROUND, fixed] = 0, -1e30, 1e30
    return rules


_IS_SCALE = np.float32(np.isin(np.arange(COLUMNS), np.arange(COLUMNS)[SCALE]))


@njit(cache=True, parallel=True, fastmath=True)
def _step_on_cpu(
    table: ndarray, moments: ndarray, tally: ndarray, chunks: ndarray, grad: ndarray, pull: ndarray, rules: ndarray
) -> None:
    parts, (b1, b2) = rules.shape[1], _BETAS
    for taken in prange(len(grad)):
        g, row = load(grad, taken), chunks[taken // CHUNK] * CHUNK + taken % CHUNK
        if not any_positive(magnitude(g)):
            continue
        tally[row, _PULL] += pull[taken]
        tally[row, _VIEWS] += 1
        tally[row, _STEPS] += (1 - tally[row, _STEPS]) * (1 - b2)
        first, second = load(moments, 2 * row) * b1 + g * (1 - b1), load(moments, 2 * row + 1) * b2 + g * g * (1 - b2)
        store(moments, 2 * row, first)
        store(moments, 2 * row + 1, second)
        part, pixel_m = min(int(table[row, PART]), parts - 1), table[row, PIXEL_M]
        rate = load(rules, part) * if_above(load(rules, 3 * parts + part), 0.0, pixel_m, 1.0)
        value = load(table, row) - rate * first / (root(second / tally[row, _STEPS]) + _EPSILON)
        shift = load(_IS_SCALE, 0) * np.log(pixel_m)
        low, high = load(rules, parts + part) + shift, load(rules, 2 * parts + part) + shift
        store(table, row, if_above(value, high, high, if_above(low, value, low, value)))


def _step_in_torch(
    table: Tensor, moments: Tensor, tally: Tensor, chunks: Tensor, grad: Tensor, pull: Tensor, rules: Tensor
) -> None:
    """The same for a GPU."""
    taken, (b1, b2) = grad.any(1).nonzero()[:, 0], _BETAS
    g, row = grad[taken], chunks[taken // CHUNK] * CHUNK + taken % CHUNK
    counts, value = tally[row], table[row]
    counts += torch.stack([pull[taken], torch.ones_like(g[:, 0]), (1 - counts[:, _STEPS]) * (1 - b2)], 1)
    first, second = moments[row, 0].lerp(g, 1 - b1), moments[row, 1].lerp(g * g, 1 - b2)
    rate, low, high, in_pixels = rules[:, value[:, PART].long().clamp(max=FIRST_OBJECT)]
    pixel_m = value[:, PIXEL_M, None]
    rate = rate * torch.where(in_pixels > 0, pixel_m, 1.0)
    value = value - rate * first / ((second / counts[:, _STEPS, None]).sqrt() + _EPSILON)
    shift = g.new_tensor(_IS_SCALE) * pixel_m.log()
    table[row] = value.clamp(low + shift, high + shift)
    moments[row], tally[row] = torch.stack([first, second], 1), counts


class Optimiser:
    def __init__(self, field: Field) -> None:
        self.field, rows = field, field.table.flatten(0, 1)
        self.moments, self.tally = rows.new_zeros(len(rows), 2, COLUMNS), rows.new_zeros(len(rows), 3)

    def step(
        self, chunks: Int[Tensor, " m"], grad: Float[Tensor, "n 16"], pull: Float[Tensor, " n"], progress: float
    ) -> None:
        """A Gaussian that the view did not show keeps its momentum for later."""
        arguments = self.field.table.view(-1, COLUMNS), self.moments, self.tally, chunks, grad.contiguous(), pull
        if grad.is_cuda:
            _step_in_torch(*arguments, grad.new_tensor(_rules(progress)))
        else:
            _step_on_cpu(*(tensor.numpy() for tensor in arguments), _rules(progress))

    def densify(self, count: int) -> None:
        """Drop faint Gaussians, and halve the most pulled at along their longest axis, until there are `count`."""
        rows, tally = self.field.table.view(-1, COLUMNS), self.tally
        kept = (rows[:, OPACITY] > torch.where(rows[:, PART] == GROUND, DEAD, _FAINTEST)).nonzero()[:, 0]
        longest, axis = rows[:, SCALE].max(1)
        is_large = longest.exp() > _SPLIT_FROM_PX * rows[:, PIXEL_M]
        need = (tally[:, _PULL] / tally[:, _VIEWS].clamp(min=1).sqrt() * is_large)[kept]
        chosen = need.topk(max(min(count - len(kept), int((need > 0).sum()) // 5), 0), sorted=False).indices
        source = torch.cat([kept, kept[chosen]])
        rows, halves = rows[source], torch.cat([chosen, torch.arange(len(kept), len(source), device=rows.device)])
        parents, along = rows[halves], F.one_hot(axis[source[halves]], 3).float()
        w, u = F.normalize(parents[:, ROTATION]).split([1, 3], 1)
        direction = along + 2 * torch.linalg.cross(u, torch.linalg.cross(u, along) + w * along)
        side = torch.where(torch.arange(len(halves), device=rows.device) < len(chosen), 0.7, -0.7)
        parents[:, MEAN] += direction * (side * longest[source[halves]].exp())[:, None]
        parents[:, SCALE] += along * np.log(0.62) + (1 - along) * np.log(0.9) * (parents[:, PART, None] != GROUND)
        parents[:, OPACITY] = (0.85 * parents[:, OPACITY].sigmoid()).logit()
        rows[halves] = parents
        table, order = chunked(rows)
        self.field, self.moments, self.tally = Field(table), self.moments[source[order]], tally[source[order]]
        self.tally[:, :_STEPS] = 0
