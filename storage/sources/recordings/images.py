"""Image messages as RGB pixels."""

import io
import re
from typing import Any

import numpy as np
import PIL.Image
from jaxtyping import UInt8
from numpy import ndarray

from ..captures import IMAGE_FORMATS, decode_picture

# The order of each plain encoding's channels. cv_bridge writes OpenCV's own types as they are, so blue comes first.
CHANNELS = {"rgb": "rgb", "bgr": "bgr", "rgba": "rgba", "bgra": "bgra", "mono": "y", "uc1": "y", "uc3": "bgr"}
CHANNELS |= {"uc4": "bgra"}
PACKED_YUV = {"yuv422": "UYVY", "uyvy": "UYVY", "yuv422_yuy2": "YUY2", "yuyv": "YUY2"}
PLANAR_YUV = ("nv12", "nv21")
BAYER = re.compile(r"bayer_(rggb|bggr|gbrg|grbg)(8|16)")


def is_depth(message: Any) -> bool:
    encoding = (message.encoding if hasattr(message, "encoding") else message.format).lower()
    return encoding.startswith(("16uc1", "16sc1", "32fc1", "32sc1", "64fc1")) or "compresseddepth" in encoding


def image_size(message: Any) -> tuple[int, int]:
    if hasattr(message, "encoding"):
        return message.width, message.height
    try:
        return PIL.Image.open(io.BytesIO(message.data), formats=IMAGE_FORMATS).size
    except PIL.Image.DecompressionBombError as error:
        raise ValueError(str(error)) from error
    except (OSError, SyntaxError) as error:
        raise ValueError(f"its format {message.format[:60]!r} is not JPEG, PNG, WebP or BMP") from error


def _convert(pixels: ndarray, code: str) -> ndarray:
    import cv2  # slow to import, and most runs have no use for it

    try:
        return np.asarray(cv2.cvtColor(np.ascontiguousarray(pixels), getattr(cv2, f"COLOR_{code}")))
    except cv2.error as error:
        raise ValueError(f"its size does not fit {code}") from error


def _eight_bits(pixels: ndarray) -> ndarray:
    """Cameras put 10, 12 or 14 bits into the low end of 16, and do not say so."""
    if pixels.dtype == np.uint8:
        return pixels
    bits = int(pixels.max()).bit_length()
    return np.asarray(pixels >> max(bits + bits % 2, 10) - 8).astype(np.uint8)


def _rows(message: Any, rows: int, channels: int, bits: int = 8) -> ndarray:
    used = message.width * channels * bits // 8
    if message.step < used or len(message.data) < rows * message.step:
        raise ValueError(f"{len(message.data)} bytes in rows of {message.step} are too few for its size")
    data = np.ascontiguousarray(message.data[: rows * message.step].reshape(rows, message.step)[:, :used])
    values = data.view(f"{'>' if message.is_bigendian else '<'}u{bits // 8}")
    return _eight_bits(values.reshape(rows, message.width, channels))


def _raw(message: Any) -> ndarray:
    encoding, height = message.encoding.lower(), message.height
    if bayer := BAYER.fullmatch(encoding):
        return _convert(_rows(message, height, 1, int(bayer[2])), f"Bayer{bayer[1].upper()}2RGB")
    if encoding in PACKED_YUV:
        return _convert(_rows(message, height, 2), f"YUV2RGB_{PACKED_YUV[encoding]}")
    if encoding in PLANAR_YUV:
        return _convert(_rows(message, height * 3 // 2, 1), f"YUV2RGB_{encoding.upper()}")
    plain = re.fullmatch(r"(?P<before>8|16)?(?P<kind>[a-z]+|uc\d)(?P<after>8|16)?", encoding)
    if not plain or plain["kind"] not in CHANNELS or not (bits := plain["before"] or plain["after"]):
        raise ValueError(f"the encoding {message.encoding[:60]!r} is not supported")
    order = CHANNELS[plain["kind"]]
    return _rows(message, height, len(order), int(bits))[..., [max(order.find(colour), 0) for colour in "rgb"]]


def _compressed(message: Any, picture: PIL.Image.Image) -> ndarray:
    """The format reads like `bayer_rggb8; jpeg compressed bayer_rggb8`, or is only `jpeg`."""
    if picture.mode not in ("L", "I;16", "I"):
        # OpenCV's encoder takes the channels to be blue, green and red, whatever they are.
        return np.array(picture.convert("RGB"))[..., :: -1 if "compressed rgb" in message.format else 1]
    grey = _eight_bits(np.array(picture))
    bayer = BAYER.match(message.format)
    return _convert(grey, f"Bayer{bayer[1].upper()}2RGB") if bayer else np.repeat(grey[..., None], 3, axis=-1)


def rgb_pixels(name: str, message: Any, width: int, height: int) -> UInt8[ndarray, "height width 3"]:
    if not hasattr(message, "encoding"):
        return np.ascontiguousarray(_compressed(message, decode_picture(name, message.data.tobytes(), width, height)))
    if (message.width, message.height) != (width, height):
        raise ValueError(f"{message.width}x{message.height} pixels, but calibrated for {width}x{height}")
    return np.ascontiguousarray(_raw(message))
