"""What a runner is given for one log, and what it reports back."""

from dataclasses import dataclass, field
from functools import cached_property
from traceback import format_exception
from typing import Any, Literal

from ..models.calibration import Calibration
from ..models.drive import DriveLog
from ..models.scene import Boxes, Detections
from ..storage.digest import digest
from ..storage.errors import BadInput
from ..storage.hub import PinnedModel
from ..storage.records import Counts, ModelIds, Origin
from .settings import Settings

LastStage = Literal["ingest", "observe", "publish"]


@dataclass(frozen=True)
class Recipe:
    """What all logs of a run share. Models and calibration are resolved once, before the first log."""

    run_id: str
    out: str
    cache: str
    settings: Settings
    detector: PinnedModel | None  # None if the user supplies the detections
    detector_key: str  # its files and the code around it, whatever it is called
    models: ModelIds
    calibration: Calibration  # with the threshold in force
    until: LastStage


@dataclass(frozen=True, eq=False)
class Job:
    recipe: Recipe
    log: DriveLog  # under its published id
    origin: Origin
    file_stamps: str  # a digest
    detections: dict[str, Detections] | None
    proposals: Boxes | None

    @cached_property
    def user_inputs(self) -> dict[str, str]:
        given = {"detections": self.detections, "proposals": self.proposals}
        return {name: digest(value) for name, value in given.items() if value is not None}

    def scene_key(self, files: Any) -> str:
        """All that decides the model's scene, given a description of the sensor files."""
        models, rate = self.recipe.models.model_dump(), self.recipe.settings.detector.max_rate_hz
        return digest(self.log.log_id, self.log.frames, files, self.user_inputs, models, rate)

    def key(self, files: Any) -> str:
        """All that decides the published version."""
        settings = self.recipe.settings.filter
        return digest(self.scene_key(files), self.recipe.calibration, settings.floor, settings.covered_range_m)


@dataclass(frozen=True)
class Progress:
    log_id: str
    stage: str
    done: int = 0
    total: int | None = None


@dataclass(frozen=True)
class Outcome:
    """`planned` is a dry run's answer, and `prepared` that of a run which stops before publishing."""

    log_id: str
    status: Literal["published", "unchanged", "skipped", "failed", "planned", "prepared"]
    detail: str = ""
    version_id: str | None = None
    counts: Counts | None = None
    lost: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    trace: str = ""  # of a failure that is not the input's fault


def failure(log_id: str, error: Exception) -> Outcome:
    if isinstance(error, BadInput | OSError):
        return Outcome(log_id, "failed", str(error))
    return Outcome(log_id, "failed", f"{type(error).__name__}: {error}", trace="".join(format_exception(error)))


Event = Progress | Outcome
