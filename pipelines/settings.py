"""Settings: defaults, then a preset, then a YAML file, then the command line."""

import difflib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from ..models.taxonomy import LABEL_RANGE_M
from ..storage.errors import BadInput
from ..storage.sources import Sampling, SourceSettings
from ..storage.store import split_address
from ..storage.user_files.typed import read_yaml
from .class_settings import ClassSettings, FurtherSettings

FILE_SETTINGS = (("source", "vehicle"), ("filter", "calibration"), ("denoiser", "weights"))
FILE_OR_HUB_SETTINGS = (("detector", "model"), ("detector", "open_model"), ("reconstruct", "depth_model"))


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class IngestSettings(Section):
    max_lost_share: float = Field(
        default=0.2, ge=0, lt=1, description="A log fails if more of its keyframes' images are lost"
    )


class DetectorSettings(Section):
    model: str = Field(
        default="facebook/detr-resnet-50", min_length=1, description="A hub id, `id@revision` or a folder"
    )
    open_model: str = Field(
        default="google/owlvit-base-patch32", min_length=1, description="The same, for `classes.further`"
    )
    open_even_score: float = Field(
        default=0.2, gt=0, lt=1, description="The score at which its boxes are right half the time"
    )
    max_rate_hz: float | None = Field(default=None, gt=0, description="Look at each camera at most this often")
    batch_size: int | None = Field(
        default=None, ge=1, description="Images at a time; by default 1 on a CPU and 8 on a GPU"
    )


class DenoiserSettings(Section):
    mode: Literal["joint", "boxes-only", "off"] = Field(default="joint", description="What the network corrects")
    weights: str | None = Field(default=None, description="Your own weights, in place of the shipped ones")


class FilterSettings(Section):
    calibration: str | None = Field(default=None, description="A file from `splatlabel calibrate`")
    threshold: float | None = Field(
        default=None, ge=0, le=1, description="Accept from this score; by default the calibration's"
    )
    floor: float = Field(default=0.1, ge=0, le=1, description="Boxes that score less are not published")
    covered_range_m: float = Field(
        default=50.0, gt=0, le=LABEL_RANGE_M, description="The range up to which `frames/` claims coverage"
    )


class CheckSettings(Section):
    hold: tuple[Literal["schema", "sizes_and_motion", "camera_lidar"], ...] = Field(
        default=("schema", "sizes_and_motion", "camera_lidar"), description="The checks that may hold a log back"
    )
    stop_after_held: int = Field(
        default=10, ge=1, description="A run stops once this many of its last 20 logs were held back"
    )


class DiscoverySettings(Section):
    quiet_minutes: float = Field(
        default=15.0, ge=0, description="An upload counts as over once no file has arrived for this long"
    )
    unfinished_hours: float = Field(default=24.0, ge=0, description="The same, for a log that visibly lacks a part")
    recheck_days: float | None = Field(
        default=None, ge=0, description="A night looks for changes only in logs tried this recently; by default in all"
    )


class ReconstructSettings(Section):
    passes: int = Field(default=16, ge=1, le=10_000, description="How often each image is fitted")
    gaussians: int = Field(
        default=450_000,
        ge=1000,
        le=20_000_000,
        description="At most so many in a piece, which bounds the memory",
    )
    megapixels: float = Field(
        default=0.09, ge=0.001, le=16, description="Images are reduced to this; 0.09 is 400 x 225"
    )
    hold_out: int | None = Field(
        default=None, ge=2, description="Keep the images of one in so many frames for `evaluate`"
    )
    novel_depth: bool = Field(default=False, description="Fit views beside the path to the LiDAR points of all frames")
    restorer: str = Field(
        default="off",
        pattern=r"^(off|learnt|[\w.]+:\w+)$",
        description="What mends those views for training: `off`, `learnt` or your own `module:function`",
    )
    ntdnet: Literal["off", "small", "paper"] = Field(
        default="off", description="With a restorer, a network that changes the Gaussians off the path"
    )
    depth_model: str | None = Field(
        default=None,
        min_length=1,
        description="Fills in depth where there is no LiDAR: a hub id or folder, or the weights of `train gaussians`",
    )


class ComputeSettings(Section):
    runner: Literal["ray", "inline"] = Field(
        default="ray", description="`inline` labels one log at a time, without Ray"
    )
    ray_address: str | None = Field(default=None, description="A cluster to join; by default a local Ray is started")
    workers: int | None = Field(default=None, ge=1, description="Logs at a time; by default as many as fit")
    cpus_per_worker: int | None = Field(
        default=None, ge=1, description="By default 4 on a cluster, and an even share locally"
    )
    gpus_per_worker: float | None = Field(default=None, ge=0, le=1, description="By default 1 if Ray has GPUs, else 0")
    node_wait_minutes: float = Field(
        default=30.0, gt=0, description="A run fails if its cluster has no node that fits a worker for this long"
    )
    give_way_minutes: float = Field(
        default=15.0, gt=0, description="On a cluster, a worker queues anew after this long, unless its run is nightly"
    )


class Settings(Section):
    source_name: Annotated[str, AfterValidator(lambda name: unicodedata.normalize("NFC", name))] = Field(
        default="", description="Put in front of every log id, as `NAME/ID`"
    )
    source: SourceSettings = SourceSettings()
    sampling: Sampling = Sampling()
    ingest: IngestSettings = IngestSettings()
    detector: DetectorSettings = DetectorSettings()
    classes: ClassSettings = ClassSettings()
    denoiser: DenoiserSettings = DenoiserSettings()
    filter: FilterSettings = FilterSettings()
    checks: CheckSettings = CheckSettings()
    discovery: DiscoverySettings = DiscoverySettings()
    reconstruct: ReconstructSettings = ReconstructSettings()
    compute: ComputeSettings = ComputeSettings()


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {"sampling": {"frame_rate_hz": 0}, "detector": {"max_rate_hz": 1.0}},
    "long": {"reconstruct": {"passes": 48, "gaussians": 700_000}},
}


def setting_fields(section: type[BaseModel] = Settings, prefix: str = "") -> dict[str, Any]:
    """Every setting, by its dotted name."""
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        is_section = isinstance(field.default, BaseModel)
        found |= setting_fields(type(field.default), f"{name}.") if is_section else {prefix + name: field}
    return found


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """An empty section or setting changes nothing."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key, {}), dict):
            merged[key] = base.get(key, {}) | {name: each for name, each in value.items() if each is not None}
        elif value is not None:
            merged[key] = value
    return merged


def _explain(problem: Mapping[str, Any]) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":
        return f"{name}: {problem['ctx']['error']}"
    if problem["type"] == "missing":
        return f"{name} is missing"
    if problem["type"] != "extra_forbidden":
        return f"{name}: {problem['msg']}, not {problem['input']!r}"

    if problem["loc"][:2] == ("classes", "further"):
        return f"{name} is not a setting; a further class has {', '.join(FurtherSettings.model_fields)}"

    def likeness(known: str) -> float:
        pairs = (name, known), (name.rpartition(".")[2], known.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, ours.lower(), theirs).ratio() for ours, theirs in pairs)

    return f"{name} is not a setting; the nearest is {max([*setting_fields(), *Settings.model_fields], key=likeness)}"


def _read(file: str | Path) -> dict[str, Any]:
    """Relative paths in a file start from its folder."""
    store, key = split_address(file)
    content = read_yaml(store, key, file)
    for section, name in FILE_SETTINGS + FILE_OR_HUB_SETTINGS:
        value = content[section].get(name) if isinstance(content.get(section), dict) else None
        if isinstance(value, str) and "://" not in value and not value.startswith(("/", "~")):
            beside = f"{store.address}/{value}"
            content[section][name] = beside if (section, name) in FILE_SETTINGS or Path(beside).exists() else value
    return content


def load_settings(
    file: str | Path | None = None, preset: str = "default", overrides: Mapping[str, Any] | None = None
) -> Settings:
    if preset not in PRESETS:
        raise BadInput(f"{preset} is not a preset; there are {', '.join(PRESETS)}")
    try:
        return Settings.model_validate(_merged(_merged(PRESETS[preset], _read(file) if file else {}), overrides or {}))
    except ValidationError as error:
        raise BadInput(f"{file or 'settings'}: {'; '.join(map(_explain, error.errors()))}") from error
