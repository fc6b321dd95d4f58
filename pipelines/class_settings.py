"""The settings that name, merge, drop and add classes."""

import unicodedata
from collections import Counter
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..models.further import FurtherClass
from ..models.naming import Naming
from ..models.taxonomy import CLASSES
from ..storage.digest import digest
from ..storage.errors import BadInput
from ..storage.user_files.typed import Options

MAX_NAME_LENGTH, MAX_FURTHER = 64, 32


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


Name = Annotated[str, AfterValidator(_name)]
Standard = Annotated[str, AfterValidator(_standard)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


Side = Annotated[float, Field(ge=0.02, le=60)]


class FurtherSettings(Options):
    size_m: tuple[Side, Side, Side]
    size_spread: float = Field(default=0.25, ge=0.02, le=1)
    prompts: Annotated[tuple[Name, ...], OneOrMore] = ()
    max_score: float = Field(default=0.7, gt=0, le=1)  # under the usual threshold, so that people look at them first


class ClassSettings(Options):
    taxonomy: Name | None = Field(default=None, description="Your name for these classes, recorded with each version")
    rename: Annotated[dict[Standard, Name], BeforeValidator(_distinct)] = Field(
        default={}, description="Your names, by the standard ones; classes that share a name are merged"
    )
    drop: Annotated[tuple[Standard, ...], OneOrMore] = Field(default=(), description="Classes to leave unpublished")
    further: Annotated[dict[Standard, FurtherSettings], BeforeValidator(_distinct)] = Field(
        default={}, max_length=MAX_FURTHER, description="Classes to add, each with its `size_m`"
    )

    @model_validator(mode="after")
    def _is_clear(self) -> Self:
        if both := self.rename.keys() & self.drop:
            raise ValueError(f"{min(both)} is both renamed and dropped")
        if known := self.further.keys() & CLASSES:
            raise ValueError(f"{min(known)} is no further class: the model knows it")
        described = Counter(text for texts in (CLASSES, *self.prompts.values()) for text in set(texts))
        if shared := [text for text, count in described.items() if count > 1]:
            raise ValueError(f"the prompt {shared[0]!r} stands for two classes")
        return self

    @property
    def prompts(self) -> dict[str, tuple[str, ...]]:
        """Of the further classes. As `detected` does, it lists them by name."""
        texts = {name: self.further[name].prompts or (name.replace("_", " "),) for name in sorted(self.further)}
        return {name: tuple(text.lower() for text in own) for name, own in texts.items()}

    def further_classes(self, even_score: float) -> list[FurtherClass]:
        kinds = sorted(self.further.items())
        return [FurtherClass(name, own.size_m, own.size_spread, own.max_score, even_score) for name, own in kinds]

    @property
    def detected(self) -> tuple[str, ...]:
        """The standard classes that the cameras are searched for."""
        return (*CLASSES, *self.prompts)

    @property
    def naming(self) -> Naming:
        """The taxonomy's id changes with any name."""
        names: dict[str, str | None] = {old: new for old, new in self.rename.items() if old != new}
        names |= dict.fromkeys(self.drop)
        if not names and not self.further and not self.taxonomy:
            return Naming()
        return Naming(f"{self.taxonomy or 'custom'}@{digest(names, self.detected)[:8]}", names)

    def check_known(self) -> None:
        """Only for a run without the user's own 3D boxes, which may have any class."""
        for name in sorted({*self.rename, *self.drop} - set(self.detected)):
            raise BadInput(f"classes: {name} is not one of {', '.join(self.detected)}; add it under classes.further")
