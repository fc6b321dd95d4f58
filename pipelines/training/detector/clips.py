"""Which frames each step of the detector's training takes."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ....models.reference.augmentation import DICE

_LONGEST_CLIP, _FEWEST_LANES = 8, 16


class Draw(NamedTuple):
    """A step's random choices, for each frame of its batch."""

    fresh: Bool[Tensor, " b"]  # it begins a clip, and so has no memory
    mirrored: Bool[Tensor, " b"]
    swapped: Bool[Tensor, " b"]  # its bank takes in the instances of the frame's other viewpoint
    dice: Float[Tensor, "b dice"]


class Clips:
    """Each lane plays a few frames of a log in order, so that its memory bank fills, and then jumps elsewhere.

    Neighbouring frames teach much the same, so where a batch holds only a few lanes, several sets of them take turns.
    """

    def __init__(self, lanes: int, views: int, in_order: bool, seed: int) -> None:
        self.views, self.longest, self.rng = views, _LONGEST_CLIP if in_order else 1, np.random.default_rng(seed)
        self.turns = -(-_FEWEST_LANES // lanes) if in_order else 1
        self._waiting = deque([([range(0)] * lanes, np.zeros(lanes, bool))] * self.turns)
        self._ends: list[int] = []

    def _clip(self, logs: Sequence[range]) -> range:
        """Around a random frame, so that the first and last of a log come up about as often as the others."""
        if len(self._ends) != len(logs):
            self._ends = list(accumulate(map(len, logs)))
        log = logs[bisect_right(self._ends, self.rng.integers(self._ends[-1]))]
        length = int(self.rng.integers((self.longest + 1) // 2, self.longest + 1))
        start = int(self.rng.integers(1 - length, len(log)))
        return log[max(start, 0) : start + length]

    def step(self, logs: Sequence[range]) -> tuple[list[int], Draw]:
        """A frame for each lane. The draw has all lanes' first view, and then their second. `logs` may grow."""
        clips, mirrored = self._waiting.popleft()
        fresh = np.array([len(clip) < 2 for clip in clips])
        clips = [self._clip(logs) if len(clip) < 2 else clip[1:] for clip in clips]
        mirrored = np.where(fresh, self.rng.random(len(fresh)) < 0.5, mirrored)
        self._waiting.append((clips, mirrored))
        size = len(fresh) * self.views
        swapped = (self.rng.random(size) < 0.5) & (self.views > 1)
        dice = self.rng.uniform(-1, 1, (size, DICE)).astype(np.float32)
        fields = np.tile(fresh, self.views), np.tile(mirrored, self.views), swapped, dice
        return [clip[0] for clip in clips], Draw(*map(torch.from_numpy, fields))
