"""2D boxes in COCO's annotation format."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...models.drive import DriveLog, Image
from ...models.scene import Detections
from ...models.taxonomy import CLASSES, SYNONYMS
from ..detection_cache import detections_of
from ..errors import reading
from ..sources.lens import undistort_boxes
from ..store import read_file

Row = dict[str, Any]


def _parts(path: str) -> list[str]:
    return [part for part in path.strip().replace("\\", "/").split("/") if part not in ("", ".")]


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).lower().replace("_", " ").replace("-", " ").split())


def _ends_with(path: list[str], tail: list[str]) -> bool:
    return path[-len(tail) :] == tail


def _by_id(rows: list[Row], what: str) -> dict[str, Row]:
    by_id = {str(row["id"]): row for row in rows}
    if len(by_id) < len(rows):
        raise ValueError(f"two {what} have the same id")
    return by_id


class CocoFile:
    """An image's `file_name` is its path in the source, a longer path that ends in it, or a tail that is unique."""

    def __init__(
        self,
        address: str | Path,
        all_image_paths: Callable[[], Iterable[str]],
        further: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`further` has the user's further classes, each with other names for it."""
        further = further or {}
        self._classes = (*CLASSES, *further)
        known = SYNONYMS | {_plain(text): name for name, texts in further.items() for text in (*texts, name)}
        self.address, self._all_image_paths = address, all_image_paths
        self._images: dict[str, list[Row]] = defaultdict(list)  # by the last part of the name
        with reading(address):
            content = json.loads(read_file(address))
            if not isinstance(content, dict):
                raise ValueError("needs images, categories and annotations; a bare list of results names no files")
            names = {key: _plain(row["name"]) for key, row in _by_id(content["categories"], "classes").items()}
            if not known.keys() & names.values():
                raise ValueError(f"none of its categories is one of {', '.join(known)}")
            if absent := further.keys() - map(known.get, names.values()):
                raise ValueError(f"has no category {min(absent)}, which classes.further asks for")
            images: dict[str, Row] = {
                key: row | {"boxes": []} for key, row in _by_id(content["images"], "images").items()
            }
            ignored = set()
            for row in content["annotations"]:
                image, name = images.get(str(row["image_id"])), names.get(str(row["category_id"]))
                if image is None or name is None:
                    raise ValueError(f"image {row['image_id']} or category {row['category_id']} is not listed")
                if name not in known:
                    ignored.add(name)
                elif not int(row.get("iscrowd") or 0):
                    image["boxes"].append((known[name], row["bbox"], row.get("score", 1.0)))
            for image in images.values():
                self._images[_parts(image["file_name"])[-1]].append(image)
        self.ignored_categories = sorted(ignored)

    @cached_property
    def _source_paths(self) -> dict[str, list[list[str]]]:
        paths = defaultdict(list)
        for parts in map(_parts, set(self._all_image_paths())):
            paths[parts[-1]].append(parts)
        return paths

    def _find(self, image: Image) -> Row | None:
        ours, found = _parts(image.path), []
        for row in self._images.get(ours[-1], []):
            theirs = _parts(row["file_name"])
            if _ends_with(theirs, ours):
                found.append(row)
            elif _ends_with(ours, theirs):
                if sum(_ends_with(path, theirs) for path in self._source_paths[ours[-1]]) > 1:
                    raise ValueError(f"{row['file_name']} fits several images; give whole paths, like {image.path}")
                found.append(row)
        if len(found) > 1:
            raise ValueError(f"{image.path} is listed {len(found)} times")
        return found[0] if found else None

    def for_log(self, log: DriveLog) -> dict[str, Detections]:
        """By path. An image that the file does not list was not looked at."""
        images = [image for frame in log.frames for image in frame.images]
        with reading(self.address):
            found = {
                image.path: _detections(image, row, self._classes) for image in images if (row := self._find(image))
            }
            if images and not found:
                raise ValueError(f"lists no image of {log.log_id}, such as {images[0].path}")
        return found


def _detections(image: Image, row: Row, classes: Sequence[str]) -> Detections:
    size = (image.lens or image).width, (image.lens or image).height
    if (float(row.get("width") or size[0]), float(row.get("height") or size[1])) != size:
        raise ValueError(f"{image.path} has {size[0]}x{size[1]} pixels, not {row.get('width')}x{row.get('height')}")
    for _, bbox, score in row["boxes"]:
        values = np.array(bbox, float)
        if values.shape != (4,) or not np.isfinite(values).all() or min(values[2:]) < 0 or not 0 <= float(score) <= 1:
            raise ValueError(f"{image.path}: {bbox}, {score} is not x, y, width, height and a score from 0 to 1")
    xywh = np.array([bbox for _, bbox, _ in row["boxes"]], float).reshape(-1, 4)
    if len(xywh) and xywh.max() <= 1 and xywh[:, 2:].min() > 0:
        raise ValueError(f"{image.path}: boxes must be in pixels, not in fractions of the image")
    xyxy = np.clip(np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]), 0, size * 2)
    xyxy = undistort_boxes(image, xyxy)
    detections = detections_of(xyxy, [box[0] for box in row["boxes"]], [float(box[2]) for box in row["boxes"]], classes)
    return detections[(detections.xyxy_px[:, 2:] > detections.xyxy_px[:, :2]).all(axis=1)]


def encode_coco(images: Iterable[Image], detections: Mapping[str, Detections]) -> bytes:
    listed: list[Row] = []
    boxes: list[Row] = []
    for number, image in enumerate(image for image in images if image.path in detections):
        listed.append({"id": number, "file_name": image.path, "width": image.width, "height": image.height})
        found = detections[image.path]
        for (left, top, right, bottom), category, score in zip(
            *(c.tolist() for c in found.columns().values()), strict=True
        ):
            bbox = [left, top, right - left, bottom - top]
            boxes.append({"id": len(boxes), "image_id": number, "category_id": category, "bbox": bbox, "score": score})
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES)]
    return json.dumps({"images": listed, "annotations": boxes, "categories": categories}).encode()
