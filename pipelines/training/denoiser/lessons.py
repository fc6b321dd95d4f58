"""Fills a folder with training examples, from the simulator or from a source's own annotations."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ....models.denoiser import Denoiser
from ....models.devices import best_device
from ....models.sim.teaching import Lesson, lesson
from ....storage.digest import digest
from ....storage.errors import BadInput
from ....storage.output import Output
from ...labeling.job import Job
from ...labeling.worker import Worker
from ...plan import Plan
from ...review import reviewed_truth
from ...runners.task import Outcome
from ..cores import on_all_cores
from .examples import examples_of

if TYPE_CHECKING:
    from ....models.denoiser.image_features import ImageEncoder


@cache
def image_encoder(name: str | None) -> "ImageEncoder | None":
    if name is None:
        return None
    from ....models.denoiser.image_features import ImageEncoder  # transformers takes seconds to import

    return ImageEncoder(name, best_device())


@cache
def _drafter(weights: Path | None) -> Denoiser | None:
    return Denoiser("joint", torch.device("cpu"), weights) if weights else None


def _simulate(folder: Path, drafter: Path | None, encoder: str | None, seed: int) -> Path:
    path = folder / f"sim-{seed}.safetensors"
    if not path.exists():
        examples = examples_of(lesson(seed), _drafter(drafter), 1 + seed % 2, image_encoder(encoder))
        if examples:
            examples.save(path)
    return path


def simulate_examples(folder: Path, seeds: Sequence[int], drafter: Path | None, encoder: str | None) -> Iterator[Path]:
    """A file for each seed, made on all cores. Files that are there already are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    return on_all_cores(partial(_simulate, folder, drafter, encoder), seeds)


def source_examples(
    folder: Path, plan: Plan, drafter: Path | None, encoder: str | None, reviewed: Output | None
) -> Iterator[Path | Outcome]:
    """A file for each annotated log, or why there is none. The truth is the source's, or that of `reviewed`."""
    folder.mkdir(parents=True, exist_ok=True)
    worker, making = Worker(plan.recipe), plan.recipe.making.model_dump(exclude={"filter_settings"})
    for number, job in enumerate(plan.steps()):
        if not isinstance(job, Job):
            yield job
            continue
        manifest = reviewed.manifest(job.log_id) if reviewed else None
        key = digest(job.log_id, job.stamp_key, job.supplied_key, making, encoder, manifest and manifest.current)
        path = folder / f"{key[:24]}.safetensors"
        if not path.exists():
            log, detections, user_boxes = worker.evidence(job)
            try:
                truth = reviewed_truth(reviewed, log) if reviewed else plan.source.truth(log)
            except BadInput as error:
                if not reviewed:
                    raise
                yield Outcome(job.log_id, "skipped", str(error))
                continue
            taught = Lesson(log, detections, truth, user_boxes)
            examples = examples_of(taught, _drafter(drafter), 1 + number % 2, image_encoder(encoder))
            if examples is None:
                yield Outcome(job.log_id, "skipped", "has no annotated object of the model's classes")
                continue
            examples.save(path)
        yield path
