"""What all logs of a run share, and which of the work on a log that has labels already it calls for."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ...models.calibration import Calibration
from ...models.further import FurtherClass
from ...models.scene import DETECTOR_VERSION, OPEN_DETECTOR_VERSION
from ...models.taxonomy import TAXONOMY_VERSION
from ...models.weights import weights_id
from ...storage.digest import digest
from ...storage.errors import BadInput, reading
from ...storage.hub import PinnedModel, pin_model
from ...storage.records import CalibrationFile, Making, ModelIds
from ...storage.store import read_file
from ..settings import Settings

PACKAGE = Path(__file__).parents[2]
LABELING_CODE = ("models", "storage/sources", *(f"pipelines/stages/{s}.py" for s in ("ingest", "observe", "filter")))
NOT_LABELING = {  # folders and files of models/
    *("checks", "feedforward", "reconstruct", "reference", "render", "review", "sim", "views"),
    *("devices.py", "naming.py", "rig.py", "saving.py"),
}
MODEL_SETTINGS: dict[str, Any] = {
    "source": {"keyframe_rate_hz", "vehicle", "join_splits", "plugin"},
    "sampling": True,
    "detector": {"model", "open_model", "open_even_score", "max_rate_hz"},
    "classes": {"further"},
    "denoiser": True,
}
FILTER_SETTINGS: dict[str, Any] = {"filter": True, "checks": {"hold"}, "classes": {"taxonomy", "rename", "drop"}}

LastStage = Literal["ingest", "observe", "publish"]
# Which changes make a run redo a log. `nightly`: its files. `label`: also the settings. `backfill`: also the models.
Mode = Literal["nightly", "label", "backfill"]
Need = Literal["nothing", "filter", "all"]


@dataclass(frozen=True)
class Detecting:
    """One 2D detector."""

    model: PinnedModel
    key: str  # its files, its prompts and the code around it, whatever it is called
    is_open: bool  # whether it is the one for the further classes

    def __str__(self) -> str:
        model = self.model
        name = f"{model.name}@{model.revision}" if model.revision else Path(model.name).name
        return f"{name} {self.key}"


@dataclass(frozen=True)
class Models:
    """Resolved once, before the first log."""

    ids: ModelIds
    detectors: list[Detecting]  # none if the user supplies the detections
    further: list[FurtherClass]


@dataclass(frozen=True)
class Recipe:
    run_id: str
    out: str
    cache: str
    settings: Settings
    models: Models
    calibration: Calibration  # with the threshold in force
    making: Making
    mode: Mode
    until: LastStage

    def need(self, made: Making, is_rolled_back: bool, is_retracted: bool) -> Need:
        """For a log whose files have not changed since it was labelled in this way."""
        is_outdated = made.models != self.making.models
        if self.mode == "nightly":
            return "nothing"
        if made.model_settings != self.making.model_settings or (is_outdated and self.mode == "backfill"):
            return "all"
        # A calibration fits one denoiser, and a new threshold must not bring back what a retracted model made.
        is_misfit = self.settings.filter.calibration and made.models.denoiser != self.making.models.denoiser
        if is_misfit or (is_outdated and is_retracted):
            return "nothing"
        is_due = made.filter_settings != self.making.filter_settings or (is_rolled_back and self.mode == "backfill")
        return "filter" if is_due else "nothing"


def making_of(settings: Settings, models: ModelIds, calibration: Calibration) -> Making:
    def written(names: dict[str, Any]) -> Any:
        """Without defaults, which an upgrade may change or add to."""
        sections = settings.model_dump(include=names, exclude_defaults=True)
        return {name: values for name, values in sections.items() if values}

    return Making(
        models=models,
        model_settings=digest(written(MODEL_SETTINGS), models.detector == "supplied")[:16],
        filter_settings=digest(written(FILTER_SETTINGS), settings.filter.calibration and calibration)[:16],
    )


def code_digest() -> str:
    """Of the code that decides labels, for a checkout may change under one release number."""
    roots = [PACKAGE / name for name in LABELING_CODE]
    paths = sorted(path for root in roots for path in (root.rglob("*.py") if root.is_dir() else [root]))
    return digest([path.read_bytes() for path in paths if path.relative_to(PACKAGE).parts[1] not in NOT_LABELING])[:16]


def _pinned(name: str, download: bool, version: str, prompts: dict[str, tuple[str, ...]] | None = None) -> Detecting:
    model = PinnedModel(name, None, "not downloaded")
    with suppress(FileNotFoundError):
        model = pin_model(name, download)
    key = digest(model.files_digest, version, prompts) if prompts else digest(model.files_digest, version)
    return Detecting(model, key[:16], bool(prompts))


def resolve_models(settings: Settings, has_detections: bool, download: bool = True) -> Models:
    weights = settings.denoiser.weights
    with reading(weights or "the shipped weights"):
        denoiser_id = weights_id(settings.denoiser.mode, Path(weights).expanduser() if weights else None)
    detectors, classes = [], settings.classes
    if not has_detections:
        detectors.append(_pinned(settings.detector.model, download, DETECTOR_VERSION))
    if not has_detections and classes.further:
        detectors.append(_pinned(settings.detector.open_model, download, OPEN_DETECTOR_VERSION, classes.prompts))
    further = classes.further_classes(0.5 if has_detections else settings.detector.open_even_score)
    ids = ModelIds(
        detector=" + ".join(map(str, detectors)) or "supplied",
        denoiser=denoiser_id,
        code=code_digest(),
        taxonomy=f"{TAXONOMY_VERSION}+{digest(further)[:8]}" if further else TAXONOMY_VERSION,
    )
    return Models(ids, detectors, further)


def resolve_calibration(settings: Settings, denoiser_id: str) -> Calibration:
    calibration, address = Calibration(), settings.filter.calibration
    if address:
        with reading(address):
            file = CalibrationFile.decode(address, read_file(address))
        if file.denoiser != denoiser_id:
            raise BadInput(f"{address}: was fitted to the denoiser {file.denoiser}, not {denoiser_id}; fit it again")
        calibration = file.calibration
    threshold = settings.filter.threshold
    return calibration if threshold is None else replace(calibration, threshold=threshold)
