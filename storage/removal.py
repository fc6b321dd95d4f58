"""The two ways in which files leave an output: old versions are collected, and a log is forgotten."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from urllib.parse import unquote

from .detection_cache import DetectionCache, Use
from .errors import BadInput
from .evaluations import evaluations_of
from .ledger import INDEX, report_key
from .output import TABLES, Output, file_name, manifest_key, mirror_keys, tombstone_key, work_folder
from .records import Document, Manifest, Version, now
from .scenes.cache import scene_file
from .snapshots import all_snapshots, remove_from_snapshots
from .store import Stamp, open_store

DAY_S = 86_400
LOG_FOLDERS = ("splats", "versions", "work", "corrections")  # each has a folder for each log
UNCLAIMED_S = DAY_S  # a younger file that nothing refers to may belong to a run that is still going


class Tombstone(Document):
    log_id: str
    time: str


@dataclass
class Garbage:
    """Of one log."""

    versions: list[str] = field(default_factory=list)
    files: dict[str, Stamp] = field(default_factory=dict)


def _left_at_s(manifest: Manifest) -> dict[str, float]:
    """When each version last stopped being current, or was retracted."""
    times = [(old.version_id, new.time) for old, new in pairwise(manifest.history)] + [*manifest.retracted.items()]
    return {version_id: datetime.fromisoformat(left).timestamp() for version_id, left in times}


def _garbage(
    output: Output, log_id: str, files: Mapping[str, Stamp], pinned: Collection[str], keep_s: float
) -> Garbage:
    manifest, moment = output.manifest(log_id), time.time()
    left_s = _left_at_s(manifest) if manifest else {}
    kept = {*pinned, *(version_id for version_id, left in left_s.items() if moment - left < keep_s)}
    if manifest:
        kept |= {version_id for version_id in (manifest.current, manifest.latest) if version_id}
        kept |= set(map(manifest.under, kept))
    by_version: dict[str, dict[str, Stamp]] = defaultdict(dict)
    for key, stamp in (item for item in files.items() if not item[0].startswith("corrections/")):
        by_version["" if key.startswith("work/") else key.split("/")[2]][key] = stamp
    garbage, work, dead_scenes, live_scenes = Garbage(), by_version.pop("", {}), set[str](), set[str]()
    for version_id, own in by_version.items():
        written_s = max(stamp.changed_s for stamp in own.values())
        is_unclaimed = written_s > left_s.get(version_id, 0)  # never committed, or being written anew
        is_live = version_id in kept or (is_unclaimed and moment - written_s < UNCLAIMED_S)
        if not is_live:
            garbage.versions.append(version_id)
            garbage.files |= own
        with suppress(BadInput):
            scene = scene_file(log_id, output.version(log_id, version_id).scene_key)
            (live_scenes if is_live else dead_scenes).add(scene)
    for key, stamp in work.items():
        is_stale = moment - stamp.changed_s > max(keep_s, UNCLAIMED_S)
        if key not in live_scenes and key.split("/")[2] != Use.FOLDER and (is_stale or key in dead_scenes):
            garbage.files[key] = stamp
    return garbage


def _is_partial(key: str) -> bool:
    return key.endswith(".partial")


def collect(output: Output, keep_days: float, dry_run: bool) -> Iterator[tuple[str, Garbage]]:
    """Each log's versions that are not current, held back, in a snapshot or recent, and its stale work files."""
    store, pinned, by_log = output.store, defaultdict(set), defaultdict[str, dict[str, Stamp]](dict)
    for snapshot in all_snapshots(output):
        for log_id, version_id in snapshot.versions.items():
            pinned[log_id].add(version_id)
    for key, stamp in (item for top in LOG_FOLDERS for item in store.walk(top).items()):
        if key.count("/") >= 2:
            by_log[unquote(key.split("/")[1])][key] = stamp
    forgotten = output.forgotten()
    for log_id, files in sorted(by_log.items()):
        if log_id in forgotten:  # a run was still writing when it was forgotten
            if not dry_run:
                erase(output, log_id)
            yield log_id, Garbage([], files)
            continue
        garbage = _garbage(output, log_id, files, pinned[log_id], keep_days * DAY_S)
        if garbage.files and (dry_run or _strike_off(output, log_id, garbage.versions)):
            if not dry_run:
                store.delete(garbage.files)
            yield log_id, garbage
    if not dry_run:
        loose = (item for top in (*TABLES, "manifests", "status") for item in store.walk(top).items())
        store.delete([key for key, stamp in loose if _is_partial(key) and time.time() - stamp.changed_s > UNCLAIMED_S])


def _strike_off(output: Output, log_id: str, versions: Collection[str]) -> bool:
    """Note in the manifest that these can no longer be restored. False if one has come back into use meanwhile."""

    def change(manifest: Manifest | None) -> Manifest:
        assert manifest
        if {manifest.current, manifest.uncorrected, manifest.latest} & set(versions):
            return manifest
        return manifest.model_copy(update={"collected": sorted({*manifest.collected, *versions})})

    return not versions or not output.manifest(log_id) or set(versions) <= set(output.update(log_id, change).collected)


def own_files(output: Output, log_id: str) -> dict[str, Stamp]:
    """In the order in which to delete them: what readers look at comes first."""
    store, files = output.store, dict[str, Stamp]()
    for key in (manifest_key(log_id), *mirror_keys(log_id), report_key(log_id)):
        folder, _, name = key.partition("/")
        files |= {key: stamp} if (stamp := store.stamp(key)) else {}
        if "://" not in store.address:  # a killed writer leaves its half of a file there
            files |= {key: stamp for key, stamp in store.walk(folder).items() if key.startswith(f"{folder}/.{name}.")}
    for top in LOG_FOLDERS:
        files |= store.walk(f"{top}/{file_name(log_id)}")
    return files


def cached_images(output: Output, log_id: str, caches: Iterable[str]) -> dict[str, set[str]]:
    """By cache, the content keys under which it may hold this log's 2D boxes."""
    store, contents, addresses = output.store, set(), {output.store.url("cache"), *caches}
    for key in store.walk(f"versions/{file_name(log_id)}"):
        if key.endswith("/version.json"):
            contents |= set(Version.load(store, key).files.sha256.values())
    for key in store.walk(f"{work_folder(log_id)}/{Use.FOLDER}"):
        if not _is_partial(key):
            use = Use.load(store, key)
            contents |= set(use.contents)
            addresses.add(use.cache)
    return dict.fromkeys(addresses, contents)


def erase(output: Output, log_id: str, caches: Iterable[str] = ()) -> None:
    """May be repeated after a crash: the lists of cached images are deleted only after those images' entries."""
    for address, contents in cached_images(output, log_id, caches).items():
        DetectionCache.remove(open_store(address), contents)
    remove_from_snapshots(output, log_id)
    output.store.delete([*own_files(output, log_id), INDEX, *evaluations_of(output, log_id)])


def forget(output: Output, log_id: str, caches: Iterable[str] = ()) -> None:
    """The tombstone comes first, so that no run can publish the log again while its files go."""
    output.store.write(tombstone_key(log_id), Tombstone(log_id=log_id, time=now()).encode())
    erase(output, log_id, caches)
