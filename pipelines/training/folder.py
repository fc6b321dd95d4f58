"""The files in a training run's folder."""

import json
from collections.abc import Mapping
from math import isnan
from pathlib import Path

from ...storage.errors import BadInput

RUN_FILE, STATE_FILE, WEIGHTS_FILE = "run.json", "state.safetensors", "weights.safetensors"
CURVES_FILE, PLOT_FILE = "curves.jsonl", "curves.png"


def refuse_other_weights(folder: Path) -> None:
    """A run writes its record first, so weights without one are not for it to replace."""
    if not (folder / RUN_FILE).exists() and any((folder / name).exists() for name in (WEIGHTS_FILE, STATE_FILE)):
        raise BadInput(f"{folder}: holds the weights of another run; name another folder")


def print_figures(figures: Mapping[str, float]) -> None:
    print(*(f"{name} {value:.5g}" for name, value in figures.items()), sep="  ", flush=True)


def add_to_curves(folder: Path, figures: Mapping[str, float]) -> None:
    with (folder / CURVES_FILE).open("a") as curves:
        print(json.dumps({name: None if isnan(value) else value for name, value in figures.items()}), file=curves)
