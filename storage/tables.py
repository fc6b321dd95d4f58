"""The Parquet tables: labels (and review, which is the same) and frames."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy import ndarray

from ..models.drive import Capture, DriveLog, Image
from ..models.scene import Boxes
from .errors import reading
from .records import FORMAT_VERSION, Inventory

METADATA = {"splatlabel.format_version": str(FORMAT_VERSION)}
CENTRE, SIZE, VELOCITY = ("tx_m", "ty_m", "tz_m"), ("length_m", "width_m", "height_m"), ("vx_mps", "vy_mps")
ROTATION, SPREAD = ("qw", "qx", "qy", "qz"), ("centre_std_m", "size_std_m", "yaw_std_rad")
SAME_FRAME_NS = 1_000_000  # some formats keep only microseconds, or seconds in a float64

LABELS = pa.schema(
    [
        *((name, pa.string()) for name in ("log_id", "version_id", "track_uuid")),
        ("timestamp_ns", pa.int64()),
        *((name, pa.string()) for name in ("category", "attribute")),
        *((name, pa.float32()) for name in (*CENTRE, *ROTATION, *SIZE, *VELOCITY)),
        ("num_interior_pts", pa.int32()),
        *((name, pa.float32()) for name in ("score", *SPREAD)),
        ("observed", pa.bool_()),
        ("origin", pa.string()),
    ],
    METADATA,
)

MATRIX = pa.list_(pa.float64())  # row by row
SENSOR = pa.struct(
    [
        *((name, pa.string()) for name in ("name", "kind", "path", "sha256", "fault")),
        ("timestamp_ns", pa.int64()),
        *((name, MATRIX) for name in ("world_from_ego", "ego_from_sensor", "intrinsics")),
        *((name, pa.int32()) for name in ("width", "height")),
        ("distortion_model", pa.string()),
        ("distortion", pa.list_(pa.float64())),
    ]
)
FRAMES = pa.schema(
    [
        *((name, pa.string()) for name in ("log_id", "version_id")),
        ("timestamp_ns", pa.int64()),
        ("frame_id", pa.string()),
        ("world_from_ego", MATRIX),
        ("sensors", pa.list_(SENSOR)),
        ("covered_classes", pa.list_(pa.string())),
        ("covered_range_m", pa.float32()),
        ("working_sensors", pa.list_(pa.string())),
    ],
    METADATA,
)


@dataclass(frozen=True)
class Coverage:
    """What a log's labels claim, in frames where all the kinds of sensor that it needs were working."""

    classes: Sequence[str]
    range_m: float
    sensors: Collection[str]  # those that gave evidence
    needs_camera: bool


def encode_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue())


def decode_table(name: object, data: bytes) -> pa.Table:
    with reading(name):
        try:
            return pq.ParquetFile(pa.BufferReader(data)).read()
        except (OSError, pa.ArrowException) as error:  # the bytes are in memory, so the fault is theirs
            raise ValueError(f"not readable as Parquet: {error}") from error


def label_table(log: DriveLog, version_id: str, boxes: Boxes, track_uuids: Mapping[int, str]) -> pa.Table:
    boxes = boxes[np.lexsort((boxes.track, boxes.frame))]
    zeros = np.zeros(len(boxes))
    numbers = [
        *zip(CENTRE, boxes.centre_m.T, strict=True),
        *zip(ROTATION, (np.cos(boxes.yaw_rad / 2), zeros, zeros, np.sin(boxes.yaw_rad / 2)), strict=True),
        *zip(SIZE, boxes.size_m.T, strict=True),
        *zip(VELOCITY, boxes.velocity_mps.T, strict=True),
        *((name, getattr(boxes, name)) for name in ("score", *SPREAD)),
    ]
    columns = {
        "log_id": [log.log_id] * len(boxes),
        "version_id": [version_id] * len(boxes),
        "track_uuid": [track_uuids[track] for track in boxes.track.tolist()],
        "timestamp_ns": [log.frames[frame].timestamp_ns for frame in boxes.frame],
        "category": boxes.category.tolist(),
        "attribute": boxes.attribute.tolist(),
        **{name: column.astype(np.float32) for name, column in numbers},
        "num_interior_pts": pa.array(boxes.num_points.astype(np.int32), mask=boxes.num_points < 0),
        "observed": boxes.observed,
        "origin": ["model"] * len(boxes),
    }
    return pa.table(columns, LABELS)


def frames_at(log: DriveLog, times_ns: ndarray) -> ndarray:
    """The index of the frame at each time, or -1."""
    known = np.array([frame.timestamp_ns for frame in log.frames])
    index = np.minimum(np.searchsorted(known, times_ns - SAME_FRAME_NS), len(known) - 1)
    return np.where(np.abs(known[index] - times_ns) <= SAME_FRAME_NS, index, -1)


def table_boxes(log: DriveLog, table: pa.Table) -> Boxes:
    """One box for each row, in order. Its frame is -1 if the log has none at that time.

    Only the time, category, centre, size and rotation must be there. Tracks are numbered in the order of their ids.
    """

    def column(name: str, kind: pa.DataType, default: Any = None) -> ndarray:
        if name not in table.column_names:
            if default is None:
                raise KeyError(name)
            return np.full(len(table), default)
        values = table[name].cast(kind)
        if default is None and values.null_count:
            raise ValueError(f"{name} has empty cells")
        return np.asarray((values if default is None else values.fill_null(default)).to_numpy())

    def numbers(names: Sequence[str], default: float | None = None) -> ndarray:
        values = np.stack([column(name, pa.float64(), default) for name in names], axis=1)
        if not np.isfinite(values).all():
            raise ValueError(f"{', '.join(names)}: not every value is finite")
        return np.asarray(values)

    w, x, y, z = numbers(ROTATION).T
    return Boxes.of(
        frames_at(log, column("timestamp_ns", pa.int64())),
        column("category", pa.string()),
        numbers(CENTRE),
        numbers(SIZE),
        np.arctan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z),
        track=track_numbers(column("track_uuid", pa.string(), "").tolist()),
        attribute=column("attribute", pa.string(), "").astype(str),
        velocity_mps=numbers(VELOCITY, 0.0),
        num_points=column("num_interior_pts", pa.int64(), -1),
        score=numbers(["score"], 1.0)[:, 0],
    )


def track_numbers(ids: Sequence[str]) -> ndarray:
    """An empty id gives -1."""
    numbers = {name: number for number, name in enumerate(sorted(set(ids) - {""}))}
    return np.array([numbers.get(name, -1) for name in ids], np.int64)


def _sensor_row(capture: Capture, files: Inventory) -> dict[str, Any]:
    row: dict[str, Any] = {
        "name": capture.sensor,
        "kind": "lidar",
        "path": capture.path,
        "sha256": files.sha256.get(capture.path),
        "fault": files.lost.get(capture.path),
        "timestamp_ns": capture.timestamp_ns,
        "world_from_ego": capture.world_from_ego.ravel(),
        "ego_from_sensor": capture.ego_from_sensor.ravel(),
    }
    if isinstance(capture, Image):
        row |= {"kind": "camera", "intrinsics": capture.intrinsics.ravel()}
        row |= {"width": capture.width, "height": capture.height}
        if lens := capture.lens:  # the path names the image as it was recorded
            row |= {"intrinsics": lens.intrinsics.ravel(), "width": lens.width, "height": lens.height}
            row |= {"distortion_model": lens.model, "distortion": lens.coefficients}
    return row


def frame_table(log: DriveLog, version_id: str, files: Inventory, coverage: Coverage) -> pa.Table:
    """A row for each keyframe of a log that still has its lost captures."""
    rows = []
    for frame in (frame for frame in log.frames if frame.is_key):
        lidars, cameras = (
            [c.sensor for c in captures if c.path not in files.lost and c.sensor in coverage.sensors]
            for captures in (frame.sweeps, frame.images)
        )
        is_covered = lidars and (cameras or not coverage.needs_camera)
        rows.append(
            {
                "log_id": log.log_id,
                "version_id": version_id,
                "timestamp_ns": frame.timestamp_ns,
                "frame_id": frame.frame_id,
                "world_from_ego": frame.world_from_ego.ravel(),
                "sensors": [_sensor_row(capture, files) for capture in (*frame.sweeps, *frame.images)],
                "covered_classes": list(coverage.classes) if is_covered else [],
                "covered_range_m": coverage.range_m if is_covered else 0.0,
                "working_sensors": lidars + cameras,
            }
        )
    return pa.Table.from_pylist(rows, FRAMES)
