"""Decide what each log of a source needs, without opening a sensor file or loading a model."""

import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

from ..models.calibration import Calibration
from ..models.taxonomy import TAXONOMY_VERSION
from ..storage.coco import CocoFile
from ..storage.digest import digest
from ..storage.errors import BadInput, reading
from ..storage.hub import PinnedModel, pin_model
from ..storage.output import Output
from ..storage.proposals import ProposalFile
from ..storage.records import CalibrationFile, ModelIds, Origin
from ..storage.sources import open_source
from ..storage.store import open_store, read_file
from .job import Job, LastStage, Outcome, Recipe, failure
from .settings import Settings
from .stages.ingest import READERS, captures, check_geometry
from .stages.observe import images_to_observe

PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Request:
    """One call of `splatlabel label`, or one Dagster run."""

    source: str
    out: str
    settings: Settings = field(default_factory=Settings)
    log_ids: Sequence[str] = ()  # all if empty; with or without the source's name in front
    cache: str | None = None
    detections: str | None = None
    proposals: str | None = None
    dry_run: bool = False
    until: LastStage = "publish"


def published_id(settings: Settings, log_id: str) -> str:
    return f"{settings.source_name}/{log_id}" if settings.source_name else log_id


def code_digest() -> str:
    """Of the code and shipped weights that decide labels, for a checkout may change under one release number."""
    folders = (PACKAGE / folder for folder in ("models", "storage", "pipelines/stages"))
    paths = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".safetensors"))
    return digest([path.read_bytes() for path in paths if path.parent.name != "sim"])[:16]


def _denoiser_id(settings: Settings) -> str:
    from ..models.denoiser import weights_id  # imports torch, which an unusable request need not wait for

    weights = settings.denoiser.weights
    with reading(weights or "the shipped weights"):
        return weights_id(settings.denoiser.mode, Path(weights).expanduser() if weights else None)


def _calibration(settings: Settings, denoiser_id: str) -> Calibration:
    calibration, address = Calibration(), settings.filter.calibration
    if address:
        with reading(address):
            file = CalibrationFile.decode(address, read_file(address))
        if file.denoiser != denoiser_id:
            raise BadInput(f"{address}: was fitted to the denoiser {file.denoiser}, not {denoiser_id}; fit it again")
        calibration = file.calibration
    return (
        calibration if settings.filter.threshold is None else replace(calibration, threshold=settings.filter.threshold)
    )


def make_recipe(request: Request) -> Recipe:
    settings, out = request.settings, open_store(request.out)
    denoiser_id = _denoiser_id(settings)
    calibration = _calibration(settings, denoiser_id)
    detector, detector_key, detector_id = None, "", "supplied"
    if not request.detections:
        from ..models.detector import DETECTOR_VERSION

        detector = PinnedModel(settings.detector.model, None, "not downloaded")
        with suppress(FileNotFoundError):
            detector = pin_model(settings.detector.model, download=not request.dry_run)
        detector_key = digest(detector.files_digest, DETECTOR_VERSION)[:16]
        name = f"{detector.name}@{detector.revision}" if detector.revision else Path(detector.name).name
        detector_id = f"{name} {detector_key}"
    models = ModelIds(detector=detector_id, denoiser=denoiser_id, code=code_digest(), taxonomy=TAXONOMY_VERSION)
    cache = open_store(request.cache).address if request.cache else out.url("cache")
    run_id = str(uuid.uuid4())
    return Recipe(run_id, out.address, cache, settings, detector, detector_key, models, calibration, request.until)


class Plan:
    """Building one raises BadInput for what is wrong with the whole request. A log's own fault is its outcome."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.source = open_source(request.source, request.settings.sampling, request.settings.source)
        self.output = Output(request.out)
        self.log_ids = self._select(request.log_ids)
        self.coco = CocoFile(request.detections, self._image_paths) if request.detections else None
        self.proposals = ProposalFile(request.proposals) if request.proposals else None
        if not request.dry_run:
            self.output.prepare()
        self.recipe = make_recipe(request)

    def _select(self, wanted: Sequence[str]) -> list[str]:
        known = self.source.log_ids()
        if not known:
            raise BadInput(f"{self.source.store.address}: holds no logs")
        names = {log_id: log_id for log_id in known} | {published_id(self.request.settings, i): i for i in known}
        for log_id in wanted:
            if log_id not in names:
                nearest = get_close_matches(log_id, known, 1, 0)[0]
                raise BadInput(f"{self.source.store.address}: has no log {log_id}; the nearest is {nearest}")
        return list(dict.fromkeys(names[log_id] for log_id in wanted)) or known

    def _image_paths(self) -> Iterator[str]:
        for log_id in self.source.log_ids():
            with suppress(BadInput):
                yield from (image.path for frame in self.source.read(log_id).frames for image in frame.images)

    def steps(self) -> Iterator[Job | Outcome]:
        """For each log in turn: a job, or at once its outcome."""
        for log_id in self.log_ids:
            name = published_id(self.request.settings, log_id)
            try:
                step = self._step(log_id, name)
            except Exception as error:
                step = failure(name, error)
            yield step

    def _step(self, log_id: str, name: str) -> Job | Outcome:
        store, log = self.source.store, replace(self.source.read(log_id), log_id=name)
        if not any(frame.sweeps for frame in log.frames):
            return Outcome(name, "skipped", "the rig has no LiDAR, and labeling from cameras alone is not supported")
        if not self.proposals and not any(frame.images for frame in log.frames):
            return Outcome(name, "skipped", "the rig has no camera, so it needs --proposals")
        check_geometry(log)
        identity = digest(log.frames[0].frame_id, log.frames[0].timestamp_ns)
        origin = Origin(address=store.address, format=self.source.format, log_id=log_id, identity=identity)
        manifest, _ = self.output.claim(name, origin)
        with ThreadPoolExecutor(READERS) as pool:
            stamps = list(pool.map(store.stamp, [capture.path for capture in captures(log)]))
        detections = self.coco.for_log(log) if self.coco else None
        proposals = self.proposals.for_log(log) if self.proposals else None
        job = Job(
            self.recipe,
            log,
            origin,
            digest(store.address, [s and (s.size, s.tag) for s in stamps]),
            detections,
            proposals,
        )
        is_final = self.request.until == "publish"
        if is_final and manifest and manifest.current and manifest.stamp_key == job.key(job.file_stamps):
            if not self.request.dry_run:
                self.output.mirror(name)
            version = self.output.version(name, manifest.current)
            return Outcome(name, "unchanged", "", version.version_id, version.counts, version.files.lost)
        if self.request.dry_run:
            images = 0 if self.coco else len(images_to_observe(log, self.request.settings.detector.max_rate_hz))
            megabytes = sum(stamp.size for stamp in stamps if stamp) / 1e6
            keyframes = sum(frame.is_key for frame in log.frames)
            return Outcome(
                name, "planned", f"{keyframes} keyframes, {megabytes:.0f} MB, up to {images} images to detect"
            )
        return job
