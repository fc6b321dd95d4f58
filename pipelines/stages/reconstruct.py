"""Fits a published scene to its log's images, piece by piece, and publishes that as a new version."""

import hashlib
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ...models.drive import DriveLog
from ...storage.depth_models import load_depth_model
from ...storage.digest import digest
from ...storage.errors import BadInput
from ...storage.hub import PinnedModel
from ...storage.output import Output, version_folder, work_folder
from ...storage.records import Version
from ...storage.scenes.splats import SCENE, FittedPiece
from ...storage.scenes.stored import FITTED, StoredScene, piece_files
from ...storage.sources import Pending
from ..runners.task import READING, Event, Outcome, Progress, Task
from ..settings import ReconstructSettings
from .ingest import without_lost

if TYPE_CHECKING:
    from ...models.reconstruct.assets import Piece
    from ...models.reconstruct.pieces import Stretch
    from ..runners.host import Host

SAVE_EVERY_S, REPORT_EVERY_S = 120.0, 1.0
MAX_CHECKPOINT_BYTES = 5 << 30
FEW_PHOTOS = 60  # a piece with fewer is fitted for as many steps as one with so many
GAUSSIANS_PER_MEGAPIXEL = 60_000  # of all photos together: more than this would only learn them by heart


def load_restorer(name: str) -> Any:
    """What `Recipe.restore` takes."""
    if ":" not in name:
        return name == "learnt"
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInput(f"reconstruct.restorer: {name} cannot be loaded: {error}") from error


def fit_record(settings: ReconstructSettings, depth_model: PinnedModel | None) -> dict[str, Any]:
    """What identifies a fit. A depth model counts by its content."""
    record = settings.model_dump(exclude={"depth_model"})
    return record | {"depth_model": depth_model.files_digest} if depth_model else record


def labelled_log(version: Version, log: DriveLog, scene: StoredScene) -> DriveLog:
    """The source's log with the frames that the scene was made from."""
    log = without_lost(log, version.files, 1.0, None)
    if [frame.timestamp_ns for frame in log.frames] != [frame.timestamp_ns for frame in scene.document.frames]:
        raise BadInput(f"{version.log_id}: the source has other frames than were labelled; label it again")
    return log


@dataclass(frozen=True)
class Reconstruction(Task):
    log_id: str
    out: str
    version: Version
    pending: Pending
    settings: ReconstructSettings
    run_id: str
    depth_model: PinnedModel | None = None

    @property
    def fit(self) -> dict[str, Any]:
        return fit_record(self.settings, self.depth_model)

    @property
    def folder(self) -> str:
        """Holds finished pieces and the checkpoint, until they are published."""
        seeded = self.version.parent or self.version.version_id
        return f"{work_folder(self.log_id)}/fit-{digest(seeded, self.fit)[:16]}"

    def run(self, host: "Host", scratch: Path) -> Iterator[Event]:
        from ...models.reconstruct.pieces import cut, stretches

        yield Progress(self.log_id, READING)
        output = Output(self.out)
        store, scene = output.store, StoredScene(output, self.version)
        if earlier := self._earlier_fit(output):
            folder = version_folder(self.log_id, earlier.version_id, "splats")
            pieces = StoredScene(output, earlier).document.fitted
            yield self._publish(output, scene, folder, pieces)
            return
        log = labelled_log(self.version, self.pending.read(scratch), scene)
        parts, whole = stretches(log, scene.from_ns, scene.until_ns, self.settings.hold_out), scene.piece()
        if not parts:
            yield Outcome(self.log_id, "skipped", "it has no image to fit")
            return
        pieces, total, done = [], sum(self._steps(part) for part in parts), 0
        for number, part in enumerate(parts):
            name = f"{FITTED}/{number:03}"
            if not store.stamp(f"{self.folder}/{name}/{SCENE}"):
                progress, checkpoint = Progress(self.log_id, "fit", done, total), f"{self.folder}/{number}.safetensors"
                piece = yield from self._fit(host, cut(whole, part.frames), part, checkpoint, progress)
                for file, data in piece_files(piece, scene.document, part.frames):
                    store.write(f"{self.folder}/{name}/{file}", data)
                store.write(checkpoint, b"")  # frees its room, also for a worker that may not delete
            done += self._steps(part)
            pieces.append(FittedPiece(file=f"{name}/{SCENE}", from_ns=part.from_ns, until_ns=part.until_ns))
        yield Progress(self.log_id, "publish")
        outcome = self._publish(output, scene, self.folder, pieces)
        with suppress(OSError):  # `collect` removes what a worker may not
            store.delete(store.walk(self.folder))
        yield outcome

    def _earlier_fit(self, output: Output) -> Version | None:
        """A new threshold makes a version without a fit, but leaves the scene as it was."""
        manifest = output.manifest(self.log_id)
        for version_id in reversed(manifest.available()) if manifest and self.version.scene_key else ():
            other = output.version(self.log_id, version_id)
            is_same = other.scene_key == self.version.scene_key and other.fit == self.fit
            if manifest and is_same and version_id not in manifest.retracted:
                return other
        return None

    def _steps(self, part: "Stretch") -> int:
        photos = sum(len(frame.images) for frame in part.log.frames)
        return self.settings.passes * min(max(photos, FEW_PHOTOS), 4 * photos)

    def _fit(
        self, host: "Host", seeded: "Piece", part: "Stretch", checkpoint: str, progress: Progress
    ) -> "Generator[Progress, None, Piece]":
        import safetensors.torch

        from ...models.reconstruct.fit import Fit, Recipe
        from ...models.reconstruct.photos import sweeps_of, take_photos
        from ...models.render import rendering_device

        yield replace(progress, stage="seed")
        settings, store = self.settings, Output(self.out).store
        photos = list(take_photos(part.log, seeded.route, settings.megapixels, rendering_device(host.device)))
        megapixels = sum(photo.view.width * photo.view.height for photo in photos) / 1e6
        budget = min(settings.gaussians, int(GAUSSIANS_PER_MEGAPIXEL * (megapixels + 2)))
        pinned, device = self.depth_model, photos[0].pixels.device
        model = host.kept(pinned, partial(load_depth_model, pinned, device)) if pinned else None
        restorer = load_restorer(settings.restorer)
        recipe = Recipe(self._steps(part), budget, settings.novel_depth, restorer, settings.ntdnet, model)
        fit = Fit(seeded, photos, list(sweeps_of(part.log, seeded.route)), recipe)
        with suppress(FileNotFoundError, safetensors.SafetensorError):  # without a whole checkpoint, it starts anew
            fit.resume(safetensors.torch.load(store.read(checkpoint, MAX_CHECKPOINT_BYTES)))
        saved, reported = time.monotonic(), -REPORT_EVERY_S
        while fit.done < recipe.steps:
            if time.monotonic() - reported >= REPORT_EVERY_S:
                reported = time.monotonic()
                yield replace(progress, done=progress.done + fit.done)
            fit.step()
            if time.monotonic() - saved >= SAVE_EVERY_S:
                store.write(
                    checkpoint, safetensors.torch.save({k: v.contiguous() for k, v in fit.checkpoint().items()})
                )
                saved = time.monotonic()
        return fit.piece()

    def _publish(self, output: Output, scene: StoredScene, folder: str, pieces: list[FittedPiece]) -> Outcome:
        """The new version has the labelled scene as it was, and the fitted pieces from `folder`."""
        from .publish import publish_refinement  # it brings PyTorch, which each of Dagster's processes would wait for

        store, version, content = output.store, self.version, hashlib.sha256()
        keys = sorted(key for key in store.walk(f"{folder}/{FITTED}") if "/." not in key)
        for key in keys:
            content.update(store.read(key))
        version_id = digest(version.parent or version.version_id, self.fit, content.hexdigest())[:16]

        def files() -> Iterator[tuple[str, bytes]]:
            yield from ((key.removeprefix(f"{folder}/"), store.read(key)) for key in keys)
            parts = scene.document.ground, scene.document.background, *(each.file for each in scene.document.objects)
            yield from ((name, store.read(f"{scene.folder}/{name}")) for name in parts if name)
            yield SCENE, scene.document.model_copy(update={"version_id": version_id, "fitted": pieces}).encode()

        publish_refinement(output, version, version_id, files(), self.run_id, fit=self.fit)
        detail = "fitted in 1 piece" if len(pieces) == 1 else f"fitted in {len(pieces)} pieces"
        return Outcome(self.log_id, "published", detail, version_id)
