"""The JSON documents that splatlabel stores. Each carries the version of its format."""

import json
from datetime import UTC, datetime
from operator import not_
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from ..models.calibration import Calibration
from ..models.checks import Check
from ..models.naming import Naming
from .digest import digest
from .errors import reading
from .store import Store

FORMAT_VERSION = 1  # raised only for a change that an older reader would misread; new fields do not raise it


def now() -> str:
    """In ISO 8601, as every stored time is."""
    return datetime.now(UTC).isoformat()


class Part(BaseModel):
    """Fields that a later release added survive a rewrite by this one."""

    model_config = ConfigDict(frozen=True, extra="allow", protected_namespaces=())


class Document(Part):
    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    @classmethod
    def decode(cls, name: object, data: bytes) -> Self:
        with reading(name):
            content = json.loads(data)
            if content["format_version"] > FORMAT_VERSION:
                raise ValueError(f"format version {content['format_version']} needs a newer splatlabel")
            return cls.model_validate(content)

    @classmethod
    def load(cls, store: Store, key: str) -> Self:
        """A missing file raises FileNotFoundError, and a damaged one BadInput."""
        return cls.decode(store.url(key), store.read(key))


class Origin(Part):
    """Where a log came from."""

    address: str
    format: str
    log_id: str  # without the source's name in front
    identity: str  # of the first keyframe: it tells another log of the same name from a changed one


class ModelIds(Part):
    detector: str
    denoiser: str
    code: str
    taxonomy: str

    @property
    def name(self) -> str:
        """One short word for all four."""
        return digest(self.model_dump())[:12]

    def __str__(self) -> str:
        return f"{self.name} (detector {self.detector}, denoiser {self.denoiser}, code {self.code})"


class Counts(Part):
    frames: int
    accepted: dict[str, int]  # by category
    review: dict[str, int]
    tracks: int
    gaussians: int

    @property
    def accepted_share(self) -> float | None:
        accepted, review = sum(self.accepted.values()), sum(self.review.values())
        return accepted / (accepted + review) if accepted + review else None


class Inventory(Part):
    """A log's sensor files, by path."""

    sha256: dict[str, str]  # those that were used
    lost: dict[str, str]  # the others, each with its cause


class Summary(Part):
    """A version without its long lists."""

    log_id: str
    version_id: str
    splatlabel: str
    origin: Origin
    models: ModelIds
    calibration: Calibration
    counts: Counts
    naming: Naming = Naming()  # the user's own class names
    checks: list[Check] = []
    profile: dict[str, float] = {}  # what later logs are compared with
    parent: str | None = None  # of a refined or corrected version, the labelled one that it goes back to
    base: str | None = None  # of a corrected version, the one under its corrections
    corrections: int = 0  # how many of the log's it has taken in
    unmatched: list[int] = []  # the numbers of those that match no track of the model

    @property
    def uncorrected(self) -> str:
        """The version that has the model's own boxes, and the splats."""
        return self.base or self.version_id


class Version(Summary, Document):
    """What one immutable version of a log was made from."""

    settings: dict[str, Any]
    user_inputs: dict[str, str]  # digests of the detections and proposals that were supplied
    files: Inventory
    scene_key: str = ""  # of the stored scene from which another threshold makes another version
    fit: dict[str, Any] | None = None  # the settings with which `reconstruct` fitted the splats


class Commit(Part):
    version_id: str
    run_id: str  # or the operator's command, "restore" or "retract"; or "review"
    time: str
    base: str | None = Field(default=None, exclude_if=not_)  # these two are as in the version
    corrections: int = Field(default=0, exclude_if=not_)


class Making(Part):
    """How a log was labelled. Settings are digests of what the user wrote, so an upgrade changes only `models`."""

    models: ModelIds
    model_settings: str
    filter_settings: str


class Held(Commit):
    cause: str
    inputs_key: str


class Manifest(Document):
    """The one object of a log that changes. Putting it is what publishes a version."""

    log_id: str
    origin: Origin
    current: str | None
    history: list[Commit]  # each version that became the current one
    # The next five describe the last labeling, whether its version is current or not.
    stamp_key: str  # the source's files, by size and time
    content_key: str  # their content, with the settings and models
    supplied_key: str = ""  # the files of the user's own boxes, by size and time
    labelled: str | None = None
    making: Making | None = None
    held: Held | None = None
    released: str = ""  # the inputs that an operator let through despite the checks
    rolled_back: bool = False  # an operator preferred an earlier version to the last labelled one
    retracted: dict[str, str] = {}  # when, by version
    collected: list[str] = []

    @property
    def latest(self) -> str | None:
        return self.labelled or self.uncorrected

    def under(self, version_id: str) -> str:
        """The version itself, or if it is a corrected one, the one under its corrections."""
        return next((c.base for c in self.history if c.version_id == version_id and c.base), version_id)

    @property
    def uncorrected(self) -> str | None:
        return self.current and self.under(self.current)

    @property
    def corrections(self) -> int:
        """How many the current version has taken in."""
        return next((c.corrections for c in reversed(self.history) if c.version_id == self.current), 0)

    def available(self) -> list[str]:
        """The published versions of the model that still have their files, the most recently current one last."""
        newest_first = dict.fromkeys(commit.version_id for commit in reversed(self.history) if not commit.base)
        return [version_id for version_id in reversed(newest_first) if version_id not in self.collected]

    def moved_to(self, commit: Commit) -> Self:
        if commit.version_id in (self.current, self.uncorrected):
            return self
        collected = [version_id for version_id in self.collected if version_id != commit.version_id]
        changes = {"current": commit.version_id, "history": [*self.history, commit], "collected": collected}
        return self.model_copy(update=changes)


class Pin(Document):
    """The models with which nightly runs may label."""

    models: ModelIds
    time: str


class CalibrationFile(Document):
    calibration: Calibration
    denoiser: str  # whose scores it maps
    target_precision: float
    audited_frames: int
    audited_boxes: int
    right_boxes: int
