"""Lays each doubtful parked vehicle's surface on the points of the whole log, trying every heading.

Local corrections cannot turn a box that lies across two cars. Here the vehicles compete for the points: the one that
explains most goes first, and the others must make do with the rest.
"""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.ndimage import distance_transform_edt

from .. import taxonomy as tax
from ..geometry import turn
from ..kernels import kernel
from ..points import containment
from ..propose.scans import EMPTY, HEIGHT, TAKEN, Scan, thin
from ..propose.sight import look
from ..propose.slots import Slots, family_of
from ..threads import in_threads

_CELL_M, _MARGIN_M, _SLACK_M = 0.15, 0.45, 0.25
_SPACING_M = (0.22, 0.22, 0.5)  # points are thinned to this, so that a near car does not outvote a far one
_HEADINGS, _FRAMES, _SIGHT_M = 24, 24, 50.0
_LEAST_SCORE, _SURE_SCORE = 0.1, 0.9
_SURE_CAR_SCORE = 0.97  # one that lies askew in a row of cars can score over 0.9
_CREEPING_MPS = 0.7
# A point on the surface counts 1. Inside it may be a seat, and just beside it the surface fails to explain it.
_INSIDE, _BESIDE = 0.2, -0.5
# Of a ray on its way to a point, through the body and through the windows; and of ground that was seen to be bare.
_THROUGH_BODY, _THROUGH_WINDOWS, _BARE = -1.0, -0.4, -3.0
_BEFORE_M = 0.6  # how far from its point a ray is tested
_BETTER_BY, _LEAST_GAIN, _LOSER_SHARE = 1.3, 6.0, 0.2

_steps = np.linspace(-0.95, 0.95, 39)
_lattice = np.stack(np.meshgrid(_steps, _steps, _steps), -1).reshape(-1, 3)
BARE_BOX = _lattice[np.maximum(np.abs(_lattice[:, :2]).max(1), _lattice[:, 2]) > 0.94]


@kernel(fastmath=True)
def _count_rays(ranges: ndarray, eye: ndarray, places: ndarray, low: float, high: float, counts: ndarray) -> None:
    for p in range(len(places)):
        _, inside, behind = look(ranges, eye, places[p, 0], places[p, 1], low, high, _CELL_M)
        counts[p, 0] += inside
        counts[p, 1] += behind


@kernel(fastmath=True)
def _stamp(points: Float[ndarray, "n 3"], stamps: Float[ndarray, "z cells"], nx: int, ny: int, side: int) -> ndarray:
    """For each heading, the sum of each point's stamp, which is `nx` by `ny` cells, on a square of shifts.

    The rows of both are `side + ny` long, so that a stamp is added in one run and spills over only into the margin.
    """
    width = side + ny
    totals = np.zeros((_HEADINGS, (side + 1) * width + ny), np.float32)
    for heading in range(_HEADINGS):
        cos, sin = np.cos(heading * 2 * np.pi / _HEADINGS) / _CELL_M, np.sin(heading * 2 * np.pi / _HEADINGS) / _CELL_M
        for p in range(len(points)):
            x, y = cos * points[p, 0] + sin * points[p, 1], cos * points[p, 1] - sin * points[p, 0]
            i, j = int(np.floor(x + nx / 2)) + side // 2 - nx + 1, int(np.floor(y + ny / 2)) + side // 2 + 1
            first, end, layer = max(i, 0), min(i + nx, side), min(int(points[p, 2] / _CELL_M), len(stamps) - 1)
            if first < end and 0 < j < width:
                total, stamp = totals[heading, first * width + j :], stamps[layer, (first - i) * width :]
                for cell in range((end - first) * width):
                    total[cell] += stamp[cell]
    return totals


def _totals(points: Float[ndarray, "n 3"], worth: Float[ndarray, "x y z"], reach: int) -> Float[ndarray, "yaw x y"]:
    """The worth of all points at each heading, and at each shift of up to `reach` cells along the turned axes."""
    (nx, ny, nz), side = worth.shape, 2 * reach + 1
    stamps = np.zeros((nz, nx, side + ny), np.float32)
    stamps[..., :ny] = worth[::-1, ::-1].transpose(2, 0, 1)
    totals = _stamp(np.ascontiguousarray(points), stamps.reshape(nz, -1), nx, ny, side)
    return np.asarray(totals[:, ny:].reshape(_HEADINGS, side + 1, -1)[:, :side, :side])


def _footprint(track: Slots) -> Float[ndarray, " 7"]:
    best = track.score.argmax()
    return np.array([*track.centre_m[best, :2], 0, *track.size_m[best], track.yaw_rad[best]])


class _Site:
    """What was measured around one vehicle, from the middle of its floor and along its axes."""

    def __init__(self, track: Slots, surface: Float[ndarray, "n 3"], scans: list[Scan]) -> None:
        self.track, footprint = track, _footprint(track)
        self.middle, self.size_m, self.yaw = footprint[:3], footprint[3:6], footprint[6]
        self._measure([scan for scan in scans if np.hypot(*(scan.eye_m - self.middle)[:2]) < _SIGHT_M])
        shape = np.ceil((self.size_m + np.array([2, 2, 1]) * _MARGIN_M) / _CELL_M).astype(int)
        skin = np.zeros(shape, bool)
        cells = (surface + np.array([0, 0, 1])) * self.size_m / 2 / _CELL_M + shape * [0.5, 0.5, 0]
        skin[tuple(cells.astype(int).T)] = True
        near = np.exp(-0.5 * distance_transform_edt(~skin) ** 2)
        solid = np.logical_or.accumulate(skin[..., ::-1], 2)[..., ::-1]
        self.of_point = (near + (1 - near) * np.where(solid, _INSIDE, _BESIDE)).astype(np.float32)
        places = (np.moveaxis(np.indices(shape), 0, -1) + 0.5 - shape * [0.5, 0.5, 0]) * _CELL_M
        deep = solid & (np.abs(places) < self.size_m / 2 - _SLACK_M)[..., :2].all(-1)
        up = places[..., 2] / self.size_m[2]
        self.of_ray = (deep * np.select([up < 0.6, up < 0.85], [_THROUGH_BODY, _THROUGH_WINDOWS])).astype(np.float32)
        self.of_bare = (_BARE * deep.any(2, keepdims=True)).astype(np.float32)
        self._found: dict[tuple[int, int], tuple[float, Slots]] = {}

    def _measure(self, scans: list[Scan]) -> None:
        length, _, height = self.size_m
        steps = np.arange(-length, length, 2 * _CELL_M)
        self.grid = np.stack(np.meshgrid(steps, steps, [0.0]), -1).reshape(-1, 3)
        places = turn(self.grid, self.yaw) + self.middle
        counts = np.zeros((len(self.grid), 2))
        parts = [np.zeros((0, 6))]
        for scan in scans[:: len(scans) // _FRAMES + 1]:
            floor = scan.ground.at(self.middle[None])[0]
            _count_rays(scan.ranges, scan.eye_m, places, floor + 0.4, floor + 0.55 * height, counts)
            points = scan.strip(self.middle[0], length + 1)
            stays = (np.abs(points[:, 1] - self.middle[1]) < length + 1) & (points[:, EMPTY] <= points[:, TAKEN] + 0.2)
            points = points[stays & (points[:, HEIGHT] < height + _MARGIN_M)]
            back = scan.eye_m - points[:, :3]
            hit = points[:, [0, 1, HEIGHT]] - self.middle
            parts.append(np.hstack([hit, hit + _BEFORE_M * back / np.linalg.norm(back, axis=1, keepdims=True)]))
        both = turn(np.concatenate(parts).reshape(-1, 2, 3), -self.yaw)
        self.points, self.rays = both[thin(both[:, 0] / _SPACING_M, 1.0)].transpose(1, 0, 2)
        self.bare = (counts[:, 1] >= 2) & (counts[:, 1] > 4 * counts[:, 0])

    def best_place(self, settled: Float[ndarray, "n 7"]) -> tuple[float, Slots]:
        """The track where it explains most of the points that no settled box holds, and how much that is.

        `settled` may only grow from one call to the next.
        """
        centre, size, yaw = turn(settled[:, :3] - self.middle, -self.yaw), settled[:, 3:6], settled[:, 6] - self.yaw
        free = containment(self.points * [1, 1, 0], centre, size + _MARGIN_M, yaw).owner < 0
        barred = self.bare | (containment(self.grid, centre, size, yaw).owner >= 0)
        if (taken := (int(free.sum()), int(barred.sum()))) not in self._found:
            self._found[taken] = self._search(free, barred)
        return self._found[taken]

    def _search(self, free: ndarray, barred: ndarray) -> tuple[float, Slots]:
        reach = int(0.55 * self.size_m[0] / _CELL_M)
        parts = (self.points[free], self.of_point), (self.rays[free], self.of_ray), (self.grid[barred], self.of_bare)
        gains = np.sum([_totals(*part, reach) for part in parts], 0)
        heading, *shift = np.unravel_index(gains.argmax(), gains.shape)
        here = float(gains[[0, 1, -1, _HEADINGS // 2], reach - 2 : reach + 3, reach - 2 : reach + 3].max())
        if gains.max() < _BETTER_BY * max(here, 0) + _LEAST_GAIN / 2:
            return here, self.track
        n, turned = len(self.track), self.yaw + heading * 2 * np.pi / _HEADINGS
        place = self.middle[:2] + turn(np.subtract(shift, reach) * _CELL_M, turned)
        return float(gains.max()), replace(
            self.track,
            centre_m=np.column_stack([np.tile(place, (n, 1)), self.track.centre_m[:, 2]]),
            yaw_rad=np.full(n, turned),
            velocity_mps=np.zeros((n, 2)),
            still=np.ones(n, bool),
        )


def _may_be_parked(track: Slots) -> bool:
    """A box that slides from one parked vehicle to the next seems to creep."""
    slow = np.hypot(*track.velocity_mps.T).mean() < _CREEPING_MPS
    stays = np.ptp(track.centre_m[:, :2], axis=0).max() < track.size_m[0, 0]
    return bool(slow and stays and family_of(track.category[:1])[0] == tax.VEHICLE)


def register(tracks: Sequence[Slots], surfaces: Sequence[Float[ndarray, "n 3"]], scans: list[Scan]) -> list[Slots]:
    """`surfaces` holds points on each track's whole surface, in its box scaled to [-1, 1]."""
    result, settled, doubtful = list(tracks), [], []
    for index, (track, surface) in enumerate(zip(tracks, surfaces, strict=True)):
        if _may_be_parked(track) and len(surface):
            if track.score.max() > (_SURE_CAR_SCORE if track.category[0] == tax.CAR else _SURE_SCORE):
                settled.append(_footprint(track))
            elif track.score.max() > _LEAST_SCORE:
                doubtful.append(index)

    def enter(index: int) -> tuple[float, int, _Site]:
        site = _Site(tracks[index], surfaces[index], scans)
        return -site.best_place(np.reshape(settled, (-1, 7)))[0], index, site

    # A gain falls as more vehicles settle, so only the leader's needs bringing up to date.
    queue = sorted(in_threads(enter, doubtful))
    while queue:
        _, index, site = heapq.heappop(queue)
        gain, placed = site.best_place(np.reshape(settled, (-1, 7)))
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, index, site))
        elif gain > _LEAST_GAIN:
            result[index] = placed
            settled.append(_footprint(placed))
        else:  # so that it does not lead if it is joined to the winner
            result[index] = replace(tracks[index], score=tracks[index].score * _LOSER_SHARE)
    return result
