"""2D boxes of further classes, from a detector of the Hugging Face hub that is told in words what to find.

Its boxes are cached. Raise `scene.OPEN_DETECTOR_VERSION` with any change that makes the same model give other ones.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from threading import Lock
from typing import Any

import numpy as np
import torch
from jaxtyping import UInt8
from numpy import ndarray
from torchvision.ops import batched_nms

from ..detector import run_in
from ..precision import fast_dtype
from ..pretrained import pretrained
from ..scene import Detections
from ..taxonomy import CLASSES

MIN_SCORE, MAX_BOXES = 0.02, 100
_SAME_IOU = 0.4
_TILE_OVERLAP = 0.1  # of a tile's side, at least
_CUT_WITHIN = 0.005  # of a tile's side: a box that ends so near the next tile is only a part


def _tile_starts(length: int, side: int) -> list[int]:
    count = 1 + int(np.ceil((length - side) / (side * (1 - _TILE_OVERLAP))))
    return [round(start) for start in np.linspace(0, length - side, count)]


class OpenDetector:
    """Threads may call it at once. They take turns with the tokenizer, which has state, and on a GPU."""

    def __init__(self, model: str, prompts: Sequence[Sequence[str]], device: torch.device) -> None:
        """`prompts` describe each further class. Their boxes are numbered on from `CLASSES`."""
        from transformers import AutoModelForZeroShotObjectDetection, AutoProcessor

        self.device, self._tokenizing, self._turn = device, Lock(), Lock() if device.type == "cuda" else nullcontext()
        self.processor: Any = AutoProcessor.from_pretrained(model)
        self.network = pretrained(AutoModelForZeroShotObjectDetection, model).to(device)
        for name, part in self.network.named_modules():
            if name.endswith("vision_model.encoder"):  # OWL's
                run_in(part, fast_dtype(device))
        # The usual classes are asked for too, or else a person in orange is the best cone in sight.
        self.categories = {name: index for index, name in enumerate(CLASSES)}
        self.categories |= {text: len(CLASSES) + index for index, own in enumerate(prompts) for text in own}

    def __call__(self, images: Sequence[UInt8[ndarray, "height width 3"]]) -> list[Detections]:
        return list(map(self._detect, images))

    def _category(self, phrase: str) -> int:
        """Grounding DINO answers with those words of the prompts that it is sure of."""
        words = set(phrase.lower().split())
        shared = {text: len(words & (own := set(text.lower().split()))) / len(words | own) for text in self.categories}
        best = max(shared, key=shared.__getitem__)
        return self.categories[best] if shared[best] else -1

    @torch.inference_mode()
    def _detect(self, image: UInt8[ndarray, "height width 3"]) -> Detections:
        """These models take small squares, so a wide image is cut into several."""
        height, width = image.shape[:2]
        side = min(height, width)
        corners = [(x, y) for y in _tile_starts(height, side) for x in _tile_starts(width, side)]
        tiles, texts = [image[y : y + side, x : x + side] for x, y in corners], [list(self.categories)] * len(corners)
        with self._tokenizing:
            inputs = self.processor(
                images=tiles, text=texts, truncation=True, return_tensors="pt", input_data_format="channels_last"
            )
        with self._turn:
            outputs = self.network(**inputs.to(self.device))
        results = self.processor.post_process_grounded_object_detection(
            outputs, threshold=MIN_SCORE, target_sizes=[(side, side)] * len(tiles), text_labels=texts
        )
        parts = []
        for (x, y), result in zip(corners, results, strict=True):
            xyxy, score = (result[name].float().cpu().numpy() for name in ("boxes", "scores"))
            category = np.array([self._category(phrase) for phrase in result["text_labels"][: len(score)]], np.int64)
            at_edge = np.abs(xyxy.clip(0, side) - [0, 0, side, side]) < _CUT_WITHIN * side
            is_cut = (at_edge & [x > 0, y > 0, x + side < width, y + side < height]).any(axis=1)
            placed = (xyxy.clip(0, side) + np.array([x, y, x, y])).astype(np.float32)
            parts.append(Detections(placed, category, np.where(is_cut, score / 2, score))[category >= len(CLASSES)])
        found = Detections.concatenate(parts)
        columns = map(torch.from_numpy, (found.xyxy_px, found.score, found.category))
        return found[batched_nms(*columns, _SAME_IOU)[:MAX_BOXES].numpy()]
