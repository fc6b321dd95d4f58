"""Where the weights are, and what they are called. Planning asks this, so it does not import PyTorch."""

import hashlib
from pathlib import Path

SHIPPED = Path(__file__).parent / "denoiser/weights"
LIFTER_WEIGHTS = SHIPPED / "lifter.safetensors"


def weights_path(mode: str, weights: Path | None = None) -> Path:
    return weights or SHIPPED / f"{mode}.safetensors"


def weights_id(mode: str, weights: Path | None = None) -> str:
    """Names the content of the weights that a mode runs with, the lifter's included."""
    paths = [LIFTER_WEIGHTS, *([] if mode == "off" else [weights_path(mode, weights)])]
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"{mode}-{digest.hexdigest()[:12]}"
