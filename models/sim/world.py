"""A street in motion: where its bodies are at any time, and what sensors measure of them."""

from functools import lru_cache

import numpy as np
from jaxtyping import Float, UInt8
from numpy import ndarray
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from ..drive import Points
from ..geometry import Pose, angle_of, pose_from, turn
from . import raycast as rc
from .rig import Camera, Lidar
from .street import MARGIN_S, STEP_S, Street

_SUN = np.array([0.4, 0.3, 0.866])
_STRIDE_M = 1.45


def _at(paths: Float[ndarray, "n steps d"], time_s: ndarray | float) -> Float[ndarray, "n d"]:
    step = np.broadcast_to((time_s + MARGIN_S) / STEP_S, len(paths))
    before, rows = np.clip(step.astype(int), 0, paths.shape[1] - 2), np.arange(len(paths))
    share = (step - before)[:, None]
    return np.asarray(paths[rows, before] * (1 - share) + paths[rows, before + 1] * share)


def _grain(points_m: Float[ndarray, "n 3"], cell_m: float) -> Float[ndarray, " n"]:
    """A fixed pseudo-random value in [-1, 1] for each cell of space."""
    return np.asarray(np.sin(np.floor(points_m / cell_m + 0.37) @ [12.9898, 78.233, 37.719]) * 43758.5 % 2 - 1)


class World:
    def __init__(self, street: Street, rng: Generator) -> None:
        self.street, self.terrain = street, street.terrain
        paths = np.array(street.paths)
        walked = np.cumsum(np.linalg.norm(np.diff(paths[..., :2], axis=1, prepend=paths[:, :1, :2]), axis=2), axis=1)
        self.paths = np.dstack([paths, walked + rng.uniform(0, _STRIDE_M, (len(paths), 1))])
        self.solids = np.array([solid for shape in street.shapes for solid in shape.solids])
        self.first_solid = np.cumsum([0] + [len(shape.solids) for shape in street.shapes])
        reach = np.abs(self.solids[:, :3]) + self.solids[:, 3:6]
        shear = np.abs(self.solids[:, rc.LEAN]) + 2 * np.abs(self.solids[:, rc.SWING])
        reach[:, 0] += shear * self.solids[:, rc.HALF_Z]
        self.extent_m = np.maximum.reduceat(reach, self.first_solid[:-1])
        self.category = np.array([shape.category for shape in street.shapes])
        self.size_m = np.array([shape.size_m for shape in street.shapes])
        # Dark, glossy paint sends little back. The last two entries serve SKY and GROUND.
        gloss = np.where(np.isin(self.category, (0, 1)), 1.3, 0.9)
        self.darkness = np.append(gloss * rng.lognormal(-0.5, 0.8, len(paths)), [0.0, rng.uniform(0.6, 3)])

    def bodies(self, time_s: ndarray | float) -> rc.Bodies:
        """Everything at one time, or each body at its own."""
        state = _at(self.paths, time_s)
        ground = rc.survey(self.terrain, state[:, :2].copy())
        gait = np.sin(2 * np.pi * state[:, 3] / _STRIDE_M)
        base = np.column_stack([state[:, :2], ground[:, 0]])
        return rc.Bodies(
            base, state[:, 2].copy(), ground[:, 1:3].copy(), gait, self.extent_m, self.first_solid, self.solids
        )

    def velocity_mps(self, time_s: float) -> Float[ndarray, "b 2"]:
        return np.asarray((_at(self.paths, time_s + STEP_S) - _at(self.paths, time_s - STEP_S))[:, :2] / (2 * STEP_S))

    def ego_pose(self, time_s: float, ego_height_m: float) -> Pose:
        x, y, yaw = _at(self.street.ego_path[None], time_s)[0]
        height, *slope = rc.height_and_slope(self.terrain.waves, x, y)
        ahead, aside = turn(np.array(slope), -yaw)
        rock = 0.004 * np.sin(time_s * np.array([3.1, 2.3]))
        rotation = Rotation.from_euler("xyz", [aside + rock[0], rock[1] - ahead, yaw])
        return pose_from(rotation, np.array([x, y, height + ego_height_m]))

    def sweep(self, lidar: Lidar, world_from_lidar: Pose, time_s: float, seed: int) -> Points:
        rng, origin = np.random.default_rng(seed), world_from_lidar[:3, 3].copy()
        rays = turn(_lidar_rays(tuple(lidar.elevations_rad), lidar.columns), rng.uniform(0, 0.01))
        directions = rays @ world_from_lidar[:3, :3].T

        def offset_s(towards: ndarray) -> ndarray:
            return np.asarray(-angle_of(towards) / (2 * np.pi) * lidar.period_s)

        bodies = self.bodies(time_s + offset_s((self.bodies(time_s).base_m - origin) @ world_from_lidar[:3, :3]))
        hits = rc.cast(self.terrain, bodies, origin, directions, lidar.range_m, seed)
        facing = np.abs(np.einsum("ij,ij->i", hits.normal, directions))
        weakness = lidar.loss * self.darkness[hits.body] * (hits.distance_m / 100) / (facing + 0.2)
        kept = (hits.body != rc.SKY) & (rng.random(len(rays)) < 0.98 * np.exp(-weakness))
        distance = hits.distance_m + rng.normal(0, lidar.noise_m, len(rays))
        stray = rng.random(len(rays)) < 0.0005  # dust, spray and exhaust
        distance[stray] *= rng.uniform(0.3, 1, stray.sum())
        return Points((rays * distance[:, None])[kept].astype(np.float32), offset_s(rays[kept]).astype(np.float32))

    def surface(self, body: int, count: int, seed: int) -> Float[ndarray, "n 3"]:
        """Points that LiDARs all around would measure on one body, from the middle of its label."""
        rng, size, found = np.random.default_rng(seed), self.size_m[body], []
        solids, zero = self.first_solid[body : body + 2], np.zeros(1)
        alone = rc.Bodies(
            np.array([[0, 0, 50.0]]), zero, np.zeros((1, 2)), zero, self.extent_m[[body]], solids, self.solids
        )
        for bearing in np.arange(8) * np.pi / 4:
            origin = np.array([0, 0, 50 + rng.uniform(1.6, 2.6)]) + turn(np.array([4 + size[0], 0, 0]), bearing)
            directions = (rng.random((count // 8, 3)) - [0.5, 0.5, 0]) * size + alone.base_m - origin
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
            hits = rc.cast(self.terrain, alone, origin, directions, 40.0, seed)
            found.append((origin + directions * hits.distance_m[:, None])[hits.body == 0])
        return np.asarray(np.concatenate(found) - [0, 0, 50 + size[2] / 2])

    def picture(self, camera: Camera, world_from_camera: Pose, time_s: float) -> UInt8[ndarray, "height width 3"]:
        v, u = np.mgrid[: camera.height, : camera.width].reshape(2, -1) + 0.5
        to_ray = world_from_camera[:3, :3] @ np.linalg.inv(camera.intrinsics)
        directions = np.stack([u, v, np.ones_like(u)], 1) @ to_ray.T
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        bodies, origin = self.bodies(time_s), world_from_camera[:3, 3].copy()
        solids = self.solids.copy()
        solids[solids[:, rc.HALF_Y] > 0.25, rc.CLEAR] = 0  # windows and crowns look solid from outside
        hits = rc.cast(self.terrain, bodies._replace(solids=solids), origin, directions, 200.0, 0)
        place = origin + directions * hits.distance_m[:, None]
        colour = np.array([0.8, 0.86, 0.93]) - np.clip(directions[:, 2:], 0, 0.6) * [0.75, 0.5, 0.1]
        on_body, on_ground = hits.body >= 0, hits.body == rc.GROUND
        body = hits.body[on_body]
        local = turn(place[on_body] - bodies.base_m[body], -bodies.yaw_rad[body])
        is_building = (self.extent_m[body, 1] > 5) & (local[:, 2] > 0.8)
        window = is_building & (local[:, 2] % 3.2 > 1.5) & ((local[:, 0] + local[:, 1]) % 2.6 > 1.2)
        texture = (1 + np.where(self.category[body] < 0, 0.12, 0.04) * _grain(local, 0.3)) * np.where(window, 0.4, 1)
        light = 0.7 + 0.35 * hits.normal[on_body] @ _SUN
        colour[on_body] = self.solids[hits.solid[on_body], rc.RED :] * (texture * light)[:, None]
        colour[on_ground] = self._paving(place[on_ground] * [1, 1, 0])
        return np.asarray(np.clip(colour, 0, 1).reshape(camera.height, camera.width, 3) * 255, np.uint8)

    def lane_lines(self, from_m: float, until_m: float) -> list[Float[ndarray, "n 2"]]:
        """The middle of the paint that `lane_paint` finds along a stretch of the road."""
        lanes, k, along = self.street.lanes_m, self.terrain.curvature_per_m, np.arange(from_m, until_m, 0.1)
        half, lines = self.street.half_lane_m, []
        for left in (lanes[0] - half, *(lanes + half)):
            xy = np.stack([(1 / k - left) * np.sin(k * along), 1 / k - (1 / k - left) * np.cos(k * along)], 1)
            painted = np.flatnonzero(self.lane_paint(xy))
            lines += [xy[run] for run in np.split(painted, np.flatnonzero(np.diff(painted) > 1) + 1) if len(run) > 1]
        return lines

    def lane_paint(self, place_m: Float[ndarray, "n 3"]) -> ndarray:
        """Which places on the ground are painted: dashes between lanes, and a solid line at each edge."""
        along, left = rc.survey(self.terrain, place_m[:, :2].copy())[:, 3:5].T
        lanes, half = self.street.lanes_m, self.street.half_lane_m
        dashes = (np.abs(left[:, None] - lanes[:-1] - half) < 0.08).any(1) & (along % 9 < 3)
        edges = np.abs(np.abs(left) - lanes[-1] - half) < 0.07
        in_crossing = np.abs(along - self.terrain.crossing_at_m) <= self.terrain.crossing_half_width_m
        return np.asarray((dashes | edges) & ~in_crossing)

    def _paving(self, place_m: Float[ndarray, "n 3"]) -> Float[ndarray, "n 3"]:
        raised = rc.survey(self.terrain, place_m[:, :2].copy())[:, 5:]
        colour = np.where(raised, [0.58, 0.56, 0.52], [0.27, 0.27, 0.29])
        colour[self.lane_paint(place_m)] = 0.88
        return np.asarray(colour * (1 + 0.06 * _grain(place_m, 0.25) + 0.04 * _grain(place_m, 1.5))[:, None])


@lru_cache(maxsize=2)
def _lidar_rays(elevations_rad: tuple[float, ...], columns: int) -> Float[ndarray, "n 3"]:
    azimuth, elevation = (
        grid.ravel() for grid in np.meshgrid(np.arange(columns) * 2 * np.pi / columns, elevations_rad)
    )
    return np.stack([np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)], 1)
