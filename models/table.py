"""A base for dataclasses whose fields are arrays with one row per item."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Table:
    def columns(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __post_init__(self) -> None:
        if len(set(map(len, vars(self).values()))) > 1:
            lengths = {name: len(column) for name, column in self.columns().items()}
            raise ValueError(f"{type(self).__name__} has columns of different lengths: {lengths}")

    def __len__(self) -> int:
        return len(getattr(self, next(iter(self.__dataclass_fields__))))

    def __getitem__(self, rows: Any) -> Self:
        """The rows chosen by a mask, an index array or a slice."""
        return type(self)(*[getattr(self, name)[rows] for name in self.__dataclass_fields__])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(**{field.name: np.concatenate([getattr(p, field.name) for p in parts]) for field in fields(cls)})
