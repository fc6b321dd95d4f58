"""A network and its architecture in one safetensors file."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from .config import Architecture
from .network import Network

FORMAT_VERSION = "1"


def save_network(network: Network, path: Path) -> None:
    description = json.dumps({"format_version": FORMAT_VERSION, "architecture": asdict(network.architecture)})
    partial = path.with_suffix(".partial")
    save_file(
        {name: value.half().cpu() for name, value in network.state_dict().items()}, partial, {"splatlabel": description}
    )
    partial.replace(path)


def load_network(path: Path, device: torch.device) -> Network:
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["splatlabel"])
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"{path} holds no denoiser weights: {error}") from error
    if description["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{path} has weights format {description['format_version']}; upgrade splatlabel to read it")
    network = Network(Architecture(**description["architecture"]))
    network.load_state_dict(load_file(path))
    return network.to(device).eval()
