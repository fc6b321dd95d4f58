"""Where rendering can run."""

import fcntl
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch


def rendering_device(wanted: torch.device) -> torch.device:
    """A GPU needs gsplat, which in turn needs nvcc unless it was installed compiled. Without them the CPU draws."""
    if wanted.type != "cuda":
        return wanted
    if find_spec("gsplat"):
        # gsplat compiles on import and removes the build's lock, so the workers of one machine must take turns.
        with Path(__file__).open() as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            from gsplat.cuda._backend import _C

        if _C is not None:
            return wanted
    warnings.warn("rendering on the CPU: for the GPU, install splatlabel[gpu] and the CUDA toolkit", stacklevel=2)
    return torch.device("cpu")
