"""Cuts tracks into overlapping windows of frames, and packs windows into batches."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from torch import Tensor

from ..geometry import turn
from .evidence import Evidence

WINDOW = 8  # frames
_WIDE_STEP_S = 0.6


class Batch(NamedTuple):
    valid: Bool[Tensor, "b w"]
    rows: Float[Tensor, "b w features"]
    size_m: Float[Tensor, "b w 3"]
    pose: Float[Tensor, "b w 5"]  # place, yaw and time from the window's first frame
    patch_valid: Bool[Tensor, "b p"]
    patch_frame: Int[Tensor, "b p"]
    patches: Float[Tensor, "b p patch features"]
    raster: Float[Tensor, "b raster raster channels"]
    image: Float[Tensor, "b w places channels"]

    def to(self, device: torch.device) -> "Batch":
        """Also widens the half-precision numbers in which it is packed."""
        moved = (tensor.to(device, non_blocking=True) for tensor in self)
        return Batch(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in moved))


def cut_windows(evidence: Evidence, shift: int, tracks: Iterable[int] | None = None) -> Int[ndarray, "windows w"]:
    """Rows of each window, padded with -1. Each row is in a window of neighbouring frames, and one of distant frames.

    The distant frames of a still track span the whole log. `shift` moves the borders between windows.
    """
    windows = []
    for track in range(len(evidence.rasters)) if tracks is None else tracks:
        rows = np.arange(*np.searchsorted(evidence.track, (track, track + 1)))
        n, (time_s, still) = len(rows), evidence.anchor[rows, 7:].T
        runs = [rows]
        if n > WINDOW:
            whole = -(-n // WINDOW)
            wide = round(_WIDE_STEP_S * (n - 1) / (np.ptp(time_s) + 1e-6))
            stride = whole if still[0] else min(max(wide, 2), whole)
            runs += [rows[phase::stride] for phase in range(stride)]
        for run in runs:
            count = -(-len(run) // WINDOW)
            first = -(shift % (count * WINDOW - len(run) + 1))
            starts = np.clip(first + WINDOW * np.arange(count), 0, max(len(run) - WINDOW, 0))
            windows.append(np.append(run, np.full(WINDOW, -1))[starts[:, None] + np.arange(WINDOW)])
    return np.concatenate(windows)


class Packer:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.first_patch = evidence, np.cumsum(evidence.num_patches) - evidence.num_patches

    def batches(self, windows: Int[ndarray, "windows w"], size: int) -> list[Int[ndarray, "b w"]]:
        """Windows with about as many patches go together, so that little is padding."""
        order = np.argsort((self.evidence.num_patches[windows] * (windows >= 0)).sum(1), kind="stable")
        return np.array_split(windows[order], -(-len(windows) // size))

    def patch_rows(self, windows: Int[ndarray, "b w"]) -> tuple[Int[ndarray, "b p"], Int[ndarray, "b p"]]:
        """Each window's patches, padded with -1, and the frame of the window that each belongs to."""
        counts = self.evidence.num_patches[windows] * (windows >= 0)
        ends = counts.cumsum(1)
        # Few distinct lengths mean few distinct kernels.
        place = np.arange(-(-max(ends.max(), 1) // 4) * 4)
        frame = (place[:, None] >= ends[:, None]).sum(2).clip(max=WINDOW - 1)
        patch = np.take_along_axis(self.first_patch[windows] - ends + counts, frame, 1) + place
        return np.where(place < ends[:, -1:], patch, -1), frame

    def pack(self, windows: Int[ndarray, "b w"]) -> Batch:
        evidence, valid, (patch, frame) = self.evidence, windows >= 0, self.patch_rows(windows)
        rows = np.where(valid, windows, windows[:, :1])
        anchor = evidence.anchor[rows]
        moved = anchor - anchor[:, :1]
        pose = np.concatenate([turn(moved[..., :3], -anchor[:, :1, 6]), moved[..., 6:8]], -1)
        known = evidence.patches if len(evidence.patches) else np.zeros((1, *evidence.patches.shape[1:]))
        of_frames, of_patches = (valid, evidence.rows[rows], anchor[..., 3:6], pose), (patch >= 0, frame, known[patch])
        raster = evidence.rasters[evidence.track[rows[:, 0]]]
        return Batch(*map(torch.from_numpy, (*of_frames, *of_patches, raster, evidence.image[rows])))
