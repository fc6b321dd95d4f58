"""What a COCO-trained detector would report of a simulated street.

The rates follow DETR-R50 on real drives. Large, clear objects score above 0.99. Small or hidden ones score lower, or
are missed for many frames in a row. Boxes hug the visible part. Most boxes under 0.8 are duplicates or clutter.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from numpy.random import Generator
from scipy.special import expit

from .. import taxonomy as tax
from ..geometry import CORNER_SIGNS, Pose, overlaps_2d, project, transform, turn
from ..scene import Detections
from . import raycast as rc
from .rig import Camera
from .world import World

_PROBES = 40
_NETWORK_WIDTH_PX = 1333
_SIGHT_M = 130.0
# Rows: the true class. Columns: how often an object of it is reported as each class.
_CONFUSION = np.array(
    [
        [0.95, 0.045, 0.005, 0, 0, 0],
        [0.2, 0.7, 0.1, 0, 0, 0],
        [0.03, 0.14, 0.83, 0, 0, 0],
        [0, 0, 0, 1, 0, 0],
        [0, 0, 0, 0, 0.9, 0.1],
        [0, 0, 0, 0, 0.2, 0.8],
    ]
)


# By family, how far a detector habitually draws the sides, top and bottom inside the outline, as shares of the box.
_HABIT, _HABIT_SPREAD = np.array([[0, 0, -0.005], [0, 0.005, 0.035], [0, 0, 0.01]]), np.array([0.012, 0.012, 0.02])


@dataclass(frozen=True)
class Sightings(Detections):
    body: Int[ndarray, " n"]  # the one that each shows, or -1


class NoisyDetector:
    """Sees targets: the labelled objects, riders apart from what they ride, and clutter that resembles something."""

    def __init__(self, world: World, rng: Generator) -> None:
        self.world, self.rng = world, rng
        self.skill, self.jitter, self.noisiness = rng.normal(0, 0.6), rng.uniform(0.7, 1.4), rng.uniform(0.4, 2.0)
        habits, targets = rng.normal(_HABIT, _HABIT_SPREAD * [[1], [2], [2]] ** np.array([1, 0, 0])), []
        self.shadow = rng.uniform(0, 0.15)  # up to this share of its height, the shadow under a vehicle is taken for it
        for body, shape in enumerate(world.street.shapes):
            solids = world.solids[world.first_solid[body] : world.first_solid[body + 1]]
            if shape.category >= 0:
                classes = _CONFUSION[shape.category] if shape.looks_like < 0 else np.array([0.45, 0.53, 0.02, 0, 0, 0])
                tall_car = shape.category == tax.CAR and shape.size_m[2] > 1.9
                classes = np.array([0.7, 0.28, 0.02, 0, 0, 0]) if tall_car else classes
                probes = self._probes(solids[: shape.rider_from])
                if tax.FAMILY[shape.category] == tax.VEHICLE:
                    underside = np.array([[0.31, 0.45, 0], [0.46, 0.35, self.shadow]]) * shape.size_m
                    probes[-8:] = (underside[:, None] * CORNER_SIGNS[1::2]).reshape(8, 3)
                targets.append((body, probes, classes, rng.normal(0, 0.8)))
                if shape.rider_from:
                    targets.append((body, self._probes(solids[shape.rider_from :]), _CONFUSION[tax.PEDESTRIAN], 0.0))
                elif shape.category == tax.PEDESTRIAN and rng.random() < 0.2 * self.noisiness:
                    legs = self._probes(solids) * [rng.uniform(1, 2.5), rng.uniform(1, 2), rng.uniform(0.5, 0.8)]
                    targets.append((body, legs, _CONFUSION[tax.BICYCLE], rng.normal(-3.5, 1.3)))
            elif shape.looks_like >= 0 and rng.random() < 0.22 * self.noisiness:
                probes = self._probes(solids[:1])
                probes[:, 2] = np.clip(probes[:, 2], 0, rng.uniform(1.4, 3))
                as_bicycle = shape.looks_like == tax.PEDESTRIAN and rng.random() < 0.15
                mistaken = tax.BICYCLE if as_bicycle else shape.looks_like
                targets.append((body, probes, _CONFUSION[mistaken], rng.normal(-4.8, 1.3)))
        self.body = np.array([target[0] for target in targets], int)
        self.probes = np.array([target[1] for target in targets]).reshape(-1, _PROBES, 3)
        # The mistakes about one object repeat from frame to frame.
        self.classes = np.cumsum([rng.dirichlet(3 * target[2] + 1e-4) for target in targets], axis=-1).reshape(-1, 6)
        self.ease = np.array([target[3] for target in targets])
        family = tax.FAMILY[np.array([target[2].argmax() for target in targets], int)]
        self.inset = rng.normal(habits[family], _HABIT_SPREAD)[:, [0, 1, 0, 2]] * [1, 1, -1, -1]

    def _probes(self, solids: ndarray) -> Float[ndarray, "probes 3"]:
        """Points in the solids: the outermost corners in 14 directions, and the rest spread through their bulk."""
        half = solids[:, None, 3:6] * np.where(solids[:, None, [rc.ROUND]], 0.75, 1.0)
        corners, top = CORNER_SIGNS * half, CORNER_SIGNS[:, 2] > 0
        corners[:, top & (CORNER_SIGNS[:, 0] > 0), 0] -= solids[:, [rc.FRONT]]
        corners[:, top & (CORNER_SIGNS[:, 0] < 0), 0] += solids[:, [rc.BACK]]
        corners[:, :, :2] -= CORNER_SIGNS[:, :2] * solids[:, None, [rc.BEVEL]] * 0.3
        corners[:, :, 0] += np.abs(solids[:, [rc.SWING]]) * half[:, :, 2] * CORNER_SIGNS[:, 0] * ~top
        corners = corners + solids[:, None, :3]
        flat = corners.reshape(-1, 3)
        outermost = flat[(np.concatenate([CORNER_SIGNS, np.eye(3), -np.eye(3)]) @ flat.T).argmax(1)]
        bulk = solids[:, 3:6].prod(1)
        chosen = self.rng.choice(len(solids), _PROBES - len(outermost), p=bulk / bulk.sum())
        return np.concatenate(
            [outermost, np.einsum("nc,ncd->nd", self.rng.dirichlet([0.25] * 8, len(chosen)), corners[chosen])]
        )

    def __call__(self, camera: Camera, world_from_camera: Pose, time_s: float) -> Sightings:
        rng, bodies, origin = self.rng, self.world.bodies(time_s), world_from_camera[:3, 3].copy()
        camera_from_world, limits = np.linalg.inv(world_from_camera), np.array([camera.width, camera.height])
        x, _, z = transform(camera_from_world, bodies.base_m[self.body]).T
        near = np.flatnonzero((z > -4) & (z < _SIGHT_M) & (np.abs(x) < z * limits[0] / 2 / camera.intrinsics[0, 0] + 7))
        body = self.body[near]
        points = turn(self.probes[near], bodies.yaw_rad[body, None])
        points[..., 2] += np.einsum("npd,nd->np", points[..., :2], bodies.slope[body])
        points += bodies.base_m[body, None] + [0, 0, 0.03]
        pixels, depth = project(camera.intrinsics, transform(camera_from_world, points))
        distance = np.linalg.norm(points - origin, axis=-1)
        rays = ((points - origin) / distance[..., None]).reshape(-1, 3)
        hits = rc.cast(self.world.terrain, bodies, origin, rays, _SIGHT_M + 10, int(rng.integers(2**31)))
        hit, hit_m = hits.body.reshape(depth.shape), hits.distance_m.reshape(depth.shape)
        clear = ((hit == body[:, None]) | (hit_m > distance - 0.3)) & (depth > 0.2)
        visible = (clear & (pixels > 0).all(-1) & (pixels < limits).all(-1)).mean(1)
        # A detector guesses a little of what is hidden.
        clear |= (depth > 0.2) & (rng.random((len(near), 1)) < 0.2 * visible[:, None] ** 0.5)
        low = np.where(clear[..., None], pixels, np.inf).min(1)
        high = np.where(clear[..., None], pixels, -np.inf).max(1)
        seen = visible > 0.04
        xyxy, near, visible = np.clip(np.hstack([low, high]), 0, np.tile(limits, 2))[seen], near[seen], visible[seen]
        category = (rng.random((len(near), 1)) > self.classes[near]).sum(1).clip(0, 5)
        height_px = np.maximum(xyxy[:, 3] - xyxy[:, 1], 1) * _NETWORK_WIDTH_PX / camera.width
        # Vehicles are found at a smaller height than people, and cycles only at a larger one.
        octaves = np.log2(height_px / np.array([7.5, 9, 11, 17, 22, 19])[category])
        logit = np.minimum(2.1 * octaves, 6.2) + 2.0 * np.log(visible) + self.ease[near] + self.skill
        logit += rng.normal(0, 1.0, len(near))
        found = rng.random(len(near)) < 0.98 * expit(1.0 * logit + 0.6)
        inset = self.inset[near] * np.tile(xyxy[:, 2:] - xyxy[:, :2], 2) * (xyxy > 0) * (xyxy < np.tile(limits, 2))
        true = Sightings(xyxy + inset, category, expit(logit), self.body[near])[found]
        spread = self.jitter * (0.025 + 0.1 * (1 - true.score) + 0.04 * (1 - visible[found]))
        doubled = (
            true[rng.integers(len(true), size=rng.poisson(0.55 * self.noisiness * len(true)))] if len(true) else true
        )
        doubled = doubled[rng.random(len(doubled)) < 1.35 - doubled.score**8]
        parts = [self._shaken(true, spread, camera), self._doubts(self._shaken(doubled, np.array(0.25), camera))]
        result = Sightings.concatenate([*parts, self._doubts(self._fused(true)), self._doubts(self._phantoms(camera))])
        result = replace(result, xyxy_px=np.clip(result.xyxy_px, 0, np.tile(limits, 2)).astype(np.float32))
        return result[(result.score > 0.2) & (result.xyxy_px[:, 2:] - result.xyxy_px[:, :2] > 1).all(1)]

    def _shaken(self, boxes: Sightings, spread: ndarray, camera: Camera) -> Sightings:
        size = np.tile(boxes.xyxy_px[:, 2:] - boxes.xyxy_px[:, :2], 2)
        floor_px = np.array([1.6, 1.1, 1.6, 1.1]) * self.jitter * camera.width / _NETWORK_WIDTH_PX
        std = np.hypot(spread[..., None] * size * [1, 0.6, 1, 0.7], floor_px)
        noise = 0.8 * std * self.rng.standard_t(4, size.shape) + 0.4 * floor_px * [-1, -1, 1, 1]
        # An edge that the image cuts off stays at its border.
        noise *= (boxes.xyxy_px > 0) & (boxes.xyxy_px < [camera.width, camera.height] * 2)
        return replace(boxes, xyxy_px=boxes.xyxy_px + noise)

    def _fused(self, boxes: Sightings) -> Sightings:
        """One box around two objects that overlap in the image."""
        family = tax.FAMILY[boxes.category]
        touching = np.triu(overlaps_2d(boxes.xyxy_px, boxes.xyxy_px)[0] > 0.12, 1) & (family == family[:, None])
        a, b = np.nonzero(touching & (self.rng.random(touching.shape) < 0.12 * self.noisiness))
        low = np.minimum(boxes.xyxy_px[a, :2], boxes.xyxy_px[b, :2])
        high = np.maximum(boxes.xyxy_px[a, 2:], boxes.xyxy_px[b, 2:])
        return replace(boxes[a], xyxy_px=np.hstack([low, high]))

    def _doubts(self, boxes: Sightings) -> Sightings:
        return replace(boxes, score=expit(self.rng.normal(-0.3, 1.2, len(boxes))))

    def _phantoms(self, camera: Camera) -> Sightings:
        """Boxes near the horizon on nothing in particular: posters, reflections, shadows."""
        rng = self.rng
        count = rng.poisson(3.0 * self.noisiness)
        category = rng.choice(6, count, p=[0.42, 0.06, 0.02, 0.4, 0.07, 0.03])
        height = rng.lognormal(3.5, 0.6, count) * camera.width / _NETWORK_WIDTH_PX
        half = np.stack([height * np.array([1.6, 1.3, 1.4, 0.42, 0.9, 0.9])[category], height], 1) / 2
        centre = np.stack(
            [rng.uniform(0, camera.width, count), camera.height / 2 + height * rng.normal(0.25, 0.5, count)], 1
        )
        return Sightings(np.hstack([centre - half, centre + half]), category, np.zeros(count), np.full(count, -1))
