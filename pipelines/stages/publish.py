"""The only writer of labels: a filtered scene becomes a new version of its log, and then the current one."""

import uuid
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version as installed_version

import numpy as np

from ...models.drive import DriveLog
from ...models.scene import Detections, Scene
from ...models.taxonomy import CLASSES
from ...storage.digest import digest
from ...storage.output import Output
from ...storage.records import Counts, Inventory, Version
from ...storage.splats import scene_files
from ...storage.tables import Coverage, frame_table, label_table
from ..job import Job


def coverage_of(job: Job, log: DriveLog, detections: Mapping[str, Detections]) -> Coverage:
    sensors = {sweep.sensor for frame in log.frames for sweep in frame.sweeps}
    sensors |= {image.sensor for frame in log.frames for image in frame.images if image.path in detections}
    ours = CLASSES if detections else ()
    theirs = [] if job.proposals is None else sorted(set(job.proposals.category.tolist()) - set(ours))
    return Coverage([*ours, *theirs], job.recipe.settings.filter.covered_range_m, sensors, job.proposals is None)


def commit(job: Job, files: Inventory, version_id: str) -> None:
    keys = {"stamp_key": job.key(job.file_stamps), "content_key": job.key(files.sha256)}
    Output(job.recipe.out).commit(job.log.log_id, job.origin, version_id, job.recipe.run_id, keys)


def publish(job: Job, log: DriveLog, files: Inventory, scene: Scene, coverage: Coverage) -> Version:
    """`log` is the one that the scene was made from, without the job's lost captures."""
    recipe, boxes, splats = job.recipe, scene.boxes, scene.splats
    version_id = digest(job.key(files.sha256), files.lost, scene)[:16]
    namespace = uuid.UUID(job.scene_key(files.sha256))  # a new threshold or calibration keeps the track ids
    track_uuids = {track: str(uuid.uuid5(namespace, str(track))) for track in np.unique(boxes.track).tolist()}
    keyed = boxes[np.array([frame.is_key for frame in log.frames])[boxes.frame]]
    is_accepted = keyed.score >= recipe.calibration.threshold
    parts = {"labels": keyed[is_accepted], "review": keyed[~is_accepted]}
    tables = {name: label_table(log, version_id, part, track_uuids) for name, part in parts.items()}
    tables["frames"] = frame_table(job.log, version_id, files, coverage)
    counts = Counts(
        frames=len(tables["frames"]),
        accepted=Counter(sorted(parts["labels"].category.tolist())),
        review=Counter(sorted(parts["review"].category.tolist())),
        tracks=len(np.unique(keyed.track)),
        gaussians=sum(map(len, (splats.ground, splats.background, *splats.objects.values()))),
    )
    version = Version(
        log_id=log.log_id,
        version_id=version_id,
        splatlabel=installed_version("splatlabel"),
        origin=job.origin,
        settings=recipe.settings.model_dump(mode="json", exclude={"compute"}),
        models=recipe.models,
        calibration=recipe.calibration,
        counts=counts,
        user_inputs=job.user_inputs,
        files=files,
    )
    Output(recipe.out).write_version(version, tables, scene_files(log, version_id, scene, track_uuids))
    commit(job, files, version_id)
    return version
