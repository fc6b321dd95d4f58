"""The working form of a scene: tracked boxes in the scene frame, beside the evidence for them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy import ndarray

from .. import taxonomy as tax
from ..drive import DriveLog
from ..geometry import transform, turn_yaw
from ..scene import Boxes
from ..table import Table
from .scans import Scan

LEAST_SCORE = 0.015  # a track that never scores more is dropped


@dataclass(frozen=True)
class Slots(Table):
    """One row for each frame of each track, ordered by track and then by frame."""

    track: Int[ndarray, " n"]
    frame: Int[ndarray, " n"]
    category: Int[ndarray, " n"]  # index into Draft.classes
    attribute: Int[ndarray, " n"]  # index into taxonomy.ATTRIBUTES, or -1
    centre_m: Float[ndarray, "n 3"]
    size_m: Float[ndarray, "n 3"]
    yaw_rad: Float[ndarray, " n"]
    velocity_mps: Float[ndarray, "n 2"]
    score: Float[ndarray, " n"]
    std: Float[ndarray, "n 3"]  # of the centre, size and yaw
    still: Bool[ndarray, " n"]  # the track stays in one place for all its frames

    def tracks(self) -> Iterator[Self]:
        for rows in groups(self.track):
            yield self[rows]

    def trimmed(self) -> Self:
        """One track, from its first to its last row that is worth keeping. It may have none."""
        likely = np.flatnonzero(self.score > LEAST_SCORE)
        return self[likely[0] : likely[-1] + 1] if len(likely) else self[:0]

    def centre_after(self, delay_s: float | Float[ndarray, "n 1"]) -> Float[ndarray, "n 3"]:
        return np.column_stack([self.centre_m[:, :2] + self.velocity_mps * delay_s, self.centre_m[:, 2]])

    def places(self) -> Float[ndarray, "n 3"]:
        """Coordinates for neighbour searches, in which different frames lie far apart."""
        return np.column_stack([self.centre_m[:, :2], self.frame * 100.0])

    @classmethod
    def from_boxes(cls, boxes: Boxes, scans: list[Scan], classes: tuple[str, ...]) -> Self:
        """Rows keep their order. Boxes of other classes are left out."""
        boxes = boxes[np.isin(boxes.category, classes)]
        scene_from_ego = np.array([scan.scene_from_ego for scan in scans])[boxes.frame]
        attributes = {name: index for index, name in enumerate(tax.ATTRIBUTES)}
        return cls(
            boxes.track,
            boxes.frame,
            np.array([classes.index(name) for name in boxes.category], int),
            np.array([attributes.get(name, -1) for name in boxes.attribute], int),
            transform(scene_from_ego, boxes.centre_m),
            boxes.size_m.astype(float),
            turn_yaw(scene_from_ego, boxes.yaw_rad),
            np.einsum("nij,nj->ni", scene_from_ego[:, :2, :2], boxes.velocity_mps),
            boxes.score.astype(float),
            np.stack([boxes.centre_std_m, boxes.size_std_m, boxes.yaw_std_rad], 1),
            np.zeros(len(boxes), bool),
        )

    @classmethod
    def join(cls, tracks: list[Self], like: Self) -> Self:
        """Number the tracks from zero, and put them in one table."""
        lengths = [length for track in tracks if (length := len(track))]
        return replace(cls.concatenate([like[:0], *tracks]), track=np.repeat(np.arange(len(lengths)), lengths))


def groups(keys: Int[ndarray, " n"]) -> list[Int[ndarray, " rows"]]:
    """The rows that share each key, by increasing key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def family_of(category: Int[ndarray, " n"]) -> Int[ndarray, " n"]:
    """A user's further classes each form a family of their own."""
    return np.where(category < len(tax.CLASSES), tax.FAMILY[np.minimum(category, len(tax.CLASSES) - 1)], category)


@dataclass(frozen=True)
class Surface:
    """What the denoiser made of one object's Gaussians."""

    completed: Float[ndarray, "n 4"]  # the whole surface: places in the box scaled to [-1, 1], and opacities
    judged: dict[int, Float[ndarray, "m 4"]]  # by frame: seeded Gaussians in the scene, and their opacity in it


@dataclass(frozen=True)
class Draft:
    log: DriveLog
    scans: list[Scan]
    classes: tuple[str, ...]  # taxonomy.CLASSES, then the further classes of the user's boxes
    given: Slots  # the user's boxes, without tracks
    slots: Slots
    surfaces: dict[int, Surface] = field(default_factory=dict)  # by track

    @property
    def times_s(self) -> Float[ndarray, " frames"]:
        return np.array([scan.time_s for scan in self.scans])
