"""An endless stream of the denoiser's training batches."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ....models.denoiser.evidence import HAS_LIDAR
from ....models.denoiser.objective import BatchTargets
from ....models.denoiser.windows import Batch, Packer, cut_windows
from .examples import Examples

_TRACKS_AT_ONCE = 8  # for each window of a batch
_SHORTEST_VEHICLE_M = 2.8
_MOST_PACKERS = 4

Item = tuple[Batch, BatchTargets, torch.Tensor]  # the last holds the shape of each window's object, or -1


class _Stream(IterableDataset[Item]):
    def __init__(self, examples: Examples, size: int, seed: list[int], is_sorted: bool) -> None:
        self.examples, self.size, self.seed, self.is_sorted = examples, size, seed, is_sorted
        self.packer = Packer(examples.evidence)

    def _windows(self, rng: np.random.Generator) -> ndarray:
        evidence = self.examples.evidence
        tracks = rng.choice(len(evidence.rasters), min(_TRACKS_AT_ONCE * self.size, len(evidence.rasters)), False)
        windows = rng.permutation(cut_windows(evidence, int(rng.integers(1000)), tracks))
        # Vehicles are the hardest to place, so their windows come up more often. The choice does not look at the
        # truth, and so leaves the confidence calibrated.
        small = evidence.anchor[windows[:, 0], 3] < _SHORTEST_VEHICLE_M
        has_lidar = evidence.rows[windows[:, 0], HAS_LIDAR] > 0
        empty = has_lidar & ((evidence.num_patches[windows] * (windows >= 0)).sum(1) < 2)
        windows = windows[(rng.random(len(windows)) < 0.5 ** (1 * small + empty)) | (len(windows) < 4 * self.size)]
        return np.asarray(windows[: len(windows) // self.size * self.size or None])

    def __iter__(self) -> Iterator[Item]:
        process = get_worker_info()
        rng = np.random.default_rng([*self.seed, process.id if process else 0])
        while True:
            windows = self._windows(rng)
            count = -(-len(windows) // self.size)
            batches = self.packer.batches(windows, self.size) if self.is_sorted else np.array_split(windows, count)
            for index in rng.permutation(count):
                target, bodies = self.examples.targets_of(batches[index])
                yield self.packer.pack(batches[index]), target, torch.from_numpy(bodies)


def feed(examples: Examples, size: int, seed: list[int], device: torch.device) -> Iterator[Item]:
    """A CPU gets windows of like length together, which saves padding. A GPU gets mixed ones, from other processes."""
    on_gpu = device.type == "cuda"
    packers = min(torch.get_num_threads(), _MOST_PACKERS) if on_gpu else 0
    stream, context = _Stream(examples, size, seed, not on_gpu), "fork" if on_gpu else None  # no copy of the examples
    loader = DataLoader(stream, None, num_workers=packers, pin_memory=on_gpu, multiprocessing_context=context)
    for batch, target, bodies in loader:
        yield batch.to(device), target.to(device), bodies.to(device, non_blocking=True)
