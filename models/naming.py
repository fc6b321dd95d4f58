"""A user's own names for the model's classes, and the way back from them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from .taxonomy import CLASSES, TAXONOMY_VERSION


@dataclass(frozen=True)
class Naming:
    """Only the published tables have these names. Models, checks, metrics and scenes keep the standard ones."""

    taxonomy: str = TAXONOMY_VERSION
    names: dict[str, str | None] = field(default_factory=dict)  # by standard class: None drops it, and others stay
    tracks: dict[str, str] = field(default_factory=dict)  # by id, the standard classes that merging would lose

    def published(self, standard: str) -> str | None:
        return self.names.get(standard, standard)

    def classes(self, standard: Iterable[str]) -> list[str]:
        """Their published names, each once."""
        return list(dict.fromkeys(filter(None, map(self.published, standard))))

    def standard(self, published: str, track_uuid: str = "") -> str:
        """A merged name gives the track's own class, or else its first class in the order of `CLASSES`."""
        candidates = (
            self.tracks.get(track_uuid),
            published if published in CLASSES else None,
            *CLASSES,
            *sorted(self.names),
        )
        return next((name for name in candidates if name and self.published(name) == published), published)

    def remembering(self, tracks: Iterable[tuple[str, str]]) -> Self:
        """`tracks` are ids with their standard classes."""
        named = ((track, standard, self.published(standard)) for track, standard in tracks)
        return replace(self, tracks={track: own for track, own, name in named if name and self.standard(name) != own})
