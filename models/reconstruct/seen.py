"""Pictures of a fitted piece, with the pixels that none of its photos showed."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8
from numpy import ndarray

from ..render import Rendering
from ..reproject import Witness, witnessed
from .assets import View
from .painter import Painter

_WITNESS_PIXELS, _MASK_PIXELS = 20_000, 60_000
_SOLID = 0.5
_AROUND = np.ones((3, 3), np.uint8)


class Shot(NamedTuple):
    pixels: UInt8[ndarray, "height width 3"]
    unseen: Bool[ndarray, "height width"]
    disparity: Float[ndarray, "height width"]


def _within(view: View, pixels: int) -> View:
    zoom = min((pixels / (view.width * view.height)) ** 0.5, 1)
    return view.resized(max(round(view.width * zoom), 1), max(round(view.height * zoom), 1))


def _disparity(rendering: Rendering) -> Float[ndarray, "height width"]:
    return (1 / rendering.depth_m).cpu().numpy()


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
        view = _within(View(camera, time_ns, pose, look.intrinsics, 1, 1).resized(*size), _WITNESS_PIXELS)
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

    def shoot(self, view: View) -> Shot:
        picture, rendering = self.painter.paint(view)
        disparity, small = _disparity(rendering), _within(view, _MASK_PIXELS)
        reduced = cv2.resize(disparity, (small.width, small.height), interpolation=cv2.INTER_NEAREST_EXACT)
        found = witnessed(reduced, small.intrinsics, view.scene_from_camera, self._nearest_first(view))[0]
        # Pixels on an outline have a depth between two surfaces, and so no witness. The median clears them.
        missed = cv2.medianBlur((found < 0).astype(np.uint8) * 255, 5)
        unseen = (cv2.resize(missed, (view.width, view.height)) > 127) | (rendering.alpha.cpu().numpy() < _SOLID)
        if (body := self.painter.body(view)) is not None:
            unseen &= body[3].cpu().numpy() < _SOLID
        return Shot((picture * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy(), unseen, disparity)
