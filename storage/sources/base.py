"""What every log format provides, and the parts that they share."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import PIL.Image
from jaxtyping import Float, UInt8
from numpy import ndarray
from pydantic import BaseModel, ConfigDict, Field

from ...models.drive import Capture, DriveLog, Image, Points, Sweep
from ...models.scene import Boxes
from ..errors import BadInput, reading
from ..store import Store

MAX_IMAGE_PIXELS = 64_000_000
MAX_CAPTURE_BYTES = 256 << 20  # 13 million nuScenes points
MAX_RANGE_M = 1000.0


class Sampling(BaseModel):
    """Which of a source's captures become part of a log."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    frame_rate_hz: float = Field(
        default=5.0, ge=0, description="Sweeps between keyframes are added up to this rate in all"
    )
    image_rate_hz: float = Field(
        default=0.0, ge=0, description="Images between keyframes are added up to this rate in all"
    )
    cameras: tuple[str, ...] = Field(
        default=(), description="Cameras to use; by default all, but of KITTI's only image_02"
    )


class StoredSensors:
    """Reads images, and sweeps that are rows of float32 starting with x, y and z."""

    def __init__(self, store: Store, floats_per_point: int) -> None:
        self.store, self.floats_per_point = store, floats_per_point

    def content(self, capture: Capture) -> bytes:
        with reading(capture.path):
            return self.store.read(capture.path, MAX_CAPTURE_BYTES)

    def pixels(self, image: Image) -> UInt8[ndarray, "height width 3"]:
        return self.decode_image(image, self.content(image))

    def points(self, sweep: Sweep) -> Points:
        return self.decode_sweep(sweep, self.content(sweep))

    def decode_image(self, image: Image, data: bytes) -> UInt8[ndarray, "height width 3"]:
        try:
            picture = PIL.Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "BMP"))
            if picture.size != (image.width, image.height):
                sizes = f"{picture.width}x{picture.height} pixels, but calibrated for {image.width}x{image.height}"
                raise BadInput(f"{image.path}: {sizes}")
            return np.array(picture.convert("RGB"))
        except PIL.UnidentifiedImageError as error:
            raise BadInput(f"{image.path}: not a JPEG, PNG, WebP or BMP image") from error
        except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
            raise BadInput(f"{image.path}: {error}") from error

    def decode_sweep(self, sweep: Sweep, data: bytes) -> Points:
        if not data or len(data) % (4 * self.floats_per_point):
            raise BadInput(f"{sweep.path}: {len(data)} bytes are not whole points of {self.floats_per_point} floats")
        xyz_m = np.frombuffer(data, "<f4").reshape(-1, self.floats_per_point)[:, :3]
        xyz_m = xyz_m[(np.abs(xyz_m) < MAX_RANGE_M).all(axis=1)]  # drivers write NaN where a ray met nothing
        if not len(xyz_m):
            raise BadInput(f"{sweep.path}: holds no finite point")
        return Points(xyz_m, np.zeros(len(xyz_m), np.float32))


class Source(ABC):
    """An archive of logs in one format."""

    format: str

    def __init__(self, store: Store, sampling: Sampling) -> None:
        self.store, self.sampling = store, sampling

    @abstractmethod
    def log_ids(self) -> list[str]:
        """Sorted. Cheap, even for a large archive."""

    @abstractmethod
    def read(self, log_id: str) -> DriveLog:
        """A log's rig, times and poses. No image or sweep is opened, and no annotation."""

    def truth(self, log: DriveLog) -> Boxes:
        """The source's own annotations of a log's keyframes."""
        raise BadInput(f"{self.store.address}: annotations are read from nuScenes tables only")

    def _chosen_cameras(self, present: Sequence[str]) -> list[str]:
        if unknown := set(self.sampling.cameras) - set(present):
            raise BadInput(f"no camera is called {', '.join(sorted(unknown))}; the rig has {', '.join(present)}")
        return list(self.sampling.cameras or present)


def checked_image(capture: Capture, intrinsics: Float[ndarray, "3 3"], width: int, height: int) -> Image:
    if not 0 < width * height <= MAX_IMAGE_PIXELS or width < 0:
        raise ValueError(f"{capture.sensor} has {width}x{height} pixels; the limit is {MAX_IMAGE_PIXELS:,}")
    is_matrix = intrinsics.shape == (3, 3) and np.isfinite(intrinsics).all()
    if not is_matrix or min(intrinsics[0, 0], intrinsics[1, 1]) <= 0 or not np.allclose(intrinsics[2], [0, 0, 1]):
        raise ValueError(f"{capture.sensor} has broken intrinsics {intrinsics.tolist()}")
    return Image(**vars(capture), intrinsics=intrinsics, width=width, height=height)
