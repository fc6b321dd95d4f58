"""The settings that decide how a source is read."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field

from ..user_files.typed import Options


class Sampling(Options):
    """Which of a source's captures become part of a log."""

    sensors: Literal["all", "camera"] = Field(default="all", description="With `camera`, no sweep is read")
    frame_rate_hz: float = Field(
        default=5.0, ge=0, description="Sweeps between keyframes are added up to this rate in all"
    )
    image_rate_hz: float = Field(
        default=0.0, ge=0, description="Images between keyframes are added up to this rate in all"
    )
    cameras: tuple[str, ...] = Field(
        default=(), description="Cameras to use; by default all, but of KITTI's only image_02"
    )

    @property
    def with_lidar(self) -> bool:
        return self.sensors == "all"


def times_between(key_times_ns: Sequence[int], rate_hz: float) -> list[int]:
    """Evenly spread times between keyframes, as many as bring the whole to the rate."""
    times: list[int] = []
    for start, end in pairwise(key_times_ns):
        steps = round((end - key_times_ns[0]) * 1e-9 * rate_hz) - round((start - key_times_ns[0]) * 1e-9 * rate_hz)
        steps = min(steps, 1000)
        times += [start + (end - start) * step // steps for step in range(1, steps)]
    return times


class SourceSettings(Options):
    keyframe_rate_hz: float = Field(default=10.0, gt=0, description="Recordings are labelled at most this often")
    vehicle: str | None = Field(
        default=None, description="A vehicle file for all recordings, or a folder with one for each vehicle"
    )
    join_splits: bool = Field(default=True, description="Whether `NAME_0.bag`, `NAME_1.bag` and so on form one log")
    plugin: str | None = Field(default=None, description="The reader of a private format, as `module:Class`")
    linked_folders: tuple[Annotated[str, Field(pattern=r"^[/~]")], ...] = Field(
        default=(), description="Folders outside SOURCE into which its symbolic links may lead"
    )
