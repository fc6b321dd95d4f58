"""Pictures of a fitted piece, with the pixels that none of its photos showed."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8
from numpy import ndarray

from ..geometry import project
from ..render import Rendering
from ..views.pictures import pixels_of
from ..views.reproject import Witness, witnessed
from .assets import View
from .painter import Painter

_WITNESS_PIXELS, _MASK_PIXELS = 20_000, 60_000
_SOLID = 0.5
_LEAST_TURN_RAD, _LARGEST_CANVAS = 0.03, 3.0
_TO_OPENCV = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])  # whose first pixel has its centre at (0, 0)
_AROUND = np.ones((3, 3), np.uint8)


class Shot(NamedTuple):
    pixels: UInt8[ndarray, "height width 3"]
    unseen: Bool[ndarray, "height width"]
    disparity: Float[ndarray, "height width"]


def _disparity(rendering: Rendering) -> Float[ndarray, "height width"]:
    return (1 / rendering.depth_m).cpu().numpy()


def _turned(canvas: View, view: View, pixels: ndarray, disparity: ndarray, alpha: ndarray) -> tuple[ndarray, ...]:
    old, new = (_TO_OPENCV @ each.intrinsics @ each.scene_from_camera[:3, :3].T for each in (canvas, view))
    homography = old @ np.linalg.inv(new)
    pixels, disparity, alpha = (
        cv2.warpPerspective(each, homography, (view.width, view.height), flags=kind | cv2.WARP_INVERSE_MAP)
        for each, kind in ((pixels, cv2.INTER_CUBIC), (disparity, cv2.INTER_NEAREST), (alpha, cv2.INTER_NEAREST))
    )
    a, b, c = homography[2]  # which gives the canvas's depth of a point at depth 1 in the view
    depth = a * np.arange(view.width) + c + b * np.arange(view.height)[:, None]
    return pixels, disparity * depth.astype(np.float32), alpha


class Photographer:
    """A pixel was seen if the surface that it shows lies in a fitted photo, and nothing hid it there."""

    def __init__(self, painter: Painter) -> None:
        self.painter, looks = painter, painter.piece.cameras
        self._photos = [(name, time_ns) for name, look in looks.items() for time_ns in look.times_ns.tolist()]
        self._witnesses: dict[tuple[str, int], Witness] = {}

    def _witness(self, camera: str, time_ns: int) -> Witness:
        look = self.painter.piece.cameras[camera]
        pose = self.painter.route.ego_at(time_ns) @ look.ego_from_camera
        size = np.rint(look.focal_px / np.diag(look.intrinsics)[:2]).astype(int).tolist()
        view = View(camera, time_ns, pose, look.intrinsics, 1, 1).resized(*size).within(_WITNESS_PIXELS)
        disparity = _disparity(self.painter.paint(view)[1])
        witness = Witness.of(view.intrinsics, pose, cv2.erode(disparity, _AROUND), cv2.dilate(disparity, _AROUND))
        if (body := self.painter.body(view)) is not None:
            witness.bounds[body[3].cpu().numpy() > _SOLID] = -1
        return witness

    def _nearest_first(self, view: View) -> Iterator[Witness]:
        for photo in sorted(
            self._photos, key=lambda photo: (abs(photo[1] - view.time_ns) // 10**8, photo[0] != view.camera)
        ):
            if photo not in self._witnesses:
                self._witnesses[photo] = self._witness(*photo)
            yield self._witnesses[photo]

    def _canvas(self, view: View) -> View:
        """A picture from the view's centre that holds all of it, taken in the direction of the real camera.

        Gaussians are fitted to the order in which that direction sorts them, and to that camera's shading. Drawing so
        and turning the picture afterwards, which is exact, is nearly 2 dB better at a pitch of 10 degrees.
        """
        if not (look := self.painter.piece.cameras.get(view.camera)):
            return view
        pose = view.scene_from_camera.copy()
        pose[:3, :3] = (self.painter.route.ego_at(view.time_ns) @ look.ego_from_camera)[:3, :3]
        turn = pose[:3, :3].T @ view.scene_from_camera[:3, :3]
        corners = [[x, y, 1] for x in (0, view.width) for y in (0, view.height)]
        pixels, depth = project(view.intrinsics, corners @ np.linalg.inv(view.intrinsics).T @ turn.T)
        start, end = np.floor(pixels.min(axis=0)) - 2, np.ceil(pixels.max(axis=0)) + 2
        is_turned = np.abs(turn - np.eye(3)).max() > _LEAST_TURN_RAD
        if not is_turned or depth.min() <= 0 or np.prod(end - start) > _LARGEST_CANVAS * view.width * view.height:
            return view
        intrinsics = view.intrinsics.copy()
        intrinsics[:2, 2] -= start
        return View(view.camera, view.time_ns, pose, intrinsics, *(end - start).astype(int).tolist())

    def shoot(self, view: View, corrected: bool = True) -> Shot:
        picture, rendering = self.painter.paint(canvas := self._canvas(view), corrected)
        pixels = pixels_of(picture)
        disparity, alpha = _disparity(rendering), rendering.alpha.cpu().numpy()
        if canvas is not view:
            pixels, disparity, alpha = _turned(canvas, view, pixels, disparity, alpha)
        small = view.within(_MASK_PIXELS)
        reduced = cv2.resize(disparity, (small.width, small.height), interpolation=cv2.INTER_NEAREST_EXACT)
        found = witnessed(reduced, small.intrinsics, view.scene_from_camera, self._nearest_first(view))[0]
        # Pixels on an outline have a depth between two surfaces, and so no witness. The median clears them.
        missed = cv2.medianBlur((found < 0).astype(np.uint8) * 255, 5)
        unseen = (cv2.resize(missed, (view.width, view.height)) > 127) | (alpha < _SOLID)
        if canvas is view and (body := self.painter.body(view)) is not None:
            unseen &= body[3].cpu().numpy() < _SOLID
        return Shot(pixels, unseen, disparity)
