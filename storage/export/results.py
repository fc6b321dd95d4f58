"""The nuScenes detection and tracking submissions."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...models.drive import DriveLog
from ...models.scene import Boxes
from ...models.taxonomy import ATTRIBUTES
from ..errors import BadInput
from ..records import Version
from ..sources.nuscenes_boxes import rows_from_boxes, submission_meta
from .base import Format
from .destination import File, Record
from .nuscenes_writer import CATEGORY_NAMES, Row

TASK_CLASSES = {
    "detection": list(CATEGORY_NAMES),
    "tracking": ["car", "truck", "bus", "trailer", "pedestrian", "bicycle", "motorcycle"],
}
MAX_BOXES_PER_SAMPLE = 500


def results(log: DriveLog, boxes: Boxes, task: str, track_id: Callable[[int], str]) -> dict[str, list[Row]]:
    """By sample token, empty frames too. Give accepted and review boxes alike, for the metrics sweep the threshold.

    Boxes without points are left out: the devkit drops such true boxes, and would count ours on them as false.
    """
    known, found = boxes[np.isin(boxes.category, TASK_CLASSES[task]) & (boxes.num_points != 0)], {}
    for index, frame in enumerate(log.frames):
        here = known[known.frame == index]
        here = here[np.argsort(-here.score, kind="stable")[:MAX_BOXES_PER_SAMPLE]]
        rows = found[frame.frame_id] = rows_from_boxes(log, here)
        for i, row in enumerate(rows):
            row["sample_token"] = frame.frame_id
            row |= {f"{task}_name": str(here.category[i]), f"{task}_score": float(here.score[i])}
            if task == "tracking":
                row["tracking_id"] = track_id(int(here.track[i]))
            else:
                row["attribute_name"] = str(here.attribute[i]) if here.attribute[i] in ATTRIBUTES else ""
    return found


def check_tokens(records: Sequence[Record]) -> None:
    owners: dict[str, str] = {}
    for record in records:
        for token in record.facts["tokens"]:
            if owners.setdefault(token, record.log_id) != record.log_id:
                raise BadInput(f"{owners[token]} and {record.log_id} share the frame {token}; export them apart")


class Results(Format):
    name = "nuscenes-results"

    def log_files(self, version: Version, facts: dict[str, Any]) -> Iterator[File]:
        labelled = self.published.labels(version)
        log, boxes = labelled.log, labelled.standard_boxes()
        tasks = [results(log, boxes, task, labelled.track_uuids.__getitem__) for task in TASK_CLASSES]
        facts.update(frames=len(log.frames), boxes=sum(map(len, tasks[0].values())), tokens=list(tasks[0]))
        facts.update(lidar=any(frame.sweeps for frame in log.frames), camera=any(frame.images for frame in log.frames))
        facts.update(left_out=Counter(name for name in boxes.category.tolist() if name not in CATEGORY_NAMES))
        yield File(self.to.part_key(version.log_id), "\n".join(json.dumps(each)[1:-1] for each in tasks).encode())

    def shared_files(self, records: Sequence[Record], val: Sequence[str]) -> Iterator[File]:
        check_tokens(records)
        if left_out := sorted({name for record in records for name in record.facts["left_out"]}):
            self.notes.append(f"Left out, as nuScenes does not score them: {', '.join(left_out)}")
        meta = submission_meta(*(any(record.facts[kind] for record in records) for kind in ("camera", "lidar")))
        parts = [self.to.store.read(self.to.part_key(record.log_id)).split(b"\n") for record in records]
        for number, task in enumerate(TASK_CLASSES):
            body = b",".join(part[number] for part in parts)
            yield File(f"{task}.json", b'{"meta": %s, "results": {%s}}' % (json.dumps(meta).encode(), body))
