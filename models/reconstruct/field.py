"""All Gaussians of a piece in one table, in compact chunks, so that a view touches only the chunks that it may see."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy import ndarray
from scipy.spatial import KDTree
from scipy.special import expit, logit
from torch import Tensor

from ..render import Camera, Cloud
from ..scene import Gaussians

# A row is 16 floats: a cache line, and one vector for the optimiser. Scales are logarithms and opacities logits.
MEAN, SCALE, ROTATION, OPACITY, RGB = slice(0, 3), slice(3, 6), slice(6, 10), 10, slice(11, 14)
PIXEL_M, PART, COLUMNS = 14, 15, 16  # what a pixel of the nearest photo spans there, and whose Gaussian it is
GROUND, BACKGROUND, SKY, FIRST_OBJECT = range(4)
CHUNK = 64
DEAD = -20.0  # the opacity of the rows that fill up a part's last chunk
_REACH = 4.0  # standard deviations, with room for growth
_DRIFT_M = 0.2


def rows_of(gaussians: Gaussians, part: int) -> Float[ndarray, "n 16"]:
    rows = np.zeros((len(gaussians), COLUMNS), np.float32)
    rows[:, MEAN] = gaussians.mean_m
    rows[:, SCALE] = np.log(gaussians.scale_m)
    rows[:, ROTATION] = gaussians.rotation_wxyz
    rows[:, OPACITY], rows[:, RGB], rows[:, PART] = logit(gaussians.opacity.clip(1e-6, 1 - 1e-6)), gaussians.rgb, part
    return rows


def gaussians_of(rows: Float[ndarray, "n 16"]) -> Gaussians:
    rotation = rows[:, ROTATION] / np.linalg.norm(rows[:, ROTATION], axis=1, keepdims=True)
    return Gaussians(rows[:, MEAN], np.exp(rows[:, SCALE]), rotation, expit(rows[:, OPACITY]), rows[:, RGB])


def cloud_of(rows: Float[Tensor, "n 16"]) -> Cloud:
    mean, scale, rotation, opacity, rgb, _ = rows.split([3, 3, 4, 1, 3, 2], 1)
    return Cloud(mean.contiguous(), scale.contiguous().exp(), rotation, opacity.flatten().contiguous().sigmoid(), rgb)


def chunked(rows: Float[Tensor, "n 16"]) -> tuple[Float[Tensor, "chunks chunk 16"], Int[Tensor, " m"]]:
    """The table, and the row that each of its places was taken from."""
    part, mean = rows[:, PART].cpu().numpy(), rows[:, MEAN].cpu().numpy()
    order, padding = [np.zeros(0, int)], [np.zeros(0, bool)]
    by_part = np.argsort(part, kind="stable")
    for own in np.split(by_part, np.flatnonzero(np.diff(part[by_part])) + 1) if len(part) else []:
        near = own[KDTree(mean[own], CHUNK // 2, compact_nodes=False, balanced_tree=False).indices]
        order.append(np.pad(near, (0, -len(own) % CHUNK), "edge"))
        padding.append(np.arange(len(order[-1])) >= len(own))
    taken = torch.from_numpy(np.concatenate(order)).to(rows.device)
    table = rows.index_select(0, taken)
    table[torch.from_numpy(np.concatenate(padding)).to(rows.device), OPACITY] = DEAD
    return table.view(-1, CHUNK, COLUMNS), taken


class Field:
    def __init__(self, table: Float[Tensor, "chunks chunk 16"]) -> None:
        self.table, self.part = table, table[:, 0, PART].long()
        self.measure()

    def measure(self) -> None:
        """A sphere around each chunk."""
        mean = self.table[..., MEAN].contiguous()
        self.centre = mean.mean(1)
        reach = (mean - self.centre[:, None]).norm(dim=2) + _REACH * self.table[..., SCALE].amax(2).exp()
        self.radius = reach.amax(1) + _DRIFT_M

    def living(self) -> Float[Tensor, "n 16"]:
        return self.table[self.table[..., OPACITY] > DEAD]

    def in_view(self, camera: Camera, placements: Float[Tensor, "parts 17 16"], present: Tensor) -> Int[Tensor, " n"]:
        """The chunks of the parts that are present, whose spheres reach into the view."""
        fx, fy, cx, cy, width, height = camera.lens
        sides = [[fx, 0, cx + 2], [-fx, 0, width - cx + 2], [0, fy, cy + 2], [0, -fy, height - cy + 2], [0, 0, 1]]
        normals, view = torch.nn.functional.normalize(self.centre.new_tensor(sides)), camera.camera_from_scene.detach()
        poses = placements.detach()[:, [0, 1, 2, COLUMNS], :3][self.part]
        centre = (self.centre[:, :, None] * poses[:, :3]).sum(1) + poses[:, 3]
        inside = ((centre @ view[:3, :3].T + view[:3, 3]) @ normals.T).amin(1) > -self.radius
        return torch.nonzero(inside & present[self.part])[:, 0]

    def placed(
        self, rows: Float[Tensor, "n 16"], chunks: Int[Tensor, " m"], placements: Float[Tensor, "parts 17 16"]
    ) -> Float[Tensor, "n 16"]:
        """The rows of these chunks in the scene's frame. A placement is an affine map of its part's rows."""
        parts, counts = self.part[chunks].clamp(min=SKY).unique_consecutive(return_counts=True)
        if not len(parts):
            return rows
        blocks: Sequence[Tensor] = rows.split((counts * CHUNK).tolist())
        linear, shift = placements[parts].split([COLUMNS, 1], 1)
        maps = zip(parts.tolist(), blocks, linear.unbind(), shift.unbind(), strict=True)
        return torch.cat([block if part == SKY else torch.addmm(b, block, a) for part, block, a, b in maps])
