"""Turns labelled logs into the denoiser's training examples, one file for each log."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy import ndarray
from safetensors.numpy import load_file, save_file

from ....models import taxonomy as tax
from ....models.denoiser import Denoiser
from ....models.denoiser.augmentation import shaken
from ....models.denoiser.autoencoders import voxelise
from ....models.denoiser.evidence import Evidence, gather_evidence
from ....models.denoiser.objective import BatchTargets, Targets, targets_for
from ....models.denoiser.sampling import starting_slots
from ....models.geometry import turn
from ....models.propose import Draft
from ....models.propose.proposal import propose_from
from ....models.propose.slots import Slots
from ....models.saving import replacing
from ....models.sim.teaching import Lesson

if TYPE_CHECKING:
    from ....models.denoiser.image_features import ImageEncoder


@dataclass(frozen=True)
class Examples:
    evidence: Evidence
    targets: Targets  # `body` indexes the shapes
    shapes: ndarray  # see autoencoders.voxelise

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        first_track = np.cumsum([0] + [len(part.evidence.rasters) for part in parts])
        first_shape = np.cumsum([0] + [len(part.shapes) for part in parts])
        evidence = [
            replace(part.evidence, track=part.evidence.track + first)
            for part, first in zip(parts, first_track, strict=False)
        ]
        targets = [
            replace(p.targets, body=p.targets.body + first * (p.targets.body >= 0))
            for p, first in zip(parts, first_shape, strict=False)
        ]
        joined = Evidence(
            *(np.concatenate([getattr(part, field.name) for part in evidence]) for field in fields(Evidence))
        )
        return cls(joined, Targets.concatenate(targets), np.concatenate([part.shapes for part in parts]))

    def save(self, path: Path) -> None:
        arrays = vars(self.evidence) | self.targets.columns() | {"shapes": self.shapes}
        with replacing(path) as partial:
            save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays = load_file(path)
        evidence, targets = ([arrays[field.name] for field in fields(kind)] for kind in (Evidence, Targets))
        return cls(Evidence(*evidence), Targets(*targets), arrays["shapes"])

    def targets_of(self, windows: ndarray) -> tuple[BatchTargets, ndarray]:
        """The targets of a batch, and the shape of each window's object, or -1."""
        chosen = self.targets[windows.ravel()]
        body = np.where(windows >= 0, chosen.body.reshape(windows.shape), -1)
        columns = body.ravel() >= 0, chosen.box, chosen.category, chosen.attribute, chosen.velocity_mps
        tensors = (torch.from_numpy(column).unflatten(0, windows.shape) for column in columns)
        return BatchTargets(*tensors), body.max(1)


def _shape(lesson: Lesson, draft: Draft, track: Slots) -> ndarray:
    if lesson.surface:
        return voxelise(2 * lesson.surface(int(track.track[0])) / track.size_m[0])
    strips = [
        draft.scans[frame].strip(centre[0], track.size_m[0, 0])[:, :3]
        for frame, centre in zip(track.frame, track.centre_m, strict=True)
    ]
    points = np.concatenate(
        [turn(strip - track.centre_m[i], -track.yaw_rad[i]) * 2 / track.size_m[i] for i, strip in enumerate(strips)]
    )
    points = points[(np.abs(points) < 1).all(1)]
    return voxelise(np.concatenate([points, points * [1, -1, 1]]))


def examples_of(
    lesson: Lesson, drafter: Denoiser | None, later_step: int, image_encoder: "ImageEncoder | None" = None
) -> Examples | None:
    """The log's proposals, the slots that `drafter` makes of them in some steps, and those slots shaken."""
    draft = propose_from(lesson.log, lesson.scans(), lesson.user_boxes)
    truth, stages = Slots.from_boxes(lesson.truth, draft.scans, tax.CLASSES), [starting_slots(draft)]
    if drafter:
        stages += [slots for slots, _ in islice(drafter.trajectory(draft, stages[0]), later_step)][-1:]
    stages.append(shaken(stages[-1], draft.times_s, np.random.default_rng(len(truth))))
    # Between keyframes, a source has no labels.
    labelled = np.array([frame.is_key or lesson.surface is not None for frame in lesson.log.frames])
    images = dict[str, torch.Tensor]()
    parts = []
    for stage in stages:
        slots = Slots.join(list(stage[labelled[stage.frame]].tracks()), stage)
        if len(slots) and len(truth):
            evidence, matches = gather_evidence(draft, slots)
            if image_encoder:
                evidence = replace(evidence, image=image_encoder(draft, slots, matches, images))
            parts.append(Examples(evidence, targets_for(slots, truth, draft.scans), np.zeros(0)))
    if not parts:
        return None
    joined = Examples.concatenate(parts)
    bodies, body = np.unique(np.append(joined.targets.body, [-1, truth.track[0]]), return_inverse=True)
    shapes = np.array([_shape(lesson, draft, truth[truth.track == track]) for track in bodies[1:]])
    return Examples(joined.evidence, replace(joined.targets, body=body[:-2] - 1), shapes)
