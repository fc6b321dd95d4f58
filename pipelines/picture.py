"""A picture of one frame: its boxes in each camera, and from above on the LiDAR's points."""

import io
from contextlib import suppress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy import ndarray

from ..models.drive import DriveLog, Frame, Image
from ..models.geometry import BOX_EDGES, box_corners, project, transform
from ..models.scene import Boxes
from ..storage.errors import BadInput

ACCEPTED, REVIEW, TRUTH = "#19d36b", "#ffae00", "#4aa8ff"
BACKGROUND = "#14161a"
REACH_M = 50.0
NEAREST_M = 0.3
FOOTPRINT = [0, 2, 6, 4, 0]  # of the box's corners; 6 and 4 are at the front


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def project_into(image: Image, points_world_m: ndarray) -> tuple[ndarray, ndarray]:
    """Pixels and depths."""
    return project(image.intrinsics, transform(np.linalg.inv(image.world_from_sensor), points_world_m))


def from_above(points_m: ndarray) -> ndarray:
    """Rightward and forward."""
    return np.stack([-points_m[..., 1], points_m[..., 0]], axis=-1)


def ego_points(log: DriveLog, frame: Frame) -> ndarray:
    """Of the frame's sweeps that can be read."""
    parts = [np.zeros((0, 3))]
    for sweep in frame.sweeps:
        with suppress(BadInput):
            parts.append(transform(frame.ego_from(sweep), log.sensors.points(sweep).xyz_m))
    return np.concatenate(parts)


def _draw_camera(axes: Axes, log: DriveLog, image: Image, corners_world_m: ndarray, colours: ndarray) -> None:
    with suppress(BadInput):  # a lost image leaves its panel empty
        axes.imshow(log.sensors.pixels(image))
    pixels, depth = project_into(image, corners_world_m)
    for index in np.flatnonzero((depth > NEAREST_M).all(axis=1)):
        axes.add_collection(LineCollection(list(pixels[index][np.array(BOX_EDGES)]), colors=colours[index], lw=0.7))
    axes.set(xlim=(0, image.width), ylim=(image.height, 0), aspect="equal")
    axes.set_title(image.sensor, color="white", size=8, pad=2, parse_math=False)


def _draw_footprints(axes: Axes, boxes: Boxes, colours: ndarray | str, width: float) -> None:
    corners = from_above(box_corners(boxes.centre_m, boxes.size_m, boxes.yaw_rad))
    headings = np.stack([corners.mean(axis=1), corners[:, 4:].mean(axis=1)], axis=1)
    for lines in (corners[:, FOOTPRINT], headings):
        axes.add_collection(LineCollection(list(lines), colors=colours, linewidths=width))


def frame_picture(log: DriveLog, frame: Frame, boxes: Boxes, accepted: ndarray, truth: Boxes, title: str) -> bytes:
    """The boxes are those of this frame."""
    colours = np.where(accepted, ACCEPTED, REVIEW)
    columns = 1 + (len(frame.images) > 3)
    rows = max(1, -(-len(frame.images) // columns))
    figure = Figure(figsize=(8 + 4.6 * columns, 8.4), facecolor=BACKGROUND, layout="constrained")
    grid = figure.add_gridspec(rows, columns + 1, width_ratios=[4.6] * columns + [8])
    corners_m = transform(frame.world_from_ego, box_corners(boxes.centre_m, boxes.size_m, boxes.yaw_rad))
    for index, image in enumerate(sorted(frame.images, key=lambda image: -image.ego_from_sensor[0, 2])):  # front first
        _draw_camera(figure.add_subplot(grid[divmod(index, columns)]), log, image, corners_m, colours)
    above = figure.add_subplot(grid[:, -1], xlim=(-REACH_M, REACH_M), ylim=(-REACH_M, REACH_M), aspect="equal")
    points_m = ego_points(log, frame)
    above.scatter(-points_m[:, 1], points_m[:, 0], s=0.4, c=points_m[:, 2], cmap="gray", vmin=-2, vmax=1.5, lw=0)
    _draw_footprints(above, truth, TRUTH, 1.8)
    _draw_footprints(above, boxes, colours, 0.8)
    above.plot(0, 0, "^", color="white")
    above.plot([-REACH_M + 2, -REACH_M + 12], [-REACH_M + 2] * 2, color="white")
    above.text(-REACH_M + 2, -REACH_M + 3, "10 m", color="white", size=8)
    legend = {"accepted": ACCEPTED, "review": REVIEW, "truth": TRUTH}
    above.legend([Line2D([], [], color=colour) for colour in legend.values()], legend, loc="upper right")
    for axes in figure.axes:
        axes.set_axis_off()
    figure.suptitle(title, color="white", parse_math=False)
    return png(figure)
