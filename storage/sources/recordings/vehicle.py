"""The file that says what a vehicle's recordings leave out or get wrong."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator
from scipy.spatial.transform import Rotation

from ....models.geometry import Pose, pose_from
from ...store import Store
from ...user_files.typed import Section, read_typed
from .messages import frame_name

FrameName = Annotated[str, AfterValidator(frame_name)]
TopicName = Annotated[str, AfterValidator(lambda name: f"/{frame_name(name)}")]
Triple = tuple[float, float, float]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Mount(Section):
    """A frame's pose in its parent, as a static transform gives it."""

    parent: FrameName | None = None  # by default the ego frame
    translation_m: Triple
    rpy_deg: Triple | None = None
    quaternion_wxyz: tuple[float, float, float, float] | None = None

    @model_validator(mode="after")
    def _one_rotation(self) -> Self:
        if (self.rpy_deg is None) == (self.quaternion_wxyz is None):
            raise ValueError("needs either rpy_deg or quaternion_wxyz")
        if self.quaternion_wxyz and abs(np.linalg.norm(self.quaternion_wxyz) - 1) > 0.01:
            raise ValueError("quaternion_wxyz is not a unit quaternion")
        return self

    @property
    def parent_from_frame(self) -> Pose:
        if self.quaternion_wxyz:
            return pose_from(Rotation.from_quat(self.quaternion_wxyz, scalar_first=True), np.array(self.translation_m))
        return pose_from(Rotation.from_euler("xyz", self.rpy_deg, degrees=True), np.array(self.translation_m))


class Placed(Section):
    frame: FrameName | None = None
    mount: Mount | None = None
    clock: Annotated[Literal["header", "arrival"], AnyCase] = "header"
    clock_offset_s: float | None = Field(default=None, gt=-4e9, lt=4e9)  # added to its times

    def times_ns(self, stamps_ns: np.ndarray, arrivals_ns: np.ndarray) -> np.ndarray:
        """Some drivers leave the stamp at zero."""
        times_ns = arrivals_ns if self.clock == "arrival" else np.where(stamps_ns == 0, arrivals_ns, stamps_ns)
        return np.asarray(times_ns + round((self.clock_offset_s or 0) * 1e9))


class Localiser(Placed):
    topic: TopicName | None = None  # by default tf, or else the one odometry topic


class Sensor(Placed):
    name: str | None = Field(default=None, pattern=r"^[\w.-]*\w[\w.-]*$")
    optional: bool = False  # whether a recording may lack it


class Camera(Sensor):
    info: TopicName | None = None
    rectified: bool | None = None
    intrinsics: tuple[float, float, float, float] | None = None  # fx, fy, cx, cy
    distortion_model: Annotated[Literal["plumb_bob", "rational_polynomial", "equidistant"], AnyCase] | None = None
    distortion: tuple[float, ...] = ()

    @model_validator(mode="after")
    def _whole_calibration(self) -> Self:
        if bool(self.distortion) != bool(self.distortion_model) or (self.distortion and not self.intrinsics):
            raise ValueError("distortion and distortion_model need each other, and intrinsics")
        return self


class Lidar(Sensor):
    reference: bool = False  # whether its sweeps time the frames
    deskew: bool | None = None
    time_field: str | None = None


class Vehicle(Section):
    version: int = Field(default=1, ge=1, le=1)
    ego_frame: FrameName | None = None
    world_frame: FrameName | None = None
    poses: Localiser = Localiser()
    cameras: dict[TopicName, Camera] = Field(default_factory=dict)
    lidars: dict[TopicName, Lidar] = Field(default_factory=dict)
    ignore: Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ()

    @field_validator("cameras", "lidars", mode="before")
    @classmethod
    def _each_topic_once(cls, given: Any) -> Any:
        """A plain list names topics and says nothing more of them."""
        if not isinstance(given, Mapping | list) or not all(isinstance(topic, str) for topic in given):
            return given
        for topic, count in Counter(frame_name(topic) for topic in given).items():
            if count > 1:
                raise ValueError(f"/{topic} is set twice")
        return given if isinstance(given, Mapping) else dict.fromkeys(given)

    def ignores(self, topic: str) -> bool:
        return any(fnmatchcase(topic, f"/{pattern.strip().lstrip('/')}") for pattern in self.ignore)


def read_vehicle(store: Store, key: str) -> Vehicle:
    return read_typed(Vehicle, store, key, store.url(key))
