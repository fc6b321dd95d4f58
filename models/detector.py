"""2D evidence from a pretrained object detector of the Hugging Face hub.

Its boxes are cached. Raise `scene.DETECTOR_VERSION` with any change that makes the same model give other ones.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from threading import Lock
from typing import Any

import numpy as np
import torch
from jaxtyping import UInt8
from numpy import ndarray
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils._pytree import tree_map_only

from .precision import fast_dtype
from .pretrained import pretrained
from .scene import Detections
from .taxonomy import CLASSES, SYNONYMS

# Doubtful boxes are kept, because one that agrees with a track is evidence.
MIN_SCORE = 0.2


def _fold_norms(network: nn.Module) -> None:
    """Merge each frozen batch norm into the convolution that is registered just before it."""
    for parent in list(network.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and type(norm).__name__.endswith("FrozenBatchNorm2d"):
                mean, variance, weight, bias = map(norm.get_buffer, ("running_mean", "running_var", "weight", "bias"))
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, mean, variance, 1e-5, weight, bias
                )
                setattr(parent, name, nn.Identity())


def run_in(module: nn.Module, dtype: torch.dtype) -> None:
    """Let one module compute in `dtype` inside a float32 network."""

    def cast(values: Any, to: torch.dtype) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.to(to) if x.is_floating_point() else x, values)

    module.to(dtype)
    module.register_forward_pre_hook(lambda _, args, kwargs: cast((args, kwargs), dtype), with_kwargs=True)
    module.register_forward_hook(lambda _, __, result: cast(result, torch.float32))


class Detector:
    """Threads may call it at once. They prepare their images side by side, and take turns on a GPU."""

    def __init__(self, model: str, device: torch.device) -> None:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection  # seconds, which a warm cache saves

        from .convolutions import quicken

        self.device, self._turn = device, Lock() if device.type == "cuda" else nullcontext()
        self.processor = AutoImageProcessor.from_pretrained(model)
        self.network = pretrained(AutoModelForObjectDetection, model)
        _fold_norms(self.network)
        self.network.to(device, memory_format=torch.channels_last)
        # The heads stay in float32: the 8 bits of bfloat16 would move the edges of boxes by several pixels.
        for name, part in self.network.base_model.named_children():
            if name in ("backbone", "encoder") and self.network.config.model_type == "detr":
                run_in(part, fast_dtype(device))
                if device.type == "cpu" and fast_dtype(device) == torch.float32:
                    quicken(part)
        names = {label: name.lower() for label, name in self.network.config.id2label.items()}
        self.categories = {label: CLASSES.index(SYNONYMS[name]) for label, name in names.items() if name in SYNONYMS}
        if not self.categories:
            raise ValueError(f"{model} detects none of {', '.join(CLASSES)}")

    @torch.inference_mode()
    def __call__(self, images: Sequence[UInt8[ndarray, "height width 3"]]) -> list[Detections]:
        """Detect in a batch of images of one size."""
        inputs = self.processor(images=list(images), return_tensors="pt", input_data_format="channels_last")
        inputs["pixel_values"] = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
        with self._turn:
            outputs = self.network(**inputs.to(self.device))
        sizes = [image.shape[:2] for image in images]
        results = self.processor.post_process_object_detection(outputs, threshold=MIN_SCORE, target_sizes=sizes)
        return [self._ours(result, *size) for result, size in zip(results, sizes, strict=True)]

    def _ours(self, result: dict[str, torch.Tensor], height: int, width: int) -> Detections:
        category = np.array([self.categories.get(label, -1) for label in result["labels"].tolist()], np.int64)
        xyxy = np.clip(result["boxes"].cpu().numpy(), 0, np.array([width, height] * 2, np.float32))
        return Detections(xyxy, category, result["scores"].cpu().numpy())[category >= 0]
