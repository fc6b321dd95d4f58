"""One pass over a recording, which keeps times, places, calibration and poses, but no image or sweep."""

from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from ...errors import BadInput
from .clouds import cloud_table
from .containers import Container, Message, Topic
from .images import image_size, is_depth
from .messages import CAMERA_INFO, IMAGES, POSES, TRANSFORMS, decode, frame_name, is_known, peek_header, stamp_ns

MAX_ROWS = 30_000_000  # images, sweeps and poses in one recording: about 2 GB
MAX_NAMES = 100_000  # topics and frames
MIN_POSE_STEP_NS = 4_000_000
STAMP, ARRIVAL, PART, PLACE = 0, 1, 2, slice(3, 5)  # the columns of Stream.rows


@dataclass
class Stream:
    """A topic of images or clouds."""

    topic: Topic
    frames: set[str] = field(default_factory=set)
    size: tuple[int, int] | None = None  # of its first image that has one
    is_depth: bool = False
    fields: tuple[str, ...] = ()  # of its first cloud
    fault: str = ""  # why the last attempt at those failed
    _rows: array = field(default_factory=lambda: array("q"))

    @property
    def rows(self) -> ndarray:
        return np.array(self._rows, np.int64).reshape(-1, 5)

    @property
    def frame(self) -> str:
        return min(self.frames, default="")

    def add(self, message: Message, part: int) -> None:
        """A message without a header has no time, and so belongs to no frame."""
        try:
            time_ns, frame, _ = peek_header(self.topic, message.data)
            self._rows.extend(array("q", (time_ns, message.arrival_ns, part, *message.place)))
            if len(self.frames) < 2:
                self.frames.add(frame)
            if self.topic.type not in IMAGES:
                self.fields = self.fields or cloud_table(self.topic, message.data).dtype.names or ()
            elif not self.size and not self.is_depth:
                image = decode(self.topic, message.data)
                self.is_depth = is_depth(image)
                self.size = image_size(image)
        except (ValueError, OverflowError) as error:
            self.fault = str(error)


@dataclass
class Motion:
    """The poses of one frame in another."""

    is_static: bool = False
    times_ns: array = field(default_factory=lambda: array("q"))  # stamp and arrival
    values: array = field(default_factory=lambda: array("d"))  # x, y, z, qx, qy, qz, qw

    def add(self, time_ns: int, arrival_ns: int, position: Any, turn: Any) -> None:
        """Before its first fix, a localiser may publish zeros or NaN."""
        values = position.x, position.y, position.z, turn.x, turn.y, turn.z, turn.w
        if not (abs(sum(v * v for v in values[3:]) - 1) < 0.05 and sum(map(abs, values[:3])) < 1e9):
            return
        time_ns = time_ns or arrival_ns
        if self.is_static:
            del self.times_ns[:], self.values[:]
        elif self.times_ns and 0 <= time_ns - self.times_ns[-2] < MIN_POSE_STEP_NS:
            return
        self.times_ns.extend(array("q", (time_ns, arrival_ns)))
        self.values.extend(values)


class Survey:
    def __init__(self) -> None:
        self.streams: dict[str, Stream] = {}
        self.infos: dict[str, list[Any]] = defaultdict(list)  # a topic's first and last CameraInfo that are filled in
        self.transforms: dict[tuple[str, str], Motion] = {}  # by parent and child
        self.poses: dict[tuple[Topic, str], Motion] = defaultdict(Motion)  # by topic and child
        self.others: set[Topic] = set()  # that we cannot decode
        self.spans_ns: list[tuple[int, int, str]] = []  # first and last arrival of each part's images and clouds
        self._count = 0

    def add(self, container: Container, part: int) -> None:
        first_ns, last_ns = np.inf, -np.inf
        for message in container.scan(is_known):
            topic = message.topic
            if topic.type == CAMERA_INFO or topic.type in TRANSFORMS or topic.type in POSES:
                with suppress(ValueError, OverflowError):  # its neighbours stand in for a damaged one
                    self._note(message, decode(topic, message.data))
            else:
                if topic.name not in self.streams:
                    self.streams[topic.name] = Stream(topic)
                if self.streams[topic.name].topic != topic:
                    raise BadInput(f"{container.name}: {topic.name} has messages of two types")
                self.streams[topic.name].add(message, part)
                first_ns, last_ns = min(first_ns, message.arrival_ns), max(last_ns, message.arrival_ns)
                self._count += 1
            if self._count > MAX_ROWS or len(self.streams) + len(self.transforms) + len(self.poses) > MAX_NAMES:
                limits = f"{MAX_ROWS:,} images, sweeps and poses, or {MAX_NAMES:,} topics and frames"
                raise BadInput(f"{container.name}: over the limit of {limits}")
        self.others |= {topic for topic in container.topics if not is_known(topic)}
        if first_ns <= last_ns:
            self.spans_ns.append((int(first_ns), int(last_ns), container.name))

    def _note(self, message: Message, content: Any) -> None:
        topic, arrival_ns = message.topic, message.arrival_ns
        if topic.type == CAMERA_INFO:
            if any(getattr(content, name, [0])[0] > 0 for name in "kKpP"):
                self.infos[topic.name][1:] = [content]
        elif topic.type in POSES:
            pose = getattr(content.pose, "pose", content.pose)
            motion = self.poses[topic, frame_name(getattr(content, "child_frame_id", ""))]
            motion.add(stamp_ns(content.header), arrival_ns, pose.position, pose.orientation)
            self._count += 1
        else:
            for each in content.transforms:
                edge = frame_name(each.header.frame_id), frame_name(each.child_frame_id)
                if edge not in self.transforms:
                    self.transforms[edge] = Motion(is_static="tf_static" in topic.name)
                transform = each.transform
                self.transforms[edge].add(stamp_ns(each.header), arrival_ns, transform.translation, transform.rotation)
            self._count += len(content.transforms)
