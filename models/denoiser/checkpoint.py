"""A network and its architecture in one safetensors file."""

from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import load_file

from ..saving import description_of, save_weights
from . import sightlines
from .config import Architecture
from .evidence import PARITY
from .network import Network

FORMAT_VERSION = "2"
_KEY = "splatlabel"
_MOST = {"width": 2048, "depth": 48, "box_latent": 256, "shape_latent": 256, "image_channels": 8192}


def save_network(network: Network, path: Path) -> None:
    description = {"format_version": FORMAT_VERSION, "architecture": asdict(network.architecture)}
    save_weights(path, {name: value.half() for name, value in network.state_dict().items()}, _KEY, description)


def load_network(path: Path, device: torch.device) -> Network:
    try:
        description = description_of(path, _KEY)
    except ValueError as error:
        raise ValueError(f"{path} holds no denoiser weights: {error}") from error
    if description["format_version"] not in ("1", FORMAT_VERSION):
        raise ValueError(f"{path} has weights format {description['format_version']}; upgrade splatlabel to read it")
    architecture = Architecture(**description["architecture"])
    if over := [name for name, most in _MOST.items() if getattr(architecture, name) > most]:
        raise ValueError(f"{path} describes a denoiser whose {over[0]} is over {_MOST[over[0]]}")
    network, weights = Network(architecture), load_file(path)
    if description["format_version"] == "1":  # it has no inputs for the fit to 2D boxes, and so ignores that
        before, after = weights["row.0.weight"].tensor_split([len(PARITY) - len(sightlines.PARITY)], 1)
        weights["row.0.weight"] = torch.cat([before, before.new_zeros(len(before), len(sightlines.PARITY)), after], 1)
    network.load_state_dict(weights)
    return network.to(device).eval()
