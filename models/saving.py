"""Weights and examples are saved so that a run which is cut off leaves no half of a file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

if TYPE_CHECKING:
    from torch import Tensor


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the path to write to, whose file then takes the place of `path`."""
    partial = path.with_suffix(".partial")
    yield partial
    partial.replace(path)


def save_weights(path: Path, weights: Mapping[str, "Tensor"], key: str, description: Mapping[str, Any]) -> None:
    """As safetensors, with the description as JSON under that key of the metadata."""
    from safetensors.torch import save_file  # planning reads descriptions, and needs no PyTorch

    with replacing(path) as partial:
        save_file({name: v.cpu().contiguous() for name, v in weights.items()}, partial, {key: json.dumps(description)})


def description_of(path: Path, key: str) -> dict[str, Any]:
    """Raises ValueError for a file that `save_weights` did not write with this key."""
    try:
        with safe_open(path, "np") as file:
            return dict(json.loads((file.metadata() or {})[key]))
    except KeyError as error:
        raise ValueError(f"its metadata lacks {key}") from error
    except (SafetensorError, TypeError) as error:
        raise ValueError(str(error)) from error
