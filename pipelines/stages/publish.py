"""The only writer of labels: a scene becomes a new version of its log and, past the checks, the current one."""

import uuid
from collections import Counter
from collections.abc import Iterable
from importlib.metadata import version as installed_version
from typing import Any

import numpy as np

from ...models.checks import Check
from ...models.drive import DriveLog
from ...storage.digest import digest
from ...storage.errors import BadInput
from ...storage.named_tables import with_published_names
from ...storage.output import TABLES, Output
from ...storage.records import Commit, Counts, Held, Inventory, Manifest, ModelIds, Version, now
from ...storage.scenes.cache import RawScene
from ...storage.scenes.splats import scene_files
from ...storage.tables import Coverage, frame_table, label_table, with_column
from ..labeling.job import Inputs, Job, version_key
from ..runners.task import Outcome
from ..settings import Settings
from .check import check_drift, check_gaps, check_plausibility, check_schema, profile
from .preview import preview
from .publish_corrections import Publisher

UNRECORDED_SETTINGS = {"compute", "discovery", "reconstruct"}  # they have no say in the labels


def _coverage(inputs: Inputs, log: DriveLog, cameras: list[str], settings: Settings) -> Coverage:
    sensors = {sweep.sensor for frame in log.frames for sweep in frame.sweeps} | set(cameras)
    ours = settings.classes.detected if cameras else ()
    theirs = [] if inputs.proposals is None else sorted(set(inputs.proposals.category.tolist()) - set(ours))
    return Coverage([*ours, *theirs], settings.filter.covered_range_m, sensors, inputs.proposals is None)


def publish(job: Job, inputs: Inputs, log: DriveLog, files: Inventory, raw: RawScene, models: ModelIds) -> Outcome:
    """`log` is the one that `models` made the scene from, without the lost captures."""
    recipe, settings, scene = job.recipe, job.recipe.settings, raw.scene
    boxes, splats = scene.boxes, scene.splats
    scene_key = inputs.scene_key(files.sha256, models, settings.detector.max_rate_hz)
    content_key = version_key(scene_key, recipe.calibration, settings.filter, settings.classes.naming)
    version_id = digest(content_key, files.lost, scene)[:16]
    namespace = uuid.UUID(scene_key)  # a new threshold or calibration keeps the track ids
    track_uuids = {track: str(uuid.uuid5(namespace, str(track))) for track in np.unique(boxes.track).tolist()}
    keyed = boxes[np.array([frame.is_key for frame in log.frames])[boxes.frame]]
    keyed = keyed[~np.isin(keyed.category, settings.classes.drop)]
    is_accepted = keyed.score >= recipe.calibration.threshold
    parts = {"labels": keyed[is_accepted], "review": keyed[~is_accepted]}
    tables = {name: label_table(log, version_id, part, track_uuids) for name, part in parts.items()}
    coverage = _coverage(inputs, log, raw.cameras, settings)
    tables["frames"] = frame_table(inputs.log, version_id, files, coverage)
    tables, naming = with_published_names(tables, settings.classes.naming)
    own_profile = profile(tables, naming)
    checks = [
        check_schema(tables),
        check_plausibility(tables, naming),
        check_gaps(inputs.log, files.lost, files.sha256),
        raw.agreement,
        check_drift(own_profile, job.earlier),
    ]
    counts = Counts(
        frames=len(tables["frames"]),
        accepted=Counter(sorted(tables["labels"]["category"].to_pylist())),
        review=Counter(sorted(tables["review"]["category"].to_pylist())),
        tracks=len(np.unique(keyed.track)),
        gaussians=sum(map(len, (splats.ground, splats.background, *splats.objects.values()))),
    )
    version = Version(
        log_id=log.log_id,
        version_id=version_id,
        splatlabel=installed_version("splatlabel"),
        origin=inputs.origin,
        settings=settings.model_dump(mode="json", exclude=UNRECORDED_SETTINGS),
        models=models,
        calibration=recipe.calibration,
        counts=counts,
        naming=naming,
        user_inputs=inputs.user_inputs,
        files=files,
        checks=checks,
        profile=own_profile,
        scene_key=scene_key,
    )
    output, held = Output(job.out), _hold(job, checks, version_id, inputs.key(files.sha256))
    picture = preview(log, keyed, is_accepted, with_depth=raw.agreement.holds_back)
    written = output.write_version(version, tables, scene_files(log, version_id, scene, track_uuids), picture)
    keys = {"stamp_key": job.stamp_key, "supplied_key": job.supplied_key, "content_key": content_key}
    making = recipe.making.model_copy(update={"models": models})
    change = output.committing(log.log_id, inputs.origin, version_id, recipe.run_id, keys | {"making": making}, held)
    manifest = Publisher(output, log.log_id).update(change)
    facts: dict[str, Any] = {"lost": files.lost, "checks": checks, "amounts": {"written_bytes": written}}
    if manifest.held:
        return Outcome(log.log_id, "held", manifest.held.cause, version_id, **facts)
    if version_id in manifest.retracted:
        return Outcome(log.log_id, "skipped", f"it gives version {version_id}, which was retracted", **facts)
    facts["outdated"] = models != recipe.models.ids
    if manifest.current and manifest.corrections:
        shown = output.version(log.log_id, manifest.current)
        detail = f"with its corrections, of which {len(shown.unmatched) or 'none'} no longer match a track"
        return Outcome(log.log_id, "published", detail, shown.version_id, shown.counts, **facts)
    return Outcome(log.log_id, "published", "", version_id, counts, **facts)


def _hold(job: Job, checks: Iterable[Check], version_id: str, inputs_key: str) -> Held | None:
    failed = [check for check in checks if check.holds_back and check.name in job.recipe.settings.checks.hold]
    if not failed:
        return None
    cause = "; ".join(f"{check.name}: {check.message}" for check in failed)
    return Held(version_id=version_id, run_id=job.recipe.run_id, time=now(), cause=cause, inputs_key=inputs_key)


def publish_refinement(
    output: Output, base: Version, version_id: str, splats: Iterable[tuple[str, bytes]], run_id: str, **fields: Any
) -> Version:
    """A version with the boxes of `base` and other splats. `fields` join its version.json.

    It becomes the current one only if `base` still is, whatever has been corrected meanwhile.
    """
    base = output.uncorrected(base)
    changes = {"version_id": version_id, "parent": base.parent or base.version_id, **fields}
    version, tables = base.model_copy(update=changes), {}
    for name in TABLES:
        table = output.table(base, name)
        tables[name] = with_column(table, "version_id", [version_id] * len(table))
    output.write_version(version, tables, splats, output.preview(base.log_id, base.version_id))

    def change(manifest: Manifest | None) -> Manifest:
        if not manifest or manifest.uncorrected not in (base.version_id, version_id):
            raise BadInput(f"{base.log_id}: {base.version_id} is no longer its current version")
        if version_id in manifest.retracted:
            raise BadInput(f"{base.log_id}: this gives version {version_id}, which was retracted")
        commit = Commit(version_id=version_id, run_id=run_id, time=now())
        return manifest.model_copy(update={"labelled": manifest.latest}).moved_to(commit)

    Publisher(output, base.log_id).update(change)
    return version
