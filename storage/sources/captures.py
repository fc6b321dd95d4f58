"""Images and sweeps from their stored bytes, and the limits that they must keep."""

import io
from abc import ABC, abstractmethod
from contextlib import suppress

import numpy as np
import PIL.Image
from jaxtyping import Float, UInt8
from numpy import ndarray
from simplejpeg import decode_jpeg, decode_jpeg_header

from ...models.drive import Capture, Image, Points, Sweep
from ..errors import BadInput, reading
from ..store import Store

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
MAX_IMAGE_PIXELS = 64_000_000
MAX_CAPTURE_BYTES = 256 << 20
MAX_POINTS = 10_000_000  # in one sweep
MAX_RANGE_M = 1000.0


def decode_picture(name: str, data: bytes, width: int, height: int) -> PIL.Image.Image:
    """The size is checked before any pixel is decoded."""
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        if picture.size != (width, height):
            raise BadInput(f"{name}: {picture.width}x{picture.height} pixels, but calibrated for {width}x{height}")
        picture.load()
        return picture
    except PIL.UnidentifiedImageError as error:
        raise BadInput(f"{name}: not a JPEG, PNG, WebP or BMP image") from error
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise BadInput(f"{name}: {error}") from error


def unit_intensity(values: ndarray) -> Float[ndarray, " n"]:
    """Sources count it either to 1 or to 255."""
    known = np.nan_to_num(values.astype(np.float32))
    return np.asarray((known / 255 if known.max() > 1 else known).clip(0, 1))


class EncodedSensors(ABC):
    """Captures that are stored as bytes, which can be fingerprinted."""

    @abstractmethod
    def content(self, capture: Capture) -> bytes: ...

    @abstractmethod
    def decode_image(self, image: Image, data: bytes) -> UInt8[ndarray, "height width 3"]: ...

    @abstractmethod
    def decode_sweep(self, sweep: Sweep, data: bytes) -> Points: ...

    def verify(self, capture: Capture, data: bytes) -> None:
        if isinstance(capture, Image):
            self.decode_image(capture, data)
        elif isinstance(capture, Sweep):
            self.decode_sweep(capture, data)

    def pixels(self, image: Image) -> UInt8[ndarray, "height width 3"]:
        return self.decode_image(image, self.content(image))

    def points(self, sweep: Sweep) -> Points:
        return self.decode_sweep(sweep, self.content(sweep))


class StoredSensors(EncodedSensors):
    """Reads image files, and sweeps that are rows of float32 starting with x, y and z."""

    def __init__(self, store: Store, floats_per_point: int) -> None:
        self.store, self.floats_per_point = store, floats_per_point

    def content(self, capture: Capture) -> bytes:
        with reading(capture.path):
            return self.store.read(capture.path, MAX_CAPTURE_BYTES)

    def decode_image(self, image: Image, data: bytes) -> UInt8[ndarray, "height width 3"]:
        with suppress(ValueError):  # twice as fast as Pillow, which reads all else and names the faults
            if decode_jpeg_header(data)[:3] == (image.height, image.width, "YCbCr"):
                return np.asarray(decode_jpeg(data))
        return np.array(decode_picture(image.path, data, image.width, image.height).convert("RGB"))

    def decode_sweep(self, sweep: Sweep, data: bytes) -> Points:
        if not data or len(data) % (4 * self.floats_per_point):
            raise BadInput(f"{sweep.path}: {len(data)} bytes are not whole points of {self.floats_per_point} floats")
        rows = np.frombuffer(data, "<f4").reshape(-1, self.floats_per_point)
        if len(rows) > MAX_POINTS:
            raise BadInput(f"{sweep.path}: {len(rows):,} points are over the limit of {MAX_POINTS:,}")
        x, y, z = (np.abs(rows[:, axis]) < MAX_RANGE_M for axis in range(3))  # NaN where a ray met nothing
        rows = rows.compress(x & y & z, axis=0)
        if not len(rows):
            raise BadInput(f"{sweep.path}: holds no finite point")
        intensity = unit_intensity(rows[:, 3] if self.floats_per_point > 3 else np.zeros(len(rows)))
        return Points(np.ascontiguousarray(rows[:, :3]), np.zeros(len(rows), np.float32), intensity)


def check_optics(sensor: str, intrinsics: Float[ndarray, "3 3"], width: int, height: int) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS or width < 0:
        raise ValueError(f"{sensor} has {width}x{height} pixels; the limit is {MAX_IMAGE_PIXELS:,}")
    if not intrinsics.size or intrinsics.ndim == 0:
        raise ValueError(f"{sensor} has no intrinsics")
    is_matrix = intrinsics.shape == (3, 3) and np.isfinite(intrinsics).all()
    if not is_matrix or min(intrinsics[0, 0], intrinsics[1, 1]) <= 0 or not np.allclose(intrinsics[2], [0, 0, 1]):
        raise ValueError(f"{sensor} has broken intrinsics {intrinsics.tolist()}")


def checked_image(capture: Capture, intrinsics: Float[ndarray, "3 3"], width: int, height: int) -> Image:
    check_optics(capture.sensor, intrinsics, width, height)
    return Image(**vars(capture), intrinsics=intrinsics, width=width, height=height)
