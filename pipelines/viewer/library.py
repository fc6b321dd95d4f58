"""What all tabs of one viewer share: the logs, what is slow to read, and publishing."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

from ...models.review.labels import Timeline
from ...models.scene import Boxes
from ...storage.output import Output
from ...storage.sources import open_source
from ..evaluation.compare import compare
from ..replay import Replay
from ..review import Review
from .scenery import Scenery

KEPT_LOGS = 2
SMALL_ARCHIVE = 50  # logs; the annotations of more take long to parse, and are read only on request


@dataclass(frozen=True)
class Options:
    author: str
    source: str | None = None  # where it is now
    truth: str | None = None  # annotated nuScenes tables, if the source has none


class Assets:
    """Of one version of the model."""

    def __init__(self, review: Review, options: Options) -> None:
        self._output, self._base = review.output, review.base
        self._truth_address = options.truth or options.source or review.origin.address
        self.may_have_truth = bool(options.truth) or review.origin.format == "nuscenes"
        self.replay = Replay(review, options.source)
        self.scenery = Scenery(review.output, self.replay.version)

    def is_truth_cheap(self) -> bool:
        return self.may_have_truth and len(open_source(self._truth_address).log_ids()) <= SMALL_ARCHIVE

    @cached_property
    def truth(self) -> Boxes:
        """The annotators' boxes, on the labelled frames."""
        (each,) = compare(self._output, [self.replay.version], self._truth_address)
        frame = self._base.timeline.frames_at(Timeline.of(each.log).times_ns)[each.truth.frame]
        return replace(each.truth, frame=frame)[frame >= 0]


class Library:
    def __init__(self, output: Output, log_ids: Sequence[str], options: Options) -> None:
        self.output, self.log_ids, self.options = output, log_ids, options
        self._assets: dict[tuple[str, str], Assets] = {}
        self._ready: dict[str, Future[Review]] = {}
        self._published: dict[str, Future[str | None]] = {}  # the last try for each log
        self._lock, self._publishing = threading.Lock(), ThreadPoolExecutor(1)

    def review(self, log_id: str) -> Review:
        """Each tab has its own, since a correction is of what that tab shows."""
        if not (ready := self._ready.pop(log_id, None)):
            return Review(self.output, log_id)
        (review := ready.result()).refresh()
        return review

    def open_first(self) -> str:
        """The first published log, which is read while the user opens the page."""

        def read_scene(ready: Future[Review]) -> None:  # its faults are met again, and shown, by the tab
            scenery = self.assets(review := ready.result()).scenery
            scenery.stage(scenery.piece_name(int(review.base.timeline.times_ns[0])))

        for log_id in self.log_ids:
            if (manifest := self.output.manifest(log_id)) and manifest.current:
                reader = ThreadPoolExecutor(1)
                self._ready[log_id] = reader.submit(Review, self.output, log_id)
                reader.submit(read_scene, self._ready[log_id])
                reader.shutdown(wait=False)
                return log_id
        raise self.output.unpublished()

    def assets(self, review: Review) -> Assets:
        key = review.log_id, review.base.version.version_id
        with self._lock:
            self._assets[key] = self._assets.pop(key) if key in self._assets else Assets(review, self.options)
            self._assets = dict(list(self._assets.items())[-KEPT_LOGS:])
            return self._assets[key]

    def publish(self, review: Review) -> Future[str | None]:
        """In the background. One that finds its corrections published by an earlier one writes nothing."""
        self._published[review.log_id] = future = self._publishing.submit(review.publish)
        return future

    def close(self) -> None:
        self._publishing.shutdown()
        for log_id, future in self._published.items():
            if error := future.exception():
                raise OSError(f"{log_id}: labels/ lacks corrections until `splatlabel correct --publish`: {error}")
