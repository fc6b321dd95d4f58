"""A picture of a training run's losses."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from .folder import CURVES_FILE, PLOT_FILE


def plot_curves(folder: Path) -> None:
    # Steps that were run again after an interruption count once.
    by_step = {row["step"]: row for row in map(json.loads, (folder / CURVES_FILE).read_text().splitlines())}
    rows = list(by_step.values())
    names = [name for name in rows[0] if name not in ("step", "seconds")]
    figure = Figure(figsize=(15, 8), layout="constrained")
    for index, name in enumerate(names):
        axes = figure.add_subplot(3, -(-len(names) // 3), index + 1, title=name, xlabel="step")
        axes.plot([row["step"] for row in rows], [row[name] for row in rows])
    figure.savefig(folder / PLOT_FILE)
