"""A simulated drive: the log that a vehicle would record, with its errors, and the truth behind it."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import UInt8
from numpy import ndarray
from scipy.spatial.transform import Rotation

from .. import taxonomy as tax
from ..drive import DriveLog, Frame, Image, Points, Sweep
from ..geometry import Pose, pose_from, transform, turn_yaw
from ..points import count_inside
from ..scene import Boxes, Detections
from .detections import NoisyDetector, Sightings
from .rig import Camera, Rig, random_rig
from .street import lay_out
from .world import World

_EPOCH_NS = 1_700_000_000 * 10**9
LANE_WIDTH_M = 0.15
_TRUTH_RANGE_M = tax.LABEL_RANGE_M + 15


class SimulatedDrive:
    """Sensor data, truth and 2D boxes are computed when first asked for. `truth.track` numbers the world's bodies."""

    def __init__(
        self, seed: int, frames: int, rate_hz: float, image_width: int | None, cameras: int | None, rig: Rig | None
    ) -> None:
        self.seed, self._start_ns = seed, _EPOCH_NS + seed % 10**5 * 3600 * 10**9
        street_rng, rig_rng, self._detector_rng, rng = np.random.default_rng(seed).spawn(4)
        self.world = World(lay_out(street_rng, frames / rate_hz), street_rng)
        self.rig = rig or random_rig(rig_rng, cameras, image_width)
        self._map_from_world = pose_from(
            Rotation.from_euler("z", rng.uniform(0, 7)), np.append(rng.uniform(0, 3000, 2), 0)
        )
        self._drift = rng.uniform(0.2, 1.5) * np.array([0.002, 0.002, 0.0015, 0.06, 0.06, 0.03])
        self._drift_rate, self._drift_phase = rng.uniform(0.2, 1.2, 6), rng.uniform(0, 7, 6)
        self._heightless = rng.random() < 0.4  # as in nuScenes, whose poses all have z = 0
        self._sweeps: dict[int, Points] = {}
        times_ns = (round(index / rate_hz * 1e6) * 1000 for index in range(frames))
        self.log = DriveLog(f"sim-{seed}", tuple(self._frame(*pair) for pair in enumerate(times_ns)), self)

    def true_pose(self, timestamp_ns: int) -> Pose:
        """The ego's pose in the simulated world's own axes, free of error."""
        return self.world.ego_pose(self.time_s(timestamp_ns), self.rig.ego_height_m)

    def lane_lines(self) -> list[ndarray]:
        """The middle of the lane markings near the drive, in the log's world frame."""
        driven_m = np.linalg.norm(np.diff(self.world.street.ego_path[:, :2], axis=0), axis=1).sum()
        lines = self.world.lane_lines(-40.0, driven_m + 40.0)
        return [transform(self._map_from_world, np.pad(line, ((0, 0), (0, 1))))[:, :2] for line in lines]

    def time_s(self, timestamp_ns: int) -> float:
        return (timestamp_ns - self._start_ns) * 1e-9

    def _logged_pose(self, timestamp_ns: int) -> Pose:
        error = self._drift * np.sin(self._drift_rate * self.time_s(timestamp_ns) + self._drift_phase)
        pose = (
            self._map_from_world @ self.true_pose(timestamp_ns) @ pose_from(Rotation.from_rotvec(error[:3]), error[3:])
        )
        pose[2, 3] *= not self._heightless
        return np.asarray(pose)

    def _frame(self, index: int, elapsed_ns: int) -> Frame:
        now, images = self._start_ns + elapsed_ns, []
        for camera in self.rig.cameras:
            path, then = f"samples/{camera.name}/{self.seed}-{index:06}.jpg", now + round(camera.delay_s * 1e6) * 1000
            optics = camera.intrinsics, camera.width, camera.height
            images.append(Image(camera.name, path, then, self._logged_pose(then), camera.calibrated, *optics))
        pose, path = self._logged_pose(now), f"samples/LIDAR_TOP/{self.seed}-{index:06}.pcd.bin"
        sweep = Sweep("LIDAR_TOP", path, now, pose, self.rig.lidar.ego_from_lidar)
        return Frame(f"{self.seed}-{index:06}", now, pose, True, tuple(images), (sweep,))

    def view(self, image: Image) -> tuple[Camera, Pose, float]:
        """The camera, its true pose and the time."""
        camera = next(camera for camera in self.rig.cameras if camera.name == image.sensor)
        return camera, self.true_pose(image.timestamp_ns) @ camera.ego_from_camera, self.time_s(image.timestamp_ns)

    def pixels(self, image: Image) -> UInt8[ndarray, "height width 3"]:
        return self.world.picture(*self.view(image))

    def points(self, sweep: Sweep) -> Points:
        now = sweep.timestamp_ns
        if now not in self._sweeps:
            seed = (self.seed * 7919 + now // 10**6) % 2**31
            pose = self.true_pose(now) @ sweep.ego_from_sensor
            self._sweeps[now] = self.world.sweep(self.rig.lidar, pose, self.time_s(now), seed)
        return self._sweeps[now]

    @cached_property
    def _sightings(self) -> dict[str, Sightings]:
        detector = NoisyDetector(self.world, self._detector_rng)
        return {image.path: detector(*self.view(image)) for frame in self.log.frames for image in frame.images}

    @cached_property
    def detections(self) -> dict[str, Detections]:
        return {path: Detections(seen.xyxy_px, seen.category, seen.score) for path, seen in self._sightings.items()}

    @cached_property
    def shown(self) -> dict[str, ndarray]:
        """The body that each detection shows, or -1."""
        return {path: seen.body for path, seen in self._sightings.items()}

    @cached_property
    def truth(self) -> Boxes:
        return Boxes.concatenate([self._truth_of(index, frame) for index, frame in enumerate(self.log.frames)])

    def _truth_of(self, index: int, frame: Frame) -> Boxes:
        world, time_s = self.world, self.time_s(frame.timestamp_ns)
        bodies, ego_from_world = world.bodies(time_s), np.linalg.inv(self.true_pose(frame.timestamp_ns))
        centre = transform(ego_from_world, bodies.base_m + world.size_m * [0, 0, 0.5])
        body = np.flatnonzero((world.category >= 0) & (np.hypot(*centre[:, :2].T) < _TRUTH_RANGE_M))
        velocity = world.velocity_mps(time_s)[body] @ ego_from_world[:2, :2].T
        attribute = [self._attribute(*pair) for pair in zip(body.tolist(), np.hypot(*velocity.T), strict=True)]
        boxes = Boxes.of(
            np.full(len(body), index),
            np.array(tax.CLASSES)[world.category[body]],
            centre[body],
            world.size_m[body],
            turn_yaw(ego_from_world, bodies.yaw_rad[body]),
            track=body,
            velocity_mps=velocity,
            attribute=np.array(tax.ATTRIBUTES)[np.array(attribute, int)],
        )
        points = transform(frame.sweeps[0].ego_from_sensor, self.points(frame.sweeps[0]).xyz_m)
        return replace(boxes, num_points=count_inside(points, boxes.centre_m, boxes.size_m, boxes.yaw_rad))

    def _attribute(self, body: int, speed_mps: float) -> int:
        shape = self.world.street.shapes[body]
        if tax.FAMILY[shape.category] == tax.CYCLE:
            return tax.RIDDEN if shape.rider_from else tax.RIDERLESS
        if shape.category == tax.PEDESTRIAN:
            return tax.SITTING if shape.sitting else tax.WALKING if speed_mps > 0.3 else tax.STANDING
        return tax.PARKED if self.world.street.parked[body] else tax.MOVING if speed_mps > 0.3 else tax.STOPPED


def simulate(
    seed: int,
    frames: int = 20,
    rate_hz: float = 2.0,
    image_width: int | None = None,
    cameras: int | None = None,
    rig: Rig | None = None,
) -> SimulatedDrive:
    """A random street, driven by a random rig unless one is given. The same arguments give the same drive."""
    return SimulatedDrive(seed, frames, rate_hz, image_width, cameras, rig)
