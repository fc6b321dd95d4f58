"""The pretrained networks behind LPIPS and FID."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from jaxtyping import Float
from numpy import ndarray
from torch.nn import functional as F

from ...models.precision import fast_dtype
from ...models.reconstruct.losses import Picture
from ...storage.hub import weights_of

VGG, INCEPTION = "timm/vgg16.tv_in1k", "timm/inception_v3.tv_in1k"


def _quickly(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, fast_dtype(device), enabled=fast_dtype(device) != torch.float32)


class Lpips:
    def __init__(self, device: torch.device) -> None:
        import lpips

        weights = weights_of(VGG)
        with warnings.catch_warnings(action="ignore"):  # of torchvision's old arguments
            self.network = lpips.LPIPS(pretrained=False, net="vgg", pnet_rand=True, verbose=False)
        # The package's own file, trusted like its code. It is in an old format that PyTorch's safe reader refuses.
        heads = torch.load(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth", "cpu", weights_only=False)
        self.network.load_state_dict(heads, strict=False)
        trunk = self.network.net
        trunk.load_state_dict({name: weights[f"features.{name.partition('.')[2]}"] for name in trunk.state_dict()})
        self.network.to(device, memory_format=torch.channels_last)

    @torch.inference_mode()
    def __call__(self, a: Picture, b: Picture) -> float:
        with _quickly(a.device):
            return float(self.network(a[None], b[None], normalize=True))


class InceptionFeatures:
    def __init__(self, device: torch.device) -> None:
        self.network: Any = timm.create_model("inception_v3", num_classes=0).eval()
        weights = weights_of(INCEPTION)
        self.network.load_state_dict({name: weights[name] for name in self.network.state_dict()})
        self.network.to(device).to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def __call__(self, picture: Picture) -> Float[ndarray, " 2048"]:
        square = F.interpolate(picture[None], (299, 299), mode="bilinear", antialias=True)
        with _quickly(picture.device):
            return np.asarray(self.network(2 * square - 1)[0].float().cpu())
