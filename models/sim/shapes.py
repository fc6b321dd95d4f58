"""Road users and street furniture as lists of solids: x forward, y left, z up from the ground."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from numpy.random import Generator

from ..taxonomy import BICYCLE, BUS, CAR, MOTORCYCLE, PEDESTRIAN, TRUCK

Span = tuple[float, float]
Colour = tuple[float, ...]
CLUTTER = -1
RUBBER, GLASS, METAL, SKIN = (0.06, 0.06, 0.06), (0.12, 0.16, 0.2), (0.45, 0.46, 0.48), (0.7, 0.52, 0.42)


@dataclass
class Shape:
    category: int = CLUTTER
    size_m: Float[ndarray, " 3"] = field(default_factory=lambda: np.zeros(3))  # of its label
    solids: list[list[float]] = field(default_factory=list)
    rider_from: int | None = None  # the solids from this one on are a rider
    looks_like: int = CLUTTER  # what a 2D detector may take it for
    sitting: bool = False

    def add(self, x: Span, y: Span | float, z: Span, colour: Colour, **form: float) -> None:
        """Add a solid between limits; one number for y is a width about the middle. See raycast.py for `form`."""
        spans = x, y if isinstance(y, tuple) else (-y / 2, y / 2), z
        names = "round", "front", "back", "side", "bevel", "lean", "swing", "clear"
        middle, half = [(a + b) / 2 for a, b in spans], [max(abs(b - a) / 2, 0.01) for a, b in spans]
        self.solids.append([*middle, *half, *(form.get(name, 0.0) for name in names), *colour])

    def add_wheels(self, axles_m: list[float], width_m: float, radius_m: float) -> None:
        for x in axles_m:
            for side in (-1, 1):
                y = side * width_m / 2, side * (width_m / 2 - 0.24)
                self.add((x - radius_m, x + radius_m), y, (0.45 * radius_m, 2 * radius_m), RUBBER)
                self.add((x - 0.6 * radius_m, x + 0.6 * radius_m), y, (0, radius_m), RUBBER)

    def labelled(self, rng: Generator, size_m: list[float], margin_m: list[float]) -> "Shape":
        self.size_m = np.add(size_m, np.multiply(margin_m, rng.uniform(0.5, 1.5, 3)))
        return self


def _paint(rng: Generator) -> Colour:
    return tuple(np.full(3, rng.uniform(0.08, 0.9)) if rng.random() < 0.6 else rng.uniform(0.05, 0.8, 3))


# Length, width and height; the waist as a share of the height; bonnet and boot as shares of the length; the rear
# window's run.
_BODIES = {
    "small": (3.75, 1.66, 1.5, 0.62, 0.2, 0.02, 0.35),
    "hatchback": (4.25, 1.78, 1.48, 0.63, 0.23, 0.02, 0.55),
    "saloon": (4.7, 1.82, 1.46, 0.66, 0.25, 0.12, 0.7),
    "estate": (4.7, 1.82, 1.52, 0.63, 0.25, 0.01, 0.45),
    "crossover": (4.55, 1.85, 1.68, 0.64, 0.24, 0.02, 0.45),
    "suv": (4.95, 1.95, 1.82, 0.63, 0.25, 0.01, 0.3),
    "minivan": (4.9, 1.92, 1.8, 0.58, 0.17, 0.01, 0.25),
    "van": (5.1, 1.95, 2.05, 0.56, 0.14, 0.0, 0.1),
    "pickup": (5.65, 2.0, 1.92, 0.66, 0.24, 0.33, 0.1),
    "high van": (5.7, 2.03, 2.45, 0.5, 0.13, 0.0, 0.05),
}
_LARGE_CARS = np.array([0.02, 0.08, 0.33, 0.05, 0.28, 0.14, 0.07, 0.03])
_SMALL_CARS = np.array([0.2, 0.3, 0.17, 0.13, 0.1, 0.02, 0.04, 0.04])


def _light_vehicle(rng: Generator, category: int, style: str) -> Shape:
    length, width, height, waist, bonnet, boot, rear_run = np.array(_BODIES[style]) * rng.normal(
        1, [0.045, 0.025, 0.045, 0.04, 0.1, 0.15, 0.2]
    )
    shape, paint, nose, waist = Shape(category), _paint(rng), length / 2, waist * height
    floor, bumper, bevel = rng.uniform(0.17, 0.3), waist * rng.uniform(0.62, 0.8), rng.uniform(0.15, 0.42)
    screen, tail, screen_run = nose - bonnet * length, boot * length - nose + 0.06, rng.uniform(0.6, 1.0)
    shape.add((-nose, nose), width, (floor, bumper), paint, bevel=bevel)
    upper = {"front": bonnet * length * rng.uniform(0.4, 1.0), "back": rng.uniform(0.03, 0.2), "side": 0.06}
    shape.add((0.04 - nose, nose - 0.06), width, (bumper, waist), paint, bevel=bevel, **upper)
    cabin = {"front": screen_run, "back": rear_run, "side": rng.uniform(0.12, 0.25), "bevel": 0.15}
    shape.add((tail, screen), width - 0.12, (waist, height - 0.06), GLASS, clear=rng.uniform(0.45, 0.95), **cabin)
    roof, roof_width = (tail + rear_run - 0.1, screen - screen_run + 0.1), width - 2 * cabin["side"] - 0.08
    shape.add(roof, roof_width, (height - 0.1, height), paint, front=0.25, back=0.2, side=0.1)
    if "van" in style and (style != "minivan" or rng.random() < 0.2):
        shape.add((tail, screen - 1.5), width - 0.06, (waist, height), paint, side=0.12, back=rear_run)
    rise = height - 0.08 - waist
    for side in (-1, 1):
        y = side * (width / 2 - 0.12), side * (width / 2 - 0.22)
        for foot, run, thickness in ((screen, -screen_run, 0.06), (tail, rear_run, 0.14), (sum(roof) / 2, 0, 0.07)):
            x = foot + run / 2
            shape.add((x - thickness, x + thickness), y, (waist, waist + rise), paint, lean=run / rise)
        shape.add((screen - 0.55, screen - 0.42), (y[0], side * (width / 2 + 0.11)), (waist, waist + 0.13), paint)
        seat = screen - 1.55
        shape.add((seat - 0.08, seat + 0.08), (side * 0.22, side * 0.52), (waist, waist + 0.3), RUBBER)
    shape.add_wheels([nose - 0.19 * length, 0.21 * length - nose], width - 0.02, 0.2 * min(height, 1.9) + 0.03)
    return shape.labelled(rng, [length, width, height], [0.08, 0.1, 0.11])


def car(rng: Generator, small_share: float) -> Shape:
    styles = list(_BODIES)[: len(_LARGE_CARS)]
    if rng.random() < 0.02:  # annotators disagree on these
        return _light_vehicle(rng, CAR, "high van")
    return _light_vehicle(rng, CAR, rng.choice(styles, p=small_share * _SMALL_CARS + (1 - small_share) * _LARGE_CARS))


def truck(rng: Generator) -> Shape:
    if rng.random() < 0.4:
        shape = _light_vehicle(rng, TRUCK, str(rng.choice(["pickup", "high van"], p=[0.75, 0.25])))
        shape.looks_like = CAR
        return shape
    scale = rng.beta(1.5, 2.0)
    length, width = 4.8 + 6.5 * scale * rng.uniform(0.7, 1), 1.85 + 0.7 * scale**0.5
    shape, paint, nose = Shape(TRUCK), _paint(rng), length / 2
    cab_height, bonnet, deck = 2.0 + 1.1 * scale, rng.choice([0.0, rng.uniform(0.8, 1.6)]), 0.8 + 0.4 * scale
    cab = nose - bonnet - rng.uniform(1.5, 2.0), nose - bonnet
    shape.add((cab[0], nose), width - 0.1, (0.35, 0.6 * cab_height), paint, bevel=0.2, front=0.15)
    shape.add(cab, width - 0.15, (0.6 * cab_height, cab_height), GLASS, front=0.35, side=0.08, clear=0.4)
    shape.add((cab[0], cab[1] - 0.3), width - 0.25, (cab_height - 0.15, cab_height), paint)
    shape.add((0.2 - nose, cab[0]), 1.1, (0.45, deck), RUBBER)
    top = cab_height + rng.uniform(0.1, 1.0) if rng.random() < 0.6 else deck + rng.uniform(0.2, 1.4)
    shape.add((-nose, cab[0] - 0.15), width, (deck, top), _paint(rng), side=float(rng.choice([0, 0, 0, 0.4])))
    shape.add_wheels([nose - 1.1, 0.25 * length - nose], width - 0.05, 0.36 + 0.16 * scale)
    return shape.labelled(rng, [length, width, max(top, cab_height)], [0.15, 0.2, 0.1])


def bus(rng: Generator) -> Shape:
    length = rng.uniform(10.0, 13.5) if rng.random() < 0.8 else rng.uniform(6.8, 9.0)
    width, height = (
        (2.55, float(rng.choice([3.1, 3.3, 3.6, 4.3], p=[0.4, 0.3, 0.2, 0.1]))) if length > 9 else (2.25, 2.8)
    )
    shape, paint, nose = Shape(BUS), _paint(rng), length / 2
    shape.add((-nose, nose), width, (0.3, 1.35), paint, bevel=0.15)
    shape.add(
        (-nose, nose), width - 0.04, (1.35, height - 0.6), GLASS, front=0.2, bevel=0.15, clear=rng.uniform(0.3, 0.8)
    )
    shape.add((-nose, nose - 0.2), width - 0.04, (height - 0.6, height), paint, front=0.2, side=0.15, bevel=0.15)
    shape.add((-nose, 0.5 - nose), width, (1.35, height - 0.5), paint, bevel=0.15)
    for x in np.arange(1.8 - nose, nose - 1, 1.5):
        shape.add((x, x + 0.14), width, (1.35, height - 0.6), paint)
    shape.add_wheels([nose - 0.21 * length, 0.27 * length - nose], width, 0.48)
    return shape.labelled(rng, [length, width, height], [0.2, 0.3, 0.12])


def _add_person(shape: Shape, rng: Generator, x: float, hip: float, height: float, **pose: float) -> float:
    """Add a person of a standing `height` with hips at (x, hip), and return the top of the head."""
    top, girth, coat, trousers = hip + 0.48 * height, rng.uniform(0.9, 1.3) * height / 1.72, _paint(rng), _paint(rng)
    stoop, swing, reach = pose.get("stoop", 0.0), pose.get("swing", 0.0), pose.get("reach", 0.0)
    neck = x + stoop * 0.3
    shape.add((neck - 0.1, neck + 0.11), 0.19, (top - 0.27, top), SKIN, round=1)
    chest = x + stoop * 0.15 - 0.125 * girth, x + stoop * 0.15 + 0.125 * girth
    shape.add(chest, 0.38 * girth, (hip - rng.uniform(0.05, 0.25), top - 0.26), coat, bevel=0.08, lean=stoop * 0.5)
    for side in (-1, 1):
        legs = side * 0.02, side * 0.18 * girth
        shape.add(
            (x + reach - 0.08, x + reach + 0.08), legs, (pose.get("feet", 0.0), hip), trousers, swing=side * swing
        )
        arms, hands = (side * 0.19 * girth, side * (0.19 * girth + 0.09)), neck + reach
        shape.add((hands - 0.05, hands + 0.05), arms, (hip - 0.1, top - 0.32), coat, swing=-side * swing * 0.7)
    if rng.random() < 0.3:
        shape.add((chest[0] - rng.uniform(0.1, 0.22), chest[0]), 0.3, (hip + 0.05, top - 0.35), _paint(rng), bevel=0.04)
    return top


def pedestrian(rng: Generator, walking: bool) -> Shape:
    height = rng.normal(1.7, 0.09) if rng.random() < 0.93 else rng.uniform(1.0, 1.5)
    shape = Shape(PEDESTRIAN, sitting=not walking and rng.random() < 0.12)
    hip, reach = (0.48, 0.3) if shape.sitting else (0.52 * height, 0.0)
    top = _add_person(shape, rng, -reach / 2, hip, height, swing=0.36 * walking, stoop=rng.uniform(0, 0.2), reach=reach)
    if rng.random() < 0.2:
        shape.add((-0.18, 0.18), (0.24, 0.36), (0.4, 0.8), _paint(rng))
    if rng.random() < 0.06:  # a pram, trolley or dog, which is no part of the label
        shape.add(
            (0.45, rng.uniform(0.8, 1.3)),
            rng.uniform(0.2, 0.55),
            (0.15, rng.uniform(0.5, 1.05)),
            _paint(rng),
            clear=0.3,
        )
    length = 0.62 if walking or shape.sitting else 0.5
    return shape.labelled(rng, [length * height / 1.7, 0.55 * height / 1.7, top], [0.1, 0.1, 0.07])


def cycle(rng: Generator, category: int, ridden: bool) -> Shape:
    shape, paint, motor = Shape(category), _paint(rng), category == MOTORCYCLE
    nose = rng.normal(1.03, 0.09) if motor else rng.normal(0.86, 0.05)
    tyre, top, width = (0.14, rng.uniform(1.1, 1.35), 0.75) if motor else (0.06, rng.uniform(0.95, 1.12), 0.55)
    for x in ((nose - 0.66, nose), (-nose, 0.66 - nose)):
        shape.add(x, tyre, (0, 0.66), RUBBER, bevel=0.02, front=0.12, back=0.12, clear=0.0 if motor else 0.6)
    body = {"bevel": 0.12} if motor else {"clear": 0.55}
    shape.add((0.2 - nose if motor else -0.4, nose - 0.42), 0.42 if motor else 0.08, (0.25, 0.82), paint, **body)
    shape.add((nose - 0.58, nose - (0.25 if motor else 0.5)), 0.4 if motor else 0.06, (0.6, top), paint, lean=-0.3)
    shape.add((nose - 0.66, nose - 0.6), width, (top - 0.1, top - 0.04), METAL)
    shape.add((-0.42, -0.16), 0.18, (0.8, 0.92), RUBBER)
    if rng.random() < 0.3:
        shape.add((-nose + 0.05, 0.45 - nose), 0.4, (0.7, min(top, 1.15)), _paint(rng))
    if ridden:
        shape.rider_from = len(shape.solids)
        pose = {"stoop": rng.uniform(0.3, 1.0), "reach": 0.25, "feet": 0.22}
        top = _add_person(shape, rng, -0.25, 0.8 if motor else 0.92, rng.normal(1.72, 0.07), **pose)
    return shape.labelled(rng, [2 * nose, max(width, 0.62 * ridden), top], [0.08, 0.07, 0.06])


def block(rng: Generator, length_m: float, width_m: float, height_m: float, clear: float = 0.0) -> Shape:
    """A building, wall, fence or container."""
    shape = Shape()
    shape.add(
        (-length_m / 2, length_m / 2),
        width_m,
        (-0.6, height_m),
        tuple(rng.uniform(0.4, 0.75) * rng.uniform(0.8, 1.1, 3)),
        clear=clear,
    )
    return shape


def doorway(rng: Generator) -> Shape:
    """A pillar, drainpipe, poster or shop dummy against a wall."""
    shape = block(rng, rng.uniform(0.2, 0.8), rng.uniform(0.1, 0.45), float(rng.choice([rng.uniform(1.0, 2.0), 4.0])))
    shape.looks_like = PEDESTRIAN
    return shape


def shrub(rng: Generator, length_m: float, width_m: float, height_m: float) -> Shape:
    shape, green = Shape(looks_like=CAR if length_m > 2 else PEDESTRIAN), (0.15, rng.uniform(0.25, 0.45), 0.12)
    for x in np.linspace(width_m - length_m, length_m - width_m, max(int(1.5 * length_m / width_m), 1)) / 2:
        top = height_m * rng.uniform(0.8, 1.1)
        shape.add((x - width_m * 0.6, x + width_m * 0.6), width_m, (-0.4 * top, top), green, round=1, clear=0.15)
    return shape


def furniture(rng: Generator) -> Shape:
    """One of the small things that line a street."""
    shape, paint, u = Shape(looks_like=PEDESTRIAN), _paint(rng), rng.uniform
    kinds = "tree", "pole", "sign", "post", "bin", "bench", "cone", "shrub", "skip", "shelter"
    kind = str(rng.choice(kinds, p=_FURNITURE))
    if kind in ("tree", "pole", "sign", "post"):
        radius, height = {
            "tree": (u(0.07, 0.3), u(2.0, 4.0)),
            "pole": (u(0.06, 0.18), u(4, 9)),
            "sign": (0.04, u(1.3, 3.2)),
            "post": (u(0.06, 0.17), u(0.7, 1.5)),
        }[kind]
        shape.add((-radius, radius), 2 * radius, (0, height), (0.3, 0.24, 0.2), bevel=0.55 * radius)
        if kind == "tree":
            crown, green = u(1.0, 3.5), (0.15, u(0.25, 0.45), 0.12)
            shape.add(
                (-crown, crown), 2 * crown, (height - 0.3, height + 1.6 * crown), green, round=1, clear=u(0.2, 0.7)
            )
        elif kind == "sign":
            shape.add((-0.06, 0.06), u(0.2, 0.8), (height - u(0.3, 0.9), height), paint)
    elif kind == "bin":
        half = u(0.22, 0.5)
        shape.add((-half, half), u(0.4, 0.8), (0, u(0.7, 1.7)), paint, bevel=u(0, 0.15))
    elif kind == "bench":
        shape.looks_like = BICYCLE
        shape.add((-0.9, 0.9), 0.5, (0.1, 0.45), paint, clear=0.3)
        shape.add((-0.9, 0.9), (0.2, 0.26), (0.45, u(0.5, 1.0)), paint, clear=0.3)
    elif kind == "cone":
        shape.add((-0.2, 0.2), 0.4, (0, u(0.5, 1.1)), (0.9, 0.4, 0.1), front=0.16, back=0.16, side=0.16)
    elif kind == "shrub":
        return shrub(rng, u(0.8, 4.5), u(0.7, 2.0), u(0.6, 2.0))
    else:
        shape = block(rng, u(1.6, 6), u(1.0, 2.4), u(1.1, 2.7), clear=0.6 * (kind == "shelter"))
        shape.looks_like = int(rng.choice([CAR, TRUCK, BUS], p=[0.4, 0.45, 0.15]))
    return shape


_FURNITURE = [0.22, 0.17, 0.14, 0.14, 0.11, 0.04, 0.05, 0.08, 0.035, 0.015]
