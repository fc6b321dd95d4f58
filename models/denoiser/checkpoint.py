"""A network and its architecture in one safetensors file."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from .config import Architecture
from .network import Network

FORMAT_VERSION = "1"
SHIPPED = Path(__file__).parent / "weights"


def weights_path(mode: str, weights: Path | None = None) -> Path:
    return weights or SHIPPED / f"{mode}.safetensors"


def weights_id(mode: str, weights: Path | None = None) -> str:
    """Names the content of the weights that a mode runs with, the lifter's included."""
    paths = [SHIPPED / "lifter.safetensors", *([] if mode == "off" else [weights_path(mode, weights)])]
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"{mode}-{digest.hexdigest()[:12]}"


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
