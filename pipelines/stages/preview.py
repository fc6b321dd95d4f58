"""A small picture of a log's busiest keyframe: its boxes in each camera, and from above."""

from contextlib import suppress

import numpy as np
import PIL.Image
from matplotlib import colormaps
from numpy import ndarray
from PIL.ImageDraw import Draw

from ...models.drive import DriveLog, Image
from ...models.geometry import BOX_EDGES, box_corners, transform
from ...models.scene import Boxes
from ...storage.errors import BadInput
from ...storage.images import encode_image
from ...storage.output import PREVIEW
from ..picture import ACCEPTED, BACKGROUND, FOOTPRINT, NEAREST_M, REACH_M, REVIEW, ego_points, from_above, project_into

HEIGHT_PX, CAMERA_WIDTH_PX = 480, 280
MAX_ROWS = 3
JPEG_QUALITY = 70  # Dagster's database holds a copy


def _dots(picture: PIL.Image.Image, xy_px: ndarray, colours: ndarray) -> PIL.Image.Image:
    canvas, inside = np.array(picture), ((xy_px >= 0) & (xy_px < picture.size)).all(axis=1)
    x, y = xy_px[inside].astype(int).T
    canvas[y, x] = colours[inside]
    return PIL.Image.fromarray(canvas)


def _camera(
    log: DriveLog, image: Image, size: tuple[int, int], corners_m: ndarray, colours: ndarray, points_m: ndarray
) -> PIL.Image.Image:
    """Corners and points are in the world."""
    scale = min(size[0] / image.width, size[1] / image.height)
    panel = PIL.Image.new("RGB", (max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    with suppress(BadInput):
        panel = PIL.Image.fromarray(log.sensors.pixels(image)).resize(panel.size, reducing_gap=2)
    pixels, depth = project_into(image, points_m)
    ahead = depth > NEAREST_M
    panel = _dots(panel, pixels[ahead] * scale, colormaps["turbo"](1 - depth[ahead] / REACH_M, bytes=True)[:, :3])
    draw, (pixels, depth) = Draw(panel), project_into(image, corners_m)
    for index in np.flatnonzero((depth > NEAREST_M).all(axis=1)):
        for edge in pixels[index][np.array(BOX_EDGES)] * scale:
            draw.line(edge.ravel().tolist(), colours[index])
    draw.text((3, 2), image.sensor, "white", stroke_width=1, stroke_fill="black")
    return panel


def _above(points_m: ndarray, corners_m: ndarray, colours: ndarray) -> PIL.Image.Image:
    def placed(points: ndarray) -> ndarray:
        return np.asarray((from_above(points) * [1, -1] / REACH_M + 1) * HEIGHT_PX / 2)

    greys = np.interp(points_m[:, 2], (-1, 2), (60, 220))[:, None].astype(np.uint8)
    panel = _dots(PIL.Image.new("RGB", (HEIGHT_PX, HEIGHT_PX), BACKGROUND), placed(points_m), greys)
    draw = Draw(panel)
    for footprint, colour in zip(placed(corners_m[:, FOOTPRINT]), colours, strict=True):
        draw.line(footprint.ravel().tolist(), colour, 2)
    draw.regular_polygon((HEIGHT_PX / 2, HEIGHT_PX / 2, 6), 3, fill="white")
    for row, (text, colour) in enumerate((("accepted", ACCEPTED), ("review", REVIEW), ("100 m across", "white"))):
        draw.text((6, 4 + 15 * row), text, colour, font_size=13)
    return panel


def preview(log: DriveLog, boxes: Boxes, accepted: ndarray, with_depth: bool) -> bytes:
    """A JPEG. `with_depth` lays the LiDAR's points over the images, which shows a wrong calibration."""
    keyframes = [index for index, frame in enumerate(log.frames) if frame.is_key]
    counts = np.bincount(boxes.frame, minlength=len(log.frames))
    index = max(keyframes, key=lambda i: (len(log.frames[i].images), bool(log.frames[i].sweeps), counts[i]))
    frame, here = log.frames[index], boxes.frame == index
    corners_m = box_corners(boxes.centre_m[here], boxes.size_m[here], boxes.yaw_rad[here])
    colours, points_m = np.where(accepted[here], ACCEPTED, REVIEW), ego_points(log, frame)
    columns = -(-len(frame.images) // MAX_ROWS)
    rows = -(-len(frame.images) // columns) if columns else 1
    size = CAMERA_WIDTH_PX * (2 if rows < MAX_ROWS and columns == 1 else 1), HEIGHT_PX // rows
    sheet = PIL.Image.new("RGB", (columns * size[0] + HEIGHT_PX, HEIGHT_PX), BACKGROUND)
    in_world = [transform(frame.world_from_ego, each) for each in (corners_m, points_m if with_depth else points_m[:0])]
    for number, image in enumerate(frame.images):
        panel = _camera(log, image, size, in_world[0], colours, in_world[1])
        sheet.paste(panel, (number % columns * size[0], number // columns * size[1]))
    sheet.paste(_above(points_m, corners_m, colours), (columns * size[0], 0))
    return encode_image(np.asarray(sheet), PREVIEW, JPEG_QUALITY)
