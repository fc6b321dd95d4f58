"""The fitted scenes through another rig, as an asset. Each run's configuration names the rig and its folder."""

from collections.abc import Generator, Iterator

from dagster import AssetExecutionContext, Config, MaterializeResult, multi_asset
from pydantic import Field

from ..models.rig import PRESETS, RigChange
from ..pipelines.runners.task import Event, Outcome
from ..storage.errors import BadInput
from ..storage.published import Published
from .partitions import ON_RAY, asset_of_logs
from .reconstruction import NAME as FITTED
from .reporting import Metadata, report_outcomes
from .resources import Labeler, plain_failures

NAME = "rerigged"
DESCRIPTION = "A nuScenes data set of the labelled logs, as another camera rig would have seen them"


class RigConfig(Config):
    """The options of `splatlabel rerig`."""

    to: str = Field(default="", description="A folder or s3://..., one for each rig")
    preset: str | None = Field(default=None, description=", ".join(PRESETS))
    rig: str | None = Field(default=None, description="A rig file")
    pitch: float = Field(default=0.0, ge=-180, le=180, description="Degrees up")
    yaw: float = Field(default=0.0, ge=-180, le=180, description="Degrees to the left")
    up: float = Field(default=0.0, ge=-30, le=30, description="Metres")
    forward: float = Field(default=0.0, ge=-30, le=30, description="Metres")
    left: float = Field(default=0.0, ge=-30, le=30, description="Metres")
    width: int | None = Field(default=None, ge=16, le=4096, description="Of the images; by default each camera's own")
    max_unseen: float = Field(default=0.5, ge=0, le=1, description="A view with a larger unseen share is withheld")
    copy_files: bool = Field(default=False, description="Copy the sweeps, in place of linking to them")
    own_names: bool = Field(default=False, description="Keep your names of classes, scenes and cameras")
    pad_cameras: bool = Field(default=False, description="Black images for missing ones of nuScenes' six cameras")


def _events(config: RigConfig, labeler: Labeler, log_ids: list[str]) -> Generator[Event, None, None]:
    from ..pipelines.rerig import new_rig, rerig  # imports torch, which loading the definitions need not wait for
    from ..storage.export.rerig import Rerig

    if not config.to.strip():
        raise BadInput(f"{NAME}: set `to` in the run's configuration, and a preset, offsets or a rig file")
    request, change = labeler.request(), RigChange(config.pitch, config.up, config.forward, config.left, config.yaw)
    options = {name: getattr(config, name) for name in ("own_names", "pad_cameras", "width", "max_unseen")}
    rig = new_rig(config.preset, change, config.rig, copy=config.copy_files, **options)
    published = Published(request.out)
    current = published.current(log_ids)
    yield from (
        Outcome(log_id, "failed", "is not published; label it first") for log_id in log_ids if log_id not in current
    )
    if current:
        versions = published.named(current, ())
        yield from rerig(Rerig(published, config.to, rig), versions, False, (), request.settings.compute)


@multi_asset(specs=[asset_of_logs(NAME, [FITTED], DESCRIPTION)], **ON_RAY)
def rerigging(context: AssetExecutionContext, config: RigConfig, labeler: Labeler) -> Iterator[MaterializeResult[None]]:
    def metadata(outcome: Outcome) -> dict[str, Metadata]:
        return {NAME: {"to": config.to, "version_id": outcome.version_id, **outcome.amounts} if outcome.amounts else {}}

    with plain_failures():
        report_outcomes(context, _events(config, labeler, list(context.partition_keys)), metadata)
    yield from ()
