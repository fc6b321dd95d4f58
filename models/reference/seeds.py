"""A box from every cell of the feature maps. The likeliest become the queries, which so start close to an object."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from .batch import Batch
from .config import STRIDE, Architecture
from .optics import bearing, cell_centres, picked, rays

_UNIT_PX = 20.0  # a metre looks so tall at the depth that an output of zero stands for
_PRIOR_LOGIT = -4.0
_SHOULDER_LOGIT = 2.5  # what a cell loses beside a likelier one, where it is seldom a second object
OFFSET_CELLS = 2.0


class Cells(NamedTuple):
    """The leading axes are frames, cameras, rows and columns."""

    logits: Float[Tensor, "*n k"]  # that an object within range has its centre here
    offset: Float[Tensor, "*n 2"]  # from the cell's middle to that centre, in OFFSET_CELLS
    log_depth: Float[Tensor, "*n 1"]
    doubt: Float[Tensor, "*n 1"]  # grows with the expected error of that depth
    log_size: Float[Tensor, "*n 3"]
    heading: Float[Tensor, "*n 2"]  # cosine and sine of the yaw from the line of sight
    axis: Float[Tensor, "*n 2"]  # and of twice that angle, which needs no front or back
    log_surface_depth: Float[Tensor, "*n 1"]  # of whatever the cell shows


class Instances(NamedTuple):
    features: Float[Tensor, "b q width"]
    boxes: Float[Tensor, "b q 7"]
    logits: Float[Tensor, "b q k"]

    @property
    def scores(self) -> Float[Tensor, "b q"]:
        return self.logits.amax(-1).sigmoid()


class Seeder(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.queries, classes, width = architecture.queries, len(architecture.classes), architecture.width
        self.sizes = [classes, 2, 1, 1, 3, 2, 2, 1]
        self.head = nn.Linear(width, sum(self.sizes))
        self.embed = nn.Sequential(nn.Linear(width + classes + 2, width), nn.LayerNorm(width))
        nn.init.normal_(self.head.weight, std=0.005)
        nn.init.zeros_(self.head.bias)
        nn.init.constant_(self.head.bias[:classes], _PRIOR_LOGIT)

    def forward(self, features: Float[Tensor, "b c rows columns width"], batch: Batch) -> tuple[Cells, Instances]:
        cells = Cells(*self.head(features).split(self.sizes, -1))
        # Depths are in proportion to the focal length, so that they hold for any lens and image size.
        unit = (batch.intrinsics[..., 1, 1] / _UNIT_PX).log()[..., None, None, None]
        cells = cells._replace(log_depth=cells.log_depth + unit, log_surface_depth=cells.log_surface_depth + unit)
        with torch.no_grad():
            best = torch.where(batch.seen, cells.logits.amax(-1), -1e4)
            loss = _SHOULDER_LOGIT * (best < F.max_pool2d(best, 3, 1, 1)) + 30.0 * ~batch.seen
            chosen = (best - loss).flatten(1).topk(min(self.queries, best[0].numel())).indices
            own = Cells(*picked(torch.cat(cells, -1).flatten(1, 3), chosen).split(self.sizes, -1))
            loss = picked(loss.flatten(1), chosen)[..., None]
            boxes, logits = _boxes(own, chosen, batch), own.logits - loss
            traits = torch.cat([own.logits.sigmoid() * 4, own.doubt, loss.clamp(max=_SHOULDER_LOGIT)], -1)
        queries = self.embed(torch.cat([picked(features.flatten(1, 3), chosen), traits], -1))
        return cells, Instances(queries, boxes, logits)


def _boxes(cells: Cells, chosen: Tensor, batch: Batch) -> Float[Tensor, "b q 7"]:
    rows, columns = batch.seen.shape[2:]
    camera, cell = chosen // (rows * columns), chosen % (rows * columns)
    pixels = cell_centres(rows, columns, chosen.device).flatten(0, 1)[cell] + cells.offset * (OFFSET_CELLS * STRIDE)
    poses = picked(batch.ego_from_camera, camera)
    ray = rays(pixels, picked(batch.intrinsics, camera), poses)
    axis = bearing(cells.axis) / 2
    backwards = axis.cos() * cells.heading[..., 0] + axis.sin() * cells.heading[..., 1] < 0
    yaw = bearing(ray) + axis + torch.pi * backwards
    centre = poses[..., :3, 3] + ray * cells.log_depth.clamp(-1, 5.5).exp()
    return torch.cat([centre, cells.log_size.clamp(-3, 3.5).exp(), yaw[..., None]], -1)
