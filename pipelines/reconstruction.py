"""Decides which published logs `reconstruct` has to fit, and has them fitted."""

from collections.abc import Generator, Iterator, Sequence

from ..models.checks.drift import lidar_share_of
from ..storage.depth_models import pin_depth_model
from ..storage.errors import BadInput
from ..storage.published import Published
from .run import execute
from .runners.task import Event, Outcome, Task, failure
from .settings import Settings
from .stages.reconstruct import Reconstruction, fit_record, load_restorer


def reconstruct(
    out: str, log_ids: Sequence[str], settings: Settings, run_id: str, moved_to: str | None = None
) -> Generator[Event, None, None]:
    """A log that was fitted with these settings before costs nothing."""
    published, wanted = Published(out, moved_to), settings.reconstruct
    if not load_restorer(wanted.restorer) and wanted.ntdnet != "off":
        raise BadInput("reconstruct.ntdnet: learns from restored views, so set reconstruct.restorer too")
    depth_model = pin_depth_model(wanted.depth_model) if wanted.depth_model else None
    output = published.output

    def step(log_id: str) -> Task | Outcome:
        (version,) = output.current([log_id])
        # Where every frame has LiDAR, a depth model has nothing to add.
        model = depth_model if lidar_share_of(version.profile) < 1 else None
        if version.fit == fit_record(wanted, model):
            return Outcome(log_id, "unchanged", "", version.version_id)
        pending = published.source(version).pending(version.origin.log_id)
        return Reconstruction(log_id, output.store.address, version, pending, wanted, run_id, model)

    def steps() -> Iterator[Task | Outcome]:
        for log_id in log_ids:
            try:
                yield step(log_id)
            except Exception as error:
                yield failure(log_id, error)

    return execute(steps(), len(log_ids), settings.compute)
