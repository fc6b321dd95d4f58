"""A camera's intrinsics and distortion, from its CameraInfo or the vehicle file."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ....models.drive import Lens
from ....models.geometry import Pose
from ..captures import check_optics
from ..lens import pinhole_for
from .vehicle import Camera

RECTIFIED = re.compile(r"(?<![a-z])(rect|rectified|undistorted|undistort|undist)(?![a-z])", re.IGNORECASE)
FISHEYE_NAMES = ("equidistant", "fisheye", "kannala_brandt")


@dataclass(frozen=True)
class Optics:
    """The pinhole image that a camera gives."""

    intrinsics: Float[ndarray, "3 3"]
    width: int
    height: int
    lens: Lens | None = None
    frame_from_camera: Pose = field(default_factory=lambda: np.eye(4))  # of a stereo camera


def matrix(info: Any, name: str) -> ndarray:
    """ROS 1 names them in capitals."""
    return np.array(getattr(info, name) if hasattr(info, name) else getattr(info, name.upper()), float)


def _through_lens(model: str, coefficients: ndarray, intrinsics: ndarray, size: tuple[int, int]) -> Optics:
    check_optics("it", intrinsics, *size)
    model = model.strip().lower()
    if model in FISHEYE_NAMES and len(coefficients):
        model, count = "equidistant", 4
    elif not coefficients.any():
        return Optics(intrinsics, *size)
    elif model in ("plumb_bob", "rational_polynomial", "radtan"):
        model, count = ("rational_polynomial", 8) if coefficients[5:].any() else ("plumb_bob", 5)
    else:
        raise ValueError(f"its distortion model {model[:60]!r} is not plumb_bob, rational_polynomial or equidistant")
    if len(coefficients) < 4 or coefficients[count:].any() or not np.isfinite(coefficients).all():
        raise ValueError(f"its {model} distortion needs {count} finite numbers, not {coefficients[:20].tolist()}")
    lens = Lens(model, tuple(np.pad(coefficients, (0, count))[:count].tolist()), intrinsics, *size)
    with np.errstate(all="ignore"):
        pinhole = pinhole_for(lens)
    check_optics("without distortion it", *pinhole)
    return Optics(*pinhole, lens)


def given_optics(camera: Camera, size: tuple[int, int]) -> Optics:
    assert camera.intrinsics
    fx, fy, cx, cy = camera.intrinsics
    intrinsics = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    distortion = np.array(() if camera.rectified else camera.distortion)
    return _through_lens(camera.distortion_model or "", distortion, intrinsics, size)


def _for_image(info: Any, intrinsics: ndarray, size: tuple[int, int]) -> ndarray:
    """A CameraInfo describes the whole sensor, before its region of interest and binning."""
    binning, region = np.maximum([info.binning_x, info.binning_y], 1), info.roi
    expected = (region.width or info.width) // binning[0], (region.height or info.height) // binning[1]
    if size == (info.width, info.height) or not any(expected):
        return intrinsics
    if size != expected:
        raise ValueError(
            f"its images have {size[0]}x{size[1]} pixels, but its CameraInfo is for {expected[0]}x{expected[1]}; "
            "set its intrinsics in the vehicle file"
        )
    scaled = intrinsics.copy()
    scaled[:2, 2] -= region.x_offset, region.y_offset
    scaled[:2] /= binning[:, None]
    return scaled


def _fits_only_rectified(raw: ndarray, rectified: ndarray, size: tuple[int, int]) -> bool:
    """Converters of KITTI call its rectified, cropped images raw, and keep the calibration of the whole sensor."""
    raw_off, rectified_off = (np.abs(intrinsics[:2, 2] / size - 0.5) for intrinsics in (raw, rectified))
    return bool((raw_off > 0.05).all() and (rectified_off < raw_off / 2).all() and rectified[0, 0] > 0)


def recorded_optics(topic: str, infos: list[Any], camera: Camera, size: tuple[int, int], is_paired: bool) -> Optics:
    """`is_paired` says that the camera shares its frame with the other one of a stereo pair."""
    info = infos[0]
    if not all(np.allclose(matrix(info, name), matrix(infos[-1], name), 0.005, equal_nan=True) for name in "kp"):
        raise ValueError("its CameraInfo changes during the recording; set its intrinsics in the vehicle file")
    projection, coefficients = matrix(info, "p").reshape(3, 4), matrix(info, "d")
    raw, rectified = (_for_image(info, m, size) for m in (matrix(info, "k").reshape(3, 3), projection[:, :3]))
    is_rectified = bool(RECTIFIED.search(topic)) or not raw.any() if camera.rectified is None else camera.rectified
    if not is_rectified and camera.rectified is None and _fits_only_rectified(raw, rectified, size):
        raise ValueError("its CameraInfo fits a rectified image better; set its rectified to true or false")
    if is_rectified:
        optics = _through_lens("", np.zeros(0), rectified if rectified.any() else raw, size)
    else:
        optics = _through_lens(info.distortion_model, coefficients, raw, size)
    if not is_paired or not projection[0, 0] > 0:
        return optics
    # The pair's frame is then the left rectified camera's: P holds the baseline, and R turns a raw camera's rays.
    frame_from_camera, turn = np.eye(4), matrix(info, "r").reshape(3, 3)
    frame_from_camera[:3, 3] = -np.linalg.solve(projection[:, :3], projection[:, 3])
    is_raw = not is_rectified and (coefficients.any() or not np.allclose(raw, rectified))
    if is_raw and np.allclose(turn @ turn.T, np.eye(3), atol=1e-3):
        frame_from_camera[:3, :3] = turn
    return replace(optics, frame_from_camera=frame_from_camera)
