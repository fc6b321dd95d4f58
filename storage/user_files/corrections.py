"""Corrections that were made elsewhere, as Parquet with the columns of our labels."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...models.drive import DriveLog
from ...models.naming import Naming
from ...models.review import edits
from ...models.review.edits import Edit
from ...models.review.labels import Labels
from ...models.review.matching import Neighbourhood
from ..errors import reading
from ..store import read_file
from ..tables import CENTRE, ROTATION, SIZE, decode_table, table_boxes, with_column

MAX_ROWS = 2_000_000
MAX_TEXT = 200
MAX_SIZE_M, MAX_RANGE_M = 100.0, 1000.0  # beyond these, the unit or the frame is wrong
ACTIONS = ("accept", "reject", "flip")
TEXTS = ("log_id", "track_uuid", "action", "category", "attribute", "author")
GEOMETRY = (*CENTRE, *SIZE, *ROTATION)


def _texts(table: pa.Table, name: str) -> pa.Array:
    if name not in table.column_names:
        return pa.repeat("", len(table))
    coded = table[name].cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
    texts = [unicodedata.normalize("NFC", text.strip()) for text in coded.dictionary.to_pylist()]
    if odd := [text for text in texts if len(text) > MAX_TEXT or not text.isprintable()]:
        raise ValueError(f"{name} {odd[0][:40]!r} has control characters, or over {MAX_TEXT} characters")
    return pa.array([text.lower() for text in texts] if name == "action" else texts, pa.string()).take(coded.indices)


def _cleaned(table: pa.Table) -> pa.Table:
    """Text columns are all there, without nulls. Other columns have no NaN, and times are integers."""
    names = [name.strip().lower() for name in table.column_names]
    if len(set(names)) < len(names):
        raise ValueError(f"has two columns called {next(name for name in names if names.count(name) > 1)}")
    table = table.rename_columns(names)
    columns = {name: _texts(table, name) for name in TEXTS}
    for name in {*GEOMETRY, "vx_mps", "vy_mps", "timestamp_ns", "num_interior_pts"} & set(names):
        column = table[name]
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        if pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("ns", column.type.tz))
        try:
            columns[name] = column.cast(pa.int64() if name.endswith(("_ns", "_pts")) else pa.float64(), safe=False)
        except pa.ArrowException as error:
            raise ValueError(f"{name} does not hold numbers: {error}") from error
    table = pa.table(columns)
    is_empty = np.all([pc.fill_null(pc.equal(c.cast(pa.string()), ""), True).to_numpy() for c in table.columns], axis=0)
    for name in ("log_id", "track_uuid"):
        if name not in names:
            raise KeyError(name)
        if len(lacking := np.flatnonzero(pc.equal(table[name], "").to_numpy() & ~is_empty)):
            raise ValueError(f"row {lacking[0] + 1} has no {name}")
    if odd := set(table["action"].unique().to_pylist()) - {"", *ACTIONS}:
        raise ValueError(f"action {min(odd)!r} is none of {', '.join(ACTIONS)}")
    return table.filter(~is_empty)


def _groups(table: pa.Table, name: str) -> Iterator[tuple[str, pa.Table]]:
    table = table.sort_by(name)
    values, starts, counts = np.unique(table[name].to_numpy().astype(str), return_index=True, return_counts=True)
    return ((str(value), table.slice(start, n)) for value, start, n in zip(values, starts, counts, strict=True))


def _only(rows: pa.Table, name: str) -> str:
    if len(values := sorted(set(rows[name].to_pylist()) - {""})) > 1:
        raise ValueError(f"has more than one {name}: {', '.join(values[:3])}")
    return values[0] if values else ""


def _known(category: str, classes: Sequence[str]) -> str:
    found = [category] if category in classes else [name for name in classes if name.casefold() == category.casefold()]
    if not found:
        raise ValueError(f"{category!r} is not one of the log's classes: {', '.join(classes)}")
    return found[0]


def _drawn(log: DriveLog, rows: pa.Table, name: str, category: str) -> Labels:
    boxes = table_boxes(log, with_column(rows, "category", [category] * len(rows)))
    if (boxes.frame < 0).any():
        time_ns = rows["timestamp_ns"][int(boxes.frame.argmin())]
        raise ValueError(
            f"no labelled frame has the timestamp_ns {time_ns}; the first has {log.frames[0].timestamp_ns}"
        )
    if len(np.unique(boxes.frame)) < len(boxes):
        raise ValueError("has two boxes in one frame")
    if not ((boxes.size_m > 0) & (boxes.size_m < MAX_SIZE_M)).all():
        raise ValueError(f"a size is not between 0 and {MAX_SIZE_M:.0f} m")
    if np.abs(boxes.centre_m).max() > MAX_RANGE_M:
        raise ValueError(f"a centre is over {MAX_RANGE_M:.0f} m from the vehicle; centres are in its ego frame")
    if (np.abs(np.linalg.norm([rows[axis].to_numpy() for axis in ROTATION], axis=0) - 1) > 0.01).any():
        raise ValueError("a rotation is not a unit quaternion")
    return Labels.certain(boxes, np.full(len(boxes), name)).in_order()


def _is_same(old: Labels, new: Labels) -> bool:
    if not (len(new) and np.array_equal(old.frame, new.frame) and old.category[0] == new.category[0]):
        return False
    gaps = (old.centre_m - new.centre_m, old.size_m - new.size_m, np.sin((old.yaw_rad - new.yaw_rad) / 2))
    return max(np.abs(gap).max() for gap in gaps) < 1e-4 and np.array_equal(old.attribute, new.attribute)


class CorrectionFile:
    def __init__(self, address: str | Path) -> None:
        self.address = address
        with reading(address):
            try:
                self.logs = dict(_groups(_cleaned(decode_table(address, read_file(address), MAX_ROWS)), "log_id"))
            except pa.ArrowException as error:
                raise ValueError(error) from error
            if not self.logs:
                raise ValueError("has no rows")

    def edits(
        self, log: DriveLog, labels: Labels, classes: Sequence[str], naming: Naming, gone: set[str]
    ) -> dict[str, Edit]:
        """One for each author, without what is so already. `gone` are the tracks that corrections have removed."""
        tracks, parts = labels.tracks(), dict[str, list[Edit]]()
        for name, rows in _groups(self.logs[log.log_id], "track_uuid"):
            with reading(f"{self.address}: track {name} of {log.log_id}"):
                if name in gone and _only(rows, "action") == "reject":
                    continue
                old = tracks.get(name, labels[:0])
                texts = rows["category"].to_pylist() if _only(rows, "action") != "reject" else [""] * len(rows)
                rows = with_column(rows, "category", [text and _known(text, classes) for text in texts])
                if category := _only(rows, "category"):
                    is_kept = len(old) and naming.published(old.category[0]) == category
                    category = old.category[0] if is_kept else naming.standard(category)
                new = self._track(log, rows, name, str(category), old, labels)
                # A copy of a table, in which other rows were edited, is no verdict on this track.
                is_copy = not _only(rows, "action") and any(
                    _is_same(each, new) for each in (old, old[old.accepted], old[~old.accepted])
                )
                if not is_copy and not (old.corrected.all() and _is_same(old, new)):
                    parts.setdefault(_only(rows, "author"), []).append(Edit("import", old, new))
        named = labels.corrected & np.isin(labels.uuid, self.logs[log.log_id]["track_uuid"].to_numpy().astype(str))
        return {author: _joined(each, labels[labels.corrected & ~named], tracks) for author, each in parts.items()}

    @staticmethod
    def _track(log: DriveLog, rows: pa.Table, name: str, category: str, old: Labels, labels: Labels) -> Labels:
        action = _only(rows, "action")
        has_boxes = any(rows[column].null_count < len(rows) for column in GEOMETRY if column in rows.column_names)
        if not len(old) and (action == "reject" or not has_boxes):
            raise ValueError("the current version has no such track; ids change when a log is labelled anew")
        if action == "reject":
            return old[:0]
        if not (category or len(old)) or not (category or action or has_boxes):
            raise ValueError("needs a category" if has_boxes else "needs an action, a category or boxes")
        category = category or str(old.category[0])
        new = _drawn(log, rows, name, category) if has_boxes else edits.reclassify(old, category, labels).after
        return edits.flip(new).after if action == "flip" else new


def _joined(parts: Sequence[Edit], corrected: Labels, tracks: dict[str, Labels]) -> Edit:
    """A new track also takes the place of an earlier correction that is mostly where it is."""
    before, after = (Labels.concatenate([getattr(part, side) for part in parts]) for side in ("before", "after"))
    new = after[~np.isin(after.uuid, before.uuid)]
    is_hit = Neighbourhood(corrected).match(new, np.arange(len(new)), np.ones(len(corrected), bool)) >= 0
    names, hits = np.unique(corrected.uuid[is_hit], return_counts=True)
    covered = [tracks[name] for name, n in zip(names, hits, strict=True) if 2 * n > len(tracks[name])]
    return Edit("import", Labels.concatenate([before, *covered]), after)
