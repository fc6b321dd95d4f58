"""The settings that name, merge, drop and add classes."""

import unicodedata
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..models.naming import Naming
from ..models.taxonomy import CLASSES
from ..storage.digest import digest
from ..storage.errors import BadInput
from ..storage.sources.options import Options

MAX_NAME_LENGTH = 64


def _name(text: str) -> str:
    name = unicodedata.normalize("NFC", text.strip())
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"a name needs from 1 to {MAX_NAME_LENGTH} printable characters")
    return name


def _standard(text: str) -> str:
    name = _name(text)
    return name.lower() if name.lower() in CLASSES else name


def _distinct(value: Any) -> Any:
    if isinstance(value, dict) and len({_name(key).casefold() for key in value}) < len(value):
        raise ValueError("one class is listed twice, in different spellings")
    return value


Name, Standard = Annotated[str, AfterValidator(_name)], Annotated[str, AfterValidator(_standard)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class ClassSettings(Options):
    taxonomy: Name | None = Field(default=None, description="Your name for these classes, recorded with each version")
    rename: Annotated[dict[Standard, Name], BeforeValidator(_distinct)] = Field(
        default={}, description="Your names, by the standard ones; classes that share a name are merged"
    )
    drop: Annotated[tuple[Standard, ...], OneOrMore] = Field(default=(), description="Classes to leave unpublished")

    @model_validator(mode="after")
    def _is_clear(self) -> Self:
        if both := self.rename.keys() & self.drop:
            raise ValueError(f"{min(both)} is both renamed and dropped")
        return self

    @property
    def detected(self) -> tuple[str, ...]:
        """The standard classes that the cameras are searched for."""
        return CLASSES

    @property
    def naming(self) -> Naming:
        """The taxonomy's id changes with any name."""
        names: dict[str, str | None] = {old: new for old, new in self.rename.items() if old != new}
        names |= dict.fromkeys(self.drop)
        if not names and not self.taxonomy:
            return Naming()
        return Naming(f"{self.taxonomy or 'custom'}@{digest(names)[:8]}", names)

    def check_known(self) -> None:
        """Only for a run without the user's own 3D boxes, which may have any class."""
        for name in sorted({*self.rename, *self.drop} - set(CLASSES)):
            nearest = get_close_matches(name, CLASSES, 1, 0)[0]
            raise BadInput(f"classes: the model has no class {name}; the nearest is {nearest}, of {', '.join(CLASSES)}")
