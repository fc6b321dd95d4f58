"""Frozen features of a hub vision transformer, sampled around each slot, as a further condition."""

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from torch.nn import functional as F
from torchvision.ops import roi_align
from transformers import AutoImageProcessor, AutoModel

from ..pretrained import pretrained
from ..propose.matching import Matches, by_view
from ..propose.slots import Draft, Slots
from .network import IMAGE_PLACES

_PATCHES_ACROSS = 48
_CONTEXT = 0.35  # of a projected box's size, added on each side


class ImageEncoder:
    def __init__(self, model: str, device: torch.device) -> None:
        self.device, self.processor = device, AutoImageProcessor.from_pretrained(model)
        self.network = pretrained(AutoModel, model).to(device)
        self.channels: int = self.network.config.hidden_size

    @torch.inference_mode()
    def _features(self, pixels: ndarray) -> Float[torch.Tensor, "1 channels down across"]:
        patch, down = self.network.config.patch_size, round(_PATCHES_ACROSS * pixels.shape[0] / pixels.shape[1])
        inputs = self.processor(images=pixels, do_resize=False, do_center_crop=False, return_tensors="pt")
        size = down * patch, _PATCHES_ACROSS * patch
        image = F.interpolate(inputs["pixel_values"].to(self.device), size, mode="bilinear", antialias=True)
        tokens = self.network(image, interpolate_pos_encoding=True).last_hidden_state[:, -down * _PATCHES_ACROSS :]
        return tokens.transpose(1, 2).unflatten(2, (down, _PATCHES_ACROSS))  # type: ignore[no-any-return]

    def __call__(
        self, draft: Draft, slots: Slots, matches: Matches, cache: dict[str, torch.Tensor]
    ) -> Float[ndarray, "rows places channels"]:
        """Zero for a row that no camera sees. `cache` keeps the log's feature maps between calls."""
        result = np.zeros((len(slots), IMAGE_PLACES, self.channels), np.float16)
        for view, rows in by_view(slots, matches, draft.scans):
            image = view.image
            if image.path not in cache:
                cache[image.path] = self._features(draft.log.sensors.pixels(image)).half().cpu()
            boxes = matches.projected_px[rows]
            boxes = boxes + np.tile(boxes[:, 2:] - boxes[:, :2], 2) * _CONTEXT * np.array([-1, -1, 1, 1])
            sampled = roi_align(
                cache[image.path].float(),
                [torch.from_numpy(boxes).float()],
                int(IMAGE_PLACES**0.5),
                _PATCHES_ACROSS / image.width,
                aligned=True,
            )
            result[rows] = sampled.flatten(2).transpose(1, 2).numpy()
        return result
