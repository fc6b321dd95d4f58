"""How a real camera differs from its calibration and from the others: pose error, exposure, shading, the ego's body."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from ..render import Camera
from ..views.pictures import pixels_of
from .assets import BODY, COLOUR, STATE, TWIST, CameraLook, View

_SHADING_CELLS = (5, 8)
_TWISTS = np.zeros((6, 4, 4), np.float32)
_TWISTS[:3, :3, :3], _TWISTS[3:, :3, 3] = np.cross(np.eye(3), np.eye(3)[:, None]), np.eye(3)
# What one unit of the optimiser's step is in each column.
_UNITS = np.repeat([0.06, 1.0, 0.7, 1.5], [3, 3, 12, 3]).astype(np.float32)


def camera_of(view: View, state: Float[Tensor, " state"]) -> Camera:
    twist = torch.tensordot(state[TWIST], state.new_tensor(_TWISTS), 1)
    pose = torch.linalg.matrix_exp(twist) @ state.new_tensor(np.linalg.inv(view.scene_from_camera))
    return Camera(pose, view.intrinsics, view.width, view.height)


def _stretched(grid: Float[Tensor, "c rows columns"], height: int, width: int) -> Float[Tensor, "c height width"]:
    """Bilinear, as two matrix products, whose backward pass is far quicker than that of `interpolate`."""
    down, across = (
        F.interpolate(torch.eye(cells, device=grid.device)[None], pixels, mode="linear", align_corners=True)[0]
        for cells, pixels in zip(grid.shape[1:], (height, width), strict=True)
    )
    return down.T @ grid @ across


def develop(
    colour: Float[Tensor, "3 height width"],
    state: Float[Tensor, " state"],
    shading: Float[Tensor, "3 rows columns"],
    ego: Float[Tensor, "4 height width"] | None,
) -> Float[Tensor, "3 height width"]:
    """The picture that the camera makes of a rendering."""
    matrix = state[COLOUR].view(3, 4) + torch.eye(3, 4, device=state.device)
    shaded = colour * _stretched(1 + shading, *colour.shape[1:])
    picture = torch.addmm(matrix[:, 3:], matrix[:, :3], shaded.flatten(1)).view_as(colour)
    return picture if ego is None else picture.lerp(ego[:3] * (1 + state[BODY, None, None]), ego[3:])


def state_at(look: CameraLook, time_ns: int) -> Float[np.ndarray, " state"]:
    known = look.times_ns - look.times_ns[0]
    return np.array([np.interp(time_ns - look.times_ns[0], known, column) for column in look.states.T], np.float32)


class LearntCamera(nn.Module):
    """A state that all the camera's photos share, and a small one for each."""

    body: Tensor | None
    units: Tensor

    def __init__(self, views: Sequence[View], body: Float[Tensor, "4 height width"] | None) -> None:
        super().__init__()
        self.views = {view.time_ns: (index, view) for index, view in enumerate(views)}
        self.shared, self.shading = nn.Parameter(torch.zeros(STATE)), nn.Parameter(torch.zeros(3, *_SHADING_CELLS))
        self.own = nn.ParameterList(torch.zeros(STATE) for _ in views)
        self.register_buffer("body", body)
        self.register_buffer("units", torch.tensor(_UNITS), persistent=False)

    def state(self, time_ns: int) -> Float[Tensor, " state"]:
        return (self.shared + self.own[self.views[time_ns][0]]) * self.units  # type: ignore[no-any-return]

    @torch.no_grad()
    def look(self, ego_from_camera: np.ndarray) -> CameraLook:
        states = torch.stack([self.state(time_ns) for time_ns in self.views]).cpu().numpy()
        body = None if self.body is None else pixels_of(self.body)
        view = next(iter(self.views.values()))[1]
        optics = view.resized(1, 1).intrinsics, float(view.intrinsics[0, 0])
        return CameraLook(
            ego_from_camera, *optics, np.array(list(self.views)), states, self.shading.detach().cpu().numpy(), body
        )
