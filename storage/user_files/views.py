"""VIEWS.json: the pictures that a user asks `render` for."""

import json
from collections import Counter

import numpy as np
from numpy import ndarray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import BadInput, reading
from ..store import split_address

MAX_VIEWS_BYTES = 256 << 20
MAX_VIEW_PIXELS = 16_000_000
_RIGID_WITHIN = 1e-2


class WantedView(BaseModel):
    """Further fields are the user's own business."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    name: str = Field(min_length=1, max_length=200)
    camera: str | None = None
    timestamp_ns: int = Field(ge=0, lt=2**63)
    world_from_camera: list[list[float]] | list[float]
    intrinsics: list[list[float]] | list[float]
    width: int = Field(gt=0)
    height: int = Field(gt=0)

    @property
    def pose(self) -> ndarray:
        return np.reshape(self.world_from_camera, (4, 4))

    @property
    def matrix(self) -> ndarray:
        return np.reshape(self.intrinsics, (3, 3))


def _check(view: WantedView) -> None:
    for name, side in (("world_from_camera", 4), ("intrinsics", 3)):
        if np.shape(np.array(getattr(view, name), object)) not in ((side, side), (side * side,)):
            raise ValueError(f"{name} must be {side} x {side}")
    rotation, (fx, skew, _), (below, fy, _) = view.pose[:3, :3], *view.matrix[:2]
    is_rigid = np.allclose(rotation @ rotation.T, np.eye(3), atol=_RIGID_WITHIN) and np.linalg.det(rotation) > 0
    if not is_rigid or not np.allclose(view.pose[3], [0, 0, 0, 1]):
        raise ValueError("world_from_camera must be a rotation and a translation, row by row")
    if min(fx, fy) <= 0 or max(abs(skew), abs(below)) > 1e-3 * fx or not np.allclose(view.matrix[2], [0, 0, 1]):
        raise ValueError("intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
    if view.width * view.height > MAX_VIEW_PIXELS:
        raise ValueError(f"{view.width} x {view.height} pixels are over the limit of {MAX_VIEW_PIXELS:,}")
    if {"", ".", ".."} & set(view.name.replace("\\", "/").split("/")) or min(view.name) < " ":
        raise ValueError("its name is not that of a file in the folder")


def read_views(address: str) -> list[WantedView]:
    store, key = split_address(address)
    with reading(address):
        items = json.loads(store.read(key, MAX_VIEWS_BYTES))
        if not isinstance(items, list) or not items:
            raise ValueError("must be a list of at least one view")
    views = []
    for number, item in enumerate(items, 1):
        with reading(f"{address}: view {number}"):
            try:
                views.append(WantedView.model_validate(item))
            except ValidationError as error:
                problem = error.errors()[0]
                raise ValueError(f"{(*problem['loc'], 'it')[0]}: {problem['msg']}") from error
            _check(views[-1])
    ((name, count),) = Counter(view.name.casefold() for view in views).most_common(1)
    if count > 1:
        raise BadInput(f"{address}: {count} views are named {name}, letter case aside")
    return views
