"""From a camera with distortion to a pinhole camera with the same centre, axes and focal length."""

from functools import lru_cache

import numpy as np
from jaxtyping import Float, UInt8
from numpy import ndarray

from ...models.drive import Image, Lens

MAX_HALF_ANGLE_RAD = np.radians(60)  # wider pinhole images stretch objects until detectors miss them
MAX_GROWTH = 1.5  # of each side of the image, from the principal point
NEWTON_STEPS = 12


def distort(lens: Lens, rays: Float[ndarray, "*n 2"]) -> Float[ndarray, "*n 2"]:
    """The recorded pixels of rays, given as x/z and y/z."""
    x, y = rays[..., 0], rays[..., 1]
    squared = x * x + y * y
    if lens.model == "equidistant":
        radius = np.sqrt(squared).clip(1e-9)
        angle = np.arctan(radius)
        scale = angle * np.polyval([*lens.coefficients[::-1], 1.0], angle * angle) / radius
        x, y = x * scale, y * scale
    else:
        k1, k2, p1, p2, k3, k4, k5, k6 = (*lens.coefficients, 0.0, 0.0, 0.0)[:8]
        scale = np.polyval([k3, k2, k1, 1.0], squared) / np.polyval([k6, k5, k4, 1.0], squared)
        x, y = (
            x * scale + 2 * p1 * x * y + p2 * (squared + 2 * x * x),
            y * scale + p1 * (squared + 2 * y * y) + 2 * p2 * x * y,
        )
    (fx, skew, cx), (_, fy, cy) = lens.intrinsics[:2]
    return np.stack([fx * x + skew * y + cx, fy * y + cy], axis=-1)


def _reach(lens: Lens, axis: int, sign: int, limit_px: float, farthest: float) -> float:
    """The tangent of the last ray along an axis before it leaves the limit, or the polynomial turns back."""
    rays = np.zeros((4096, 2))
    rays[:, axis] = sign * np.linspace(0, farthest, len(rays))
    offset_px = sign * (distort(lens, rays)[:, axis] - lens.intrinsics[axis, 2])
    is_good = np.logical_and.accumulate((np.diff(offset_px) > 0) & (offset_px[1:] <= limit_px))
    return float(abs(rays[is_good.sum(), axis]))


def pinhole_for(lens: Lens) -> tuple[Float[ndarray, "3 3"], int, int]:
    """Intrinsics, width and height of an image that sees as far as the recorded one's middle row and column."""
    intrinsics, sides = np.diag(np.diag(lens.intrinsics)), []
    for axis, side in enumerate((lens.width, lens.height)):
        focal, centre = lens.intrinsics[axis, axis], lens.intrinsics[axis, 2]
        before, after = (
            int(focal * _reach(lens, axis, sign, room, min(np.tan(MAX_HALF_ANGLE_RAD), MAX_GROWTH * side / 2 / focal)))
            for sign, room in ((-1, centre), (1, side - 1 - centre))
        )
        if min(before, after) < side / 20:
            raise ValueError(f"its distortion {list(lens.coefficients)} and principal point do not fit its images")
        intrinsics[axis, 2] = before
        sides.append(before + after + 1)
    return intrinsics, sides[0], sides[1]


@lru_cache(maxsize=16)
def _sampling(lens: Lens) -> tuple[ndarray, ndarray]:
    import cv2  # slow to import, and most runs have no use for it

    intrinsics, width, height = pinhole_for(lens)
    columns, rows = ((np.arange(side) - intrinsics[a, 2]) / intrinsics[a, a] for a, side in enumerate((width, height)))
    rays = np.stack(np.meshgrid(columns, rows), axis=-1).astype(np.float32)
    pixels, radius = distort(lens, rays).astype(np.float32), np.linalg.norm(rays, axis=-1)
    # Beyond the turning point a corner would show a mirror image of the middle.
    pixels[radius > _reach(lens, 0, 1, np.inf, 1.01 * float(radius.max()))] = -10
    return cv2.convertMaps(pixels[..., 0], pixels[..., 1], cv2.CV_16SC2)


def undistort(lens: Lens, pixels: UInt8[ndarray, "h w 3"]) -> UInt8[ndarray, "height width 3"]:
    import cv2

    return cv2.remap(pixels, *_sampling(lens), cv2.INTER_LINEAR)


def undistort_boxes(image: Image, xyxy_px: Float[ndarray, "n 4"]) -> Float[ndarray, "n 4"]:
    """Boxes drawn on the recorded image, in the pinhole one. An object is taken to touch each side in its middle."""
    if not image.lens or not len(xyxy_px):
        return xyxy_px
    lens, (left, top, right, bottom) = image.lens, xyxy_px.T
    across, down = (left + right) / 2, (top + bottom) / 2
    wanted = np.array([[left, down], [across, top], [right, down], [across, bottom]]).transpose(2, 0, 1)
    focal, centre = np.diag(image.intrinsics)[:2], image.intrinsics[:2, 2]
    bounds = -centre / focal, ([image.width, image.height] - centre) / focal
    rays = np.zeros_like(wanted)
    for _ in range(NEWTON_STEPS):
        pixels = distort(lens, rays)
        slopes = np.stack([(distort(lens, rays + step) - pixels) / 1e-6 for step in np.eye(2) * 1e-6], axis=-1)
        rays = np.clip(rays + np.linalg.solve(slopes, (wanted - pixels)[..., None])[..., 0], *bounds)
    return np.asarray((rays * focal + centre)[:, [0, 1, 2, 3], [0, 1, 0, 1]])
