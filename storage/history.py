"""An operator's say in which version of a log is current. A change is one swap of a manifest, and deletes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass

from .errors import BadInput
from .output import Output
from .records import Commit, Manifest, now

MIN_RUN_ID = 8  # as many characters as Dagster shows


@dataclass(frozen=True)
class Choice:
    """The versions that meet every condition that is given."""

    version: str | None = None
    run: str | None = None
    model: str | None = None  # the name of all models together, or the id of one
    snapshot: Mapping[str, str] | None = None  # versions, by log

    def __post_init__(self) -> None:
        if self.run is not None and len(self.run) < MIN_RUN_ID:
            raise BadInput(f"run {self.run!r}: give at least the first {MIN_RUN_ID} characters of its id")

    def among(self, output: Output, manifest: Manifest) -> list[str]:
        """The most recently current one is last."""
        if self.version and (base := manifest.under(self.version)) != self.version:
            raise BadInput(f"{self.version} is version {base} with corrections: name that, or undo those in the viewer")
        return [version_id for version_id in manifest.available() if self._fits(output, manifest, version_id)]

    def _fits(self, output: Output, manifest: Manifest, version_id: str) -> bool:
        if self.version not in (None, version_id):
            return False
        if self.snapshot is not None and manifest.under(self.snapshot.get(manifest.log_id, "")) != version_id:
            return False
        runs = (commit.run_id for commit in manifest.history if commit.version_id == version_id)
        if self.run and not any(run_id.startswith(self.run) for run_id in runs):
            return False
        if self.model is None:
            return True
        models = output.version(manifest.log_id, version_id).models
        return self.model in (models.name, models.denoiser, models.code, models.detector, *models.detector.split())


def _by_operator(manifest: Manifest, version_id: str, command: str) -> Manifest:
    return manifest.moved_to(Commit(version_id=version_id, run_id=command, time=now()))


def restored(output: Output, manifest: Manifest, choice: Choice) -> Manifest | None:
    """The last of the chosen versions is current, even if it was retracted. None if none is chosen."""
    if not (chosen := choice.among(output, manifest)):
        return None
    version = output.version(manifest.log_id, chosen[-1])
    retracted = {version_id: time for version_id, time in manifest.retracted.items() if version_id != chosen[-1]}
    is_back = (version.parent or version.version_id) != manifest.latest and manifest.latest not in retracted
    changes = {"retracted": retracted, "rolled_back": is_back and not manifest.held, "labelled": manifest.latest}
    return _by_operator(manifest.model_copy(update=changes), chosen[-1], "restore")


def retracted(output: Output, manifest: Manifest, choice: Choice) -> Manifest | None:
    """Refinements go with the version that they were made from. The last one that is left becomes current."""
    if not (chosen := choice.among(output, manifest)):
        return None
    chosen += [each for each in manifest.available() if output.version(manifest.log_id, each).parent in chosen]
    times = dict.fromkeys(chosen, now()) | manifest.retracted
    is_back = manifest.rolled_back and manifest.latest not in times
    manifest = manifest.model_copy(update={"retracted": times, "labelled": manifest.latest, "rolled_back": is_back})
    if left := [version_id for version_id in manifest.available() if version_id not in times]:
        return _by_operator(manifest, left[-1], "retract")
    return manifest.model_copy(update={"current": None})


def released(output: Output, manifest: Manifest, choice: Choice) -> Manifest | None:
    """The held version is current, and the checks no longer hold back these same inputs."""
    held = manifest.held
    if not held or not held.run_id.startswith(choice.run or ""):
        return None
    commit = Commit(version_id=held.version_id, run_id=held.run_id, time=now())
    return manifest.moved_to(commit).model_copy(update={"held": None, "released": held.inputs_key})
