"""How well an upright 3D box explains a 2D box: the measurement behind every range that comes from cameras."""

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

from .. import taxonomy as tax
from ..kernels import kernel, subroutine
from .views import View

# A box's state: its place, the height of its floor over the ground, its log size, and its yaw.
X, Y, LIFT, LENGTH, WIDTH, HEIGHT, YAW = range(7)
STATE = 7

# The outermost points of a body, as shares of its label's half length, half width and height. Each is mirrored.
_CAR = [[0.62, 0.88, 0], [0.94, 0.68, 0.08], [0.96, 0.68, 0.5], [0.78, 0.9, 0.5], [0.5, 0.65, 0.96]]
_BOXY = [[0.65, 0.86, 0], [0.96, 0.84, 0.08], [0.97, 0.86, 0.5], [0.8, 0.88, 0.5], [0.88, 0.82, 0.96]]
_PERSON = [[0.3, 0.25, 0.05], [0.7, 0, 0.4], [0, 0.7, 0.6], [0.5, 0.5, 0.5], [0.1, 0.1, 0.96]]
_CYCLE = [[0.6, 0.1, 0.02], [0.95, 0.1, 0.25], [0.4, 0.75, 0.7], [0.1, 0.6, 0.5], [0.3, 0.2, 0.9]]
_MIRRORS = np.array([[x, y, 2.0] for x in (-1, 1) for y in (-1, 1)]) / 2
_OUTLINES = (np.array([_CAR, _BOXY, _BOXY, _PERSON, _CYCLE, _CYCLE])[:, :, None] * _MIRRORS).reshape(6, -1, 3)

# A detector's error at an edge, as a share of the box's width and height, by family. Limbs make a person's width vary.
_SLACK = np.array([[0.035, 0.04], [0.15, 0.035], [0.1, 0.1]])
_EDGE_RAD, _AIM_RAD = 0.0015, 0.002  # the least error of an edge, and that of where a camera points
_NEAREST_M = 0.3
GROUND_STD_M = (0.1, 0.6)  # the learnt models are told the error of the ground only within these limits
_LOCAL = 0.6  # the share of the error of the ground that changes from frame to frame


def sightings(
    view: View, xyxy_px: Float[ndarray, "n 4"], is_open: Float[ndarray, "n 4"], score: ndarray, category: ndarray
) -> Float[ndarray, "n 24"]:
    """Rows for `misfit`: the camera, and for each edge its tangent, its error and whether it is open."""
    (fx, _, cx), (_, fy, cy) = view.image.intrinsics[:2]
    edges = (xyxy_px - [cx, cy, cx, cy]) / [fx, fy, fx, fy]
    slack = np.tile(_SLACK[tax.FAMILY[category]] * (edges[:, 2:] - edges[:, :2]), 2)
    std = np.hypot(slack, _EDGE_RAD) * (3.5 - 2.5 * score[:, None] ** 2)
    return np.hstack([np.tile(view.camera_from_scene[:3].ravel(), (len(edges), 1)), edges, std, is_open])


@subroutine
def _edges(camera: ndarray, outline: ndarray, state: ndarray, ground: ndarray, out: Float[ndarray, "4 9"]) -> None:
    """The tangent of each edge of the box's image, its depth, and its derivatives by the state."""
    cos, sin = np.cos(state[YAW]), np.sin(state[YAW])
    length, width, height = np.exp(state[LENGTH]), np.exp(state[WIDTH]), np.exp(state[HEIGHT])
    floor = ground[0] + ground[1] * state[X] + ground[2] * state[Y] + state[LIFT]
    for point in range(len(outline)):
        a, b, c = outline[point, 0] * length, outline[point, 1] * width, outline[point, 2] * height
        dx, dy = cos * a - sin * b, sin * a + cos * b
        x, y, z = state[X] + dx, state[Y] + dy, floor + c
        depth = max(camera[8] * x + camera[9] * y + camera[10] * z + camera[11], _NEAREST_M)
        for edge in range(4):
            r = 4 * (edge % 2)
            tangent = (camera[r] * x + camera[r + 1] * y + camera[r + 2] * z + camera[r + 3]) / depth
            if point and (tangent < out[edge, 0]) != (edge < 2):
                continue
            lean = tangent * (depth > _NEAREST_M)
            gx, gy = (camera[r] - lean * camera[8]) / depth, (camera[r + 1] - lean * camera[9]) / depth
            gz = (camera[r + 2] - lean * camera[10]) / depth
            row = out[edge]
            row[0], row[1], row[2], row[3], row[4] = tangent, depth, gx + gz * ground[1], gy + gz * ground[2], gz
            row[5], row[6] = a * (gx * cos + gy * sin), b * (gy * cos - gx * sin)
            row[7], row[8] = gz * c, gy * dx - gx * dy


@subroutine
def _judge(excess: float, is_open: float) -> tuple[float, float]:
    """The cost and the weight of an edge that the box exceeds by some standard deviations.

    Tails are heavy, and more so where the detection is the smaller: fences and hedges hide things too.
    """
    freedom = 2.0 if excess > 0 else 4.0
    closed = (1 - is_open) if excess > 0 else 1.0
    density = closed * (1 + excess**2 / freedom) ** (-(freedom + 1) / 2)
    total = density + 1 - closed + 1e-12
    return -np.log(total), density / total * (freedom + 1) / (freedom + excess**2)


@kernel(fastmath=True)
def misfit(
    seen: Float[ndarray, "n 24"],
    weights: Float[ndarray, " n"],
    category: Int[ndarray, " n"],
    states: Float[ndarray, "n 7"],
    grounds: Float[ndarray, "n 4"],
    blunt: float,
) -> tuple[Float[ndarray, " n"], Float[ndarray, "n 7"], Float[ndarray, "n 7 7"], Float[ndarray, "n 4"]]:
    """For each sighting: a robust cost, its gradient, its Gauss-Newton Hessian, and by how much each edge is exceeded.

    A ground is a plane, as its height at the origin and its slopes, and then the error of its height.
    `blunt` widens every error, which lets a poor start find its way.
    """
    n, out, shared = len(seen), np.empty((4, 9)), np.empty(STATE)
    cost, gradient, hessian, excess = np.zeros(n), np.zeros((n, STATE)), np.zeros((n, STATE, STATE)), np.zeros((n, 4))
    for i in range(n):
        if not weights[i]:
            continue
        _edges(seen[i, :12], _OUTLINES[category[i]], states[i], grounds[i], out)
        for axis in range(2):
            # Opposite edges share the error of the camera's aim, which is solved for and then left out.
            firm = 1 / (_AIM_RAD**2 + axis * (_LOCAL * grounds[i, 3] / out[3, 1]) ** 2)
            aim, total, pull = 0.0, 0.0, 0.0
            for attempt in range(3):
                total, pull, shared[:] = firm, 0.0, 0.0
                for edge in (axis, axis + 2):
                    residual, std = out[edge, 0] - seen[i, 12 + edge], seen[i, 16 + edge] * blunt
                    excess[i, edge] = (residual - aim) / std * (1 if edge > 1 else -1)
                    price, weight = _judge(excess[i, edge], seen[i, 20 + edge])
                    weight /= std**2
                    total, pull = total + weight, pull + weight * residual
                    if attempt == 2:
                        cost[i] += weights[i] * price
                        for a in range(STATE):
                            shared[a] += weight * out[edge, 2 + a]
                            gradient[i, a] += weights[i] * weight * (residual - aim) * out[edge, 2 + a]
                            for b in range(STATE):
                                hessian[i, a, b] += weights[i] * weight * out[edge, 2 + a] * out[edge, 2 + b]
                if attempt < 2:
                    aim = pull / total
            cost[i] += weights[i] * firm * aim**2 / 2
            for a in range(STATE):
                for b in range(STATE):
                    hessian[i, a, b] -= weights[i] * shared[a] * shared[b] / total
    return cost, gradient, hessian, excess
