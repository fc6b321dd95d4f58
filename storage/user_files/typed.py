"""YAML files that users type."""

from typing import Any

import yaml

from ..errors import reading
from ..store import Store

MAX_YAML_BYTES = 64 << 10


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
