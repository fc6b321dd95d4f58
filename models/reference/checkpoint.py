"""A detector and its architecture in one safetensors file."""

from dataclasses import asdict
from pathlib import Path

from safetensors.torch import load_file

from ..saving import description_of, save_weights
from .config import COARSEST_STRIDE, MAX_SIDE_PX, Architecture
from .encoder import is_resnet
from .network import Network

FORMAT_VERSION = "1"
_KEY = "splatlabel.detector"
_MOST = {"width": 1024, "queries": 2000, "layers": 12}


def save_detector(network: Network, path: Path) -> None:
    description = {"format_version": FORMAT_VERSION, "architecture": asdict(network.architecture)}
    save_weights(path, network.state_dict(), _KEY, description)


def load_detector(path: Path) -> Network:
    """Raises ValueError, without the file's name, for what is not a detector."""
    try:
        description = description_of(path, _KEY)
    except ValueError as error:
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
