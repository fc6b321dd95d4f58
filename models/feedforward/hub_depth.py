"""Any model that `AutoModelForDepthEstimation` takes."""

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AutoImageProcessor, AutoModelForDepthEstimation

from ..pretrained import pretrained
from ..views.pictures import pixels_of
from .network import Picture


class HubDepth:
    def __init__(self, folder: str, device: torch.device) -> None:
        self.device, self.processor = device, AutoImageProcessor.from_pretrained(folder)
        self.model = pretrained(AutoModelForDepthEstimation, folder).to(device)

    @torch.no_grad()
    def __call__(self, picture: Picture) -> Float[Tensor, "height width"]:
        """Depth or its inverse, in whatever unit the model has."""
        pixels = pixels_of(picture.colour)
        outputs = self.model(**self.processor(images=pixels, return_tensors="pt").to(self.device))
        sizes = [pixels.shape[:2]]
        # ZoeDepth's processor pads, and needs the size that it began with to take that off again.
        more = {"source_sizes": sizes} if self.model.config.model_type == "zoedepth" else {}
        (result,) = self.processor.post_process_depth_estimation(outputs, target_sizes=sizes, **more)
        return result["predicted_depth"].reshape(sizes[0]).float().to(picture.colour.device)  # type: ignore[no-any-return]
