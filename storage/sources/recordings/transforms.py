"""The tree of coordinate frames: where the vehicle is in the world, and each sensor on the vehicle."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ....models.geometry import Pose, pose_from
from ..trajectory import Trajectory
from .messages import ODOMETRY
from .survey import Motion, Survey
from .vehicle import Placed, Vehicle

EGO_NAMES = ("base_link", "base_footprint", "vehicle", "ego_vehicle", "ego", "base", "body")
WORLD_NAMES = ("odom", "odometry", "map", "world")  # odometry is smooth, where a map pose may jump
LIDAR_NAME = re.compile(r"lidar|velo|ouster|os\d?_sensor|hesai|pandar|livox", re.IGNORECASE)
TRAVEL_M = 0.5  # a frame that moves farther in its parent is not part of the vehicle
MAX_POSE_GAP_NS = 1_100_000_000
POSE_MARGIN_NS = 120_000_000  # how far before the first pose, or after the last, a capture may lie
REACH_NS = 250_000_000  # that, and a sweep
MAX_DEPTH = 100
MAX_LISTED = 12

Route = list[tuple[tuple[str, str], bool]]  # parent and child of each step, and whether it leads to the child


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - MAX_LISTED} more" if len(ordered) > MAX_LISTED else ""
    return ", ".join(ordered[:MAX_LISTED]) + more or "none"


class Link:
    """`parent_from_child` over time."""

    def __init__(self, motion: Motion, clock: Placed) -> None:
        self.is_static = motion.is_static
        self._times_ns = np.frombuffer(motion.times_ns, np.int64).reshape(-1, 2)
        self._values, self._clock = np.frombuffer(motion.values).reshape(-1, 7), clock
        spread = np.ptp(self._values, axis=0)
        self.varies, self.travels = bool(spread.max() > 1e-9), bool(spread[:3].max() > TRAVEL_M)

    @cached_property
    def _samples(self) -> tuple[ndarray, ndarray]:
        return np.unique(self._clock.times_ns(*self._times_ns.T), return_index=True)

    @property
    def times_ns(self) -> Int[ndarray, " n"]:
        return self._samples[0]

    @property
    def lag_ns(self) -> int:
        """How long after its time a pose reached the recorder."""
        return int(np.median(self._times_ns[self._samples[1], 1] - self.times_ns))

    @cached_property
    def _trajectory(self) -> Trajectory:
        used = slice(None) if self.varies else slice(1)
        values = self._values[self._samples[1][used]]
        return Trajectory(self.times_ns[used], pose_from(Rotation.from_quat(values[:, 3:]), values[:, :3]), REACH_NS)

    def at(self, times_ns: Int[ndarray, " n"]) -> Float[ndarray, "n 4 4"]:
        return self._trajectory.at_each(times_ns)


class Transforms:
    """Building one raises ValueError, saying what to supply, if the vehicle's poses cannot be found."""

    def __init__(self, survey: Survey, vehicle: Vehicle) -> None:
        # A clock offset for the poses is harmless on the links that never change.
        self._links = {edge: Link(m, vehicle.poses) for edge, m in survey.transforms.items() if m.values}
        self._neighbours: dict[str, list[str]] = defaultdict(list)
        for parent, child in sorted(self._links):
            self._neighbours[parent].append(child)
            self._neighbours[child].append(parent)
        self.ego = self._find_ego(survey, vehicle)
        self._fixed = self._reach(self.ego, upwards=False)
        odometries = (motion for (topic, _), motion in survey.poses.items() if topic.type == ODOMETRY and motion.values)
        is_driven = any(Link(motion, vehicle.poses).travels for motion in odometries)
        world = None if vehicle.poses.topic else self._find_world(vehicle.world_frame, is_driven)
        if world:
            route = self._reach(self.ego, upwards=True)[world]
            timed = {edge: self._links[edge] for edge, _ in route if not self._links[edge].is_static}
            edge = max(timed, key=lambda edge: (timed[edge].travels, timed[edge].varies, len(timed[edge].times_ns)))
            self._poses, self._fixed = timed[edge], self._reach(self.ego, upwards=False, barred=edge[0])
            times_ns = self._poses.times_ns
            poses = np.linalg.inv(self._along(route, times_ns))
        else:
            self._poses, frame = self._find_odometry(survey, vehicle)
            times_ns = self._poses.times_ns
            mount = self.mount("the poses", frame, vehicle.poses, times_ns)
            poses = self._poses.at(times_ns) @ np.linalg.inv(mount)
        self.path = Trajectory(times_ns, poses, REACH_NS)
        self.pose_lag_ns = self._poses.lag_ns

    def _reach(self, start: str, upwards: bool, barred: str | None = None) -> dict[str, Route]:
        """The route to each frame above `start`, or else to each that travels with it."""
        routes: dict[str, Route] = {start: []}
        queue = [start]
        for frame in queue:
            for other in self._neighbours.get(frame, []):
                is_down = (other, frame) not in self._links
                edge = (frame, other) if is_down else (other, frame)
                is_open = not is_down if upwards else not self._links[edge].travels
                if is_open and other not in routes and other != barred and len(routes[frame]) < MAX_DEPTH:
                    routes[other] = [*routes[frame], (edge, is_down)]
                    queue.append(other)
        return routes

    def _along(self, route: Route, times_ns: ndarray) -> ndarray:
        """`start_from_end` at each time."""
        poses = np.tile(np.eye(4), (len(times_ns), 1, 1))
        for edge, is_down in route:
            step = self._links[edge].at(times_ns if self._links[edge].varies else times_ns[:1])
            poses = poses @ (step if is_down else np.linalg.inv(step))
        return poses

    def _find_ego(self, survey: Survey, vehicle: Vehicle) -> str:
        known = set(self._neighbours) | {child for _, child in survey.poses if child}
        if vehicle.ego_frame:
            if self._neighbours and vehicle.ego_frame not in known | {s.frame for s in survey.streams.values()}:
                raise ValueError(f"has no frame {vehicle.ego_frame}; there are {listed(known)}")
            return vehicle.ego_frame
        carriers = {f for stream in survey.streams.values() for f in self._reach(stream.frame, upwards=False)}
        tiers = [{frame for frame in known if frame.rpartition("/")[2] == name} for name in EGO_NAMES]
        tiers.append({child for (_, child), link in self._links.items() if link.travels})
        tiers.append({child for _, child in survey.poses if child})
        for found in [tier & carriers for tier in tiers] + tiers:
            if len(found) > 1:
                raise ValueError(f"the vehicle's frame may be {listed(found)}; set ego_frame in the vehicle file")
            if found:
                return found.pop()
        return EGO_NAMES[0]

    def _find_world(self, named: str | None, is_driven: bool) -> str | None:
        above = {frame: [self._links[edge] for edge, _ in r] for frame, r in self._reach(self.ego, True).items()}
        timed = {frame: links for frame, links in above.items() if not all(link.is_static for link in links)}
        if named:
            if named not in timed:
                raise ValueError(f"tf has no poses of {self.ego} in {named}; it has them in {listed(timed)}")
            return named
        found = [f for f, links in timed.items() if links[-1].travels and not any(k.travels for k in links[:-1])]
        if not found and not is_driven:  # parked, and not under a transform that is only a placeholder
            found = [frame for frame in timed if frame.rpartition("/")[2] in WORLD_NAMES]
        usual = [frame for name in WORLD_NAMES for frame in found if frame.rpartition("/")[2] == name]
        if len(found) > 1 and not usual:
            raise ValueError(f"tf has poses in {listed(found)}; set world_frame in the vehicle file")
        return next(iter(usual + found), None)

    def _find_odometry(self, survey: Survey, vehicle: Vehicle) -> tuple[Link, str]:
        """The poses, and the frame that they are of."""
        wanted, present = vehicle.poses.topic, {key: motion for key, motion in survey.poses.items() if motion.values}
        found = [key for key in present if (key[0].name == wanted if wanted else key[0].type == ODOMETRY)]
        names = listed({topic.name for topic, _ in present})
        if wanted and not found:
            raise ValueError(f"has no poses on {wanted}; the topics with poses are {names}")
        if not found:
            raise ValueError(
                f"has no poses of {self.ego}: record /tf with a transform from odom or map to it, or "
                "nav_msgs/Odometry, or set ego_frame or poses.topic in the vehicle file. "
                f"The frames are {listed(self._neighbours)}; the topics with poses are {names}"
            )
        if len(found) > 1:
            choices = listed(f"{topic.name} (of {child or self.ego})" for topic, child in found)
            raise ValueError(f"its poses may be {choices}; set poses.topic in the vehicle file")
        return Link(present[found[0]], vehicle.poses), found[0][1] or self.ego

    def is_on_vehicle(self, frame: str) -> bool:
        return frame in self._fixed

    def is_elsewhere(self, frame: str) -> bool:
        """Whether it is known to stay behind as the vehicle moves."""
        return frame not in self._fixed and (frame in self._reach(self.ego, True) or frame in WORLD_NAMES)

    def mount(self, what: str, frame: str, device: Placed, times_ns: Int[ndarray, " n"]) -> Float[ndarray, "n 4 4"]:
        """`ego_from_frame` at each time."""
        frame = (device.mount.parent or self.ego) if device.mount else device.frame or frame
        if frame not in self._fixed:
            raise ValueError(
                f"no transform ties {frame or 'the unnamed frame'} of {what} to {self.ego}: record /tf_static, or set "
                f"its frame or mount in the vehicle file. The vehicle's frames are {listed(self._fixed)}"
            )
        poses = self._along(self._fixed[frame], times_ns)
        return poses @ device.mount.parent_from_frame if device.mount else poses

    def highest_lidar(self) -> Pose | None:
        """The mount of the highest frame that is named like a LiDAR's."""
        routes = [route for frame, route in self._fixed.items() if LIDAR_NAME.search(frame)]
        mounts = [self._along(route, self._poses.times_ns[:1])[0] for route in routes]
        return max(mounts, key=lambda mount: mount[2, 3], default=None)

    def covers(self, times_ns: Int[ndarray, " n"]) -> Bool[ndarray, " n"]:
        """Whether the pose at each time is known."""
        known = self._poses.times_ns
        after = np.searchsorted(known, times_ns).clip(0, len(known) - 1)
        earlier, later = known[(after - 1).clip(0)], known[after]
        is_near = np.minimum(np.abs(times_ns - earlier), np.abs(times_ns - later)) <= POSE_MARGIN_NS
        is_between = (earlier <= times_ns) & (times_ns <= later) & (later - earlier <= MAX_POSE_GAP_NS)
        return np.asarray(is_near | is_between)
