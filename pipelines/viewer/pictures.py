"""Camera images with boxes on them, and close-ups of one track."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import PIL.Image
from jaxtyping import UInt8
from numpy import ndarray
from PIL.ImageDraw import Draw

from ...models.drive import Frame, Image
from ...models.geometry import project, transform, turn
from ...models.review.labels import Labels
from ...models.views.pictures import size_across
from ...storage.errors import BadInput, redacted
from ..replay import READERS, Replay
from .marks import BACKGROUND, CHOSEN, Marks, clarity

WIDTH_PX, GAP_PX = 1200, 4  # twice the panel's width, since a picture can be opened at its full size
TILE_PX = (400, 300)
NEAREST_M = 0.2
SWEEPS = 8  # whose points are laid over each other in a close-up
Picture = UInt8[ndarray, "height width 3"]


def _caption(picture: PIL.Image.Image, text: str) -> PIL.Image.Image:
    line = " ".join(text.split())[:60]
    Draw(picture).text((8, 5), line, "white", font_size=28, stroke_width=3, stroke_fill="black")
    return picture


def _sheet(makers: Sequence[Callable[[], PIL.Image.Image]], columns: int) -> Picture:
    with ThreadPoolExecutor(READERS) as pool:
        tiles = list(pool.map(lambda make: make(), makers))
    width, height = (max(side) + GAP_PX for side in zip(*(tile.size for tile in tiles), strict=True))
    sheet = PIL.Image.new("RGB", (columns * width - GAP_PX, -(-len(tiles) // columns) * height - GAP_PX), BACKGROUND)
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % columns * width, number // columns * height))
    return np.asarray(sheet)


def _in_camera(frame: Frame, image: Image, points_m: ndarray) -> ndarray:
    return transform(np.linalg.inv(image.world_from_sensor) @ frame.world_from_ego, points_m)


def projected_edges(frame: Frame, image: Image, edges_m: ndarray) -> tuple[ndarray, ndarray]:
    """The pixels of each edge's ends, cut off where it passes the camera, and whether any of it is in front."""
    ends = _in_camera(frame, image, edges_m)
    depth, way = ends[..., 2:], ends[..., ::-1, :] - ends
    share = np.where(depth < NEAREST_M, (NEAREST_M - depth) / np.maximum(way[..., 2:], 1e-9), 0).clip(0, 1)
    return project(image.intrinsics, ends + share * way)[0], (depth > NEAREST_M).any(axis=(-1, -2))


def _draw(picture: PIL.Image.Image, edges_px: ndarray, is_shown: ndarray, marks: Marks) -> None:
    draw = Draw(picture)
    is_shown = is_shown & (edges_px.max(axis=2) >= 0).all(axis=2) & (edges_px.min(axis=2) < picture.size).all(axis=2)
    for box, edge in zip(*np.nonzero(is_shown), strict=True):
        width = 4 if marks.is_bold[box] else 2
        draw.line(edges_px[box, edge].ravel().tolist(), tuple(marks.colour[box].tolist()), width)


def _place_in_sheet(image: Image) -> tuple[bool, int, float]:
    """Ahead and behind, and then pairs of left and right from the front to the back."""
    forward, left = image.ego_from_sensor[:2, 2]
    return abs(left) > 0.3, -round(2 * forward), -left


def cameras(replay: Replay, index: int, marks: Marks) -> tuple[Picture | None, str]:
    """And why an image is missing, if one is. Its boxes are drawn all the same."""
    frame, faults = replay.log.frames[index], [""]
    columns = 1 + (len(frame.images) > 2)

    def tile(image: Image) -> PIL.Image.Image:
        width = WIDTH_PX // columns
        try:
            picture = replay.picture(index, image.sensor, width).copy()
        except (BadInput, OSError) as error:
            faults.append(redacted(error))
            picture = PIL.Image.new("RGB", size_across(width, (image.width, image.height)))
        edges_px, is_ahead = projected_edges(frame, image, marks.edges_m)
        _draw(picture, edges_px * width / image.width, is_ahead, marks)
        return _caption(picture, image.sensor)

    makers = [partial(tile, image) for image in sorted(frame.images, key=_place_in_sheet)]
    return _sheet(makers, columns) if makers else None, faults[-1]


def _best_view(frame: Frame, box: Marks) -> tuple[Image, ndarray] | None:
    """The camera that has most of the box in its image, and that part's corners."""
    views = []
    for image in frame.images:
        edges_px, is_ahead = projected_edges(frame, image, box.edges_m)
        if len(pixels := edges_px[is_ahead].reshape(-1, 2)):
            whole = np.array([pixels.min(axis=0), pixels.max(axis=0)])
            part = whole.clip(0, [image.width, image.height])
            if area := np.ptp(part, axis=0).prod():
                views.append((area * area / np.ptp(whole, axis=0).prod(), image, part))
    return max(views, key=lambda view: view[0])[1:] if views else None


def _photo(replay: Replay, box: Marks, image: Image, corners_px: ndarray) -> PIL.Image.Image:
    scale = min(min(np.array(TILE_PX) / (1.5 * np.ptp(corners_px, axis=0) + 1)), 3200 / image.width)
    half_px = np.array(TILE_PX) / scale / 2
    start, end = (np.rint(corners_px.mean(axis=0) + sign * half_px).astype(int) for sign in (-1, 1))
    tile = PIL.Image.new("RGB", TILE_PX)
    with suppress(BadInput, OSError):
        whole = replay.picture(int(box.frame[0]), image.sensor, image.width)
        tile = whole.crop(np.append(start, end).tolist()).resize(TILE_PX, PIL.Image.Resampling.BICUBIC)
    edges_px, is_ahead = projected_edges(replay.log.frames[box.frame[0]], image, box.edges_m)
    _draw(tile, (edges_px - start) * TILE_PX / (end - start), is_ahead, box)
    return _caption(tile, f"frame {box.frame[0]}")


def _own_points(replay: Replay, box: Labels) -> ndarray:
    with suppress(BadInput, OSError):
        points_m = replay.points(int(box.frame[0])) - box.centre_m[0]
        return turn(points_m[np.abs(points_m).max(axis=1) < box.size_m.max() + 3], -box.yaw_rad[0])
    return np.zeros((0, 3))


def _plan(points_m: ndarray, size_m: ndarray, axis: int, title: str) -> PIL.Image.Image:
    """Points in a box's own frame, along its length and another axis. Those inside are brighter."""
    scale, canvas = min(np.array(TILE_PX) / (size_m[[0, axis]] + 1.6)), np.full((*TILE_PX[::-1], 3), 8, np.uint8)
    points_m = points_m[np.abs(points_m[:, 3 - axis]) < size_m[3 - axis] / 2 + 0.3 * (axis == 2)]
    pixels = (points_m[:, [0, axis]] * [scale, -scale] + np.array(TILE_PX) / 2).astype(int)
    is_seen = ((pixels >= 0) & (pixels < np.array(TILE_PX) - 2)).all(axis=1)
    colours = np.where((np.abs(points_m) <= size_m / 2).all(axis=1)[:, None], (110, 230, 255), (105, 110, 120))
    for right, down in np.ndindex(3, 3):
        canvas[pixels[is_seen, 1] + down, pixels[is_seen, 0] + right] = colours[is_seen]
    tile, (x, y), (half_x, half_y) = PIL.Image.fromarray(canvas), np.array(TILE_PX) / 2, size_m[[0, axis]] * scale / 2
    Draw(tile).rectangle((x - half_x, y - half_y, x + half_x, y + half_y), outline=CHOSEN, width=2)
    Draw(tile).polygon([(x + half_x, y - 9), (x + half_x + 14, y), (x + half_x, y + 9)], CHOSEN)
    return _caption(tile, title)


def _spread(count: int, wanted: int) -> list[int]:
    return sorted(set(((np.arange(wanted) + 0.5) * count / wanted).astype(int).tolist())) if count else []


def closeups(replay: Replay, track: Labels, index: int) -> Picture | None:
    """The track in this frame and over its life, and its points from above and from the side."""
    frames, marks = replay.log.frames, Marks.of(track, CHOSEN)
    swept = [row for row, frame in enumerate(track.frame) if frames[frame].sweeps]
    now = int(np.abs(track.frame - index).argmin())
    stretches = np.array_split(np.delete(np.arange(len(track)), now), 3 if swept else 5)
    rows = [now, *(rows[clarity(track[rows]).argmax()] for rows in stretches if len(rows))]
    views = ((marks[[row]], _best_view(frames[track.frame[row]], marks[[row]])) for row in rows)
    makers: list[Callable[[], PIL.Image.Image]] = [partial(_photo, replay, box, *view) for box, view in views if view]
    if swept:
        with ThreadPoolExecutor(READERS) as pool:
            boxes = (track[[swept[row]]] for row in _spread(len(swept), SWEEPS))
            points_m = np.concatenate(list(pool.map(partial(_own_points, replay), boxes)))
        plans = ((1, "points from above"), (2, "from the side")) if len(points_m) else ()
        makers += [partial(_plan, points_m, track.size_m[now], *plan) for plan in plans]
    return _sheet(makers, 3) if makers else None
