"""Draws a stored piece."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from ..render import Rendering, render
from .assets import STATE, CameraLook, Piece, View
from .cameras import camera_of, develop, state_at
from .field import COLUMNS, Field, chunked, cloud_of, rows_of
from .motion import Motion
from .ntdnet import NTDNet

_SAME_MOUNT = 0.02  # in radians, and as a share of the image
_SAME_HEIGHT_M = 0.15


def _shading(look: CameraLook, view: View) -> Float[np.ndarray, "3 rows columns"]:
    """It belongs to the real camera's rays, so another lens shows another part of it, and its rim further out."""
    real_from_view, weights = look.intrinsics @ np.linalg.inv(view.resized(1, 1).intrinsics), []
    for axis, cells in zip((1, 0), look.shading.shape[1:], strict=True):
        places = real_from_view[axis, axis] * np.linspace(0, 1, 4 * cells - 3) + real_from_view[axis, 2]
        weights.append(np.array([np.interp(places, np.linspace(0, 1, cells), cell) for cell in np.eye(cells)]))
    return np.asarray(weights[0].T @ look.shading @ weights[1])


class Painter:
    def __init__(self, piece: Piece, device: torch.device) -> None:
        self.piece, self.route, self.device = piece, piece.route, device
        parts = piece.ground, piece.background, piece.sky, *piece.objects.values()
        rows = np.concatenate([rows_of(gaussians, part) for part, gaussians in enumerate(parts)])
        self.field = Field(chunked(torch.from_numpy(rows).to(device))[0])
        self.motion = Motion(piece.route, [piece.tracks[name] for name in piece.objects]).to(device)
        self.deformation = NTDNet.of(piece.deformation).to(device) if piece.deformation else None

    def body(self, view: View) -> Float[Tensor, "4 height width"] | None:
        """The vehicle's own body is a picture, and so is right only for a camera that is mounted as the real one."""
        if not (look := self.piece.cameras.get(view.camera)) or look.ego is None:
            return None
        mount = np.linalg.inv(self.route.ego_at(view.time_ns)) @ view.scene_from_camera
        turned = np.abs(mount[:3, :3] - look.ego_from_camera[:3, :3]).max()
        zoomed = np.abs(view.resized(1, 1).intrinsics - look.intrinsics).max()
        lifted = abs(mount[2, 3] - look.ego_from_camera[2, 3])
        if max(turned / 2, zoomed) > _SAME_MOUNT or lifted > _SAME_HEIGHT_M:
            return None
        body = torch.tensor(look.ego, device=self.device).permute(2, 0, 1)[None] / 255
        return F.interpolate(body, (view.height, view.width), mode="bilinear")[0]

    @torch.no_grad()
    def paint(self, view: View, corrected: bool = True) -> tuple[Float[Tensor, "3 height width"], Rendering]:
        """The picture as the view's camera would take it, and the plain rendering. An unknown camera adds nothing.

        Unless `corrected`, the camera lends its exposure but not the correction of its pose.
        """
        look = self.piece.cameras.get(view.camera)
        state = torch.from_numpy(state_at(look, view.time_ns) if look else np.zeros(STATE, np.float32)).to(self.device)
        camera, (placements, present) = camera_of(view, state * corrected), self.motion(view.time_ns)
        chunks = self.field.in_view(camera, placements, present)
        rows = self.field.placed(self.field.table[chunks].view(-1, COLUMNS), chunks, placements)
        if look and self.deformation:
            rows = self.deformation(rows, view, self.route, look.ego_from_camera)
        # The Gaussians were fitted under a blur of part of a pixel, and in a larger picture need as much.
        zoom = max(view.intrinsics[0, 0] / (look.focal_px if look else np.inf), 1.0)
        rendering = render(cloud_of(rows), camera._replace(blur_px2=camera.blur_px2 * zoom**2))
        picture = rendering.colour
        if look:
            picture = develop(picture, state, state.new_tensor(_shading(look, view)), self.body(view))
        return picture.clamp(0, 1), rendering
