"""2D evidence for a log's images: from the cache where it is there, else from the detector."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy import ndarray

from ...models.drive import DriveLog, Image
from ...models.scene import Detections
from ...storage.detection_cache import DetectionCache
from .ingest import READERS, content_key

Detect = Callable[[Sequence[ndarray]], list[Detections]]
RATE_SLACK = 0.9  # a 2 Hz camera's images are not all a full 0.5 s apart


def _bearing_rad(image: Image) -> float:
    """Anticlockwise, from a little to the right of straight ahead."""
    return float((np.arctan2(image.ego_from_sensor[1, 2], image.ego_from_sensor[0, 2]) + 0.3) % (2 * np.pi))


def images_to_observe(log: DriveLog, max_rate_hz: float | None) -> list[Image]:
    """Under a limit neighbouring cameras take turns, so that no frame goes unseen, nor an object that passes by."""
    images = [image for frame in log.frames for image in frame.images]
    if not max_rate_hz:
        return images
    firsts = sorted({image.sensor: image for image in reversed(images)}.values(), key=_bearing_rad)
    period_ns, chosen = 1e9 / max_rate_hz, []
    last_ns = {image.sensor: image.timestamp_ns - number % 2 * period_ns / 2 for number, image in enumerate(firsts)}
    for image in images:
        if image in firsts:
            chosen.append(image)
        elif image.timestamp_ns - last_ns[image.sensor] >= RATE_SLACK * period_ns:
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
    from ...models.threads import in_threads  # planning uses this file too, and needs no PyTorch

    by_content = defaultdict(list)
    for image in images:
        by_content[content_key(image, sha256[image.path])].append(image)
    missing = defaultdict(list)
    with ThreadPoolExecutor(READERS) as pool:
        for (content, same), found in zip(by_content.items(), pool.map(cache.get, by_content), strict=True):
            if found is None:
                missing[same[0].width, same[0].height].append(content)
            else:
                yield from ((image.path, found) for image in same)

    def look(batch: list[str]) -> dict[str, Detections]:
        results = detect([log.sensors.pixels(by_content[content][0]) for content in batch])
        return {content: cache.put(content, result) for content, result in zip(batch, results, strict=True)}

    # A core for each batch is faster than all cores for one, and its rounding does not depend on their number.
    batches = (own[start : start + batch_size] for own in missing.values() for start in range(0, len(own), batch_size))
    for stored in in_threads(look, batches):
        yield from ((image.path, found) for content, found in stored.items() for image in by_content[content])
