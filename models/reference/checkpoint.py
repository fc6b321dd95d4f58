"""A detector and its architecture in one safetensors file."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from ..saving import replacing
from .config import COARSEST_STRIDE, MAX_SIDE_PX, Architecture
from .encoder import is_resnet
from .network import Network

FORMAT_VERSION = "1"
_KEY = "splatlabel.detector"
_MOST = {"width": 1024, "queries": 2000, "layers": 12}


def save_detector(network: Network, path: Path) -> None:
    description = json.dumps({"format_version": FORMAT_VERSION, "architecture": asdict(network.architecture)})
    weights = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    with replacing(path) as partial:
        save_file(weights, partial, {_KEY: description})


def load_detector(path: Path) -> Network:
    """Raises ValueError, without the file's name, for what is not a detector."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})[_KEY])
    except (SafetensorError, KeyError) as error:
        raise ValueError("holds no weights from `splatlabel train detector`") from error
    if description["format_version"] != FORMAT_VERSION:
        raise ValueError(f"has weights format {description['format_version']}; upgrade splatlabel to read it")
    architecture = Architecture.of(description["architecture"])
    fits = all(0 < getattr(architecture, name) <= most for name, most in _MOST.items())
    fits &= all(0 < side <= MAX_SIDE_PX and side % COARSEST_STRIDE == 0 for side in architecture.image_size)
    if not fits or not is_resnet(architecture.backbone):
        raise ValueError("describes a detector that cannot be built")
    network = Network(architecture)
    try:
        network.load_state_dict(load_file(path))
    except RuntimeError as error:
        raise ValueError("its weights do not fit the detector that it describes") from error
    return network.eval()
