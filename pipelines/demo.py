"""A simulated drive, saved as a nuScenes archive with its 2D boxes, for the demo and for tests."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..models.drive import DriveLog
from ..models.scene import Detections
from ..models.sim import SimulatedDrive, simulate
from ..models.sim.drive import LANE_WIDTH_M
from ..storage.export.nuscenes_writer import NuScenesWriter
from ..storage.output import Output
from ..storage.store import open_store
from ..storage.user_files.coco import encode_coco
from ..storage.user_files.lanes import encode_lanes
from .evaluation.compare import compare
from .picture import frame_picture

DETECTIONS, LANES = "detections.json", "lanes.json"
DEMO_MARK = "about-this-demo.txt"
DEMO_SEED = 2_000_000  # far from the seeds of the drives that the shipped weights were trained on
DEMO_FRAMES = 16


def save_drives(drives: Iterable[SimulatedDrive], address: str | Path) -> str:
    """Returns the address of the COCO file."""
    store = open_store(address)
    writer, images = NuScenesWriter(store), []
    detections: dict[str, Detections] = {}
    for drive in drives:
        paths = writer.add(drive.log, drive.truth)
        images += [replace(image, path=paths[image.path]) for frame in drive.log.frames for image in frame.images]
        detections |= {paths[path]: found for path, found in drive.detections.items()}
    store.write(DETECTIONS, encode_coco(images, detections))
    writer.finish()
    return store.url(DETECTIONS)


def save_fleet(count: int, address: str | Path) -> str:
    """Many very short logs, to try operations on: one drive, recorded again each day."""
    drive = simulate(2, frames=3, image_width=192, cameras=2)
    first = drive.log
    drive.detections, drive.truth  # noqa: B018  both are kept, and must be made from the true times
    pixels = {image.path: drive.pixels(image) for frame in first.frames for image in frame.images}
    points = {sweep.path: drive.points(sweep)[::4] for frame in first.frames for sweep in frame.sweeps}
    sensors: Any = SimpleNamespace(pixels=lambda image: pixels[image.path], points=lambda sweep: points[sweep.path])

    def on_day(day: int) -> SimulatedDrive:
        def later(each: Any, **changes: Any) -> Any:
            return replace(each, timestamp_ns=each.timestamp_ns + day * 86_400 * 10**9, **changes)

        frames = (
            later(f, images=tuple(map(later, f.images)), sweeps=tuple(map(later, f.sweeps))) for f in first.frames
        )
        drive.log = DriveLog(f"log-{day:03}", tuple(frames), sensors)
        return drive

    return save_drives(map(on_day, range(count)), address)


def save_demo_drive(address: str | Path) -> str:
    drive = simulate(DEMO_SEED, DEMO_FRAMES, image_width=640, cameras=6)
    open_store(address).write(LANES, encode_lanes(drive.lane_lines(), LANE_WIDTH_M))
    return save_drives([drive], address)


def result_picture(out: str, log_id: str) -> bytes:
    """The frame of a published log in which the cameras have most room, with its source's annotations."""
    output = Output(out)
    (each,) = compare(output, output.current([log_id]), None)
    range_m = np.linalg.norm(each.truth.centre_m[:, :2], axis=1)
    index = max(range(len(each.log.frames)), key=lambda frame: np.sort(range_m[each.truth.frame == frame])[:3].sum())
    here = each.labels.frame == index
    truth = each.truth[np.logical_and(each.truth.frame == index, each.truth.num_points != 0)]
    title = f"{log_id}, frame {index}: model-labelled boxes"
    return frame_picture(each.log, each.log.frames[index], each.labels[here], each.accepted[here], truth, title)
