"""Pictures as files."""

import io
from pathlib import PurePosixPath

import PIL.Image
from numpy import ndarray


def encode_image(pixels: ndarray, path: str, quality: int = 92, compress_level: int = 2) -> bytes:
    """In the format that the path's suffix names. `quality` is for JPEG, and `compress_level` for PNG."""
    buffer, kind = io.BytesIO(), PIL.Image.registered_extensions()[PurePosixPath(path).suffix.lower()]
    PIL.Image.fromarray(pixels).save(buffer, kind, quality=quality, compress_level=compress_level)
    return buffer.getvalue()
