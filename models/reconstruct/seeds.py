"""The Gaussians that a fit starts from: the labelled scene's, on an unbroken ground and under a sky."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from scipy.special import logit
from torch.nn import functional as F

from ..geometry import transform
from ..propose import sight
from ..propose.scans import thin
from ..render import Camera, render
from .assets import Piece
from .field import (
    BACKGROUND,
    COLUMNS,
    FIRST_OBJECT,
    GROUND,
    MEAN,
    OPACITY,
    PART,
    PIXEL_M,
    RGB,
    ROTATION,
    SCALE,
    SKY,
    cloud_of,
    rows_of,
)
from .motion import is_still
from .photos import Photo
from .stereo import likely_surfaces, neighbours, rays_of, sweep, too_open
from .unswept import CELL_PX

Rows = Float[ndarray, "n 16"]
Sweeps = Sequence[tuple[ndarray, ndarray]]  # range images, each with its eye
SIGHT_M = 120.0  # Gaussians further than this from a piece's cameras are left to its sky
SKY_M = 1000.0
_GROUND_PX, _SPACING_PX, _SKY_PX = 14.0, 4.0, 9.0
_FIRST_SHARE = 0.8  # of the budget
_GROUND_THICKNESS_M = 0.01
_UNDER_EGO_M = 7.0  # this near to a camera there is ground, even if no LiDAR saw it


def _blobs(mean: ndarray, scale: ndarray, rgb: ndarray | float, part: int, opacity: float = 1.5) -> Rows:
    rows = np.zeros((len(mean), COLUMNS), np.float32)
    rows[:, MEAN], rows[:, SCALE], rows[:, ROTATION.start] = mean, np.log(scale), 1
    rows[:, OPACITY], rows[:, RGB], rows[:, PART] = opacity, rgb, part
    return rows


def _squares(corners: Float[ndarray, "n 2"], side: int) -> Float[ndarray, "m 2"]:
    """The lattice points of a square at each corner."""
    square = np.stack(np.meshgrid(np.arange(side), np.arange(side)), -1).reshape(-1, 2)
    return np.reshape(corners[:, None] + square, (-1, 2))


def _stays(rows: Rows, sweeps: Sweeps) -> ndarray:
    """What sweeps saw through is the trail of something that moved."""
    empty, taken = sum((sight.recurrence(rows, *one) for one in sweeps), np.zeros((len(rows), 2))).T
    return np.asarray(empty < 2 + taken)


class Seeder:
    def __init__(self, piece: Piece, photos: Sequence[Photo]) -> None:
        self.piece, self.photos = piece, photos
        self.eyes = KDTree([photo.view.scene_from_camera[:3, 3] for photo in photos])
        self.focal_px = float(np.median([photo.view.intrinsics[0, 0] for photo in photos]))
        near = piece.ground[self.eyes.query(piece.ground.mean_m, distance_upper_bound=SIGHT_M)[0] < SIGHT_M]
        # Without a measured ground, the ego frame's origin is taken to lie on it.
        self.floor = (
            rows_of(near, GROUND)
            if len(near)
            else _blobs(piece.route.scene_from_ego[:, :3, 3], np.ones(3), 0.5, GROUND)
        )
        self.floor_places = KDTree(self.floor[:, :2], balanced_tree=False)

    def pixel_m(self, places: Float[ndarray, "n 3"]) -> Float[ndarray, " n"]:
        return np.asarray(np.maximum(self.eyes.query(places)[0], 3.0) / self.focal_px)

    def ground_at(self, xy: Float[ndarray, "n 2"]) -> tuple[Float[ndarray, " n"], Rows]:
        """How far off the nearest measured ground is, and the median of the nearest Gaussians."""
        apart, nearest = self.floor_places.query(xy, list(range(1, min(5, len(self.floor)) + 1)))
        return apart[:, 0], np.median(self.floor[nearest], 1)

    def ground(self) -> Rows:
        """Flat discs on lattices that get coarser away from the cameras."""
        parts, flat_eyes, reach, inner = [], KDTree(self.eyes.data[:, :2]), _UNDER_EGO_M, 0.0
        while inner < SIGHT_M:
            step = 0.7 * reach * _GROUND_PX / self.focal_px
            side = int(reach / 2 / step) + 1  # of a block; those within two of a camera's cover the reach
            blocks = np.unique(_squares(np.floor(flat_eyes.data / step / side) - 2, 5), axis=0)
            xy = _squares(blocks * side, side) * step
            away = flat_eyes.query(xy)[0]
            xy, away = xy[(away >= inner) & (away < reach)], away[(away >= inner) & (away < reach)]
            apart, near = self.ground_at(xy)
            kept = (away < _UNDER_EGO_M) | (apart < 0.6 + 0.06 * away)
            size = np.array([0.65 * step, 0.65 * step, _GROUND_THICKNESS_M])
            parts.append(_blobs(np.column_stack([xy, near[:, 2]])[kept], size, near[kept, RGB], GROUND, 2.0))
            inner, reach = reach, 1.6 * reach
        return np.concatenate(parts)

    def _thinned(self, rows: Rows, pixel_m: Float[ndarray, " n"]) -> Rows:
        """No closer together, and no smaller, than the photos can resolve."""
        level, kept = np.ceil(2 * np.log2(_SPACING_PX * pixel_m)) / 2, [np.zeros(0, int)]
        for power in np.unique(level):
            own = np.flatnonzero(level == power)
            kept.append(own[thin(rows[own][:, MEAN], 2.0**power)])
        rows[:, PIXEL_M], rows[:, OPACITY] = pixel_m, rows[:, OPACITY].clip(max=1.0)
        rows[:, SCALE] = np.maximum(rows[:, SCALE], np.log(pixel_m[:, None] * _SPACING_PX * [0.2, 0.55, 0.55]))
        return np.asarray(rows[np.concatenate(kept)])

    def background(self, sweeps: Sweeps) -> Rows:
        rows = rows_of(self.piece.background, BACKGROUND)
        pixel_m = self.pixel_m(rows[:, MEAN])
        near = pixel_m * self.focal_px < SIGHT_M
        rows = self._thinned(rows[near], pixel_m[near])
        return np.asarray(rows[_stays(rows, sweeps)])

    def objects(self) -> Rows:
        parts = [np.zeros((0, COLUMNS), np.float32)]
        for part, (name, gaussians) in enumerate(self.piece.objects.items(), FIRST_OBJECT):
            pixel_m = self.pixel_m(self.piece.tracks[name].scene_from_box[:, :3, 3]).min()
            parts.append(self._thinned(rows_of(gaussians, part), np.full(len(gaussians), pixel_m)))
        return np.concatenate(parts)

    def _parked(self, objects: Rows) -> Rows:
        """The rows of the objects that stand still, with their means in the scene."""
        parts = [objects[:0]]
        for part, name in enumerate(self.piece.objects, FIRST_OBJECT):
            if is_still(track := self.piece.tracks[name]):
                parts.append(objects[objects[:, PART] == part])
                parts[-1][:, MEAN] = transform(track.scene_from_box[0], parts[-1][:, MEAN])
        return np.concatenate(parts)

    def static_cloud(self, sweeps: Sweeps) -> Float[ndarray, "n 3"]:
        """The LiDAR points of all frames that lie on things which stand still."""
        parts = self.floor, self.background(sweeps), self._parked(self.objects())
        return np.asarray(np.concatenate(parts)[:, MEAN])

    def sky(self) -> Rows:
        """Discs on a far sphere, down to well below the horizon."""
        step = _SKY_PX / min(self.focal_px, 400.0)
        index = np.arange(int(4 * np.pi / step**2)) + 0.5
        up, bearing = 1 - 2 * index / len(index), index * np.pi * (3 - 5**0.5)
        up, bearing = up[up > -0.3], bearing[up > -0.3]
        turned = Rotation.from_euler("yz", np.column_stack([np.arccos(up), bearing]))
        mean = turned.apply([0, 0, SKY_M]) + self.eyes.data.mean(0)
        rows = _blobs(mean, SKY_M * step * np.array([0.7, 0.7, 0.1]), 0.0, SKY, 3.0)
        rows[:, ROTATION] = turned.as_quat(scalar_first=True)
        return rows

    @torch.no_grad()
    def beyond(self, known: Rows, sky: Rows, bodies: dict[str, torch.Tensor | None]) -> Rows:
        """Gaussians for what the photos show where the known ones leave holes. The rest of the holes colour the sky."""
        device, names = self.photos[0].pixels.device, {photo.view.camera for photo in self.photos}
        of_camera = {name: [photo for photo in self.photos if photo.view.camera == name] for name in names}
        rows, far = torch.from_numpy(known).to(device), [np.zeros((0, 6))]
        for own in (own for _, own in sorted(of_camera.items())):
            for index in range(0, len(own), len(own) // 16 + 1):
                photo, view = own[index], own[index].view
                view = view.resized(-(-view.width // CELL_PX), -(-view.height // CELL_PX))
                pose = rows.new_tensor(np.linalg.inv(view.scene_from_camera))
                drawn = render(cloud_of(rows), Camera(pose, view.intrinsics, view.width, view.height))
                hole, body = drawn.alpha < 0.6, bodies[view.camera]
                if not photo.swept:
                    hole |= too_open(view, drawn)
                if body is not None:
                    hole &= F.interpolate(body[None, 3:], hole.shape, mode="area")[0, 0] == 0
                # Above the LiDAR's reach, a wall most likely goes on upwards.
                rank = torch.where(
                    drawn.alpha > 0.9, torch.arange(view.height, device=device)[:, None], view.height - 1
                )
                below = (1 / drawn.depth_m).gather(0, rank.flip(0).cummin(0).values.flip(0))
                guess, solid = (below, None) if photo.swept else likely_surfaces(photo, view, drawn)
                disparity = sweep(photo, neighbours(own, index), view, guess, solid)[hole].cpu().numpy()[:, None]
                rays = rays_of(view, device)[hole].cpu().numpy()
                rgb = F.interpolate(photo.colour[None], hole.shape, mode="area")[0][:, hole].T.cpu().numpy()
                near = disparity[:, 0] > 2 / SKY_M
                mean = view.scene_from_camera[:3, 3] + rays[near] / disparity[near]
                found = _blobs(mean, 0.65 / view.intrinsics[0, 0] / disparity[near], rgb[near], BACKGROUND, 0.5)
                if photo.dense and photo.dense.shapes is not None:
                    shapes = photo.dense.shapes[:, hole].T.cpu().numpy()[near]
                    found[:, SCALE] += np.log(shapes[:, :3] / 0.55)
                    found[:, ROTATION], found[:, OPACITY] = shapes[:, 3:7], logit(0.7 * shapes[:, 7])
                rows = torch.cat([rows, rows.new_tensor(found)])
                far.append(np.hstack([rays / np.linalg.norm(rays, axis=1, keepdims=True), rgb])[~near])
        seen = np.concatenate(far)
        directions = (sky[:, MEAN] - self.eyes.data.mean(0)) / SKY_M
        sky[:, RGB] = seen[KDTree(seen[:, :3]).query(directions)[1], 3:] if len(seen) else 0.7
        return rows[len(known) :].cpu().numpy()

    def rows(self, sweeps: Sweeps, bodies: dict[str, torch.Tensor | None], budget: int) -> Rows:
        static, sky, objects = np.concatenate([self.ground(), self.background(sweeps)]), self.sky(), self.objects()
        scene = np.concatenate([static, self.beyond(np.concatenate([static, self._parked(objects)]), sky, bodies), sky])
        scene[:, PIXEL_M] = self.pixel_m(scene[:, MEAN])
        rows, most = np.concatenate([scene, objects]), int(_FIRST_SHARE * budget)
        if len(rows) > most:  # fewer and larger
            rows[:, SCALE] += np.log(len(rows) / most) / 2 * (rows[:, SCALE] > rows[:, SCALE].min(1, keepdims=True))
            rows = rows[np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))]
        return np.asarray(rows)
