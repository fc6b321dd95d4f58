"""Turns a track's observations into one rigid box on a smooth path, without the denoiser."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.special import expit

from .. import taxonomy as tax
from ..geometry import angle_of, axis_of, turn
from ..kernels import kernel, subroutine
from .association import motions_of
from .observations import CLUSTER, GIVEN, Observations
from .scans import HEIGHT, Scan
from .slots import Slots, family_of
from .smoothing import blur, invert, resting_place, smooth_path

# By family: a path that strays less than this from one place, as a root mean square, is noise.
STILL_WITHIN_M = (0.6, 0.25, 0.45)
_MARGIN_M = 0.06  # between a vehicle's panels and its label
# Steps in (x, y, yaw, length, width): shift, turn, or move one face.
_MOVES = np.vstack(
    [np.diag([1, 1, 0.4, 0, 0])[:3], [[0.5, 0, 0, 1, 0], [-0.5, 0, 0, 1, 0], [0, 0.5, 0, 0, 1], [0, -0.5, 0, 0, 1]]]
)


def _category(seen: Observations, weight: Float[ndarray, " n"], size_m: Float[ndarray, " 3"]) -> int:
    """The class that the votes and the measured size agree on."""
    votes = np.bincount(seen.category, weight, len(tax.CLASSES))
    if votes.argmax() >= len(tax.CLASSES):
        return int(votes.argmax())
    misfit = np.square(np.log(size_m / tax.TYPICAL_SIZE_M) / (tax.SIZE_SPREAD + 0.05)).sum(1) / 2
    allowed = tax.FAMILY == tax.FAMILY[votes.argmax()]  # noqa: SIM300
    return int(np.where(allowed, 3 * np.log(votes / votes.sum() + 0.03) - misfit, -np.inf).argmax())


def fit_track(seen: Observations, scans: list[Scan], times_s: Float[ndarray, " frames"]) -> Slots:
    frames = np.arange(seen.frame[0], seen.frame[-1] + 1)
    n, row, times, family = len(frames), seen.frame - frames[0], times_s[frames], int(family_of(seen.category[:1])[0])
    motion, right = motions_of(family)[1], expit(seen.logit)
    information = invert(seen.covariance + motion.floor_m**2 * np.array([0.5, 0, 0.5])) * right[:, None]
    precision = information[:, 0] + information[:, 2]

    def by_frame(values: ndarray) -> ndarray:
        return np.stack([np.bincount(row, column, n) for column in values.reshape(len(row), -1).T], 1)

    # Observations of one frame share their errors, so they are averaged and count as the best of them.
    strongest, total = np.zeros((2, n)), by_frame(precision) + 1e-9
    np.maximum.at(strongest.T, row, np.stack([precision, right], 1))
    xy = by_frame(seen.xy_m * precision[:, None]) / total + (total < 1e-8) * seen.xy_m[0]
    information = by_frame(information) / total * strongest[0, :, None]
    path, velocity = smooth_path(times, xy, information, motion.acceleration)
    place = resting_place(xy, information)
    strayed = np.sqrt(np.average(np.square(path - place).sum(1), weights=strongest[0]))
    noise = np.sqrt(np.average(4 / (strongest[0] + 1e-9), weights=strongest[0]))
    stays = strayed < max(STILL_WITHIN_M[family if family < len(STILL_WITHIN_M) else tax.PERSON], 0.8 * noise)
    still = stays and np.hypot(*velocity.mean(0)) < 1.5 + 4 * noise / (np.ptp(times) + 0.1)

    weight = precision * np.where(seen.kind == CLUSTER, 0.01, np.where(seen.kind == GIVEN, 3.0, 1.0))
    size = np.exp(np.average(np.log(seen.size_m), axis=0, weights=weight))
    category = _category(seen, right * (seen.kind != CLUSTER) + 1e-6, size)
    axis = by_frame(seen.axis * weight[:, None]) / weight.mean()
    if still:
        path, velocity, axis = np.tile(place, (n, 1)), np.zeros((n, 2)), np.tile(axis.sum(0), (n, 1))
    yaw = heading(times, axis, velocity)
    ground = np.array([scans[frame].ground.at(path[[i]])[0] for i, frame in enumerate(frames)])

    support = blur(times, strongest.T, np.inf if still else 0.4)
    std = np.sqrt(4 / (support[:, 0] + 0.3) + 0.02)
    sightings = np.where(seen.kind == CLUSTER, 0.3, 1.0) * right**2
    rate = min(2 * np.median(np.diff(times_s)), 1.0) ** 0.5 if len(times_s) > 1 else 1.0
    real = expit(1.5 * np.log(sightings.sum() * rate) + 3.0 * np.mean(right[seen.kind != CLUSTER]) - 3.2)
    present = np.minimum(blur(times, strongest[1, :, None], 2.5 if still else 0.7)[:, 0], 1.0) ** 0.5
    track = Slots(
        np.zeros(n, int),
        frames,
        np.full(n, category),
        attributes(category, np.hypot(*velocity.T), still),
        np.column_stack([path, ground + size[2] / 2]),
        np.tile(size, (n, 1)),
        yaw,
        velocity,
        real * present * (1 - np.exp(-0.7 / std**2)),
        np.column_stack([std, np.full(n, 0.08 * size[0]), np.full(n, 0.5)]),
        np.full(n, still),
    )
    return _snap_to_points(track, scans) if family == tax.VEHICLE and (seen.kind == GIVEN).mean() < 0.2 else track


def heading(
    times_s: Float[ndarray, " n"], axis: Float[ndarray, "n 2"], velocity_mps: Float[ndarray, "n 2"]
) -> Float[ndarray, " n"]:
    """A continuous yaw from weighted doubled-angle axes and from motion, facing the way that the track travels."""
    speed, course = np.hypot(*velocity_mps.T), angle_of(velocity_mps)
    moved = np.minimum(speed, 4.0)[:, None] ** 2 * axis_of(course)
    smooth = blur(times_s, axis, 1.0) + blur(times_s, moved, 0.25) + 0.01 * blur(times_s, moved, 5.0)
    yaw = np.unwrap(angle_of(smooth)) / 2
    return np.asarray(yaw + np.pi * ((speed * np.cos(course - yaw)).sum() < 0))


def attributes(category: int, speed_mps: Float[ndarray, " n"], still: bool) -> ndarray:
    if category >= len(tax.CLASSES):
        return np.full(len(speed_mps), -1)
    at_rest = (tax.PARKED, tax.STANDING, tax.RIDERLESS) if still else (tax.STOPPED, tax.STANDING, tax.RIDDEN)
    moving, family = (tax.MOVING, tax.WALKING, tax.RIDDEN), tax.FAMILY[category]
    return np.where(speed_mps > 0.4, moving[family], at_rest[family])


@subroutine
def _misfit(points: ndarray, box: ndarray) -> float:
    """How badly (x, y, yaw, length, width) explains points, which are given with the direction they were seen from."""
    cos, sin, total = np.cos(box[2]), np.sin(box[2]), 0.0
    for p in range(len(points)):
        dx, dy = points[p, 0] - box[0], points[p, 1] - box[1]
        x, y = cos * dx + sin * dy, cos * dy - sin * dx
        half_x, half_y = box[3] / 2 - _MARGIN_M, box[4] / 2 - _MARGIN_M
        outside = max(abs(x) - half_x, abs(y) - half_y)
        if outside > 0:
            total += 1.5 * min(outside / 0.4, 1.0)
        else:
            end = half_x - x * np.sign(cos * points[p, 2] + sin * points[p, 3])
            side = half_y - y * np.sign(cos * points[p, 3] - sin * points[p, 2])
            total += 0.6 * min(min(end, side) / 0.6, 1.0)
    return total


@kernel
def _search(points: ndarray, start: ndarray, spread: ndarray) -> ndarray:
    """A pattern search for the box that fits the points, near `start`."""
    weight, box, best = min(len(points), 40) / len(points), start.copy(), np.inf
    for step in (0.0, 0.4, 0.4, 0.2, 0.2, 0.1, 0.1, 0.05, 0.05):
        for move in _MOVES:
            for sign in (-1, 1):
                trial = box + sign * step * move
                cost = weight * _misfit(points, trial) + 0.5 * (((trial - start) / spread) ** 2).sum()
                if cost < best:
                    box, best = trial, cost
    return box


def _snap_to_points(track: Slots, scans: list[Scan]) -> Slots:
    """Shift, turn and resize a vehicle so that its points from all frames lie on the faces turned to the sensor."""
    size, gathered = track.size_m[0], []
    for frame, centre, yaw in zip(track.frame, track.centre_m, track.yaw_rad, strict=True):
        scan = scans[frame]
        points = scan.strip(centre[0], size[0] / 2 + 1)
        points = points[(np.abs(points[:, 1] - centre[1]) < size[0] / 2 + 1) & (points[:, HEIGHT] < 0.75 * size[2])]
        local = turn(points[:, :2] - centre[:2], -yaw)
        local = local[(np.abs(local) < size[:2] / 2 + [0.6, 0.4]).all(1)]
        local = local[:: len(local) // 30 + 1]
        gathered.append(np.hstack([local, np.tile(turn(scan.eye_m[:2] - centre[:2], -yaw), (len(local), 1))]))
    points = np.concatenate(gathered)
    if len(points) < 8:
        return track
    size_spread = size[:2] * tax.SIZE_SPREAD[track.category[0], :2] * 0.7
    spread = np.array([0.3, 0.3, 0.2 if track.still[0] else 0.03, *size_spread])
    box = _search(points[:: len(points) // 400 + 1].copy(), np.array([0, 0, 0, *size[:2]]), spread)
    shift = turn(np.tile([*box[:2], 0.0], (len(track), 1)), track.yaw_rad)
    return replace(
        track,
        centre_m=track.centre_m + shift,
        yaw_rad=track.yaw_rad + box[2],
        size_m=np.tile([*box[3:], size[2]], (len(track), 1)),
    )
