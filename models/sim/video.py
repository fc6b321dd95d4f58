"""What a survey of a simulated drive's video would find, and the colours of its 2D boxes, without drawing images."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from numpy.random import Generator

from ..drive import DriveLog, Frame, Image
from ..geometry import Pose, transform
from ..propose.appearance import LOOK, OTHER, SAME
from ..taxonomy import CAR, PEDESTRIAN
from ..video import Landmarks, Survey, SurveyedFrame
from . import raycast as rc
from .drive import SimulatedDrive

_CORNERS, _BOX_CORNERS = 500, 120  # in an image, and at most in a 2D box
_SPACING = 0.0045  # of the image's width, between the corners of a box
_MOST_IMAGES_PER_S = 12
_SIGHT_M, _GROUND_SIGHT_M = 80.0, 22.0
_MATCH_RAD = 0.0012  # the error of a match


def simulated_looks(drive: SimulatedDrive, rng: Generator) -> Mapping[str, Float[ndarray, "d look"]]:
    """Each object has its own colours, which drift with the light. Some boxes have those of something else."""
    bodies, sharpness = len(drive.world.category), rng.lognormal(0, 0.25)
    own, drift = rng.normal(0, 0.8, (2, bodies, LOOK)) * OTHER
    pace, phase, looks = rng.uniform(0.1, 0.5, (bodies, 1)), rng.uniform(0, 7, (bodies, 1)), {}
    for frame in drive.log.frames:
        now = own + drift * np.sin(pace * drive.time_s(frame.timestamp_ns) + phase)
        for image in frame.images:
            shown = drive.shown[image.path]
            is_true = (shown >= 0) & (rng.random(len(shown)) > 0.1)
            noise = rng.laplace(0, 0.55 * sharpness, (len(shown), LOOK)) * SAME
            looks[image.path] = now[np.where(is_true, shown, rng.integers(bodies, size=len(shown)))] + noise
    return looks


class _Surveyor:
    def __init__(self, drive: SimulatedDrive, rng: Generator) -> None:
        self.drive, self.rng, world = drive, rng, drive.world
        self.error, light = rng.lognormal(0, 0.45), min(rng.lognormal(-0.3, 0.6), 1.3) * (rng.random() > 0.07)
        # The share of corners that are matched on each body, then in the sky and on the ground. At night, none.
        self.texture = light * np.append(rng.lognormal(-0.6, 0.7, len(world.category)), [0, rng.lognormal(-0.5, 0.8)])
        self.solids = world.solids.copy()
        self.is_glass = self.solids[:, rc.CLEAR] > 0
        self.solids[:, rc.CLEAR] *= 0.3
        # The surveyed ground is wrong in the same way wherever it is seen from: by waves of these numbers and phases.
        self.waves = np.column_stack([rng.normal(0, 0.08, (4, 2)), rng.uniform(0, 7, 4)])
        self.bases_m, hidden = world.bodies(0.0).base_m, rng.random(len(world.category)) < 0.25
        self.feet = rng.normal(rng.normal(0, 0.04) + 0.3 * hidden, 0.08)  # how far too high each body's foot is seen
        self.scale = rng.normal(1, 0.007)  # of the poses, or of the focal length
        self.sag = rng.normal(0, 0.0015 * self.error)

    def correction(self, frame: Frame) -> Pose:
        pose, time_s = np.eye(4), self.drive.time_s(frame.timestamp_ns)
        drift = 0.05 * self.error * np.sin(0.3 * time_s + self.waves[0, 2]) + self.rng.normal(0, 0.01)
        pose[2, 3] = self.drive.true_pose(frame.timestamp_ns)[2, 3] - frame.world_from_ego[2, 3] + drift
        return pose

    def _corners(self, image: Image) -> Float[ndarray, "n 2"]:
        found = self.drive.detections[image.path]
        boxes = np.vstack([found.xyxy_px[found.score > 0.5], [0, 0, image.width, image.height]])
        counts = ((boxes[:, 2:] - boxes[:, :2]).prod(1) / (_SPACING * image.width) ** 2).clip(0, _BOX_CORNERS)
        boxes = np.repeat(boxes, np.append(counts[:-1], _CORNERS).astype(int), 0)
        return np.asarray(self.rng.uniform(boxes[:, :2], boxes[:, 2:]))

    def _triangulate(self, image: Image, travel_m: ndarray, span_s: float) -> tuple[ndarray, ndarray, ndarray]:
        """Points in the camera's axes, their errors along the ray, and what each lies on."""
        rng, world, (camera, world_from_camera, time_s) = self.rng, self.drive.world, self.drive.view(image)
        rays = np.pad(self._corners(image), ((0, 0), (0, 1)), constant_values=1) @ np.linalg.inv(camera.intrinsics).T
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        directions, bodies = rays @ world_from_camera[:3, :3].T, world.bodies(time_s)._replace(solids=self.solids)
        hits = rc.cast(world.terrain, bodies, world_from_camera[:3, 3].copy(), directions, _SIGHT_M, 0)
        # What moves is matched only if it stays on its epipolar line, and is then placed where it would stand still.
        moved = np.pad(world.velocity_mps(time_s), ((0, 2), (0, 1)))[hits.body] * span_s
        base, shift = (step - directions * (step * directions).sum(1)[:, None] for step in (travel_m, travel_m - moved))
        stretch = (base * shift).sum(1) / (np.square(shift).sum(1) + 1e-9)
        reach, n = hits.distance_m * stretch.clip(0.05), len(rays)
        astray = np.linalg.norm(base - stretch[:, None] * shift, axis=1) / reach
        parallax = np.linalg.norm(base, axis=1) / reach + 1e-6
        std = reach * np.hypot(0.0055, _MATCH_RAD / parallax)
        chance = self.texture[hits.body] * np.exp(-((astray / 0.004) ** 2)) / (1 + (parallax / 0.6) ** 2)
        chance *= np.where(np.append(world.category, [-1, -1])[hits.body] == PEDESTRIAN, 1 - 0.5 * moved.any(1), 1)
        kept = (rng.random(n) < chance) & (stretch > 0.2) & (std < rng.uniform(0.04, 0.13, n) * reach)
        reach = reach * rng.normal(self.scale, 0.003 * self.error) + 0.8 * self.error * std * rng.standard_t(4, n)
        # Glass shows reflections, which lie behind it. A corner near an outline takes the depth of what is in front.
        reach += (rng.random(n) < 0.06 + 0.2 * self.is_glass[hits.solid]) * (hits.body >= 0) * rng.exponential(1.2, n)
        reach *= np.where(rng.random(n) < 0.02, rng.lognormal(0, 0.4, n), 1)
        rays += rng.normal(0, 0.002, (n, 3)) * (hits.body >= 0)[:, None]
        return (rays * reach[:, None])[kept], std[kept], hits.body[kept]

    def _feet(self, frame: Frame, correction: Pose, hit: ndarray) -> Float[ndarray, "n 4"]:
        """The ground under parked vehicles, as their points and the lower edges of their 2D boxes tell it."""
        world, (bodies, counts) = self.drive.world, np.unique(hit[hit >= 0], return_counts=True)
        bodies = bodies[(counts > 5) & (world.category[bodies] == CAR) & np.array(world.street.parked)[bodies]]
        places = transform(np.linalg.inv(self.drive.true_pose(frame.timestamp_ns)), self.bases_m[bodies])
        std = np.where(self.feet[bodies] > 0.2, 0.43, 0.12 + 0.002 * np.linalg.norm(places, axis=1))
        places[:, 2] += self.feet[bodies] + 0.5 * std * self.rng.normal(size=len(std))
        return np.column_stack([transform(correction @ frame.world_from_ego, places), std])

    def frame(self, frame: Frame, from_ns: int, until_ns: int) -> SurveyedFrame:
        correction, parts, samples = self.correction(frame), [Landmarks.empty()], [np.zeros((0, 4))]
        travel_m = self.drive.true_pose(until_ns)[:3, 3] - self.drive.true_pose(from_ns)[:3, 3]
        for index, image in enumerate(frame.images if np.linalg.norm(travel_m) > 0.2 else ()):
            points, std, body = self._triangulate(image, travel_m, (until_ns - from_ns) * 1e-9)
            places, n = transform(correction @ image.world_from_sensor, points), len(points)
            parts.append(Landmarks(places, std, np.full(n, index), self.rng.integers(2, 6, n)))
            reach = np.linalg.norm(points, axis=1)
            ground = np.column_stack([places, 0.02 + 2 * std / reach])
            wave = np.sin(places[:, :2] @ self.waves[:, :2].T + self.waves[:, 2]).sum(1)
            ground[:, 2] += reach * (self.sag + 0.0015 * self.error * wave)
            samples.append(ground[(body == rc.GROUND) & (reach < _GROUND_SIGHT_M * self.rng.lognormal(0, 0.3, n))])
            samples.append(self._feet(frame, correction, body))
        return SurveyedFrame(correction, Landmarks.concatenate(parts), np.concatenate(samples))


def simulated_survey(drive: SimulatedDrive, log: DriveLog, rng: Generator) -> Survey:
    """`log` is the drive's, less some captures."""
    surveyor, (first, *_, last), frames = _Surveyor(drive, rng), (frame.timestamp_ns for frame in log.frames), {}
    stride = round(sum(len(frame.images) for frame in log.frames[1:]) / (last - first) * 1e9 / _MOST_IMAGES_PER_S) or 1
    for index, frame in enumerate(log.frames):
        now, reach_ns = frame.timestamp_ns, 600_000_000 * (index % stride == 0 and not frame.sweeps)
        frames[index] = surveyor.frame(frame, max(now - reach_ns, first), min(now + reach_ns, last))
    std_m = 0.02 if sum(len(frame.ground_m) for frame in frames.values()) > 100 else 0.15
    return Survey(frames, drive.rig.ego_height_m + rng.normal(0, std_m), std_m)
