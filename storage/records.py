"""The JSON documents that splatlabel stores. Each carries the version of its format."""

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from ..models.calibration import Calibration
from .errors import reading

FORMAT_VERSION = 1  # raised only for a change that an older reader would misread; new fields do not raise it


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


class Counts(Part):
    frames: int
    accepted: dict[str, int]  # by category
    review: dict[str, int]
    tracks: int
    gaussians: int


class Inventory(Part):
    """A log's sensor files, by path."""

    sha256: dict[str, str]  # those that were used
    lost: dict[str, str]  # the others, each with its cause


class Version(Document):
    """What one immutable version of a log was made from."""

    log_id: str
    version_id: str
    splatlabel: str
    origin: Origin
    settings: dict[str, Any]
    models: ModelIds
    calibration: Calibration
    counts: Counts
    user_inputs: dict[str, str]  # digests of the detections and proposals that were supplied
    files: Inventory


class Commit(Part):
    version_id: str
    run_id: str
    time: str  # ISO 8601


class Manifest(Document):
    """The one object of a log that changes. Putting it is what publishes a version."""

    log_id: str
    origin: Origin
    current: str | None
    history: list[Commit]
    # Both cover the tables, settings and models. The first sees the sensor files' stamps, the second their content.
    stamp_key: str
    content_key: str


class CalibrationFile(Document):
    calibration: Calibration
    denoiser: str  # whose scores it maps
    target_precision: float
    audited_frames: int
    audited_boxes: int
    right_boxes: int
