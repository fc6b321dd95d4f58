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
        columns = [getattr(self, name) for name in self.__dataclass_fields__]
        if not isinstance(rows, np.ndarray):
            return type(self)(*[column[rows] for column in columns])
        # `take` is several times as fast as indexing, but first copies a strided column whole.
        rows = np.arange(len(self))[rows] if rows.dtype == bool else rows
        return type(self)(*[column.take(rows, 0) if column.flags.c_contiguous else column[rows] for column in columns])

    def put(self, rows: np.ndarray, values: Self) -> None:
        """Overwrite some rows, in place."""
        for name, column in self.columns().items():
            column[rows] = getattr(values, name)

    def where(self, chosen: np.ndarray, other: Self) -> Self:
        """These rows where `chosen`, and elsewhere those of `other`."""
        return self.concatenate([other, self])[np.arange(len(self)) + len(self) * chosen]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(**{field.name: np.concatenate([getattr(p, field.name) for p in parts]) for field in fields(cls)})
