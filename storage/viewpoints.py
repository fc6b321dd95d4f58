"""Viewpoint augmentation for `DriveDataset`: each sample as a randomly changed rig would have seen it."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import Literal

import numba
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..models.geometry import transform
from ..models.reconstruct.assets import View
from ..models.reconstruct.painter import Painter
from ..models.reconstruct.seen import Photographer
from ..models.render import Cloud
from ..models.rig import RigChange, RigRange
from ..models.views.pictures import size_across
from ..models.views.reproject import Surround, Views, draw
from .digest import digest
from .errors import BadInput
from .output import Output
from .published import LabelledLog
from .samples import Sample
from .scenes.stored import StoredScene

# From a frame's images, intrinsics and `ego_from_camera` to Gaussians in its ego frame. One that also has a method
# `depth_m` of the same arguments gives only the Gaussians' places, and the images give their colours.
FeedForward = Callable[[Tensor, Tensor, Tensor], Cloud]

OPEN_SCENES, OPEN_PIECES = 64, 8  # in each worker
_SCENE_DEPTH_WIDTH = 160


@lru_cache(OPEN_SCENES)
def _scene(out: str, log_id: str, version_id: str) -> StoredScene:
    output = Output(out)
    return StoredScene(output, output.version(log_id, version_id))


@lru_cache(OPEN_PIECES)
def _photographer(out: str, log_id: str, version_id: str, piece: str) -> Photographer:
    return Photographer(Painter(_scene(out, log_id, version_id).piece(piece), torch.device("cpu")))


class Viewpoints:
    """A sample's rig depends only on the seed, the epoch and the frame, whichever worker or rank draws it."""

    def __init__(
        self,
        gaussians: Literal["pixels", "fitted"] | FeedForward = "pixels",
        rigs: RigRange | Sequence[RigChange] | None = None,
        seed: int = 0,
    ) -> None:
        if not callable(gaussians) and gaussians not in ("pixels", "fitted"):
            raise BadInput(f"gaussians must be 'pixels', 'fitted' or a feed-forward network, not {gaussians!r}")
        self.gaussians, self.rigs, self.seed = gaussians, rigs or RigRange(), seed
        numba.config.THREADING_LAYER = "forksafe"  # with OpenMP, workers die if their parent has rendered

    def draw(self, sample: Sample, labelled: LabelledLog, out: str, epoch: int) -> Sample:
        """A camera that is not valid stays black, and all unseen."""
        rng = np.random.default_rng(int(digest(self.seed, epoch, sample["log_id"], sample["timestamp_ns"]), 16))
        rigs = self.rigs
        change = rigs.draw(rng) if isinstance(rigs, RigRange) else rigs[int(rng.integers(len(rigs)))]
        poses, valid, images = change.apply(sample["ego_from_camera"].numpy()), sample["camera_valid"], sample["images"]
        blank = torch.zeros(images[:, 0].shape)
        views = Views(torch.zeros_like(images), blank == 0, blank)
        if valid.any():
            for whole, part in zip(views, self._views(sample, poses[valid.numpy()], labelled, out), strict=True):
                whole[valid] = part
        return {
            "novel_images": views.images,
            "novel_ego_from_camera": torch.from_numpy(poses).float(),
            "novel_unseen": views.unseen,
            "novel_depth": views.depth_m,
            "rig_change": torch.tensor(astuple(change)),
        }

    def _views(self, sample: Sample, poses: ndarray, labelled: LabelledLog, out: str) -> Views:
        own = [sample[name][sample["camera_valid"]] for name in ("images", "intrinsics", "ego_from_camera")]
        if depth_m := getattr(self.gaussians, "depth_m", None):
            return Surround(own[0], own[1], own[2], depth_m=depth_m(*own).detach()).draw(poses)
        if callable(self.gaussians):
            with torch.no_grad():
                return draw(self.gaussians(*own), own[1], poses, (own[0].shape[3], own[0].shape[2]))
        if self.gaussians == "pixels":
            points = sample["points"] if len(sample["points"]) else _scene_points(sample, labelled, out)
            return Surround(own[0], own[1], own[2], points, boxes=sample["boxes"]).draw(poses)
        photographer, views = _in_scene(sample, poses, labelled, out, fitted=True)
        return Views.of(map(photographer.shoot, views))


def _in_scene(
    sample: Sample, poses: ndarray, labelled: LabelledLog, out: str, fitted: bool
) -> tuple[Photographer, list[View]]:
    """The valid cameras at these poses in the ego frame, each at the time of its own image."""
    if not (version := labelled.version):
        raise BadInput(f"{sample['log_id']}: was never published, so it has no scene to draw new viewpoints from")
    names = out, version.log_id, version.version_id
    if fitted and not _scene(*names).document.fitted:
        raise BadInput(
            f"{version.log_id}: has no fitted scene; run `splatlabel reconstruct` first, or use gaussians='pixels'"
        )
    frame, (height, width) = labelled.log.frames[sample["frame"]], sample["images"].shape[2:]
    photographer = _photographer(*names, _scene(*names).piece_name(frame.timestamp_ns))
    times_ns, route, views = {i.sensor: i.timestamp_ns for i in frame.images}, photographer.painter.route, []
    for number, pose in zip(np.flatnonzero(sample["camera_valid"]), poses, strict=True):
        name, intrinsics = sample["cameras"][number], sample["intrinsics"][number].double().numpy()
        scene_from_camera = route.scene_from_world(times_ns[name]) @ frame.world_from_ego @ pose
        views.append(View(name, times_ns[name], scene_from_camera, intrinsics, width, height))
    return photographer, views


def _scene_points(sample: Sample, labelled: LabelledLog, out: str) -> Tensor:
    """In place of a sweep: the surfaces of the published scene that the sample's cameras look at."""
    poses, points = sample["ego_from_camera"][sample["camera_valid"]].double().numpy(), []
    photographer, views = _in_scene(sample, poses, labelled, out, fitted=False)
    for view, pose in zip(views, poses, strict=True):
        small = view.resized(*size_across(_SCENE_DEPTH_WIDTH, (view.width, view.height)))
        drawn = photographer.painter.paint(small)[1]
        rows, columns = np.nonzero(drawn.alpha.numpy() > 0.5)
        rays = np.c_[columns + 0.5, rows + 0.5, np.ones(len(rows))] @ np.linalg.inv(small.intrinsics).T
        points.append(transform(pose, rays * drawn.depth_m.numpy()[rows, columns, None]))
    return torch.from_numpy(np.concatenate(points)).float()
