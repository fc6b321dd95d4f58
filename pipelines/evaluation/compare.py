"""Which published boxes are right, by the rule that `score` is a probability of."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float, Int, Shaped
from numpy import ndarray

from ...models.drive import DriveLog, Frame
from ...models.geometry import project, transform, turn
from ...models.scene import Boxes
from ...models.table import Table
from ...storage.errors import BadInput
from ...storage.named_tables import with_standard_names
from ...storage.output import Output
from ...storage.records import Version
from ...storage.sources import Sampling, Source, open_source
from ...storage.sources.nuscenes import NuScenesSource
from ...storage.sources.nuscenes_tables import Tables
from ...storage.sources.nuscenes_truth import rack_name, read_truth
from ...storage.tables import frames_at, table_boxes

RIGHT_WITHIN_M = 1.0
KEYFRAMES_ONLY = Sampling(frame_rate_hz=0)


@dataclass(frozen=True)
class Verdicts(Table):
    """The published boxes that count."""

    category: Shaped[ndarray, " n"]
    range_m: Float[ndarray, " n"]
    score: Float[ndarray, " n"]
    accepted: Bool[ndarray, " n"]
    right: Bool[ndarray, " n"]
    frame: Int[ndarray, " n"]


@dataclass(frozen=True)
class Comparison:
    """One log. Frame numbers are those of the annotated log."""

    version: Version
    tables: Tables
    log: DriveLog
    labels: Boxes
    accepted: Bool[ndarray, " n"]
    truth: Boxes
    racks: Boxes


def ranges_m(boxes: Boxes) -> Float[ndarray, " n"]:
    return np.asarray(np.linalg.norm(boxes.centre_m[:, :2], axis=1))


def published_boxes(output: Output, version: Version, log: DriveLog) -> tuple[Boxes, Bool[ndarray, " n"]]:
    """A version's boxes on the frames of `log`, and which of them are accepted."""
    if not (frames_at(log, output.table(version, "frames")["timestamp_ns"].to_numpy()) >= 0).any():
        raise BadInput(f"{version.log_id}: the source's log of that name has none of the labelled frames")
    labels, review = (with_standard_names(output.table(version, name), version.naming) for name in ("labels", "review"))
    boxes = table_boxes(log, pa.concat_tables([labels, review]))
    return boxes[boxes.frame >= 0], (np.arange(len(boxes)) < len(labels))[boxes.frame >= 0]


def compare(output: Output, versions: Sequence[Version], truth_address: str | None) -> list[Comparison]:
    """With the annotations of `truth_address`, or else of the source that each log was read from."""
    sources: dict[str, Source] = {}
    comparisons = []
    for version in versions:
        address = truth_address or version.origin.address
        if address not in sources:
            sources[address] = open_source(address, KEYFRAMES_ONLY)
        source = sources[address]
        if not isinstance(source, NuScenesSource):
            raise BadInput(f"{address}: annotations are read from nuScenes tables only; name such with --truth")
        log = source.read(version.origin.log_id)
        tables = source.scene(log.log_id)[0]
        truth, racks = read_truth(tables, log, with_radar=True), read_truth(tables, log, rack_name)
        comparisons.append(Comparison(version, tables, log, *published_boxes(output, version, log), truth, racks))
    return comparisons


def in_view(frame: Frame, centre_world_m: Float[ndarray, "n 3"]) -> Bool[ndarray, " n"]:
    """Data sets with one camera, like KITTI, are annotated only where it looks. Others are annotated all round."""
    if len(frame.images) != 1:
        return np.ones(len(centre_world_m), bool)
    (image,) = frame.images
    pixels, depth = project(image.intrinsics, transform(np.linalg.inv(image.world_from_sensor), centre_world_m))
    return np.asarray((depth > 0) & (pixels[:, 0] >= 0) & (pixels[:, 0] < image.width))


def is_racked(boxes: Boxes, racks: Boxes) -> Bool[ndarray, " n"]:
    """nuScenes' annotators box a rack, and not the cycles in it."""
    inside = np.zeros(len(boxes), bool)
    for frame, centre_m, size_m, yaw_rad in zip(racks.frame, racks.centre_m, racks.size_m, racks.yaw_rad, strict=True):
        inside |= (np.abs(turn(boxes.centre_m - centre_m, -yaw_rad)) <= size_m / 2).all(axis=1) & (boxes.frame == frame)
    return np.asarray(inside & np.isin(boxes.category, ["bicycle", "motorcycle"]))


def is_scored(comparison: Comparison, boxes: Boxes) -> Bool[ndarray, " n"]:
    """nuScenes' protocol: one of its classes, within that class's range, and no cycle in a rack."""
    from nuscenes.eval.common.config import config_factory

    class_range = config_factory("detection_cvpr_2019").class_range
    scored = ranges_m(boxes) < np.array([class_range.get(name, 0) for name in boxes.category])
    for index, frame in enumerate(comparison.log.frames):
        here = boxes.frame == index
        scored[here] &= in_view(frame, transform(frame.world_from_ego, boxes.centre_m[here]))
    return np.asarray(scored & ~is_racked(boxes, comparison.racks))


def match(labels: Boxes, truth: Boxes) -> Int[ndarray, " n"]:
    """Give each label, best score first, the nearest free true box that makes it right, or -1."""
    matched, is_free = np.full(len(labels), -1), np.ones(len(truth), bool)
    by_frame = {frame: np.flatnonzero(truth.frame == frame) for frame in np.unique(labels.frame)}
    for i in np.argsort(-labels.score, kind="stable"):
        near = by_frame[labels.frame[i]]
        near = near[is_free[near] & (truth.category[near] == labels.category[i])]
        distance_m = np.linalg.norm(truth.centre_m[near, :2] - labels.centre_m[i, :2], axis=1)
        if len(near) and distance_m.min() < RIGHT_WITHIN_M:
            matched[i] = near[distance_m.argmin()]
            is_free[matched[i]] = False
    return matched


def judge(comparison: Comparison) -> tuple[Verdicts, Boxes]:
    """The verdicts, and the true boxes that could be found. A true box without points counts neither way."""
    scored = is_scored(comparison, comparison.labels)
    labels, truth = comparison.labels[scored], comparison.truth[is_scored(comparison, comparison.truth)]
    matched = match(labels, truth)
    accepted = comparison.accepted[scored]
    verdicts = Verdicts(labels.category, ranges_m(labels), labels.score, accepted, matched >= 0, labels.frame)
    return verdicts[~np.isin(matched, np.flatnonzero(truth.num_points == 0))], truth[truth.num_points != 0]
