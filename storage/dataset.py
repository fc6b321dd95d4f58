"""A PyTorch data set of the labelled keyframes in OUT. It imports neither Ray nor Dagster."""

import json
import os
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate, get_worker_info

from .digest import digest
from .errors import BadInput
from .published import LabelledLog, Published
from .records import Version
from .samples import LogSamples, Sample
from .snapshots import create_snapshot, snapshot_key
from .sources.recordings import RecordingSource

if TYPE_CHECKING:
    from .viewpoints import Viewpoints

__all__ = ["DriveDataset", "LabelledLog", "Sample", "collate"]

OPEN_LOGS = 256  # in each worker; one of 20 s takes about a megabyte
OPEN_RECORDINGS, OPEN_DOWNLOADS = 32, 4  # a recording in S3 is copied whole to the temporary folder
RAGGED = frozenset(
    (
        *("points", "boxes", "velocities", "labels", "scores", "track_ids", "num_points"),
        *("box_future", "box_future_valid", "ignore_boxes", "ignore_labels", "ignore_scores"),
    )
)


def _chosen(published: Published, logs: Sequence[str], snapshot: str | None, pin: str | None) -> list[Version]:
    if snapshot and pin:
        raise BadInput("give either a snapshot to read, or a pin: a snapshot that is made if it is not there")
    output = published.output
    if pin and not output.store.stamp(snapshot_key(pin)):
        published.versions(logs)  # so that a mistake pins nothing
        with suppress(BadInput):  # another rank was quicker, and saw other versions
            create_snapshot(output, pin, published.current())
    if snapshot or pin:
        return published.versions(logs, snapshot or pin)
    current = published.current(logs)
    if current and torch.distributed.is_available() and torch.distributed.is_initialized():
        # The first rank to come decides for all. It is no collective, so a rank may also build a data set alone.
        shared = torch.distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
        key = f"splatlabel/{digest(output.store.address, sorted(logs))}"
        current = json.loads(shared.compare_set(key, "", json.dumps(current)))
    return published.named(current, logs)


class DriveDataset(Dataset[Sample]):
    """Samples are in the order of the logs' ids, and then of time. `spans` has each log's indices.

    The versions are chosen once, here: a later publish changes nothing. docs/export.md lists a sample's fields.
    """

    def __init__(
        self,
        out: str | Path | Sequence[LabelledLog],
        logs: Sequence[str] = (),
        *,
        snapshot: str | None = None,
        pin: str | None = None,
        source: str | Path | None = None,
        image_size: tuple[int, int] | None = None,
        cameras: Sequence[str] = (),
        classes: Sequence[str] | None = None,
        images: bool = True,
        points: bool = True,
        depth: bool = False,
        future_s: Sequence[float] = (),
        viewpoints: "Viewpoints | None" = None,
    ) -> None:
        if image_size is not None and (len(image_size) != 2 or min(image_size) < 1):
            raise BadInput(f"image_size {image_size} is not a width and a height")
        logs, self.cameras = ([names] if isinstance(names, str) else list(names) for names in (logs, cameras))
        self.image_size = (int(image_size[0]), int(image_size[1])) if image_size else None
        self.images, self.points, self.depth = images or bool(viewpoints), points, depth
        self.future_s, self.viewpoints, self.source = tuple(future_s), viewpoints, source
        self._members: Sequence[Version | LabelledLog]
        if isinstance(out, str | Path):
            published = Published(out, source)
            self.out, self._members = published.output.store.address, _chosen(published, logs, snapshot, pin)
            lengths = {version.log_id: version.counts.frames for version in self._members}
            found = published.classes(self._members)
        else:
            self.out, self._members = "", list(out)
            lengths = {each.log.log_id: len(each.log.frames) for each in out}
            found = tuple(dict.fromkeys(name for each in out for claim in each.claims for name in claim.classes))
        if len(lengths) < len(self._members):
            raise BadInput("two of the logs have the same id")
        self.classes = found if classes is None else tuple(classes)
        self._starts = [0, *accumulate(lengths.values())]
        self.spans = {log_id: range(*span) for log_id, span in zip(lengths, pairwise(self._starts), strict=True)}
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see it change
        self._readers: dict[int, Callable[[int], LogSamples]] = {}

    @property
    def versions(self) -> dict[str, str]:
        """By log, to record with a training run."""
        return {each.log_id: each.version_id for each in self._members if isinstance(each, Version)}

    def set_epoch(self, epoch: int) -> None:
        """Each epoch draws other viewpoints."""
        self._epoch.fill_(epoch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    def _reader(self) -> Callable[[int], LogSamples]:
        """Each process has its own, since open files and connections do not survive a fork."""
        if get_worker_info():
            cv2.setNumThreads(0)
        published = Published(self.out, self.source)

        def read(number: int) -> LogSamples:
            member = self._members[number]
            labelled = published.log(member) if isinstance(member, Version) else member
            return LogSamples(labelled, self.classes, self.cameras, self.image_size, self.future_s)

        origins = [each.origin for each in self._members if isinstance(each, Version)]
        recordings = {str(self.source or each.address) for each in origins if each.format == RecordingSource.format}
        limits = (OPEN_DOWNLOADS if "://" in address else OPEN_RECORDINGS for address in recordings)
        return lru_cache(min(limits, default=OPEN_LOGS) if origins else None)(read)

    def __getitem__(self, index: int) -> Sample:
        return self.sample(index, int(self._epoch))

    def sample(self, index: int, epoch: int) -> Sample:
        index = range(len(self))[index]
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = self._reader()
        member = bisect_right(self._starts, index) - 1
        log, number = self._readers[os.getpid()](member), index - self._starts[member]
        with_points = self.points or self.depth or bool(self.viewpoints)
        sample: Sample = {"index": index} | log.head(number) | log.boxes(number) | log.calibration(number)
        sample |= log.sensors(number, self.images, with_points)
        if self.depth:
            from ..models.views.lidar_depth import sparse_depth  # numba is slow to import

            sample["depth"] = sparse_depth(sample["points"], sample["intrinsics"], sample["ego_from_camera"], log.size)
        if self.viewpoints:
            sample |= self.viewpoints.draw(sample, log.labelled, self.out, epoch)
        if not self.points:
            sample.pop("points", None)
        return sample


def collate(samples: Sequence[Sample]) -> Sample:
    """Points, boxes and names stay lists. Smaller rigs are padded with cameras that are not valid."""
    batch: Sample = {}
    for name, first in samples[0].items():
        values = [sample[name] for sample in samples]
        if name in RAGGED or isinstance(first, str | list):
            batch[name] = values
        elif isinstance(first, Tensor) and len({value.shape for value in values}) > 1:
            if len({value.shape[1:] for value in values}) > 1:
                raise BadInput("the logs' images differ in size; give the data set an image_size")
            batch[name] = pad_sequence(values, batch_first=True)
        else:
            batch[name] = default_collate(values)
    return batch
