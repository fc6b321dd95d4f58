"""A nuScenes archive's annotations. Labeling never reads them."""

from collections.abc import Callable

import numpy as np

from ...models.drive import DriveLog
from ...models.scene import Boxes
from ..errors import BadInput, reading
from .nuscenes_boxes import boxes_from_rows
from .nuscenes_tables import Row, Tables

MAX_VELOCITY_GAP_S = 1.5  # the devkit's, for each neighbour that an annotation has


def _velocity(tables: Tables, row: Row) -> list[float]:
    first, last = (tables.row("sample_annotation", row[side]) if row[side] else row for side in ("prev", "next"))
    start, end = (tables.row("sample", each["sample_token"])["timestamp"] for each in (first, last))
    gap_s = (end - start) * 1e-6
    if not 0 < gap_s <= MAX_VELOCITY_GAP_S * (bool(row["prev"]) + bool(row["next"])):
        return [0.0, 0.0]
    return [(b - a) / gap_s for a, b in zip(first["translation"][:2], last["translation"][:2], strict=True)]


def detection_name(category: str) -> str | None:
    # Importing the devkit takes seconds, and labeling has no use for it.
    from nuscenes.eval.detection.constants import DETECTION_NAMES
    from nuscenes.eval.detection.utils import category_to_detection_name

    return category if category in DETECTION_NAMES else category_to_detection_name(category)


def rack_name(category: str) -> str | None:
    return category if category == "static_object.bicycle_rack" else None


def read_truth(
    tables: Tables, log: DriveLog, name_of: Callable[[str], str | None] = detection_name, with_radar: bool = False
) -> Boxes:
    """Boxes of the categories that `name_of` has a name for. Tracks are numbered in order of appearance."""
    if not tables.annotations:
        raise BadInput(f"{tables.name('sample_annotation')}: holds no annotations")
    frames, categories, attributes = [], [], []
    rows: list[Row] = []
    tracks: dict[str, int] = {}
    with reading(tables.name("sample_annotation")):
        for index, frame in enumerate(log.frames):
            for row in tables.annotations.get(frame.frame_id, []):
                name = tables.row("category", tables.row("instance", row["instance_token"])["category_token"])["name"]
                if category := name_of(name):
                    frames.append(index)
                    rows.append(row | {"velocity": _velocity(tables, row)})
                    categories.append(category)
                    attributes.append("".join(tables.row("attribute", t)["name"] for t in row["attribute_tokens"][:1]))
        return boxes_from_rows(
            log,
            frames,
            rows,
            categories,
            track=np.array([tracks.setdefault(row["instance_token"], len(tracks)) for row in rows], np.int64),
            attribute=np.array(attributes, str),
            num_points=np.array(
                [row["num_lidar_pts"] + (row["num_radar_pts"] if with_radar else 0) for row in rows], np.int64
            ),
        )
