"""Patches of one image, found again in its neighbours in time and on the rig, and their depths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from scipy.spatial import KDTree

from ..geometry import in_any_2d
from ..kernels import kernel
from ..table import Table
from ..taxonomy import TYPICAL_SIZE_M
from . import patches
from .patches import Pyramid
from .shots import Shot

_PEAKS = 3
_LEAST_BASELINE_M = 0.1
_CHANCE, _LEAST_CORRELATION = 0.45, 0.7
_GROUND_REACH = 18.0  # in camera heights: beyond that the ground is seen too flat to be matched as such
_SMALL_OBJECT_PX = 60  # high at the working level: looked at one level finer
_MOST_OBJECT_PATCHES = 120
_MOST_HIDDEN = 2.5  # an object may be this many times as tall as its 2D box suggests
_NEIGHBOURS = 8


class Effort(NamedTuple):
    """How closely to look. Pixels are those of the working level."""

    cell_px: int  # holds one patch
    coarser: int  # levels above the working level at which to search
    nearest_m: float
    pose_px: float  # the error that the poses may cause
    backing: int  # the images that must agree on a spot, and its neighbours that must
    objects: bool  # whether to look inside the 2D boxes, and then more densely


class Floor(NamedTuple):
    """Where the ground may be."""

    up: Float[ndarray, " 3"]
    drop_m: tuple[float, float]  # the least and the most, under the camera


@dataclass(frozen=True)
class Spots(Table):
    patch: Float[ndarray, "n 5"]  # pixel, slope, level: see patches
    bounds: Float[ndarray, "n 2"]  # of the inverse depth
    flat: Bool[ndarray, " n"]  # taken to lie on the ground; else to face the camera
    boxed: Bool[ndarray, " n"]  # in an object's 2D box
    pixel: Int[ndarray, " n"]  # the same for two spots that are two readings of one pixel
    nearness: Float[ndarray, " n"]  # inverse depth
    nearness_std: Float[ndarray, " n"]
    support: Float[ndarray, " n"]  # the sum over its sightings of their correlations above chance
    views: Int[ndarray, " n"]


@dataclass(frozen=True)
class Sightings(Table):
    spot: Int[ndarray, " m"]
    shot: Int[ndarray, " m"]  # Shot.index
    correlation: Float[ndarray, " m"]
    pixel: Float[ndarray, "m 2"]
    whitening: Float[ndarray, "m 2 2"]  # makes the pixel's error a standard normal
    ray: Float[ndarray, "m 3"]  # it lands at ray + nearness * parallax, in homogeneous pixels
    parallax: Float[ndarray, "m 3"]


def _object_pixels(shot: Shot, pyramid: Pyramid, epipole: ndarray) -> list[Float[ndarray, "n 4"]]:
    """Pixels, their levels, and the most inverse depth that an object could have which looks as small as theirs."""
    found = []
    for box, height_m in zip(shot.boxes_px, TYPICAL_SIZE_M[shot.objects.category, 2], strict=True):
        level = max(shot.level - int(box[3] - box[1] < _SMALL_OBJECT_PX << shot.level), 0)
        left, top, right, bottom = (box / (1 << level) + [-4, -4, 5, 5]).clip(0).astype(int)
        crop = pyramid.level(level)[top:bottom, left:right]
        if min(crop.shape) > 10:
            to_crop = np.array([[0.5**level, 0, -left], [0, 0.5**level, -top], [0, 0, 1]])
            pixels = patches.pick(crop, to_crop @ epipole, max(6, int((crop.size / _MOST_OBJECT_PATCHES) ** 0.5)))
            nearest = _MOST_HIDDEN * (box[3] - box[1]) / (shot.intrinsics[1, 1] * height_m)
            pixels = (pixels + np.array([left, top])) * (1 << level)
            found.append(np.hstack([pixels, np.tile([level, nearest], (len(pixels), 1))]))
    return found


def _spots(shot: Shot, pyramid: Pyramid, epipole: ndarray, floor: Floor, effort: Effort) -> Spots:
    level = min(shot.level + effort.coarser, len(pyramid.layout) - 1)
    cell = max(effort.cell_px >> effort.coarser, 4)
    pixels = patches.pick(pyramid.level(level), epipole * [1, 1, 1 << level], cell) * (1 << level)
    pixels = pixels[~in_any_2d(pixels, shot.boxes_px)]
    picked, outside = np.column_stack([pixels, np.tile([level, np.inf], (len(pixels), 1))]), len(pixels)
    if effort.objects:
        on_objects = np.vstack([np.zeros((0, 4)), *_object_pixels(shot, pyramid, epipole)])
        cells = on_objects[:, :2] // (4 * 2 ** on_objects[:, 2:3]) @ [1, 1 << 16]  # boxes overlap
        picked = np.vstack([picked, on_objects[np.unique(cells, return_index=True)[1]]])
    rays = shot.rays(picked[:, :2])
    to_pixels = shot.pose[:3, :3] @ shot.from_pixels[:, :2]
    down, (least, most) = -rays @ floor.up, floor.drop_m
    level_rays = rays + down[:, None] * floor.up
    reach = np.linalg.norm(level_rays, axis=1) + 1e-6
    # The ground may rise or fall by a few percent from the plane that the ego stands on.
    farthest, nearest = (down - 0.06 * reach).clip(0) / most, (down + 0.04 * reach) / least
    facing = level_rays @ to_pixels / reach[:, None] ** 2
    flat = np.flatnonzero((down * _GROUND_REACH > reach)[:outside])
    rows = np.append(np.arange(len(picked)), flat)
    slope = np.vstack([facing, -floor.up @ to_pixels / down[flat, None]])
    bounds = np.column_stack([farthest[rows], np.append(picked[:, 3].clip(max=1 / effort.nearest_m), nearest[flat])])
    patch, unknown = np.column_stack([picked[rows, :2], slope, picked[rows, 2]]), np.zeros(len(rows))
    kinds = np.arange(len(rows)) >= len(picked), rows >= outside
    return Spots(patch, bounds, *kinds, rows, unknown, unknown, unknown, np.ones(len(rows), int))


def _choose_depths(spots: Spots, peaks: Float[ndarray, "groups n k 3"]) -> Spots:
    """Of the peaks in each group of images, the depth that the groups agree on best."""
    score, nearness, step = peaks.transpose(3, 1, 0, 2).reshape(3, len(spots), len(peaks) * _PEAKS).astype(np.float32)
    slack = step + 0.01 * nearness
    agree = np.abs(nearness[:, :, None] - nearness[:, None]) <= slack[:, :, None] + slack[:, None]
    votes = (agree * (score - _CHANCE)[:, None]).reshape(*score.shape, len(peaks), _PEAKS)
    joint = np.maximum.reduce([votes[..., k] for k in range(_PEAKS)]).sum(2) * (score > _CHANCE)
    rows, best = np.arange(len(spots)), (joint - 1e-3 * step).argmax(1)
    top = joint[rows, best]
    lead = top - np.where(agree[rows, best], 0, joint).max(1)
    spots = replace(spots, nearness=nearness[rows, best].astype(float))
    return spots[(top > _LEAST_CORRELATION - _CHANCE) & (lead > 0.04)]


@kernel
def _misses(
    spot: ndarray, pixel: ndarray, whitening: ndarray, ray: ndarray, parallax: ndarray, nearness: Float[ndarray, " n"]
) -> Float[ndarray, "3 m"]:
    """Of each sighting's whitened error, and its rate with the inverse depth: error^2, error . rate, and rate^2."""
    result = np.zeros((3, len(spot)))
    for m in range(len(spot)):
        near = nearness[spot[m]]
        depth = max(ray[m, 2] + near * parallax[m, 2], 1e-3)
        u, v = (ray[m, 0] + near * parallax[m, 0]) / depth, (ray[m, 1] + near * parallax[m, 1]) / depth
        du, dv = (parallax[m, 0] - u * parallax[m, 2]) / depth, (parallax[m, 1] - v * parallax[m, 2]) / depth
        for axis in range(2):
            a, b = whitening[m, axis, 0], whitening[m, axis, 1]
            error, rate = a * (u - pixel[m, 0]) + b * (v - pixel[m, 1]), a * du + b * dv
            result[0, m] += error * error
            result[1, m] += error * rate
            result[2, m] += rate * rate
    return result


def _triangulate(spots: Spots, seen: Sightings) -> tuple[Spots, Sightings]:
    """The depths, from the sightings that fit them."""
    nearness, count = spots.nearness, len(spots)
    misses = partial(_misses, seen.spot, seen.pixel, seen.whitening, seen.ray, seen.parallax)
    for scale in (6.0, 3.0, 2.0):
        squared, pull, firmness = misses(nearness)
        weight = 1 / (1 + squared / scale**2) ** 2
        information = np.bincount(seen.spot, weight * firmness, count) + 1.0
        nearness = nearness - np.bincount(seen.spot, weight * pull, count) / information
    seen = seen[misses(nearness)[0] < 3.0**2]
    support = np.bincount(seen.spot, seen.correlation - _CHANCE, count)
    views = 1 + np.bincount(seen.spot, minlength=count)
    return replace(spots, nearness=nearness, nearness_std=information**-0.5, support=support, views=views), seen


class Matcher:
    """Matches one shot."""

    def __init__(self, shot: Shot, pyramid_of: Callable[[Shot], Pyramid], effort: Effort) -> None:
        self.shot, self.pyramid_of, self.effort = shot, pyramid_of, effort

    def _pair(self, other: Shot) -> tuple[Pyramid, Pyramid, ndarray, ndarray]:
        pyramids = self.pyramid_of(self.shot), self.pyramid_of(other)
        return *pyramids, self.shot.warp_to(other), self.shot.pixel_of(other.pose[:3, 3])

    def _useful(self, others: Sequence[Shot]) -> list[Shot]:
        """Those that were taken from elsewhere, and do not look the other way."""
        axis, place = self.shot.pose[:3, 2], self.shot.pose[:3, 3]
        return [
            other
            for other in others
            if other.pose[:3, 2] @ axis > -0.4 and np.linalg.norm(other.pose[:3, 3] - place) > _LEAST_BASELINE_M
        ]

    def _sight(self, spots: Spots, others: Sequence[Shot]) -> Sightings:
        found, warps = np.empty((len(others), len(spots), 6)), np.empty((len(others), 3, 4))
        for index, other in enumerate(others):
            own, theirs, warps[index], epipole = self._pair(other)
            found[index] = patches.align(own, theirs, warps[index], epipole, spots.patch, spots.nearness)
        which, rows = np.nonzero(found[..., 0] > _LEAST_CORRELATION)
        shot, level = np.array([(other.index, other.level) for other in others], int).reshape(-1, 2)[which].T
        found, warp, floor = found[which, rows], warps[which], (self.effort.pose_px * (1 << level)) ** 2
        xx, xy, yy = found[:, 3] + floor, found[:, 4], found[:, 5] + floor
        rest = (yy - xy**2 / xx) ** -0.5
        whitening = np.stack([xx**-0.5, 0 * xx, -xy / xx * rest, rest], 1).reshape(-1, 2, 2)
        ray = warp[..., 0] * spots.patch[rows, :1] + warp[..., 1] * spots.patch[rows, 1:2] + warp[..., 2]
        return Sightings(rows.copy(), shot, found[:, 0], found[:, 1:3].copy(), whitening, ray, warp[..., 3].copy())

    def match(
        self, near: Sequence[Sequence[Shot]], far: Sequence[Shot], floor: Floor
    ) -> tuple[Spots, Sightings] | None:
        """Search the `near` groups of shots, each of one moment, and confirm in `far`. None without a baseline."""
        groups = [useful for group in near if (useful := self._useful(group))]
        if not groups:
            return None
        alike = max(groups[0], key=lambda other: other.pose[:3, 2] @ self.shot.pose[:3, 2])
        epipole = self.shot.pixel_of(alike.pose[:3, 3])
        spots = _spots(self.shot, self.pyramid_of(self.shot), epipole, floor, self.effort)
        peaks = np.tile([_CHANCE, -1.0, 0.0], (len(groups), len(spots), _PEAKS, 1))
        searched = spots.patch.copy()
        searched[:, 4] = np.where(spots.boxed, searched[:, 4], min(self.shot.level + 1, patches.LEVELS - 1))
        for group, best in zip(groups, peaks, strict=True):
            for other in group:
                # What is nearer than the baseline is long looks too different from its other end, but for the ground.
                bounds, baseline_m = spots.bounds.copy(), np.linalg.norm((other.pose - self.shot.pose)[:3, 3])
                np.minimum(bounds[:, 1], 0.8 / baseline_m, out=bounds[:, 1], where=~spots.flat)
                patches.search(*self._pair(other), searched, bounds, best)
        spots = _choose_depths(spots, peaks)
        spots, seen = _triangulate(spots, self._sight(spots, [other for group in groups for other in group]))
        spots, seen = _keep(spots, seen, spots.views > 1)
        spots, seen = _triangulate(spots, Sightings.concatenate([seen, self._sight(spots, self._useful(far))]))
        # Of two readings of a pixel, the better stays.
        order = np.argsort(-spots.support - 0.02 * spots.flat, kind="stable")
        better = np.zeros(len(spots), bool)
        better[order[np.unique(spots.pixel[order], return_index=True)[1]]] = True
        spots, seen = _keep(spots, seen, better & (spots.views > 1))
        # The fewer images agree on a spot, the more of its neighbours must.
        (standing, lying), views = _company(self.shot, spots, floor.up), spots.views.clip(max=5)
        flat = ~spots.boxed & (lying + spots.flat + (views > 2) >= 5)
        return _keep(replace(spots, flat=flat), seen, flat | (standing + views - spots.boxed >= self.effort.backing))


def _keep(spots: Spots, seen: Sightings, chosen: Bool[ndarray, " n"]) -> tuple[Spots, Sightings]:
    seen = seen[chosen[seen.spot]]
    return spots[chosen], replace(seen, spot=(np.cumsum(chosen) - 1)[seen.spot])


def _to_neighbours(values: Float[ndarray, "n *d"], others: Int[ndarray, "n k"]) -> Float[ndarray, "n k *d"]:
    return np.asarray(values.take(others, 0) - values[:, None])


def _length(vectors: Float[ndarray, "n k 3"]) -> Float[ndarray, "n k"]:
    return np.asarray(np.sqrt(np.einsum("nki,nki->nk", vectors, vectors)))


def _company(shot: Shot, spots: Spots, up: Float[ndarray, " 3"]) -> tuple[Int[ndarray, " n"], Int[ndarray, " n"]]:
    """How many of its neighbours in the image stand at each spot's distance, and how many lie at its height."""
    if len(spots) <= _NEIGHBOURS:
        return np.zeros(len(spots), int), np.zeros(len(spots), int)
    others = KDTree(spots.patch[:, :2]).query(spots.patch[:, :2], _NEIGHBOURS + 1)[1][:, 1:]
    rays = shot.rays(spots.patch[:, :2])
    rise, length = rays @ up, np.linalg.norm(rays, axis=1)
    nearness, std = spots.nearness / length, spots.nearness_std / length
    angle = _length(_to_neighbours(rays / length[:, None], others))
    slack = 2 * np.hypot(std[others], std[:, None]).clip(max=0.05 * nearness[:, None])
    standing = np.abs(_to_neighbours(nearness, others)) < slack + (0.03 + 1.5 * angle) * nearness[:, None]
    apart = _to_neighbours(rays / spots.nearness.clip(1e-3)[:, None], others)
    lying = np.abs(apart @ up) < 0.03 + 0.08 * _length(apart).clip(max=2)
    # A row of patches along a wall is at one height too: only those above or below the spot in the image tell.
    lying &= np.abs(_to_neighbours(rise / length, others)) > 0.25 * angle
    return standing.sum(1), (lying & (rise < 0)[:, None] & ~spots.boxed[others]).sum(1)
