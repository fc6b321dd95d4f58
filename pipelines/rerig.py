"""Has published logs drawn for another rig. The command line and Dagster both come through here."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..models.render import rendering_device
from ..models.rig import LANE_SHIFTS, PRESETS, RigChange
from ..storage.errors import BadInput
from ..storage.export.rerig import NewRig, Rerig, fitted_scene
from ..storage.published import Published
from ..storage.records import Version
from ..storage.user_files.rig import read_rig
from .export import finish, prepare, unchanged, write_log
from .run import execute
from .runners.task import Event, Outcome, Progress, Task, failure
from .settings import ComputeSettings

if TYPE_CHECKING:
    from .runners.host import Host

STAGE = "render"


def new_rig(preset: str | None, change: RigChange, file: str | None, **options: Any) -> NewRig:
    """A preset or the offsets apply to the rig file's cameras, if there is one, and else to each log's own."""
    name = (preset or "").strip().lower()
    if name and name not in PRESETS:
        raise BadInput(f"no preset is called {preset}; there are {', '.join(PRESETS)}")
    if name and change != RigChange():
        raise BadInput("give either a preset or offsets")
    mounted = read_rig(file) if file else ()
    return NewRig(change=PRESETS.get(name, change), moves_vehicle=name in LANE_SHIFTS, mounted=mounted, **options)


@dataclass(frozen=True)
class Rerigging(Task):
    log_id: str
    out: str
    moved_to: str | Path | None
    version: Version
    to: str
    rig: NewRig

    def run(self, host: "Host", scratch: Path) -> Iterator[Event]:
        yield Progress(self.log_id, STAGE)
        published = host.kept((Published, self.out, self.moved_to), lambda: Published(self.out, self.moved_to))
        yield from write_log(Rerig(published, self.to, self.rig, rendering_device(host.device)), self.version, STAGE)


def rerig(
    form: Rerig, versions: Sequence[Version], is_whole: bool, val: Sequence[str], compute: ComputeSettings
) -> Generator[Event, None, None]:
    """A log that was drawn for this rig before costs nothing."""
    published, to, wanted = form.published, form.to.store.address, {version.log_id for version in versions}
    prepare(form, versions, is_whole, val)
    for record in form.to.records():
        if record.key and record.log_id not in wanted and record.facts["rig"] != form.options.name:
            raise BadInput(f"{to}: has {record.log_id} through another rig; give each rig a folder of its own")

    def steps() -> Iterator[Task | Outcome]:
        for version in versions:
            try:
                fitted_scene(published, version)
                task = Rerigging(
                    version.log_id, published.output.store.address, published.moved_to, version, to, form.options
                )
                yield unchanged(form, version) or task
            except Exception as error:
                yield failure(version.log_id, error)

    with closing(execute(steps(), len(versions), compute)) as events:
        for event in events:
            if isinstance(event, Outcome) and event.status == "written" and not form.to.record(event.log_id):
                event = Outcome(event.log_id, "failed", f"the worker's {to} is not shared with this machine")
            yield event
    finish(form, val)
