"""Takes one log after another through the stages. It loads each model once, when first needed."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
from numpy import ndarray

from ..models.compose import compose
from ..models.drive import DriveLog
from ..models.propose import propose
from ..models.scene import Boxes, Detections
from ..storage.detection_cache import DetectionCache
from ..storage.hub import model_folder
from ..storage.output import Output
from ..storage.records import Inventory
from ..storage.store import FolderStore, open_store
from ..storage.tables import frames_at
from .job import Event, Job, Outcome, Progress, Recipe, failure
from .stages.filter import filter_scene
from .stages.ingest import captures, check_captures, stored_sensors, take_inventory, without_lost
from .stages.observe import images_to_observe, observe
from .stages.publish import commit, coverage_of, publish

if TYPE_CHECKING:
    import torch

    from ..models.denoiser import Denoiser
    from ..models.detector import Detector

Item = TypeVar("Item")
REPORT_EVERY_S = 0.2


def counted(progress: Progress, items: Iterable[Item]) -> Generator[Progress, None, list[Item]]:
    """Collect the items, and say now and then how many there are so far."""
    yield progress
    collected, reported = [], time.monotonic()
    for item in items:
        collected.append(item)
        if time.monotonic() - reported > REPORT_EVERY_S:
            reported = time.monotonic()
            yield replace(progress, done=len(collected))
    return collected


def finished(stage: Generator[Progress, None, Item]) -> Item:
    """A stage's result, without its progress."""
    while True:
        try:
            next(stage)
        except StopIteration as end:
            return cast(Item, end.value)


class Worker:
    def __init__(self, recipe: Recipe, use_gpu: bool = True) -> None:
        self.recipe, self.use_gpu = recipe, use_gpu

    @cached_property
    def device(self) -> "torch.device":
        import torch

        return torch.device("cuda" if self.use_gpu and torch.cuda.is_available() else "cpu")

    @cached_property
    def detector(self) -> "Detector":
        from ..models.detector import Detector

        assert self.recipe.detector
        return Detector(str(model_folder(self.recipe.detector.name, self.recipe.detector.revision)), self.device)

    @cached_property
    def denoiser(self) -> "Denoiser":
        from ..models.denoiser import Denoiser

        settings = self.recipe.settings.denoiser
        assert settings.mode != "off"
        return Denoiser(settings.mode, self.device, Path(settings.weights).expanduser() if settings.weights else None)

    def label(self, job: Job) -> Iterator[Event]:
        """Progress, and last the outcome. Whatever goes wrong with this log, the worker can take the next."""
        seconds: dict[str, float] = {}
        stage, since = "ingest", time.monotonic()
        try:
            with TemporaryDirectory(prefix="splatlabel-") as scratch:
                for event in self._stages(job, scratch):
                    now = time.monotonic()
                    seconds[stage], since = seconds.get(stage, 0.0) + now - since, now
                    if isinstance(event, Outcome):
                        outcome = event
                    else:
                        stage = event.stage
                        yield event
        except Exception as error:
            outcome = failure(job.log.log_id, error)
        yield replace(outcome, seconds=seconds)

    def evidence(self, job: Job) -> tuple[DriveLog, Mapping[str, Detections], Boxes | None]:
        """What `propose` takes, for those who do not go on to publish."""
        log, files = finished(self._ingest(job, None))
        return log, finished(self._observe(job, log, files)), _on_frames(job, log)

    def _ingest(self, job: Job, spool: FolderStore | None) -> Generator[Progress, None, tuple[DriveLog, Inventory]]:
        progress = Progress(job.log.log_id, "ingest", 0, len(captures(job.log)))
        files = take_inventory((yield from counted(progress, check_captures(job.log, spool))))
        return without_lost(job.log, files, self.recipe.settings.ingest.max_lost_share, spool), files

    def _stages(self, job: Job, scratch: str) -> Iterator[Event]:
        name, recipe = job.log.log_id, self.recipe
        spool = None if isinstance(stored_sensors(job.log).store, FolderStore) else FolderStore(scratch)
        log, files = yield from self._ingest(job, spool)
        output = Output(recipe.out)
        manifest = output.manifest(name) if recipe.until == "publish" else None
        if manifest and manifest.current and manifest.content_key == job.key(files.sha256):
            commit(job, files, manifest.current)  # the files were only copied or touched
            counts = output.version(name, manifest.current).counts
            yield Outcome(name, "unchanged", "", manifest.current, counts, files.lost)
            return
        detections = {} if recipe.until == "ingest" else (yield from self._observe(job, log, files))
        if recipe.until != "publish":
            yield Outcome(name, "prepared", lost=files.lost)
            return
        yield Progress(name, "propose")
        draft = propose(log, detections, _on_frames(job, log))
        if recipe.settings.denoiser.mode != "off":
            yield Progress(name, "denoise")
            draft = self.denoiser(draft)
        yield Progress(name, "compose")
        scene = compose(draft)
        yield Progress(name, "filter")
        scene = filter_scene(scene, recipe.calibration, recipe.settings.filter.floor)
        yield Progress(name, "publish")
        version = publish(job, log, files, scene, coverage_of(job, log, detections))
        yield Outcome(name, "published", "", version.version_id, version.counts, files.lost)

    def _observe(
        self, job: Job, log: DriveLog, files: Inventory
    ) -> Generator[Progress, None, Mapping[str, Detections]]:
        if job.detections is not None:
            return {path: found for path, found in job.detections.items() if path not in files.lost}
        settings = self.recipe.settings.detector
        images = images_to_observe(log, settings.max_rate_hz)
        cache = DetectionCache(open_store(self.recipe.cache), self.recipe.detector_key)
        batch_size = settings.batch_size or (8 if self.device.type == "cuda" else 1)
        results = observe(log, images, files.sha256, cache, self._detect, batch_size)
        found = dict((yield from counted(Progress(log.log_id, "observe", 0, len(images)), results)))
        return {image.path: found[image.path] for image in images}

    def _detect(self, images: Sequence[ndarray]) -> list[Detections]:
        return self.detector(images)


def _on_frames(job: Job, log: DriveLog) -> Boxes | None:
    """The user's boxes with the frame numbers of `log`, which lacks the job's frames that had nothing readable."""
    if job.proposals is None:
        return None
    frame = frames_at(log, np.array([frame.timestamp_ns for frame in job.log.frames]))[job.proposals.frame]
    return replace(job.proposals, frame=frame)[frame >= 0]
