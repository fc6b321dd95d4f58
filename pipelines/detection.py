"""Runs the reference detector over logs, and writes what it finds as a nuScenes submission."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..models.devices import best_device
from ..models.drive import Image
from ..models.reference.batch import Batch, frame_of
from ..models.reference.checkpoint import load_detector
from ..models.reference.config import MOMENTS_S
from ..models.reference.network import Found, Network
from ..models.scene import Boxes
from ..storage.dataset import DriveDataset, LabelledLog
from ..storage.errors import BadInput, reading
from ..storage.sources import Pending
from ..storage.sources.nuscenes_boxes import rows_from_boxes, submission_meta
from ..storage.store import split_address
from .scratch import scratch_folder
from .stages.ingest import check_geometry, readable

Rows = list[dict[str, Any]]


def open_detector(path: Path) -> Network:
    with reading(path):
        return load_detector(path).to(best_device())


def detect_frames(
    network: Network, frames: DriveDataset, span: range, cameras: int = 0
) -> Iterator[tuple[Batch, Found]]:
    """One log's frames in order, each padded to at least so many cameras."""
    device, memory = next(network.parameters()).device, None
    for index in span:
        sample = frames[index]
        if not sample["cameras"]:
            raise BadInput(f"{sample['log_id']} has no camera")
        frame = frame_of(sample, max(cameras, len(sample["cameras"])))
        found, memory = network.detect(Batch.stack([frame]).to(device), memory)
        yield frame, Found(*(field[0].cpu() for field in found))


def detect_log(network: Network, pending: Pending, max_lost_share: float, floor: float) -> dict[str, Rows]:
    """By keyframe, empty ones too. Images that cannot be read are left out, as in labeling."""
    classes, size = network.architecture.classes, network.architecture.image_size
    with scratch_folder() as scratch:
        whole = pending.read(scratch)
        check_geometry(whole)
        results: dict[str, Rows] = {frame.frame_id: [] for frame in whole.frames if frame.is_key}
        log = LabelledLog.of(whole).log.only(lambda capture: isinstance(capture, Image))
        if not any(frame.images for frame in log.frames):
            raise BadInput("it has no images")
        log = readable(log, scratch, max_lost_share)
        frames = DriveDataset([LabelledLog.of(log)], image_size=size, classes=classes, points=False, future_s=MOMENTS_S)
        for index, (_, found) in enumerate(detect_frames(network, frames, range(len(frames)))):
            kept = (found.score >= floor) & (found.score > 0)
            box, names = found.boxes[kept].double().numpy(), np.array(classes)[found.category[kept].numpy()]
            velocity, frame_id = found.velocity[kept].double().numpy(), log.frames[index].frame_id
            boxes = Boxes.of(np.full(len(box), index), names, box[:, :3], box[:, 3:6], box[:, 6], velocity_mps=velocity)
            results[frame_id] = [
                row | {"sample_token": frame_id, "detection_name": name, "detection_score": score, "attribute_name": ""}
                for row, name, score in zip(
                    rows_from_boxes(log, boxes), names.tolist(), found.score[kept].tolist(), strict=True
                )
            ]
    return results


def write_results(results: Mapping[str, Rows], address: str) -> None:
    store, key = split_address(address)
    store.write(key, json.dumps({"meta": submission_meta(camera=True, lidar=False), "results": results}).encode())
