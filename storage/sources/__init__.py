"""Readers of log formats. Axes, units and box conventions are converted here, once."""

from pathlib import Path

from ..errors import BadInput
from ..store import open_store
from .base import Sampling, Source
from .kitti import find_kitti
from .nuscenes import find_nuscenes

__all__ = ["Sampling", "Source", "open_source"]


def open_source(address: str | Path, sampling: Sampling | None = None) -> Source:
    """Recognise the format of a folder or an S3 prefix from its layout."""
    store = open_store(address)
    if not store.children():
        raise BadInput(f"{store.address}: no such folder, or it is empty")
    for find in (find_nuscenes, find_kitti):
        if source := find(store, sampling or Sampling()):
            return source
    raise BadInput(
        f"{store.address}: found neither nuScenes tables (VERSION/scene.json) nor KITTI raw drives (DATE/*_sync/)"
    )
