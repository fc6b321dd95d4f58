"""Classes that the model was not trained on. All that is known of one is its 2D boxes and its usual size."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FurtherClass:
    name: str
    size_m: tuple[float, float, float]
    size_spread: float  # the standard deviation of each side's logarithm
    max_score: float
    even_score: float = 0.5  # the detector's score at which a 2D box is as likely right as wrong
