"""Which files form which recording, told from their names alone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...store import Stamp

METADATA = "metadata.yaml"
FILE = re.compile(r"(?P<stem>[^.].*?)(?P<kind>\.bag|\.mcap|\.db3)(\.zstd)?(?P<active>\.active)?", re.IGNORECASE)
# `rosbag record --split` numbers its files, and unless it is given a whole name, it dates each of them too.
PART = re.compile(r"(?P<name>.*?)(?P<time>\d{4}(-\d\d){5})?_(?P<number>0|[1-9]\d{0,5})")


@dataclass(frozen=True)
class Recording:
    log_id: str
    parts: tuple[str, ...]  # keys
    files: dict[str, Stamp]  # those too that describe the parts
    metadata: str | None = None  # the key of a ROS 2 bag's
    unfinished: str = ""


def is_part(name: str) -> bool:
    """`rosbag reindex` leaves the damaged file behind as NAME.orig.bag."""
    match = FILE.fullmatch(name)
    return match is not None and not match["stem"].endswith(".orig")


def _number(name: str) -> re.Match[str] | None:
    match = FILE.fullmatch(name)
    return PART.fullmatch(match["stem"]) if match else None


def family(name: str) -> str:
    """What the parts of one split recording have in common."""
    return part["name"] if (part := _number(name)) else re.sub(r"(?i)\.active$", "", name)


def _splits(names: list[str]) -> Iterator[list[str]]:
    families = defaultdict(list)
    for name in names:
        file, part = FILE.fullmatch(name), _number(name)
        if file and part:
            kin = part["name"], bool(part["time"]), file["kind"].lower()
            families[kin].append((part["time"] or "", int(part["number"]), name))
        else:
            yield [name]
    for (_, is_dated, _), members in families.items():
        members.sort()
        if not is_dated and members[0][1]:
            yield from ([name] for *_, name in members)  # drives that are numbered from 1
            continue
        starts = [i for i, member in enumerate(members) if not i or (is_dated and member[1] <= members[i - 1][1])]
        for start, end in zip(starts, [*starts[1:], len(members)], strict=True):
            yield [name for *_, name in members[start:end]]


def _unfinished(parts: list[str], files: Mapping[str, Stamp], is_split: bool) -> str:
    for name in parts:
        if name.lower().endswith(".active"):
            return f"{name} is still being recorded, or its recorder died; if so, run `rosbag reindex` and rename it"
        if (journal := files.get(f"{name}-wal")) and journal.size:
            return f"{name} is still being recorded, or its recorder died; if so, open it once with `sqlite3`"
        if not files[name].size:
            return f"{name} is empty"
    numbers = {int(part["number"]) for name in parts if is_split and (part := _number(name))}
    if numbers and len(numbers) <= max(numbers) - min(numbers):
        missing = next(number for number in range(min(numbers), max(numbers)) if number not in numbers)
        return f"its part {missing} is missing; if the files are separate drives, set source.join_splits to false"
    return ""


def recordings_in(folder: str, files: Mapping[str, Stamp], join_splits: bool) -> Iterator[Recording]:
    """`files` are those directly in the folder, by name. `folder` is empty or ends in a slash."""

    def recording(log_id: str, parts: list[str], metadata: bool = False, unfinished: str = "") -> Recording:
        own = {folder + file: files[file] for file in ([*parts, METADATA] if metadata else parts)}
        unfinished = unfinished or _unfinished(parts, files, len(parts) > 1)
        keys = tuple(folder + part for part in parts)
        return Recording(log_id, keys, own, folder + METADATA if metadata else None, unfinished)

    names = sorted(filter(is_part, files))
    ros2 = [file for file in names if not file.lower().removesuffix(".active").endswith(".bag")] if folder else []
    if ros2 and METADATA in files:
        yield recording(folder[:-1], ros2, metadata=True)
    elif ros2 := [f for f in ros2 if (part := _number(f)) and folder[:-1].rpartition("/")[2] == part["name"]]:
        cause = f"it has no {METADATA}, so it is still being recorded or copied; if not, run `ros2 bag reindex`"
        yield recording(folder[:-1], ros2, unfinished=cause)
    rest = sorted(set(names) - set(ros2))
    for parts in _splits(rest) if join_splits else ([file] for file in rest):
        yield recording(folder + re.sub(r"(?i)\.active$", "", parts[0]), parts)


def catalog(files: Mapping[str, Stamp], join_splits: bool) -> dict[str, Recording]:
    """By log id, from a listing. Hidden files and folders are left out."""
    folders: dict[str, dict[str, Stamp]] = defaultdict(dict)
    for key, stamp in files.items():
        if "/." not in f"/{key}":
            cut = key.rfind("/") + 1
            folders[key[:cut]][key[cut:]] = stamp
    return {r.log_id: r for folder, own in folders.items() for r in recordings_in(folder, own, join_splits)}
