"""Reviewers' corrections: numbered files for each log, which are only ever added to."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Self
from urllib.parse import unquote

import numpy as np
from numpy import ndarray
from pydantic import Field, model_validator
from scipy.spatial.transform import Rotation

from ..models.geometry import angle_of, transform
from ..models.review.edits import Edit
from ..models.review.labels import Labels, Timeline, retimed
from ..models.review.overlay import Ruling
from ..models.scene import Boxes
from .errors import BadInput
from .output import Output, corrections_folder
from .records import Document, Part, Version

Triple = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]


def _listed(values: ndarray) -> list:
    return list(np.round(values.astype(float), 9).tolist())


class WorldBoxes(Part):
    """Each list has an item for every box. Places, rotations and velocities are in the source's world frame."""

    track_uuid: list[str] = Field(default_factory=list)
    timestamp_ns: list[int] = Field(default_factory=list)
    category: list[str] = Field(default_factory=list)
    attribute: list[str] = Field(default_factory=list)
    translation_m: list[Triple] = Field(default_factory=list)
    rotation_wxyz: list[Quaternion] = Field(default_factory=list)
    size_m: list[Triple] = Field(default_factory=list)
    velocity_mps: list[Triple] = Field(default_factory=list)
    num_interior_pts: list[int] = Field(default_factory=list)  # -1 if unknown
    observed: list[bool] = Field(default_factory=list)

    @classmethod
    def of(cls, boxes: Labels, timeline: Timeline) -> Self:
        if not len(boxes):
            return cls()
        world_from_ego = timeline.world_from_ego[boxes.frame, :3, :3]
        rotation = Rotation.from_matrix(world_from_ego) * Rotation.from_rotvec(boxes.yaw_rad[:, None] * [0, 0, 1])
        return cls(
            track_uuid=boxes.uuid.tolist(),
            timestamp_ns=timeline.times_ns[boxes.frame].tolist(),
            category=boxes.category.tolist(),
            attribute=boxes.attribute.tolist(),
            translation_m=_listed(timeline.places_m(boxes)),
            rotation_wxyz=_listed(rotation.as_quat(scalar_first=True)),
            size_m=_listed(boxes.size_m),
            velocity_mps=_listed(np.einsum("nij,nj->ni", world_from_ego[:, :, :2], boxes.velocity_mps)),
            num_interior_pts=boxes.num_points.tolist(),
            observed=boxes.observed.tolist(),
        )

    def labels(self, timeline: Timeline) -> Labels:
        frame = timeline.frames_at(np.array(self.timestamp_ns, np.int64))
        ego_from_world = np.linalg.inv(timeline.world_from_ego[frame])

        def turned(vectors: object) -> ndarray:
            return np.asarray(np.einsum("nij,nj->ni", ego_from_world[:, :2, :3], np.array(vectors).reshape(-1, 3)))

        wxyz = np.array(self.rotation_wxyz).reshape(-1, 4)
        heading = turned(Rotation.from_quat(wxyz, scalar_first=True).apply([1.0, 0.0, 0.0]) if len(frame) else [])
        boxes = Boxes.of(
            frame,
            np.array(self.category, str),
            transform(ego_from_world, np.array(self.translation_m).reshape(-1, 3)),
            np.array(self.size_m),
            angle_of(heading),
            attribute=np.array(self.attribute, str),
            velocity_mps=turned(self.velocity_mps),
            num_points=np.array(self.num_interior_pts, np.int64),
            observed=np.array(self.observed, bool),
        )
        if (frame < 0).any() or not (boxes.size_m > 0).all() or not np.isfinite(boxes.centre_m + boxes.size_m).all():
            raise ValueError("a box has no frame, no size or no place")
        return Labels.certain(boxes, np.array(self.track_uuid, str))


class Correction(Document):
    """One action. Its tracks `before` give way to those `after`."""

    log_id: str
    number: int  # from 1, in the order in which they were made
    action: str
    author: str
    time: str
    version_id: str  # that the reviewer saw
    scene_key: str  # of that version: the same while the model's boxes are
    undoes: int | None = None
    timestamp_ns: list[int] = Field(default_factory=list)  # the frames from its first box to its last
    world_from_ego: list[list[float]] = Field(default_factory=list)  # as they were then
    before: WorldBoxes = WorldBoxes()
    after: WorldBoxes = WorldBoxes()
    beside: WorldBoxes = WorldBoxes()

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def of(cls, edit: Edit, beside: Labels, timeline: Timeline, **fields: object) -> Self:
        frames = np.concatenate([edit.before.frame, edit.after.frame])
        span = slice(frames.min(), frames.max() + 1)
        parts = {"before": edit.before, "after": edit.after, "beside": beside}
        return cls.model_validate(
            {name: WorldBoxes.of(boxes, timeline) for name, boxes in parts.items()}
            | {"action": edit.action, "timestamp_ns": timeline.times_ns[span].tolist(), **fields}
            | {"world_from_ego": timeline.world_from_ego[span].reshape(-1, 16).tolist()}
        )

    @cached_property
    def _geometry(self) -> tuple[Timeline, list[Labels]]:
        then = Timeline(np.array(self.timestamp_ns, np.int64), np.array(self.world_from_ego).reshape(-1, 4, 4))
        return then, [part.labels(then) for part in (self.before, self.after, self.beside)]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.undoes is None:
            if not self.timestamp_ns or len(self.timestamp_ns) != len(self.world_from_ego):
                raise ValueError("needs a pose for each of its times")
            self._geometry  # noqa: B018  it raises for what cannot be laid over labels
        return self

    @property
    def tracks(self) -> set[str]:
        return {*self.before.track_uuid, *self.after.track_uuid}

    def ruling(self, version: Version, timeline: Timeline) -> Ruling:
        then, parts = self._geometry
        before, after, beside = (retimed(part, then, timeline) for part in parts)
        return Ruling(self.number, Edit(self.action, before, after), beside, self.scene_key != version.scene_key)


def in_force(corrections: Sequence[Correction]) -> list[Correction]:
    undone = {correction.undoes for correction in corrections}
    return [each for each in corrections if each.undoes is None and each.number not in undone]


def corrected_logs(output: Output) -> list[str]:
    return [unquote(name[:-1]) for name in output.store.children("corrections") if name.endswith("/")]


class Journal:
    """One log's corrections. A file never changes, so each is read once."""

    def __init__(self, output: Output, log_id: str) -> None:
        self.output, self.log_id, self._known = output, log_id, list[Correction]()

    def _key(self, number: int) -> str:
        return f"{corrections_folder(self.log_id)}/{number:06}.json"

    def _read(self, number: int) -> Correction:
        store, key = self.output.store, self._key(number)
        try:
            correction = Correction.load(store, key)
        except FileNotFoundError:
            raise BadInput(f"{store.url(key)}: is gone, though later corrections are there; put it back") from None
        if (correction.log_id, correction.number) != (self.log_id, number):
            raise BadInput(f"{store.url(key)}: is correction {correction.number} of {correction.log_id}")
        return correction

    def read(self) -> list[Correction]:
        known, names = self._known, self.output.store.children(corrections_folder(self.log_id))
        count = max((int(name[:6]) for name in names if re.fullmatch(r"\d{6}\.json", name)), default=0)
        self._known = known = known[:count] + self.output.each(self._read, range(len(known) + 1, count + 1))
        return known

    def append(self, correction: Correction) -> None:
        """Raises Conflict if another writer has taken its number."""
        if self.output.is_forgotten(self.log_id):
            raise BadInput(f"{self.log_id}: was forgotten on request")
        self.output.store.swap(self._key(correction.number), correction.encode(), None)
