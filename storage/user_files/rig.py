"""The file that describes the cameras of another rig."""

from collections import Counter
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, StringConstraints, field_validator, model_validator
from scipy.spatial.transform import Rotation

from ...models.geometry import pose_from
from ...models.rig import RigCamera, looking
from ..store import split_address
from .typed import Section, read_typed
from .views import MAX_VIEW_PIXELS

MAX_CAMERAS = 32
MAX_OFFSET_M = 30.0
FIELD_OF_VIEW_DEG = (1.0, 150.0)
EXAMPLE = "cameras: {CAM_FRONT: {translation_m: [1.7, 0, 1.5], yaw_deg: 0, fov_deg: 70, width: 1600, height: 900}}"

Metres = Annotated[float, Field(ge=-MAX_OFFSET_M, le=MAX_OFFSET_M)]
Degrees = Annotated[float, Field(ge=-360, le=360)]
Channel = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,59}$")]


class Camera(Section):
    translation_m: tuple[Metres, Metres, Metres]
    yaw_deg: Degrees | None = None
    pitch_deg: Degrees | None = None
    roll_deg: Degrees | None = None
    quaternion_wxyz: tuple[float, float, float, float] | None = None
    intrinsics: tuple[float, float, float, float] | None = None  # fx, fy, cx, cy
    fov_deg: float | None = Field(default=None, ge=FIELD_OF_VIEW_DEG[0], le=FIELD_OF_VIEW_DEG[1])
    width: int = Field(ge=16, le=16384)
    height: int = Field(ge=16, le=16384)

    @field_validator("intrinsics", mode="before")
    @classmethod
    def _from_matrix(cls, given: Any) -> Any:
        if not isinstance(given, list) or np.shape(np.array(given, object)) not in ((3, 3), (9,)):
            return given
        fx, skew, cx, below, fy, cy, *last = np.array(given, object).astype(str).astype(float).ravel().tolist()
        if [skew, below, *last] != [0, 0, 0, 0, 1]:
            raise ValueError("must be [fx, fy, cx, cy] or [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
        return fx, fy, cx, cy

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if ({self.yaw_deg, self.pitch_deg, self.roll_deg} == {None}) == (self.quaternion_wxyz is None):
            raise ValueError("needs either yaw_deg, with pitch_deg and roll_deg if they are not 0, or quaternion_wxyz")
        if self.quaternion_wxyz and abs(np.linalg.norm(self.quaternion_wxyz) - 1) > 0.01:
            raise ValueError("quaternion_wxyz is not a unit quaternion")
        if (self.intrinsics is None) == (self.fov_deg is None):
            raise ValueError("needs either intrinsics or fov_deg")
        if self.width * self.height > MAX_VIEW_PIXELS:
            raise ValueError(f"{self.width} x {self.height} pixels are over the limit of {MAX_VIEW_PIXELS:,}")
        for focal, centre, side in zip(self.lens[:2], self.lens[2:], (self.width, self.height), strict=True):
            if (
                not 0 <= centre <= side
                or not 0.1 < np.degrees(2 * np.arctan2(side / 2, focal)) <= FIELD_OF_VIEW_DEG[1] + 0.01
            ):
                raise ValueError(
                    f"its lens does not fit {self.width} x {self.height}: give fx, fy, cx and cy in pixels"
                )
        return self

    @property
    def lens(self) -> tuple[float, float, float, float]:
        focal = self.width / 2 / np.tan(np.radians(self.fov_deg or 90) / 2)
        return self.intrinsics or (focal, focal, self.width / 2, self.height / 2)

    def named(self, name: str) -> RigCamera:
        rotation = looking(self.yaw_deg or 0, self.pitch_deg or 0, self.roll_deg or 0)
        if self.quaternion_wxyz:
            rotation = Rotation.from_quat(self.quaternion_wxyz, scalar_first=True)
        fx, fy, cx, cy = self.lens
        intrinsics = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        return RigCamera(name, pose_from(rotation, np.array(self.translation_m)), intrinsics, self.width, self.height)


class RigFile(Section):
    version: int = Field(default=1, ge=1, le=1)
    cameras: dict[Channel, Camera] = Field(min_length=1, max_length=MAX_CAMERAS)

    @field_validator("cameras", mode="before")
    @classmethod
    def _distinct(cls, given: Any) -> Any:
        """Their folders must differ on any file system."""
        names = [str(name).strip().upper() for name in given] if isinstance(given, dict) else []
        for name, count in Counter(["LIDAR_TOP", *names]).items():
            if count > 1:
                raise ValueError(f"{name} is taken twice, letter case aside")
        return given


def read_rig(address: str) -> tuple[RigCamera, ...]:
    rig = read_typed(RigFile, *split_address(address), address, f". A rig file reads like this: {EXAMPLE}")
    return tuple(camera.named(name) for name, camera in rig.cameras.items())
