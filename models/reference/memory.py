"""The memory bank: the most confident instances of the last frames, first in and first out."""

from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .batch import Batch
from .config import Architecture
from .optics import picked, rotated
from .seeds import Instances

_FRAMES, _PER_FRAME = 2, 48
_CONFIDENT = 0.1
_OLDEST_S = 2.5


class Memory(NamedTuple):
    """A bank for each frame of a batch. Places and times are float64, in the log's world."""

    features: Float[Tensor, "b m width"]
    places_m: Float[Tensor, "b m 3"]
    times_s: Float[Tensor, "b m"]
    filled: Bool[Tensor, "b m"]

    @classmethod
    def empty(cls, architecture: Architecture, banks: int, device: torch.device) -> Self:
        shape = banks, _FRAMES * _PER_FRAME
        return cls(
            torch.zeros(*shape, architecture.width, device=device),
            torch.zeros(*shape, 3, dtype=torch.float64, device=device),
            torch.zeros(shape, dtype=torch.float64, device=device),
            torch.zeros(shape, dtype=torch.bool, device=device),
        )

    @classmethod
    def of(cls, instances: Instances, batch: Batch) -> Self:
        """What one frame leaves behind."""
        scores, rows = instances.scores.detach().topk(min(_PER_FRAME, instances.boxes.shape[1]))
        poses, centres = batch.world_from_ego[:, None], picked(instances.boxes.detach(), rows)[..., :3]
        places = rotated(poses[..., :3, :3], centres) + poses[..., :3, 3]
        times_s = batch.time_s[:, None].expand_as(rows)
        return cls(picked(instances.features.detach(), rows), places, times_s, scores > _CONFIDENT)

    def cleared(self, banks: Bool[Tensor, " b"]) -> Self:
        return self._replace(filled=self.filled & ~banks[:, None])

    def swapped(self, banks: Bool[Tensor, " b"]) -> Self:
        """Those banks take the content of the same frames' other viewpoint, which lies half a batch away."""
        own = torch.arange(len(banks), device=banks.device)
        source = torch.where(banks, own.roll(len(banks) // 2), own)
        return type(self)(*(field.index_select(0, source) for field in self))

    def after(self, newer: Self) -> Self:
        fields = zip(newer, self, strict=True)
        return type(self)(*(torch.cat([new, old], 1)[:, : old.shape[1]] for new, old in fields))

    def seen_from(self, batch: Batch) -> tuple[Float[Tensor, "b m 2"], Float[Tensor, "b m"], Bool[Tensor, "b m"]]:
        """Each instance's place in the frame's ego axes, its age in seconds, and whether it may be read."""
        poses, age_s = batch.world_from_ego[:, None], (batch.time_s[:, None] - self.times_s).float()
        places = rotated(poses[..., :3, :3].mT, self.places_m - poses[..., :3, 3])[..., :2].float()
        valid = self.filled & (age_s > 0) & (age_s < _OLDEST_S)
        return places * valid[..., None], age_s * valid, valid
