"""Readers of log formats. Axes, units and box conventions are converted here, once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import BadInput
from ..records import Origin
from ..store import open_store
from .base import Entry, Pending, Source
from .kitti import KittiSource
from .nuscenes import NuScenesSource
from .options import Sampling, SourceSettings
from .plugins import installed_plugins, load_plugin
from .recordings import RecordingSource

__all__ = ["Entry", "Pending", "Sampling", "Source", "SourceSettings", "open_source", "reopen_source"]

FORMATS: list[type[Source]] = [NuScenesSource, KittiSource, RecordingSource]


def open_source(
    address: str | Path, sampling: Sampling | None = None, settings: SourceSettings | None = None
) -> Source:
    """Recognise the format of a folder, an S3 prefix or a recording from its layout."""
    store, sampling, settings = open_store(address), sampling or Sampling(), settings or SourceSettings()
    for kind in [load_plugin(settings.plugin)] if settings.plugin else [*installed_plugins(), *FORMATS]:
        if source := kind.find(store, sampling, settings):
            return source
    if Path(store.address).is_file():
        raise BadInput(f"{store.address}: is a file, but no recording (*.bag, *.mcap, *.db3); unpack an archive first")
    if not store.children():
        raise BadInput(f"{store.address}: no such folder or recording, or it is empty")
    if settings.plugin:
        raise BadInput(f"{store.address}: the plug-in {settings.plugin} does not recognise it")
    raise BadInput(
        f"{store.address}: found neither nuScenes tables (VERSION/scene.json), KITTI raw drives (DATE/*_sync/) "
        "nor recordings (*.bag, *.mcap, *.db3). Images or videos alone will not do: supply them in one of these "
        "formats, with the vehicle's poses and each camera's intrinsics and mount"
    )


def reopen_source(origin: Origin, settings: Mapping[str, Any], moved_to: str | Path | None = None) -> Source:
    """A published log's source, read as it was then. `settings` are those of its version."""
    options = Sampling(**settings["sampling"]), SourceSettings(**settings.get("source", {}))
    if origin.format == RecordingSource.format and not moved_to:  # its folder may hold anything else
        return RecordingSource(open_store(origin.address), *options)
    return open_source(moved_to or origin.address, *options)
