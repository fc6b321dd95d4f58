"""YAML files that users type."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ..errors import BadInput, reading
from ..store import Store

MAX_YAML_BYTES = 64 << 10


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Section(Options):
    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, given: Any) -> Any:
        """An empty value changes nothing."""
        if not isinstance(given, Mapping):
            return {} if given is None else given
        for name in given.keys() - cls.model_fields.keys():
            nearest = get_close_matches(str(name).lower(), cls.model_fields, 1, 0)[0]
            raise ValueError(f"{name} is not a setting; the nearest is {nearest}")
        return {name: value for name, value in given.items() if value is not None}


class TextLoader(yaml.BaseLoader):
    """Leaves values as text for pydantic, since YAML 1.1 reads `off` as False and `010` as 8. Refuses repeats."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise ValueError("aliases are not supported")
        return super().compose_node(parent, index)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value.lower() in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)} is set twice")
        return super().construct_mapping(node, deep)


def read_yaml(store: Store, key: str, name: object) -> dict[str, Any]:
    with reading(name):
        try:
            content = yaml.load(store.read(key, MAX_YAML_BYTES), TextLoader) or {}
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        if not isinstance(content, dict):
            raise ValueError("settings are lines of `name: value`")
    return content


def read_typed[Typed: Section](kind: type[Typed], store: Store, key: str, name: object, advice: str = "") -> Typed:
    """`advice` follows what is wrong with its values."""
    try:
        return kind.model_validate(read_yaml(store, key, name))
    except ValidationError as error:
        problems = (
            ": ".join(filter(None, (".".join(map(str, each["loc"])), each["msg"].removeprefix("Value error, "))))
            for each in error.errors()
        )
        raise BadInput(f"{name}: {'; '.join(problems)}{advice}") from error
