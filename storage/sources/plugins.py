"""Readers of private formats: named in the settings, or installed with an entry point."""

from importlib.metadata import entry_points
from pkgutil import resolve_name

from ..errors import BadInput
from .base import Source

ENTRY_POINT_GROUP = "splatlabel.sources"


def load_plugin(name: str) -> type[Source]:
    """`name` is `module:Class`."""
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInput(f"the plug-in {name} cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Source) and hasattr(found, "format")):
        raise BadInput(f"the plug-in {name} is not a subclass of splatlabel.storage.sources.Source with a format")
    return found


def installed_plugins() -> list[type[Source]]:
    return [load_plugin(point.value) for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda p: p.name)]
