"""True lane markings, as the middle lines of the paint in the source's world frame."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from pydantic import Field, FiniteFloat

from ..errors import BadInput, reading
from ..records import Document
from ..store import read_file

MAX_LANES_M = 20_000.0


class LaneFile(Document):
    width_m: Annotated[float, Field(gt=0, le=1)]
    lines: list[list[tuple[FiniteFloat, FiniteFloat]]]


def encode_lanes(lines: Sequence[Float[ndarray, "n 2"]], width_m: float) -> bytes:
    return LaneFile(width_m=width_m, lines=[line.round(3).tolist() for line in lines]).model_dump_json().encode()


def read_lanes(address: str) -> tuple[list[Float[ndarray, "n 2"]], float]:
    with reading(address):
        file = LaneFile.decode(address, read_file(address))
    lines = [np.reshape(line, (-1, 2)) for line in file.lines]
    if sum(np.linalg.norm(np.diff(line, axis=0), axis=1).sum() for line in lines) > MAX_LANES_M:
        raise BadInput(f"{address}: its lines are over the limit of {MAX_LANES_M:,.0f} m in all")
    return lines, file.width_m
