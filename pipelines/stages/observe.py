"""2D evidence for a log's images: from the cache where it is there, else from the detector."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from numpy import ndarray

from ...models.drive import DriveLog, Image
from ...models.scene import Detections
from ...storage.detection_cache import DetectionCache
from .ingest import content_key

Detect = Callable[[Sequence[ndarray]], list[Detections]]
RATE_SLACK = 0.9  # a 2 Hz camera's images are not all a full 0.5 s apart


def images_to_observe(log: DriveLog, max_rate_hz: float | None) -> list[Image]:
    chosen: list[Image] = []
    last_ns: dict[str, int] = {}
    for image in (image for frame in log.frames for image in frame.images):
        is_due = image.sensor not in last_ns or not max_rate_hz
        if is_due or (image.timestamp_ns - last_ns[image.sensor]) * 1e-9 * (max_rate_hz or 0) >= RATE_SLACK:
            chosen.append(image)
            last_ns[image.sensor] = image.timestamp_ns
    return chosen


def observe(
    log: DriveLog,
    images: Sequence[Image],
    sha256: Mapping[str, str],
    cache: DetectionCache,
    detect: Detect,
    batch_size: int,
) -> Iterator[tuple[str, Detections]]:
    """Each image's path and detections, as they become known."""
    by_content = defaultdict(list)
    for image in images:
        by_content[content_key(image, sha256[image.path])].append(image)
    missing = defaultdict(list)
    for content, same in by_content.items():
        if (found := cache.get(content)) is None:
            missing[same[0].width, same[0].height].append(content)
        else:
            yield from ((image.path, found) for image in same)
    for contents in missing.values():
        for start in range(0, len(contents), batch_size):
            batch = contents[start : start + batch_size]
            results = detect([log.sensors.pixels(by_content[content][0]) for content in batch])
            for content, result in zip(batch, results, strict=True):
                stored = cache.put(content, result)
                yield from ((image.path, stored) for image in by_content[content])
