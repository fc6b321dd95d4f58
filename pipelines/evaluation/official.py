"""nuScenes' detection and tracking metrics, computed by its devkit on any choice of scenes."""

import io
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from nuscenes import NuScenes
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.common.data_classes import EvalBoxes
from nuscenes.eval.detection.algo import accumulate, calc_ap
from nuscenes.eval.detection.evaluate import DetectionEval
from nuscenes.eval.tracking.evaluate import TrackingEval

from ...storage.export.nuscenes_writer import CATEGORY_NAMES, write_tables
from ...storage.export.results import results
from ...storage.sources.nuscenes_boxes import submission_meta
from ...storage.sources.nuscenes_tables import Row, Tables
from ...storage.store import FolderStore
from .compare import Comparison, in_view

VERSION, SPLIT = "v1.0-subset", "splatlabel"
CONFIGS = {"detection": config_factory("detection_cvpr_2019"), "tracking": config_factory("tracking_nips_2019")}


def submission(comparisons: Sequence[Comparison], task: str) -> dict[str, Any]:
    """As `export` writes it, but for the boxes that lie where nothing was annotated."""
    found = {}
    for each in comparisons:
        rows = results(each.log, each.labels, task, partial("{}/{}".format, each.log.log_id))
        for frame in each.log.frames:
            found[frame.frame_id] = [r for r in rows[frame.frame_id] if in_view(frame, np.array([r["translation"]]))[0]]
    return {"meta": submission_meta(camera=True, lidar=True), "results": found}


def _write_subset(comparisons: Sequence[Comparison], root: Path) -> None:
    """The tables of just these scenes, as a custom split. The devkit reads neither S3 nor part of an archive."""
    subset: dict[str, dict[str, Row]] = defaultdict(dict)
    frames = {frame.frame_id: frame for each in comparisons for frame in each.log.frames}

    def copy(tables: Tables, name: str, wanted: Callable[[Row], bool] = bool) -> None:
        tables.scan(name, lambda row: subset[name].update({row["token"]: row} if wanted(row) else {}))

    def copy_named(tables: Tables, name: str, by: str) -> None:
        tokens = {row[f"{name}_token"] for row in subset[by].values()}
        copy(tables, name, lambda row: row["token"] in tokens)

    for tables in dict.fromkeys(each.tables for each in comparisons):
        for name in ("attribute", "calibrated_sensor", "category", "instance", "log", "sensor"):
            copy(tables, name)
        copy(tables, "sample", lambda row: row["token"] in frames)
        copy(tables, "sample_annotation", lambda row: row["sample_token"] in frames)
        copy(tables, "sample_data", lambda row: row["sample_token"] in frames and row["is_key_frame"])
        copy_named(tables, "scene", by="sample")
        copy_named(tables, "ego_pose", by="sample_data")
    for row in subset["category"].values():
        row["name"] = CATEGORY_NAMES.get(row["name"], row["name"])
    for row in subset["sample_annotation"].values():
        if not in_view(frames[row["sample_token"]], np.array([row["translation"]]))[0]:
            row.update(num_lidar_pts=0, num_radar_pts=0)  # which makes the devkit leave it out
    # The devkit measures range from the ego pose of a channel with this name.
    leaders = {frame.sweeps[0].sensor for frame in frames.values() if frame.sweeps}
    for row in subset["sensor"].values():
        row["channel"] = "LIDAR_TOP" if row["channel"] in leaders else row["channel"]
    store = FolderStore(root)
    write_tables(store, VERSION, subset)
    store.write(f"{VERSION}/splits.json", json.dumps({SPLIT: [r["name"] for r in subset["scene"].values()]}).encode())


def _ap_within(evaluation: DetectionEval, category: str, near_m: float, far_m: float) -> float | None:
    truth, labels, config = EvalBoxes(), EvalBoxes(), evaluation.cfg
    for kept, every in ((truth, evaluation.gt_boxes), (labels, evaluation.pred_boxes)):
        for token in every.sample_tokens:
            kept.add_boxes(
                token, [b for b in every[token] if near_m <= b.ego_dist < far_m and b.detection_name == category]
            )
    if not truth.all:
        return None
    curves = (accumulate(truth, labels, category, config.dist_fcn_callable, limit) for limit in config.dist_ths)
    return float(np.mean([calc_ap(curve, config.min_recall, config.min_precision) for curve in curves]))


def official_metrics(
    comparisons: Sequence[Comparison], submissions: dict[str, dict[str, Any]], bands_m: Sequence[tuple[float, float]]
) -> dict[str, Any]:
    """The devkit's summary for each task that has a box to score, and detection AP by class and band of range."""
    report: dict[str, Any] = {}
    with TemporaryDirectory(prefix="splatlabel-") as folder, redirect_stderr(io.StringIO()):  # its progress bars
        _write_subset(comparisons, Path(folder))
        for task, content in submissions.items():
            if not any(content["results"].values()):  # the devkit raises on this
                continue
            path = Path(folder, f"{task}.json")
            path.write_text(json.dumps(content))
            if task == "tracking":
                tracking = TrackingEval(CONFIGS[task], str(path), SPLIT, folder, VERSION, folder, verbose=False)
                report[task] = tracking.evaluate()[0].serialize()
                continue
            archive = NuScenes(VERSION, folder, verbose=False)
            detection = DetectionEval(archive, CONFIGS[task], str(path), SPLIT, folder, verbose=False)
            report[task] = detection.evaluate()[0].serialize()
            report["ap_by_range"] = {
                name: [_ap_within(detection, name, *band) for band in bands_m]
                for name in sorted({box.detection_name for box in detection.gt_boxes.all})
            }
    return report
