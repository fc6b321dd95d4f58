"""All that a training run needs in order to go on, in one safetensors file."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ...models.saving import replacing


def save_state(path: Path, network: nn.Module, optimisers: Sequence[torch.optim.Optimizer], step: int) -> None:
    tensors = {f"network/{name}": value for name, value in network.state_dict().items()} | {"step": torch.tensor(step)}
    for index, optimiser in enumerate(optimisers):
        state = optimiser.state_dict()["state"]
        tensors |= {
            f"{index}/{number}/{name}": value for number, values in state.items() for name, value in values.items()
        }
    with replacing(path) as partial:
        save_file({name: value.contiguous() for name, value in tensors.items()}, partial)


def load_state(path: Path, network: nn.Module, optimisers: Sequence[torch.optim.Optimizer]) -> int:
    """Returns the number of steps done."""
    tensors = load_file(path)
    network.load_state_dict(
        {name.removeprefix("network/"): value for name, value in tensors.items() if name.startswith("network/")}
    )
    for index, optimiser in enumerate(optimisers):
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        parameters = [value for group in optimiser.param_groups for value in group["params"]]
        for key in (key for key in tensors if key.startswith(f"{index}/")):
            _, number, name = key.split("/")
            value, parameter = tensors[key], parameters[int(number)]
            # A fused optimiser needs its moments laid out in memory as the parameter is.
            is_alike = value.shape == parameter.shape
            state[int(number)][name] = torch.empty_like(parameter).copy_(value) if is_alike else value
        optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(state)})
    return int(tensors["step"])
