"""A team's own 3D detections: a nuScenes submission, or Parquet with the columns of our labels."""

import json
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...models.drive import DriveLog
from ...models.scene import Boxes
from ...models.taxonomy import CLASSES
from ..errors import reading
from ..sources.nuscenes_boxes import boxes_from_rows
from ..store import open_store, read_file
from ..tables import decode_table, table_boxes, track_numbers

MAX_ROWS = 50_000_000


def _parquet_files(address: str | Path) -> list[str]:
    """Those in a folder. Of an output folder, these are its labels and its review."""
    store = open_store(address)
    folders = ["labels/", "review/"] if "labels/" in store.children() else [""]
    return [store.url(f + name) for f in folders for name in store.children(f) if name.lower().endswith(".parquet")]


def _either(row: dict[str, Any], column: str) -> Any:
    """Detection and tracking submissions name their columns differently."""
    return row[f"tracking_{column}" if f"tracking_{column}" in row else f"detection_{column}"]


class ProposalFile:
    def __init__(self, address: str | Path) -> None:
        self.address = address
        self._results: dict[str, list[dict[str, Any]]] = {}
        self._table: pa.Table | None = None
        with reading(address):
            if str(address).lower().endswith(".json"):
                self._results = dict(json.loads(read_file(address))["results"].items())
            else:
                files = _parquet_files(address) or [str(address)]
                tables = [decode_table(file, read_file(file), MAX_ROWS) for file in files]
                self._table = pa.concat_tables(tables, promote_options="permissive")
                if "log_id" not in self._table.column_names:
                    raise KeyError("log_id")

    def for_log(self, log: DriveLog) -> Boxes:
        with reading(self.address):
            boxes = self._from_results(log) if self._table is None else self._from_table(log, self._table)
            if not ((boxes.score >= 0) & (boxes.score <= 1)).all():
                raise ValueError("scores must lie between 0 and 1")
            if (boxes.size_m <= 0).any():
                raise ValueError("a box has a size that is not positive")
            names = [unicodedata.normalize("NFC", name.strip()) for name in boxes.category.tolist()]
            if not all(name and name.isprintable() for name in names):
                raise ValueError("a class name is empty or has control characters")
        return replace(boxes, category=np.array([n.lower() if n.lower() in CLASSES else n for n in names], str))

    def _from_results(self, log: DriveLog) -> Boxes:
        listed = [index for index, frame in enumerate(log.frames) if frame.frame_id in self._results]
        if not listed:
            raise ValueError(f"lists no frame of {log.log_id}, such as {log.frames[0].frame_id}")
        pairs = [(index, row) for index in listed for row in self._results[log.frames[index].frame_id]]
        rows = [row for _, row in pairs]
        return boxes_from_rows(
            log,
            [index for index, _ in pairs],
            rows,
            [_either(row, "name").strip() for row in rows],
            score=np.array([_either(row, "score") for row in rows], float),
            attribute=np.array([row.get("attribute_name") or "" for row in rows], str),
            track=track_numbers([str(row.get("tracking_id", "")) for row in rows]),
        )

    def _from_table(self, log: DriveLog, table: pa.Table) -> Boxes:
        """Rows between the log's frames are left out: a detector may have run at a higher rate than we sample."""
        boxes = table_boxes(log, table.filter(pc.equal(table["log_id"].cast(pa.string()), log.log_id)))
        if not (boxes.frame >= 0).any():
            raise ValueError(
                f"no row has the log_id {log.log_id} and a frame's time, such as {log.frames[0].timestamp_ns}"
            )
        return boxes[boxes.frame >= 0]
