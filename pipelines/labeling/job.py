"""The task of labeling one log, and the keys by which its earlier labels are recognised."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...models.calibration import Calibration
from ...models.drive import DriveLog
from ...models.naming import Naming
from ...models.scene import Boxes, Detections
from ...storage.digest import digest
from ...storage.ledger import Standing
from ...storage.records import Manifest, ModelIds, Origin, Version
from ...storage.sources import Pending
from ...storage.user_files.coco import CocoFile
from ...storage.user_files.proposals import ProposalFile
from ..class_settings import ClassSettings
from ..runners.task import Event, Outcome, Task
from ..settings import FilterSettings
from ..stages.ingest import check_geometry, identity_of
from .recipe import Recipe

if TYPE_CHECKING:
    from ..runners.host import Host


@dataclass(frozen=True, eq=False)
class Inputs:
    """All that is labelled, but for the content of the sensor files."""

    log: DriveLog  # under its published id
    origin: Origin
    detections: dict[str, Detections] | None
    proposals: Boxes | None

    @cached_property
    def user_inputs(self) -> dict[str, str]:
        given = {"detections": self.detections, "proposals": self.proposals}
        return {name: digest(value) for name, value in given.items() if value is not None}

    def key(self, files: Any, *more: Any) -> str:
        """`files` describes the sensor files."""
        return digest(self.log.log_id, self.log.frames, files, self.user_inputs, *more)

    def scene_key(self, files: Any, models: ModelIds, detector_rate_hz: float | None) -> str:
        """All that decides the model's scene."""
        return self.key(files, models.model_dump(), detector_rate_hz)

    def made(self, sha256: Mapping[str, str], manifest: Manifest, version: Version) -> bool:
        """Whether these are the inputs of the manifest's last labelled version, whatever the models were then."""
        scene_key = self.scene_key(sha256, version.models, version.settings["detector"]["max_rate_hz"])
        settings = FilterSettings.model_construct(**version.settings["filter"])
        classes = ClassSettings.model_validate(version.settings.get("classes", {}))
        return manifest.content_key == version_key(scene_key, version.calibration, settings, classes.naming)


def version_key(scene_key: str, calibration: Calibration, settings: FilterSettings, naming: Naming) -> str:
    """All that decides the published version."""
    own_names = [naming.taxonomy] if naming != Naming() else []
    return digest(scene_key, calibration, settings.floor, settings.covered_range_m, *own_names)


@dataclass(frozen=True, eq=False)
class Unread:
    """A log of which only the listing is known."""

    pending: Pending
    origin: Origin  # without its identity
    coco: CocoFile | None
    proposals: ProposalFile | None

    def read(self, name: str, scratch: Path) -> Inputs | Outcome:
        log = replace(self.pending.read(scratch), log_id=name)
        has_lidar = any(frame.sweeps for frame in log.frames)
        if not any(frame.images for frame in log.frames) and not (has_lidar and self.proposals):
            return Outcome(name, "skipped", "the rig has no camera, so it needs a LiDAR and --proposals", lasting=True)
        check_geometry(log)
        origin = self.origin.model_copy(update={"identity": identity_of(log)})
        detections = self.coco.for_log(log) if self.coco else None
        return Inputs(log, origin, detections, self.proposals.for_log(log) if self.proposals else None)


@dataclass(frozen=True, eq=False)
class Job(Task):
    recipe: Recipe
    log_id: str
    out: str
    content: Inputs | Unread  # the driver reads what costs next to nothing
    stamp_key: str
    supplied_key: str
    earlier: Sequence[dict[str, float]] = ()  # the profiles of other logs

    def inputs(self, scratch: Path) -> Inputs | Outcome:
        return self.content.read(self.log_id, scratch) if isinstance(self.content, Unread) else self.content

    def run(self, host: "Host", scratch: Path) -> Iterator[Event]:
        from .worker import Worker  # the driver needs no numba

        return Worker(self.recipe, host).label(self, scratch)


def kept_outcome(log_id: str, standing: Standing, recipe: Recipe) -> Outcome:
    """Of a log that needs no work."""
    if standing.held:
        return Outcome(log_id, "held", standing.held)
    if not standing.current:
        return Outcome(log_id, "skipped", "its labels were retracted")
    is_outdated = standing.making is not None and standing.making.models != recipe.making.models
    detail = "an operator chose this version" if standing.rolled_back or standing.retracted else ""
    return Outcome(log_id, "unchanged", detail, standing.current, standing.counts, outdated=is_outdated)
