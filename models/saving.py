"""Weights and examples are saved so that a run which is cut off leaves no half of a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the path to write to, whose file then takes the place of `path`."""
    partial = path.with_suffix(".partial")
    yield partial
    partial.replace(path)
