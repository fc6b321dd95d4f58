"""A network and its architecture in one safetensors file."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from ..saving import replacing
from . import sightlines
from .config import Architecture
from .evidence import PARITY
from .network import Network

FORMAT_VERSION = "2"


def save_network(network: Network, path: Path) -> None:
    description = json.dumps({"format_version": FORMAT_VERSION, "architecture": asdict(network.architecture)})
    weights = {name: value.half().cpu() for name, value in network.state_dict().items()}
    with replacing(path) as partial:
        save_file(weights, partial, {"splatlabel": description})


def load_network(path: Path, device: torch.device) -> Network:
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["splatlabel"])
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"{path} holds no denoiser weights: {error}") from error
    if description["format_version"] not in ("1", FORMAT_VERSION):
        raise ValueError(f"{path} has weights format {description['format_version']}; upgrade splatlabel to read it")
    network = Network(Architecture(**description["architecture"]))
    weights = load_file(path)
    if description["format_version"] == "1":  # it has no inputs for the fit to 2D boxes, and so ignores that
        before, after = weights["row.0.weight"].tensor_split([len(PARITY) - len(sightlines.PARITY)], 1)
        weights["row.0.weight"] = torch.cat([before, before.new_zeros(len(before), len(sightlines.PARITY)), after], 1)
    network.load_state_dict(weights)
    return network.to(device).eval()
