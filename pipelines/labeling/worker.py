"""Takes a log through the stages of labeling, and leaves out those whose result is known."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from socket import gethostname
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy import ndarray

from ...models.checks.drift import lidar_share_of
from ...models.compose import compose
from ...models.drive import DriveLog
from ...models.further.tracking import marked, with_further
from ...models.propose import propose
from ...models.scene import Boxes, Detections
from ...models.taxonomy import CLASSES
from ...storage.detection_cache import DetectionCache, Use
from ...storage.errors import BadInput
from ...storage.hub import model_folder
from ...storage.ledger import standing_of
from ...storage.output import Output
from ...storage.records import Inventory, Making, Manifest, ModelIds, Version
from ...storage.scenes.cache import RawScene, load_scene, save_scene, scene_file
from ...storage.store import Store, open_store
from ...storage.tables import frames_at
from ..runners.host import Host
from ..runners.memory import return_freed_memory
from ..runners.task import READING, Event, Outcome, Progress
from ..settings import Settings
from ..stages.check import check_agreement
from ..stages.filter import check_scene, filter_scene
from ..stages.ingest import captures, check_captures, content_key, spool_for, take_inventory, without_lost
from ..stages.observe import Detect, images_to_observe, observe
from ..stages.publish import publish
from .job import Inputs, Job, kept_outcome
from .recipe import Detecting, Recipe, making_of, resolve_models

if TYPE_CHECKING:
    from ...models.denoiser import Denoiser

type Stage[Item] = Generator[Progress, None, Item]
REPORT_EVERY_S = 0.2


def counted[Item](progress: Progress, items: Iterable[Item]) -> Stage[list[Item]]:
    """Collect the items, and say now and then how many there are so far."""
    yield progress
    collected, reported = [], time.monotonic()
    for item in items:
        collected.append(item)
        if time.monotonic() - reported > REPORT_EVERY_S:
            reported = time.monotonic()
            yield replace(progress, done=len(collected))
    return collected


def finished[Item](stage: Stage[Item]) -> Item:
    """A stage's result, without its progress."""
    while True:
        try:
            next(stage)
        except StopIteration as end:
            return cast(Item, end.value)


class Worker:
    def __init__(self, recipe: Recipe, host: Host | None = None) -> None:
        self.recipe, self.host, self.output = recipe, host or Host(), Output(recipe.out)
        self.batch_sizes: list[int] = []  # of the images that the usual detector was run on

    def evidence(self, job: Job) -> tuple[DriveLog, Mapping[str, Detections], Boxes | None]:
        """What `propose` takes, for those who do not go on to publish."""
        inputs = job.inputs(self.host.scratch)
        if isinstance(inputs, Outcome):
            raise BadInput(f"{job.log_id}: {inputs.detail}")
        files = finished(self._ingest(inputs, None))
        log = self._readable(inputs, files, None)
        return log, _of_known_classes(finished(self._observe(inputs, log, files))), _on_frames(inputs, log)

    def label(self, job: Job, scratch: Path) -> Iterator[Event]:
        yield Progress(job.log_id, READING)
        inputs = job.inputs(scratch)
        yield inputs if isinstance(inputs, Outcome) else (yield from self._label(job, inputs, scratch))

    def _label(self, job: Job, inputs: Inputs, scratch: Path) -> Stage[Outcome]:
        recipe, name = self.recipe, job.log_id
        manifest = self.output.claim(name, inputs.origin) if recipe.until == "publish" else None
        last, spool = self._last_version(manifest), spool_for(inputs.log, scratch)
        is_untouched = manifest and manifest.stamp_key == job.stamp_key
        is_known = is_untouched and manifest and last and inputs.made(last.files.sha256, manifest, last)
        files = last.files if last and is_known else (yield from self._ingest(inputs, spool))
        choices = [recipe.models.ids]  # of the models whose stored scene will do
        if manifest and last and (is_known or inputs.made(files.sha256, manifest, last)):
            made = manifest.making or making_of(Settings.model_validate(last.settings), last.models, last.calibration)
            need = recipe.need(made, manifest.rolled_back, manifest.latest in manifest.retracted)
            if need == "nothing":  # the files were only copied or touched
                return replace(self._restamp(job, inputs, last, made), lost=files.lost)
            choices = [made.models, *choices] if need == "filter" else choices
        models, raw = self._stored_scene(inputs, files, choices)
        if raw is None and is_known and spool:
            files, is_known = (yield from self._ingest(inputs, spool)), False
        log, written = self._readable(inputs, files, None if is_known else spool), 0
        if manifest and manifest.current and last:
            self._check_lidar_kept(log, last)
        scene_key = inputs.scene_key(files.sha256, models, recipe.settings.detector.max_rate_hz)
        if raw is None or recipe.until != "publish":
            detections = {} if recipe.until == "ingest" else (yield from self._observe(inputs, log, files))
            if recipe.until != "publish":
                return Outcome(name, "prepared", lost=files.lost)
            raw = yield from self._infer(inputs, log, detections)
            return_freed_memory()
            written = save_scene(self.output.store, scene_file(name, scene_key), raw)
        yield Progress(name, "filter")
        raw = replace(raw, scene=filter_scene(raw.scene, recipe.calibration, recipe.settings.filter.floor))
        yield Progress(name, "publish")
        outcome = publish(job, inputs, log, files, raw, models)
        amounts = {"frames": len(log.frames), "images": sum(self.batch_sizes)}
        amounts["written_bytes"] = written + outcome.amounts["written_bytes"]
        return replace(outcome, amounts=amounts, lidar_share=log.lidar_share)

    def _check_lidar_kept(self, log: DriveLog, last: Version) -> None:
        """Sweeps that were archived or deleted must not cost a log its better labels."""
        settings, before = self.recipe.settings, lidar_share_of(last.profile)
        if settings.sampling.with_lidar and before - log.lidar_share > settings.ingest.max_lost_share:
            raise BadInput(
                f"it was labelled with LiDAR in {before:.0%} of its keyframes, and now has it in "
                f"{log.lidar_share:.0%}; bring the sweeps back, or replace those labels with --sensors camera"
            )

    def _last_version(self, manifest: Manifest | None) -> Version | None:
        """If someone deleted it, the log is labelled anew."""
        with suppress(BadInput):
            return self.output.version(manifest.log_id, manifest.latest) if manifest and manifest.latest else None
        return None

    def _restamp(self, job: Job, inputs: Inputs, last: Version, made: Making) -> Outcome:
        def change(manifest: Manifest | None) -> Manifest:
            assert manifest
            changes = {"stamp_key": job.stamp_key, "supplied_key": job.supplied_key, "origin": inputs.origin}
            is_overtaken = manifest.latest != last.version_id
            return manifest if is_overtaken else manifest.model_copy(update=changes | {"making": made})

        manifest = self.output.update(job.log_id, change)
        return kept_outcome(job.log_id, standing_of(self.output, manifest), self.recipe)

    def _stored_scene(
        self, inputs: Inputs, files: Inventory, choices: Sequence[ModelIds]
    ) -> tuple[ModelIds, RawScene | None]:
        for models in choices:
            scene_key = inputs.scene_key(files.sha256, models, self.recipe.settings.detector.max_rate_hz)
            if raw := load_scene(self.output.store, scene_file(inputs.log.log_id, scene_key)):
                return models, raw
        return self.recipe.models.ids, None

    def _ingest(self, inputs: Inputs, spool: Store | None) -> Stage[Inventory]:
        progress = Progress(inputs.log.log_id, READING, 0, len(captures(inputs.log)))
        return take_inventory((yield from counted(progress, check_captures(inputs.log, spool))))

    def _readable(self, inputs: Inputs, files: Inventory, spool: Store | None) -> DriveLog:
        return without_lost(inputs.log, files, self.recipe.settings.ingest.max_lost_share, spool)

    def _observe(self, inputs: Inputs, log: DriveLog, files: Inventory) -> Stage[Mapping[str, Detections]]:
        if inputs.detections is not None:
            return {path: found for path, found in inputs.detections.items() if path not in files.lost}
        settings = self.recipe.settings.detector
        images = images_to_observe(log, settings.max_rate_hz)
        contents = sorted({content_key(image, files.sha256[image.path]) for image in images})
        Use(cache=self.recipe.cache, contents=contents).save(self.output.store, log.log_id)
        batch_size = settings.batch_size or (8 if self.host.device.type == "cuda" else 1)
        found: dict[str, list[Detections]] = {image.path: [] for image in images}
        for each in self.recipe.models.detectors:
            cache = DetectionCache(open_store(self.recipe.cache), each.key, self.recipe.settings.classes.detected)
            results = observe(log, images, files.sha256, cache, partial(self._detect, each), batch_size)
            for path, part in (yield from counted(Progress(log.log_id, "observe", 0, len(images)), results)):
                found[path].append(part)
        return {path: Detections.concatenate(parts) for path, parts in found.items()}

    def _detect(self, detecting: Detecting, images: Sequence[ndarray]) -> list[Detections]:
        def load() -> Detect:
            from ...models.detector import Detector
            from ...models.further.detector import OpenDetector

            folder = str(model_folder(detecting.model.name, detecting.model.revision))
            if detecting.is_open:
                return OpenDetector(folder, list(self.recipe.settings.classes.prompts.values()), self.host.device)
            return Detector(folder, self.host.device)

        if not detecting.is_open:
            self.batch_sizes.append(len(images))
        return self.host.kept(detecting, load)(images)

    def _denoiser(self) -> "Denoiser":
        from ...models.denoiser import Denoiser

        settings = self.recipe.settings.denoiser
        assert settings.mode != "off"
        return Denoiser(
            settings.mode, self.host.device, Path(settings.weights).expanduser() if settings.weights else None
        )

    def _check_install(self) -> None:
        """A version must not name other models than made it."""
        ours, wanted = resolve_models(self.recipe.settings, has_detections=True).ids, self.recipe.models.ids
        if (ours.code, ours.denoiser) != (wanted.code, wanted.denoiser):
            raise OSError(f"the worker on {gethostname()} has other code or weights than the run: install the same")

    def _infer(self, inputs: Inputs, log: DriveLog, detections: Mapping[str, Detections]) -> Stage[RawScene]:
        if self.recipe.settings.compute.ray_address:
            self.host.kept(self.recipe.models.ids.name, self._check_install)
        yield Progress(log.log_id, "propose")
        draft = propose(log, _of_known_classes(detections), _on_frames(inputs, log))
        yield Progress(log.log_id, "check")
        agreement = check_agreement(draft)
        if self.recipe.settings.denoiser.mode != "off":
            yield Progress(log.log_id, "denoise")
            draft = self.host.kept(self.recipe.models.ids.denoiser, self._denoiser)(draft)
        yield Progress(log.log_id, "compose")
        draft, sighted = with_further(draft, detections, self.recipe.models.further)
        scene = marked(compose(draft), sighted)
        check_scene(scene)
        cameras = {image.sensor for frame in log.frames for image in frame.images if image.path in detections}
        return RawScene(scene, agreement, sorted(cameras))


def _of_known_classes(detections: Mapping[str, Detections]) -> dict[str, Detections]:
    return {path: found[found.category < len(CLASSES)] for path, found in detections.items()}


def _on_frames(inputs: Inputs, log: DriveLog) -> Boxes | None:
    """The user's boxes with the frame numbers of `log`, which lacks the frames that had nothing readable."""
    if inputs.proposals is None:
        return None
    frame = frames_at(log, np.array([frame.timestamp_ns for frame in inputs.log.frames]))[inputs.proposals.frame]
    return replace(inputs.proposals, frame=frame)[frame >= 0]
