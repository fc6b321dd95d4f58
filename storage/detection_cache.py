"""2D detections by detector and image content. One object for each image, so an interrupted run loses nothing."""

from collections.abc import Collection, Sequence
from typing import ClassVar

import numpy as np

from ..models.scene import Detections
from ..models.taxonomy import CLASSES
from .digest import digest
from .errors import BadInput, reading
from .output import work_folder
from .records import Document
from .store import Store


class Entry(Document):
    xyxy_px: list[tuple[float, float, float, float]]
    category: list[str]
    score: list[float]


class Use(Document):
    """Kept in the output before a log's images are detected, so that forgetting the log finds their entries."""

    FOLDER: ClassVar[str] = "cached"

    cache: str
    contents: list[str]

    def save(self, out: Store, log_id: str) -> None:
        out.write(f"{work_folder(log_id)}/{self.FOLDER}/{digest(self.cache, self.contents)}.json", self.encode())


def detections_of(xyxy_px: object, categories: list[str], score: object, classes: Sequence[str]) -> Detections:
    category = np.array([classes.index(name) for name in categories], np.int64)
    return Detections(np.array(xyxy_px, np.float32).reshape(-1, 4), category, np.array(score, np.float32))


class DetectionCache:
    def __init__(self, store: Store, detector_key: str, classes: Sequence[str] = CLASSES) -> None:
        self.store, self.detector_key, self.classes = store, detector_key, classes

    def _key(self, image_sha256: str) -> str:
        return f"detections/{self.detector_key}/{image_sha256[:2]}/{image_sha256}.json"

    @classmethod
    def remove(cls, store: Store, contents: Collection[str]) -> None:
        """Whatever detector made them."""
        caches = [cls(store, name.rstrip("/")) for name in store.children("detections") if name.endswith("/")]
        store.delete(cache._key(content) for cache in caches for content in contents)

    def get(self, image_sha256: str) -> Detections | None:
        """A damaged entry is a miss."""
        key = self._key(image_sha256)
        try:
            with reading(key):
                entry = Entry.decode(key, self.store.read(key))
                return detections_of(entry.xyxy_px, entry.category, entry.score, self.classes)
        except BadInput:
            return None

    def put(self, image_sha256: str, detections: Detections) -> Detections:
        """Returns what `get` will, so that a first run and a later one see the same numbers."""
        categories = [self.classes[index] for index in detections.category]
        entry = Entry(xyxy_px=detections.xyxy_px.tolist(), category=categories, score=detections.score.tolist())
        self.store.write(self._key(image_sha256), entry.encode())
        return detections_of(entry.xyxy_px, entry.category, entry.score, self.classes)
