"""The models that give depth from one image: hub depth models, and the weights that `train gaussians` writes."""

import hashlib
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..models.saving import description_of, save_weights
from .errors import BadInput
from .hub import PinnedModel, model_folder, pin_model

if TYPE_CHECKING:
    import torch
    from numpy import ndarray
    from torch import Tensor

    from ..models.feedforward.network import Backbone, GaussianNetwork, PixelGaussians
    from ..models.reconstruct.unswept import DepthModel
    from ..models.render import Cloud

FORMAT_VERSION, KIND = 1, "gaussians"
_KEY, _SUFFIX = "splatlabel", ".safetensors"


def _description(path: Path) -> dict[str, Any]:
    try:
        description = description_of(path, _KEY)
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: cannot be read as the weights of `train gaussians`: {error}") from error
    if description.get("kind") != KIND:
        raise BadInput(f"{path}: holds other weights than those of `train gaussians`")
    if (found := description.get("format_version")) != FORMAT_VERSION:
        raise BadInput(f"{path}: has weights format {found}; upgrade splatlabel to read it")
    return description


def save_gaussian_network(path: Path, network: "GaussianNetwork", backbone: PinnedModel) -> None:
    described = {"format_version": FORMAT_VERSION, "kind": KIND, "megapixels": network.megapixels}
    save_weights(path, network.head.state_dict(), _KEY, described | {"backbone": asdict(backbone)})


def load_backbone(pinned: PinnedModel, device: "torch.device") -> "Backbone":
    from ..models.feedforward.network import Backbone

    try:
        return Backbone(str(model_folder(pinned.name, pinned.revision)), device)
    except (ValueError, AttributeError, KeyError, OSError) as error:
        raise BadInput(f"{pinned.name}: is no model that transformers can use as a backbone: {error}") from error


def load_gaussian_network(path: Path, device: "torch.device") -> "GaussianNetwork":
    from safetensors.torch import load_file

    from ..models.feedforward.network import GaussianNetwork, Head

    description = _description(path)
    wanted = PinnedModel(**description["backbone"])
    if pin_model(f"{wanted.name}@{wanted.revision}" if wanted.revision else wanted.name) != wanted:
        raise BadInput(f"{path}: was trained on another backbone than {wanted.name} now holds")
    backbone = load_backbone(wanted, device)
    head = Head(backbone.channels)
    try:
        head.load_state_dict(load_file(path))
    except RuntimeError as error:
        raise BadInput(f"{path}: is damaged: its tensors are not those of the network") from error
    return GaussianNetwork(backbone, head.to(device).eval(), description["megapixels"])


def pin_depth_model(name: str) -> PinnedModel:
    """Downloads what it needs."""
    path = Path(name).expanduser()
    if path.suffix != _SUFFIX:
        return pin_model(name)
    backbone = _description(path)["backbone"]
    model_folder(backbone["name"], backbone["revision"])
    with path.open("rb") as file:
        return PinnedModel(str(path.resolve()), None, hashlib.file_digest(file, "sha256").hexdigest())


def load_depth_model(pinned: PinnedModel, device: "torch.device") -> "DepthModel":
    from ..models.feedforward.hub_depth import HubDepth

    if pinned.name.endswith(_SUFFIX):
        return load_gaussian_network(Path(pinned.name), device)
    try:
        return HubDepth(str(model_folder(pinned.name, pinned.revision)), device)
    except (ValueError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise BadInput(f"{pinned.name}: is no model that transformers can estimate depth with: {cause}") from error


@lru_cache(1)
def _on_cpu(pinned: PinnedModel) -> "GaussianNetwork":
    import torch

    return load_gaussian_network(Path(pinned.name), torch.device("cpu"))


class FeedForward:
    """The trained network for `Viewpoints`. It can be sent to other processes, and is loaded once in each."""

    def __init__(self, weights: str | Path) -> None:
        _description(Path(weights).expanduser())
        self.pinned = pin_depth_model(str(weights))

    def _predict(self, images: "Tensor", intrinsics: "Tensor", ego_from_camera: "Tensor") -> "list[PixelGaussians]":
        import torch

        from ..models.feedforward.network import Picture

        cameras: zip[tuple[Tensor, ndarray, ndarray]] = zip(
            images / 255, intrinsics.double().numpy(), ego_from_camera.double().numpy(), strict=True
        )
        with torch.no_grad():
            return [_on_cpu(self.pinned)(Picture(*camera)) for camera in cameras]

    def __call__(self, images: "Tensor", intrinsics: "Tensor", ego_from_camera: "Tensor") -> "Cloud":
        """From one frame's uint8 images, cameras x 3 x height x width, to Gaussians in its ego frame."""
        import torch

        from ..models.render import Cloud

        clouds = (
            each.cloud(each.picture.ego_from_camera) for each in self._predict(images, intrinsics, ego_from_camera)
        )
        return Cloud(*map(torch.cat, zip(*clouds, strict=True)))

    def depth_m(self, images: "Tensor", intrinsics: "Tensor", ego_from_camera: "Tensor") -> "Tensor":
        """Along each camera's axis, at the images' size."""
        import torch

        depths = torch.stack([each.depth_m for each in self._predict(images, intrinsics, ego_from_camera)])
        return torch.nn.functional.interpolate(depths[None], images.shape[2:], mode="bilinear")[0]
