"""Decides which published logs `reconstruct` has to fit, and has them fitted."""

from collections.abc import Generator, Iterator, Sequence

from ..storage.digest import digest
from ..storage.errors import BadInput
from ..storage.output import Output
from ..storage.sources import Source, reopen_source
from .run import execute
from .settings import Settings
from .stages.reconstruct import Reconstruction, load_restorer
from .task import Event, Outcome, Task, failure


def reconstruct(
    out: str, log_ids: Sequence[str], settings: Settings, run_id: str, moved_to: str | None = None
) -> Generator[Event, None, None]:
    """A log that was fitted with these settings before costs nothing."""
    output, wanted = Output(out), settings.reconstruct
    if not load_restorer(wanted.restorer) and wanted.ntdnet != "off":
        raise BadInput("reconstruct.ntdnet: learns from restored views, so set reconstruct.restorer too")
    sources: dict[str, Source] = {}

    def step(log_id: str) -> Task | Outcome:
        (version,) = output.current([log_id])
        if version.fit == wanted.model_dump():
            return Outcome(log_id, "unchanged", "", version.version_id)
        key = digest(version.origin.address, version.settings)
        if key not in sources:
            sources[key] = reopen_source(version.origin, version.settings, moved_to)
        pending = sources[key].pending(version.origin.log_id)
        return Reconstruction(log_id, output.store.address, version, pending, wanted, run_id)

    def steps() -> Iterator[Task | Outcome]:
        for log_id in log_ids:
            try:
                yield step(log_id)
            except Exception as error:
                yield failure(log_id, error)

    return execute(steps(), len(log_ids), settings.compute)
