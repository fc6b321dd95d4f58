"""Precision against recall, and how often boxes of each score are right."""

import numpy as np
from matplotlib.figure import Figure

from ...models.scene import Boxes
from ..picture import png
from .compare import Verdicts

SCORE_BINS = 10


def score_bins(verdicts: Verdicts) -> np.ndarray:
    return np.asarray(np.minimum((verdicts.score * SCORE_BINS).astype(int), SCORE_BINS - 1))


def precision_recall_plot(verdicts: Verdicts, truth: Boxes) -> bytes:
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    for category, objects in zip(*np.unique(truth.category, return_counts=True), strict=True):
        own = verdicts[verdicts.category == category]
        own = own[np.argsort(-own.score, kind="stable")]
        found = np.cumsum(own.right)
        recall, precision = found / objects, found / np.arange(1, len(own) + 1)
        (line,) = axes.plot(recall, precision, label=f"{category} ({objects})")
        if accepted := own.accepted.sum():
            axes.plot(recall[accepted - 1], precision[accepted - 1], "o", color=line.get_color())
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision")
    axes.set_title("Right within 1 m; a dot marks the threshold")
    axes.grid(alpha=0.3)
    axes.legend(title="class (true boxes)", loc="lower left")
    return png(figure)


def reliability_plot(verdicts: Verdicts) -> bytes:
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes, counts = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    bins = score_bins(verdicts)
    groups = [verdicts[bins == index] for index in np.unique(bins)]
    axes.plot([0, 1], [0, 1], "--", color="grey", label="calibrated")
    axes.plot([g.score.mean() for g in groups], [g.right.mean() for g in groups], "o-", label="measured")
    axes.set(xlim=(0, 1), ylim=(0, 1.02), ylabel="share that is right", title="Reliability of the score")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    counts.hist(verdicts.score, SCORE_BINS, range=(0, 1), rwidth=0.9)
    counts.set(xlabel="score", ylabel="boxes")
    return png(figure)
