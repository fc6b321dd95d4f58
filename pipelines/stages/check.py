"""The checks that need no ground truth. Those of the labels read the very tables that are to be published."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from numpy import ndarray

from ...models.checks import Check
from ...models.checks.agreement import check_agreement
from ...models.checks.drift import Profile, check_drift, profile_of
from ...models.checks.gaps import check_gaps
from ...models.checks.plausibility import NAME as PLAUSIBILITY
from ...models.checks.plausibility import check_boxes
from ...models.naming import Naming
from ...models.scene import Boxes
from ...storage.named_tables import with_standard_names
from ...storage.tables import CENTRE, FRAMES, LABELS, ROTATION, SIZE, SPREAD, VELOCITY, track_numbers

__all__ = ["Profile", "check_agreement", "check_drift", "check_gaps", "check_plausibility", "check_schema", "profile"]

Tables = Mapping[str, pa.Table]
SCHEMAS = {"labels": LABELS, "review": LABELS, "frames": FRAMES}
_MAY_BE_NULL = {"num_interior_pts"}


def _columns(table: pa.Table, *names: str) -> ndarray:
    return np.stack([table[name].to_numpy() for name in names], axis=1)


def _poses(frames: pa.Table) -> ndarray:
    return np.array(frames["world_from_ego"].to_pylist(), float).reshape(-1, 4, 4)


def _form_faults(tables: Tables) -> Iterator[str]:
    for name, schema in SCHEMAS.items():
        if name not in tables:
            yield f"there is no {name} table"
        elif not tables[name].schema.equals(schema):
            differing = sorted({field.name for field in set(tables[name].schema) ^ set(schema)})
            yield f"{name} differs from its schema in {', '.join(differing) or 'the order of columns'}"
        else:
            empty = (column for column in schema.names if tables[name][column].null_count)
            yield from (f"{name}.{column} has empty cells" for column in empty if column not in _MAY_BE_NULL)


def _value_faults(tables: Tables) -> Iterator[str]:
    boxes, frames = pa.concat_tables([tables["labels"], tables["review"]]), tables["frames"]
    times_ns, score = frames["timestamp_ns"].to_numpy(), boxes["score"].to_numpy()
    rotations = _poses(frames)[:, :3, :3]

    def distinct(*names: str) -> int:
        return len(boxes.group_by(list(names)).aggregate([]))

    rules = {
        "a box has a number that is not finite": np.isfinite(_columns(boxes, *CENTRE, *SIZE, *VELOCITY, *SPREAD)),
        "a size is not positive": _columns(boxes, *SIZE) > 0,
        "an uncertainty is negative": _columns(boxes, *SPREAD) >= 0,
        "a score is outside [0, 1]": (score >= 0) & (score <= 1),
        "a quaternion is not of unit length": np.abs(np.linalg.norm(_columns(boxes, *ROTATION), axis=1) - 1) < 1e-3,
        "a box has a time that no frame has": np.isin(boxes["timestamp_ns"].to_numpy(), times_ns),
        "a track has two boxes in one frame": distinct("track_uuid", "timestamp_ns") == len(boxes),
        "the frames' times do not increase": np.diff(times_ns) > 0,
        "a pose is not rigid": np.abs(rotations @ rotations.transpose(0, 2, 1) - np.eye(3)) < 1e-2,
        **{
            f"the rows differ in {name}": len({*boxes[name].unique(), *frames[name].unique()}) <= 1
            for name in ("log_id", "version_id")
        },
    }
    yield from (fault for fault, holds in rules.items() if not np.all(holds))


def check_schema(tables: Tables) -> Check:
    faults = list(_form_faults(tables)) or list(_value_faults(tables))
    figures = {f"{name}_rows": float(len(table)) for name, table in tables.items()}
    return Check("schema", not faults, bool(faults), "; ".join(faults) or "the tables are valid", figures)


def _accepted(tables: Tables, naming: Naming | None) -> Boxes:
    labels = with_standard_names(tables["labels"], naming or Naming())
    return Boxes.of(
        np.searchsorted(tables["frames"]["timestamp_ns"].to_numpy(), labels["timestamp_ns"].to_numpy()),
        labels["category"].to_numpy(),
        _columns(labels, *CENTRE),
        _columns(labels, *SIZE),
        2 * np.arctan2(*_columns(labels, "qz", "qw").T),
        track=track_numbers(labels["track_uuid"].to_pylist()),
        velocity_mps=_columns(labels, *VELOCITY),
        num_points=labels["num_interior_pts"].fill_null(-1).to_numpy(),
        score=labels["score"].to_numpy(),
        observed=labels["observed"].to_numpy(),
    )


def check_plausibility(tables: Tables, naming: Naming | None = None) -> Check:
    if not check_schema(tables).passed:
        return Check(PLAUSIBILITY, True, False, "not enough evidence: the tables are not valid", conclusive=False)
    times_ns = tables["frames"]["timestamp_ns"].to_numpy()
    return check_boxes(_accepted(tables, naming), (times_ns - times_ns[:1]) * 1e-9, _poses(tables["frames"]))


def profile(tables: Tables, naming: Naming | None = None) -> Profile:
    """What `check_drift` compares. Tables that are not valid have an empty one."""
    if not check_schema(tables).passed:
        return {}
    rigs = tables["frames"]["sensors"].to_pylist()
    has_lidar = [any(sensor["kind"] == "lidar" and sensor["sha256"] for sensor in rig) for rig in rigs]
    return profile_of(_accepted(tables, naming), len(tables["review"]), has_lidar)
