"""The Parquet tables: labels (and review, which is the same) and frames."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy import ndarray

from ..models.drive import Capture, DriveLog, Frame, Image, Lens, Sensors, Sweep
from ..models.review.labels import Labels, Timeline
from ..models.scene import Boxes
from .errors import reading
from .records import FORMAT_VERSION, Inventory

METADATA = {"splatlabel.format_version": str(FORMAT_VERSION)}
CENTRE, SIZE, VELOCITY = ("tx_m", "ty_m", "tz_m"), ("length_m", "width_m", "height_m"), ("vx_mps", "vy_mps")
ROTATION, SPREAD = ("qw", "qx", "qy", "qz"), ("centre_std_m", "size_std_m", "yaw_std_rad")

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
    """What a log's labels claim, in frames where a sensor that finds objects was working."""

    classes: Sequence[str]
    range_m: float
    sensors: Collection[str]  # those that gave evidence
    needs_camera: bool


def encode_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue())


def decode_table(name: object, data: bytes, max_rows: int | None = None) -> pa.Table:
    """A few kilobytes of Parquet can hold billions of equal rows."""
    with reading(name):
        try:
            file = pq.ParquetFile(pa.BufferReader(data))
            if max_rows and file.metadata.num_rows > max_rows:
                raise ValueError(f"{file.metadata.num_rows:,} rows are over the limit of {max_rows:,}")
            return file.read()
        except (OSError, pa.ArrowException) as error:  # the bytes are in memory, so the fault is theirs
            raise ValueError(f"not readable as Parquet: {error}") from error


def label_table(log: DriveLog, version_id: str, boxes: Boxes, track_uuids: Mapping[int, str]) -> pa.Table:
    """Of a model's boxes."""
    boxes = boxes[np.lexsort((boxes.track, boxes.frame))]
    return _box_table(log, version_id, boxes, [track_uuids[t] for t in boxes.track.tolist()], ["model"] * len(boxes))


def corrected_table(log: DriveLog, version_id: str, labels: Labels) -> pa.Table:
    origins = np.where(labels.corrected, "correction", "model").tolist()
    return _box_table(log, version_id, labels, labels.uuid.tolist(), origins)


def with_column(table: pa.Table, name: str, values: Sequence[Any]) -> pa.Table:
    field = table.schema.field(name)
    return table.set_column(table.column_names.index(name), field, pa.array(values, field.type))


def _box_table(log: DriveLog, version_id: str, boxes: Boxes, uuids: list[str], origins: list[str]) -> pa.Table:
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
        "track_uuid": uuids,
        "timestamp_ns": [log.frames[frame].timestamp_ns for frame in boxes.frame],
        "category": boxes.category.tolist(),
        "attribute": boxes.attribute.tolist(),
        **{name: column.astype(np.float32) for name, column in numbers},
        "num_interior_pts": pa.array(boxes.num_points.astype(np.int32), mask=boxes.num_points < 0),
        "observed": boxes.observed,
        "origin": origins,
    }
    return pa.table(columns, LABELS)


def frames_at(log: DriveLog, times_ns: ndarray) -> ndarray:
    """The index of the frame at each time, or -1."""
    return Timeline.of(log).frames_at(times_ns)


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


def table_labels(log: DriveLog, labels: pa.Table, review: pa.Table) -> Labels:
    """Every column of a version's own two tables, row by row."""
    table = pa.concat_tables([labels, review])
    more = {name: table[name].to_numpy().astype(float) for name in SPREAD}
    return Labels(
        **replace(table_boxes(log, table), observed=table["observed"].to_numpy(), **more).columns(),
        uuid=table["track_uuid"].to_numpy().astype(str),
        accepted=np.arange(len(table)) < len(labels),
        corrected=table["origin"].to_numpy() == "correction",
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


def _capture(row: Mapping[str, Any]) -> Capture:
    common = {"sensor": row["name"], "path": row["path"], "timestamp_ns": row["timestamp_ns"]}
    common |= {name: np.reshape(row[name], (4, 4)) for name in ("world_from_ego", "ego_from_sensor")}
    if row["kind"] != "camera":
        return Sweep(**common)
    intrinsics, width, height, lens = np.reshape(row["intrinsics"], (3, 3)), row["width"], row["height"], None
    if row["distortion_model"]:
        from .sources.lens import pinhole_for  # the readers of sources import this module

        lens = Lens(row["distortion_model"], tuple(row["distortion"]), intrinsics, width, height)
        intrinsics, width, height = pinhole_for(lens)
    return Image(**common, intrinsics=intrinsics, width=width, height=height, lens=lens)


def logged(frames: pa.Table) -> DriveLog:
    """The keyframes that a frames table describes, without their lost captures. It has no sensors to read."""
    rows, made = frames.to_pylist(), []
    for row in rows:
        captures = [_capture(each) for each in row["sensors"] if not each["fault"]]
        images = tuple(each for each in captures if isinstance(each, Image))
        sweeps = tuple(each for each in captures if isinstance(each, Sweep))
        pose = np.reshape(row["world_from_ego"], (4, 4))
        made.append(Frame(row["frame_id"], row["timestamp_ns"], pose, True, images, sweeps))
    return DriveLog(rows[0]["log_id"], tuple(made), cast(Sensors, None))


def frame_table(log: DriveLog, version_id: str, files: Inventory, coverage: Coverage) -> pa.Table:
    """A row for each keyframe of a log that still has its lost captures."""
    rows = []
    for frame in (frame for frame in log.frames if frame.is_key):
        lidars, cameras = (
            [c.sensor for c in captures if c.path not in files.lost and c.sensor in coverage.sensors]
            for captures in (frame.sweeps, frame.images)
        )
        is_covered = cameras or (lidars and not coverage.needs_camera)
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
