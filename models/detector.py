"""2D evidence from a pretrained object detector of the Hugging Face hub."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import UInt8
from numpy import ndarray
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from .scene import Detections
from .taxonomy import CLASSES, SYNONYMS

# Doubtful boxes are kept, because one that agrees with a track is evidence.
MIN_SCORE = 0.2


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware computes it natively."""
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class Detector:
    def __init__(self, model: str, device: torch.device) -> None:
        """Load a hub id or a folder. Only safetensors weights are read."""
        self.device = device
        self.processor = AutoImageProcessor.from_pretrained(model)
        self.network = AutoModelForObjectDetection.from_pretrained(model, use_safetensors=True).eval()
        self.network.to(device, memory_format=torch.channels_last)
        names = {label: name.lower() for label, name in self.network.config.id2label.items()}
        self.categories = {label: CLASSES.index(SYNONYMS[name]) for label, name in names.items() if name in SYNONYMS}
        if not self.categories:
            raise ValueError(f"{model} detects none of {', '.join(CLASSES)}")

    @torch.inference_mode()
    def __call__(self, images: Sequence[UInt8[ndarray, "height width 3"]]) -> list[Detections]:
        """Detect in a batch of images of one size."""
        inputs = self.processor(images=list(images), return_tensors="pt", input_data_format="channels_last")
        inputs["pixel_values"] = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
        dtype = fast_dtype(self.device)
        # Only the backbone runs in bfloat16: its 8 bits would move the edges of boxes by several pixels.
        with torch.autocast(self.device.type, dtype, enabled=False):
            outputs = self.network(**inputs.to(self.device))
        sizes = [image.shape[:2] for image in images]
        results = self.processor.post_process_object_detection(outputs, threshold=MIN_SCORE, target_sizes=sizes)
        return [self._ours(result, *size) for result, size in zip(results, sizes, strict=True)]

    def _ours(self, result: dict[str, torch.Tensor], height: int, width: int) -> Detections:
        category = np.array([self.categories.get(label, -1) for label in result["labels"].tolist()], np.int64)
        xyxy = np.clip(result["boxes"].cpu().numpy(), 0, np.array([width, height] * 2, np.float32))
        return Detections(xyxy, category, result["scores"].cpu().numpy())[category >= 0]
