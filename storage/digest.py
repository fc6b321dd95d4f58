"""Names for content: equal values get equal digests, in any process."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def _chunks(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray):
        yield f"{value.dtype.str}{value.shape}".encode()
        yield value.tobytes()
    elif isinstance(value, bytes):
        yield value
    elif is_dataclass(value):
        # An optional field that is not set is left out, so that adding one changes no stored digest.
        items = ((getattr(value, field.name), field.default) for field in fields(value))
        yield from _chunks([item for item, default in items if item is not None or default is not None])
    elif isinstance(value, Mapping):
        yield from _chunks([(key, value[key]) for key in sorted(value)])
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}".encode()
        for item in value:
            yield from _chunks(item)
    elif value is None or isinstance(value, str | int | float | np.generic):
        yield repr(value.item() if isinstance(value, np.generic) else value).encode()
    else:
        raise TypeError(f"{type(value).__name__} has no digest")


def digest(*values: Any) -> str:
    """128 bits in hexadecimal, of plain values, arrays, and containers or dataclasses of them."""
    state = hashlib.sha256()
    for chunk in _chunks(values):
        state.update(len(chunk).to_bytes(8, "little"))
        state.update(chunk)
    return state.hexdigest()[:32]
