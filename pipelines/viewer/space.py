"""One tab's 3D view, in the scene's frame."""

from dataclasses import replace
from typing import Any

import numpy as np
import viser
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ...models.geometry import transform
from ...models.scene import Boxes
from ...models.views.visibility import passage, sevens
from .marks import BACKGROUND, Marks
from .scenery import Stage

MAX_POINTS = 200_000
HEIGHTS_M, HEIGHT_COLOURS = (0.1, 0.4, 2.0, 5.0), ((62, 68, 84), (150, 158, 176), (190, 196, 210), (100, 106, 124))
CLICK_SLACK_M = 0.25
EGO_ARROW_M = np.array([[3.2, 0, 0.1], [-0.8, 0.9, 0.1], [0.2, 0, 0.1], [-0.8, -0.9, 0.1]])


def _placed(pose: Float[ndarray, "4 4"]) -> dict[str, Any]:
    return {"wxyz": Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True), "position": pose[:3, 3]}


def _place(handle: Any, pose: Float[ndarray, "4 4"]) -> None:
    handle.wxyz, handle.position = _placed(pose).values()


def hit(boxes: Boxes, origin_m: ndarray, direction: ndarray) -> int | None:
    """The nearest box on a ray, all in one frame."""
    enters, leaves = passage(sevens(replace(boxes, size_m=boxes.size_m + 2 * CLICK_SLACK_M)), origin_m, direction)
    rows = np.flatnonzero((enters <= leaves) & (enters > 0))
    return int(rows[enters[rows].argmin()]) if len(rows) else None


class Space:
    def __init__(self, client: viser.ClientHandle) -> None:
        self.camera, self.scene = client.camera, client.scene
        self.camera.far, self.camera.fov = 3000.0, np.radians(55)
        self.scene.set_background_image(np.full((2, 2, 3), BACKGROUND, np.uint8), "png")
        self._ego = self.scene.add_frame("/ego", show_axes=False)
        self._splats = self._high = self.scene.add_frame("/splats", show_axes=False)
        self.handle = self.scene.add_transform_controls(
            "/handle", scale=110, fixed=True, disable_sliders=True, depth_test=False, visible=False
        )
        self._lines("/ego/arrow", np.stack([EGO_ARROW_M, np.roll(EGO_ARROW_M, 1, axis=0)], 1), (230, 230, 230), 3)
        self.stage: Stage | None = None
        self._movers: list[tuple[Any, dict[int, ndarray]]] = []
        self._points: ndarray | None = None

    def _lines(self, name: str, ends_m: ndarray, colours: Any, thickness: float) -> None:
        if not len(ends_m):
            self.scene.remove_by_name(name)
            return
        linear = 255 * (np.broadcast_to(colours, (len(ends_m), 3)) / 255) ** 2.2  # as viser takes those of lines
        colours = np.repeat(linear[:, None], 2, axis=1).astype(np.uint8)
        self.scene.add_line_segments(name, ends_m, colours, thickness=thickness, thickness_units="screen")

    def show_boxes(self, scene_from_ego: ndarray, marks: Marks) -> None:
        _place(self._ego, scene_from_ego)
        for name, own, thickness in (("boxes", marks[~marks.is_bold], 2), ("chosen", marks[marks.is_bold], 4)):
            colours = np.repeat(own.colour, own.edges_m.shape[1], axis=0)
            self._lines(f"/ego/{name}", own.edges_m.reshape(-1, 2, 3), colours, thickness)

    def show_trails(self, ends_m: ndarray, colours: ndarray) -> None:
        self._lines("/trails", ends_m, colours, 1.5)

    def show_points(self, points_m: ndarray | None) -> None:
        """In the ego frame."""
        if points_m is self._points:
            return
        self._points = points_m
        if points_m is None or not len(points_m):
            self.scene.remove_by_name("/ego/points")
            return
        points_m = points_m[:: -(-len(points_m) // MAX_POINTS)]
        above_m = points_m[:, 2] - np.quantile(points_m[:, 2], 0.2)
        colours = np.stack([np.interp(above_m, HEIGHTS_M, each) for each in np.transpose(HEIGHT_COLOURS)], axis=1)
        self.scene.add_point_cloud(
            "/ego/points", points_m, colours.astype(np.uint8), point_size=0.035, precision="float32"
        )

    def load_splats(self, stage: Stage) -> None:
        if stage is self.stage:
            return
        self._splats.remove()
        self._splats, self.stage = self.scene.add_frame("/splats", show_axes=False), stage
        self._high = self.scene.add_frame("/splats/high", show_axes=False)
        for name, splats in (("low", stage.low), ("high/all", stage.high)):
            if len(splats["centers"]):
                self.scene.add_gaussian_splats(f"/splats/{name}", **splats)
        self._movers = [
            (self.scene.add_gaussian_splats(f"/splats/{number}", **splats, visible=False), poses)
            for number, (splats, poses) in enumerate(stage.movers)
        ]

    def show_splats(self, is_shown: bool, with_high: bool, time_ns: int) -> None:
        self._splats.visible, self._high.visible = is_shown, with_high
        for handle, poses in self._movers if is_shown else ():
            handle.visible = time_ns in poses
            if time_ns in poses:
                _place(handle, poses[time_ns])

    def show_handle(self, scene_from_box: ndarray | None) -> None:
        self.handle.visible = scene_from_box is not None
        if scene_from_box is not None:
            _place(self.handle, scene_from_box)

    def look(self, at_m: ndarray, heading: ndarray, distance_m: float) -> None:
        """From behind and above."""
        back = -np.append(heading[:2], 0) / (np.linalg.norm(heading[:2]) + 1e-9)
        self.camera.position = at_m + distance_m * (0.8 * back + [0.01, 0, 0.6])
        self.camera.look_at, self.camera.up_direction = at_m, (0, 0, 1)

    def pan(self, offset_m: ndarray) -> None:
        self.camera.position = self.camera.position + offset_m  # viser moves the point that it looks at along

    def ground_under(self, ego_from_scene: ndarray, origin_m: ndarray, direction: ndarray, level_m: float) -> ndarray:
        """Where a ray of the ego frame meets the scene's ground, or else the plane at this height."""
        if direction[2] > -1e-3 or origin_m[2] <= level_m:
            raise ValueError("click on the ground, from above")
        place_m = origin_m + direction * (level_m - origin_m[2]) / direction[2]
        ground_m = transform(ego_from_scene, self.stage.ground_m) if self.stage else np.zeros((0, 3))
        for _ in range(3 if len(ground_m) else 0):
            level_m = ground_m[np.linalg.norm(ground_m[:, :2] - place_m[:2], axis=1).argmin(), 2]
            place_m = origin_m + direction * (level_m - origin_m[2]) / direction[2]
        return np.asarray(place_m)
