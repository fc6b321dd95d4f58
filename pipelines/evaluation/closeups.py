"""What an auditor looks at: each box of a frame alone, in its best camera and from above on the LiDAR's points."""

from contextlib import suppress

import numpy as np
import PIL.Image
from numpy import ndarray
from PIL.ImageDraw import Draw

from ...models.drive import DriveLog, Frame
from ...models.geometry import BOX_EDGES, box_corners, transform
from ...models.scene import Boxes
from ...storage.errors import BadInput
from ...storage.images import encode_image
from ..picture import ACCEPTED, BACKGROUND, FOOTPRINT, NEAREST_M, ego_points, from_above, project_into
from .compare import RIGHT_WITHIN_M

SIDE_PX, CAPTION_PX, GAP_PX, COLUMNS = 240, 22, 12, 4
MIN_CROP_PX = 96
NEIGHBOUR = "#7a5c1e"


def _in_camera(frame: Frame, pictures: dict[str, PIL.Image.Image], corners_m: ndarray) -> PIL.Image.Image:
    """From the camera that has the box nearest to the middle of its image."""
    views = []
    for image in (image for image in frame.images if image.path in pictures):
        pixels, depth = project_into(image, transform(frame.world_from_ego, corners_m))
        if (depth > NEAREST_M).all():
            views.append((abs(pixels[:, 0].mean() / image.width - 0.5), image.path, pixels))
    if not views or min(view[0] for view in views) > 1:
        return PIL.Image.new("RGB", (SIDE_PX, SIDE_PX))
    _, path, pixels = min(views, key=lambda view: view[0])
    side_px = min(max(1.5 * np.ptp(pixels, axis=0).max(), MIN_CROP_PX), 2 * pictures[path].width)
    corner = (pixels.min(axis=0) + pixels.max(axis=0) - side_px) / 2
    tile = pictures[path].crop(np.append(corner, corner + side_px).tolist()).resize((SIDE_PX, SIDE_PX))
    for edge in BOX_EDGES:
        Draw(tile).line(((pixels[list(edge)] - corner) * SIDE_PX / side_px).ravel().tolist(), ACCEPTED)
    return tile


def _from_above(points_m: ndarray, boxes: Boxes, corners_m: ndarray, index: int) -> PIL.Image.Image:
    """Points above the box's floor are bright. The ring is the distance within which the box is right."""
    centre_m, size_m = boxes.centre_m[index], boxes.size_m[index]
    scale = SIDE_PX / (size_m[0] + 5)

    def placed(points: ndarray) -> ndarray:
        return np.asarray(from_above(points - centre_m) * [scale, -scale] + SIDE_PX / 2)

    tile = PIL.Image.new("RGB", (SIDE_PX, SIDE_PX))
    draw = Draw(tile)
    near = points_m[(np.abs(points_m - centre_m) < [size_m[0] + 3, size_m[0] + 3, size_m[2] / 2 + 0.5]).all(axis=1)]
    for (x, y), is_high in zip(placed(near), near[:, 2] > centre_m[2] - size_m[2] / 2 + 0.25, strict=True):
        draw.rectangle((x, y, x + 1, y + 1), "white" if is_high else "#555555")
    for footprint in placed(corners_m[:, FOOTPRINT]):
        draw.line(footprint.ravel().tolist(), NEIGHBOUR)
    draw.line(placed(corners_m[index, FOOTPRINT]).ravel().tolist(), ACCEPTED, 2)
    draw.ellipse([SIDE_PX / 2 + sign * RIGHT_WITHIN_M * scale for sign in (-1, -1, 1, 1)], outline="#4aa8ff")
    return tile


def closeups(log: DriveLog, frame: Frame, boxes: Boxes, names: list[str]) -> bytes:
    pictures = {}
    for image in frame.images:
        with suppress(BadInput):
            pictures[image.path] = PIL.Image.fromarray(log.sensors.pixels(image))
    points_m, corners_m = ego_points(log, frame), box_corners(boxes.centre_m, boxes.size_m, boxes.yaw_rad)
    width, height = 2 * SIDE_PX + GAP_PX, CAPTION_PX + SIDE_PX + GAP_PX
    sheet = PIL.Image.new("RGB", (COLUMNS * width, max(1, -(-len(boxes) // COLUMNS)) * height), BACKGROUND)
    for index, name in enumerate(names):
        left, top = index % COLUMNS * width, index // COLUMNS * height
        caption = f"{name}   {boxes.category[index]}   {np.hypot(*boxes.centre_m[index, :2]):.0f} m"
        Draw(sheet).text((left + 2, top + 2), caption, "white", font_size=15)
        sheet.paste(_in_camera(frame, pictures, corners_m[index]), (left, top + CAPTION_PX))
        sheet.paste(_from_above(points_m, boxes, corners_m, index), (left + SIDE_PX, top + CAPTION_PX))
    return encode_image(np.asarray(sheet), "closeups.png")
