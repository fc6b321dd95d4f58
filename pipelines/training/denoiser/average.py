"""What `splatlabel train average` does."""

from pathlib import Path

import torch

from ....models.denoiser.checkpoint import load_network, save_network
from ....models.denoiser.network import Network
from ....storage.errors import BadInput, reading


def _loaded(path: Path) -> Network:
    with reading(path):
        return load_network(path, torch.device("cpu"))


def average_denoisers(tuned: Path, earlier: Path, share: float, to: Path) -> None:
    """`share` is the earlier one's. The result is described as the tuned one is."""
    if to.exists():
        raise BadInput(f"{to}: exists already; name another file")
    network, theirs = _loaded(tuned), _loaded(earlier).state_dict()
    ours = network.state_dict()
    # Fine-tuning leaves the autoencoders as they are, so they show whether two networks have one origin.
    is_alike = ours.keys() == theirs.keys() and all(ours[name].shape == theirs[name].shape for name in ours)
    if not is_alike or not all(ours[name].equal(theirs[name]) for name in ours if "autoencoder." in name):
        raise BadInput(f"{tuned}: was not fine-tuned from {earlier}, so their average would mean nothing")
    network.load_state_dict({name: torch.lerp(theirs[name], ours[name], 1 - share) for name in ours})
    to.parent.mkdir(parents=True, exist_ok=True)
    save_network(network, to)
    print(f"To label with it, set denoiser.weights to {to}")
