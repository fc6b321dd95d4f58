"""Lays out a street and everything that stands or moves in it."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from numba import njit
from numpy import ndarray
from numpy.random import Generator

from .. import taxonomy as tax
from ..geometry import turn
from . import shapes
from .raycast import Terrain
from .shapes import Shape

STEP_S = 0.25
MARGIN_S = 0.5  # paths begin this long before the first frame
Path = Float[ndarray, "steps 3"]  # x, y and an unwrapped yaw at every STEP_S
_SIGHT_M = 95.0


@njit(cache=True)
def _collides(path: ndarray, half: ndarray, paths: ndarray, halves: ndarray) -> bool:
    """Whether a moving rectangle ever overlaps one of the others, by separating axes."""
    for other in range(len(paths)):
        reach = np.hypot(half[0], half[1]) + np.hypot(halves[other, 0], halves[other, 1])
        for step in range(len(path)):
            dx, dy = paths[other, step, 0] - path[step, 0], paths[other, step, 1] - path[step, 1]
            if abs(dx) > reach or abs(dy) > reach:
                continue
            a, b, apart = path[step, 2], paths[other, step, 2], False
            for axis in (a, a + np.pi / 2, b, b + np.pi / 2):
                room = half[0] * abs(np.cos(a - axis)) + half[1] * abs(np.sin(a - axis))
                room += halves[other, 0] * abs(np.cos(b - axis)) + halves[other, 1] * abs(np.sin(b - axis))
                apart |= abs(dx * np.cos(axis) + dy * np.sin(axis)) > room
            if not apart:
                return True
    return False


@dataclass
class Street:
    terrain: Terrain
    lanes_m: Float[ndarray, " lanes"]  # the middle of each, to the left of the road's middle
    ego_path: Path
    shapes: list[Shape] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    parked: list[bool] = field(default_factory=list)

    @property
    def half_lane_m(self) -> float:
        return float(self.lanes_m[1] - self.lanes_m[0]) / 2 if len(self.lanes_m) > 1 else 1.7


class _Builder:
    def __init__(self, rng: Generator, duration_s: float) -> None:
        self.rng, self.times_s = rng, np.arange(-MARGIN_S, duration_s + MARGIN_S + STEP_S, STEP_S)
        u = rng.uniform
        self.small_share, self.rare_share = rng.beta(0.6, 0.9), rng.choice([0.08, 0.2, 0.45])
        self.keeps_right, self.one_way = rng.random() < 0.65, rng.random() < 0.2
        count, width = int(rng.choice([1, 2, 3] if self.one_way else [2, 2, 2, 3, 4, 4, 6])), u(3.0, 3.7)
        lanes = (np.arange(count) - (count - 1) / 2) * width
        self.flow = np.ones(count) if self.one_way else np.where((lanes <= 0) == self.keeps_right, 1.0, -1.0)
        self.bays_m = {side: rng.choice([0.3, 2.3, 2.3, 5.0], p=[0.35, 0.28, 0.27, 0.1]) for side in (-1, 1)}
        self.kerbs_m = {side: count * width / 2 + bay for side, bay in self.bays_m.items()}
        self.ego_lane, self.top_speed_mps = rng.choice(np.flatnonzero(self.flow > 0)), rng.choice([6, 9, 12, 15, 24])
        self.ego_travel_m = self.travel(self.top_speed_mps * u(0.5, 1)) * (rng.random() < 0.92)
        self.span_m = -_SIGHT_M * 0.8, self.ego_travel_m[-1] + _SIGHT_M
        curvature = min(np.exp(u(np.log(1e-4), np.log(0.012))), 2.6 / self.span_m[1]) * rng.choice([-1, 1])
        wave_lengths, bearings = np.array([u(300, 900), u(90, 200), u(18, 60)]), u(0, 2 * np.pi, 3)
        slopes, numbers = np.array([0.07, 0.025, 0.025]) * rng.random(3) ** 2, 2 * np.pi / wave_lengths
        waves = np.stack([slopes / numbers, numbers * np.cos(bearings), numbers * np.sin(bearings), u(0, 7, 3)], 1)
        crossing = u(-10, self.span_m[1] - 60) if rng.random() < 0.7 else 1e5
        self.terrain = Terrain(
            float(curvature), float(self.kerbs_m[1]), -float(self.kerbs_m[-1]), crossing, u(5.5, 8.5), waves
        )
        ego = self.path(self.ego_travel_m, lanes[self.ego_lane] + self.sway(0.3), 0.0)
        self.street = Street(self.terrain, lanes, ego)
        self.paths, self.halves, self.count = np.empty((64, *ego.shape)), np.empty((64, 2)), 1
        self.paths[0], self.halves[0] = ego, (3.8, 1.0)

    def travel(self, speed_mps: float, stop_share: float = 0.35) -> ndarray:
        """Distance over time of something that varies its speed, and perhaps stops or starts."""
        u = self.rng.uniform
        speed = speed_mps * (1 + u(0, 0.3) * np.sin(self.times_s * u(0.15, 0.5) + u(0, 7)))
        if self.rng.random() < stop_share:
            moving_s = np.abs(self.times_s - u(-2, self.times_s[-1] + 2)) - u(0.5, 7)
            speed = np.minimum(speed, u(1.0, 2.5) * np.maximum(moving_s, 0))
        return np.asarray(np.cumsum(speed) * STEP_S)

    def sway(self, amplitude_m: float) -> ndarray:
        amplitude_m, pace, phase = self.rng.normal(0, amplitude_m), self.rng.uniform(0.1, 0.6), self.rng.uniform(0, 7)
        return np.asarray(amplitude_m * np.sin(self.times_s * pace + phase))

    def path(self, along_m: ndarray | float, left_m: ndarray | float, yaw_rad: ndarray | float) -> Path:
        k, zeros = self.terrain.curvature_per_m, np.zeros_like(self.times_s)
        angle, radius = k * along_m + zeros, 1 / k - left_m
        return np.stack([radius * np.sin(angle), 1 / k - radius * np.cos(angle), angle + yaw_rad], 1)

    def steered(
        self, along_m: float, left_m: float, yaw_rad: float, travel_m: ndarray, turn_rad: float, radius_m: float
    ) -> Path:
        """A path that passes a place at a random moment, and begins a turn there."""
        beyond = travel_m - self.rng.choice(travel_m)
        yaw = yaw_rad + np.sign(turn_rad) * np.clip(beyond / radius_m, 0, abs(turn_rad))
        steps = np.diff(travel_m, prepend=travel_m[0]) * np.array([np.cos(yaw), np.sin(yaw)])
        moved = np.cumsum(steps, axis=1)
        moved -= moved[:, [np.abs(beyond).argmin()]]
        return self.path(along_m + moved[0], left_m + moved[1], yaw)

    def place(self, shape: Shape, path: Path, parked: bool = True) -> bool:
        """Add a body unless it would run into another."""
        core = shape.solids[0]
        half = shape.size_m[:2] / 2 - 0.11 if shape.category >= 0 else np.abs(core[:2]) + core[3:5]
        if _collides(path, half, self.paths[: self.count], self.halves[: self.count]):
            return False
        if self.count == len(self.paths):
            self.paths, self.halves = np.concatenate([self.paths] * 2), np.concatenate([self.halves] * 2)
        self.paths[self.count], self.halves[self.count] = path, half
        self.count += 1
        self.street.shapes.append(shape)
        self.street.paths.append(path)
        self.street.parked.append(parked)
        return True

    def vehicle(self, moving: bool) -> Shape:
        rng = self.rng
        if rng.random() > self.rare_share:
            return shapes.car(rng, self.small_share)
        kind = rng.choice(3, p=[0.42, 0.28, 0.3] if moving else [0.72, 0.1, 0.18])
        if kind == 2:
            return shapes.cycle(rng, tax.MOTORCYCLE, moving)
        return shapes.bus(rng) if kind else shapes.truck(rng)

    def stations(self, mean_gap_m: float) -> ndarray:
        """Random places along the road, clear of the crossing."""
        along = self.rng.uniform(*self.span_m, self.rng.poisson((self.span_m[1] - self.span_m[0]) / mean_gap_m))
        return np.asarray(along[~self.in_crossing(along, 0.5)])

    def in_crossing(self, along_m: ndarray | float, margin_m: float) -> ndarray:
        return np.asarray(np.abs(along_m - self.terrain.crossing_at_m) < self.terrain.crossing_half_width_m + margin_m)

    def traffic(self) -> None:
        rng, u, gap_m = self.rng, self.rng.uniform, self.rng.choice([8, 25, 60, 150])
        for index, (lane, flow) in enumerate(zip(self.street.lanes_m, self.flow, strict=True)):
            travel = self.ego_travel_m if index == self.ego_lane else self.travel(self.top_speed_mps * u(0.4, 1.1))
            along = self.span_m[0] - travel[-1] * (flow > 0) * (index != self.ego_lane)
            while (along := along + 6.5 + rng.exponential(gap_m)) < self.span_m[1] + travel[-1] * (flow < 0):
                own = np.interp(self.times_s - u(0, 1), self.times_s, travel) + travel[0] * np.minimum(self.times_s, 0)
                aside = float(rng.choice([0, 0, 0, 0, 0, -3.3, 3.3])) * (len(self.flow) > 2)
                change = aside / (1 + np.exp(np.clip((rng.choice(own) - own) / 7, -30, 30)))
                drift = np.arctan2(np.gradient(change), flow * np.gradient(own) + flow * 1e-6)
                left = lane + rng.normal(0, 0.25) + change
                self.place(self.vehicle(True), self.path(along + flow * own, left, np.unwrap(drift)), False)
        for _ in range(rng.poisson(self.times_s[-1] / 3) * (self.terrain.crossing_at_m < 1e4)):
            yaw, bend = rng.integers(4) * np.pi / 2, rng.choice([0, -1, 1]) * np.pi / 2
            aside, before = 1.8 if self.keeps_right else -1.8, u(4, 9)
            along = self.terrain.crossing_at_m + aside * np.sin(yaw) - before * np.cos(yaw)
            left = -aside * np.cos(yaw) - before * np.sin(yaw)
            path = self.steered(along, left, yaw, self.travel(u(2.5, 8), 0.6), bend, u(6, 12))
            self.place(self.vehicle(True), path, False)
        for along in self.stations(14 / self.rare_share):
            edge = rng.choice([0, -1])
            left, flow = self.street.lanes_m[edge] + (-1.7 if edge == 0 else 1.7) + self.sway(0.15), self.flow[edge]
            path = self.path(along + flow * self.travel(u(2, 7)), left, np.pi * (flow < 0))
            self.place(shapes.cycle(rng, tax.BICYCLE, True), path, False)

    def parking_row(
        self, start: tuple[float, float], course_rad: float, length_m: float, yaw_rad: float, taken: float
    ) -> None:
        """A row of bays from a place (along, left), with vehicles at a yaw from the row's course."""
        rng, done, slant, width = self.rng, 0.0, abs(np.sin(yaw_rad)), self.rng.uniform(2.35, 2.9)
        while done < length_m:
            shape, across = self.vehicle(False), slant > 0.3
            pitch = width / slant if across else shape.size_m[0] + 0.3 + rng.exponential(0.8)
            if rng.random() < taken:
                in_row = np.array([done + pitch / 2, rng.normal(0, 0.3 if across else 0.13)])
                along, left = start + turn(in_row, course_rad)
                yaw = course_rad + yaw_rad + rng.normal(0, 0.035) + np.pi * (rng.random() < (0.35 if across else 0.04))
                if not self.in_crossing(along, 4):
                    self.place(shape, self.path(along, left, yaw))
            done += pitch

    def car_park(self, side: int, start_m: float, length_m: float, front_m: float, depth_m: float) -> None:
        """Rows that run along the road or away from it, back to back or with aisles between them."""
        rng, u = self.rng, self.rng.uniform
        away, yaw, taken = rng.random() < 0.7, rng.choice([np.pi / 2] * 5 + [np.pi / 3, 0.0]), u(0.45, 1.0)
        course, run, at = side * np.pi / 2 * away, depth_m - 3 if away else length_m - 2, 3.2
        while at < (length_m if away else depth_m) - 2:
            start = (start_m + at, side * (front_m + 1)) if away else (start_m, side * (front_m + at))
            self.parking_row(start, course, run, yaw, taken)
            if rng.random() < 0.4:  # a fence or rail at the cars' ends
                along, left = start + turn(np.array([run / 2, rng.choice([-1, 1]) * u(2.9, 3.5)]), course)
                self.place(shapes.block(rng, run, 0.08, u(0.5, 1.8), clear=u(0.4, 0.9)), self.path(along, left, course))
            at += rng.choice([5.3, u(10, 13)])
        for _ in range(rng.poisson(length_m * depth_m / 120)):
            place = self.path(start_m + u(0, length_m), side * (front_m + u(0, depth_m)), rng.integers(2) * np.pi / 2)
            self.place(shapes.furniture(rng), place)

    def roadside(self, side: int) -> None:
        rng, u, kerb, bay = self.rng, self.rng.uniform, self.kerbs_m[side], self.bays_m[side]
        facing = np.pi * (self.flow[0 if side < 0 else -1] < 0)
        if bay > 2:
            yaw = facing if bay < 3 else side * float(rng.choice([np.pi / 2, np.pi / 3]))
            self.parking_row((self.span_m[0], side * (kerb - bay / 2)), 0.0, np.ptp(self.span_m), yaw, u(0.25, 1.0))
        if self.terrain.crossing_at_m < 1e4:
            for across in (-1, 1):
                along = self.terrain.crossing_at_m + across * (self.terrain.crossing_half_width_m - 1.1)
                for left in np.arange(kerb + 7, kerb + 60, 6.0)[: rng.integers(10) * rng.integers(2)]:
                    yaw = np.pi / 2 * across * (1 if self.keeps_right else -1)
                    self.place(self.vehicle(False), self.path(along, side * (left + u(-0.3, 0.3)), yaw))
        pavement, along = u(2, 7), self.span_m[0]
        self.people(side, kerb, pavement)
        while along < self.span_m[1]:
            length = u(10, 35)
            if self.in_crossing(along + length / 2, length / 2 + 2.5):
                length = 4
            else:
                self.plot(side, along, length, kerb + pavement)
            along += length
        for along in self.stations(u(2.5, 9)):
            left = kerb + (u(0.3, 1.0) if rng.random() < 0.6 else u(1.0, pavement + 8))
            self.place(
                shapes.furniture(rng), self.path(along, side * left, float(rng.choice([0, 0, np.pi / 2, u(0, 3)])))
            )
        for along in self.stations(16 / self.rare_share):
            kind = int(rng.choice([tax.BICYCLE, tax.MOTORCYCLE]))
            yaw = rng.integers(4) * np.pi / 2
            left = kerb + u(0.8, pavement)
            for k in range(rng.choice([1, 1, 1, 1, 2, 3])):
                self.place(
                    shapes.cycle(rng, kind, False),
                    self.path(along + k * u(1.1, 2.4), side * left, yaw + rng.normal(0, 0.2)),
                )

    def plot(self, side: int, start_m: float, length_m: float, front_m: float) -> None:
        """What lies behind the pavement: a building, a car park or a green, perhaps with a fence or hedge."""
        rng, u, middle = self.rng, self.rng.uniform, start_m + length_m / 2
        kind = str(rng.choice(["building", "car park", "green"], p=[0.5, 0.3, 0.2]))
        depth = {"building": rng.exponential(2.0), "car park": u(6.5, 32), "green": u(8, 30)}[kind]
        if depth > 2 and rng.random() < 0.55:
            edge = [
                shapes.block(rng, length_m, 0.06, u(1.0, 2.4), clear=u(0.5, 0.9)),
                shapes.block(rng, length_m, 0.4, u(0.4, 1.3)),
                shapes.shrub(rng, length_m, u(0.8, 1.5), u(0.6, 1.6)),
            ][rng.integers(3)]
            self.place(edge, self.path(middle, side * (front_m + 0.3), 0.0))
        if kind == "car park":
            self.car_park(side, start_m, length_m, front_m, depth)
        elif kind == "green":
            for _ in range(rng.poisson(length_m * depth / 70)):
                self.place(
                    shapes.furniture(rng),
                    self.path(middle + u(-0.5, 0.5) * length_m, side * (front_m + u(1, depth)), u(0, 3)),
                )
        if kind == "building" or rng.random() < 0.7:
            building = shapes.block(rng, length_m * u(0.75, 0.95), 12.0, u(4, 22))
            for x in np.arange(-0.35 * length_m, 0.35 * length_m, u(3, 7))[: 9 * rng.integers(2)]:
                building.add((x, x + 0.6), 12.7, (0, 4.0), shapes.METAL)
            self.place(building, self.path(middle, side * (front_m + depth + 6.5), 0.0))
            for x in u(-0.4, 0.4, rng.poisson(1.5)) * length_m:
                self.place(shapes.doorway(rng), self.path(middle + x, side * (front_m + depth + u(0.0, 0.25)), 0.0))

    def people(self, side: int, kerb_m: float, pavement_m: float) -> None:
        rng, u = self.rng, self.rng.uniform
        for along in self.stations(int(rng.choice([7, 14, 30, 100]))):
            kind = rng.choice(["along", "standing", "across", "wandering"], p=[0.52, 0.24, 0.12, 0.12])
            yaw = rng.integers(2) * np.pi + rng.normal(0, 0.04) + np.pi / 2 * (kind == "across")
            if kind == "across" and self.terrain.crossing_at_m < 1e4:
                corner, aside_m = rng.choice([-1, 1]), self.terrain.crossing_half_width_m + u(0, 3)
                along = self.terrain.crossing_at_m + corner * aside_m
            if kind == "wandering":
                yaw, bend = u(0, 7), u(-2, 2)
            else:
                bend = float(rng.choice([0, 0, u(-0.3, 0.3), u(-0.3, 0.3), u(-1.6, 1.6)]))
            speed = rng.normal(1.33, 0.22) if rng.random() < 0.96 else u(2, 3.3)
            travel = self.travel(speed, 0.15) * (kind != "standing")
            lead = self.steered(along, side * (kerb_m + u(0.5, pavement_m)), yaw, travel, bend, u(1, 5))
            for k in range(rng.choice([1, 2, 3, 5], p=[0.55, 0.27, 0.11, 0.07])):
                offset = np.array([rng.normal(0, 0.25) - 1.1 * (k // 3), [0, 1, -1][k % 3] * u(0.52, 0.95)])
                path = lead.copy()
                path[:, :2] += turn(offset, lead[0, 2])
                if kind == "standing":
                    path[:, 2] = u(0, 7)
                else:
                    path[:, :2] += np.stack([self.sway(0.08), self.sway(0.08)], 1)
                self.place(shapes.pedestrian(rng, kind != "standing"), path, False)


def lay_out(rng: Generator, duration_s: float) -> Street:
    builder = _Builder(rng, duration_s)
    builder.traffic()
    for side in (-1, 1):
        builder.roadside(side)
    return builder.street
