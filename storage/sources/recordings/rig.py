"""Which topics are a vehicle's cameras and LiDARs, and where they are mounted."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import combinations
from os.path import commonpath

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

from ....models.geometry import Pose
from .messages import CLOUDS, IMAGES, frame_name
from .optics import RECTIFIED, Optics, given_optics, matrix, recorded_optics
from .survey import ARRIVAL, STAMP, Stream, Survey
from .transforms import LIDAR_NAME, Transforms, listed
from .vehicle import Camera, Lidar, Sensor, Vehicle

IMAGE_NAME = re.compile(r"(image|rgb|color|raw)(_(raw|rect|rectified|undistorted|color|mono|compressed))*")
NO_CAMERA = re.compile(r"depth|disparity|(range|signal|reflec|nearir|intensity|ambient)_image", re.IGNORECASE)
NO_LIDAR = re.compile(r"radar|depth|sonar|optical|stereo", re.IGNORECASE)
NO_LIDAR_FIELDS = {"rgb", "rgba", "rcs", "doppler"}
DERIVED = re.compile(r"filter|ground|obstacle|sampl|crop|cluster|voxel|map|concat|merge|fus[ei]|debug|feature")
DESKEWED = re.compile(r"deskew|undistort|compensat|rectified|corrected|concat", re.IGNORECASE)
VIDEO = re.compile(r"Video|FFMPEG|theora|CompressedImage|RawImage")
PACKETS = re.compile(r"(Velodyne|Pandar|Rslidar|rslidar)(Scan|Packet)|PacketMsg|UdpFrame|PointCloud")
MAX_LAG_NS = 2 * 10**9  # between two devices' delays on the way to the recorder
BODY_FROM_OPTICAL = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
SKYWARDS = 0.7  # the cosine of 45 degrees


@dataclass(frozen=True)
class Device:
    """A camera or a LiDAR, and its messages in order of time."""

    name: str
    stream: Stream
    given: Sensor
    frame: str
    rows: Int[ndarray, "n 5"]  # as in Stream, but with corrected times
    frame_from_sensor: Pose = field(default_factory=lambda: np.eye(4))
    optics: Optics | None = None

    @property
    def times_ns(self) -> Int[ndarray, " n"]:
        return self.rows[:, STAMP]

    @property
    def deskew(self) -> bool:
        assert isinstance(self.given, Lidar)
        return not DESKEWED.search(self.stream.topic.name) if self.given.deskew is None else self.given.deskew

    def mounts(self, transforms: Transforms, times_ns: Int[ndarray, " n"]) -> Float[ndarray, "n 4 4"]:
        mounts = transforms.mount(self.stream.topic.name, self.frame, self.given, times_ns)
        return np.asarray(mounts @ self.frame_from_sensor)


@contextmanager
def _about(topic: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{topic}: {error}") from error


def _plain(topic: str) -> str:
    return topic.removesuffix("/compressed")


def _names(topics: Mapping[str, str], given: Mapping[str, Sensor]) -> dict[str, str]:
    """Sensors are named after the stem of their topic, or after the whole topic where two share a stem."""
    counts = Counter(topics.values())
    stems = {topic: stem if counts[stem] == 1 and stem else topic for topic, stem in topics.items()}
    return {t: (t in given and given[t].name) or re.sub(r"\W+", "_", stem).strip("_") for t, stem in stems.items()}


def _streams(survey: Survey, vehicle: Vehicle, types: Sequence[str], given: Mapping[str, Sensor]) -> dict[str, Stream]:
    streams = {topic: stream for topic, stream in sorted(survey.streams.items()) if stream.topic.type in types}
    for topic, sensor in given.items():
        if topic not in streams and not sensor.optional:
            raise ValueError(f"the vehicle file names {topic}, but its topics of that kind are {listed(streams)}")
    return {topic: stream for topic, stream in streams.items() if topic in given or not vehicle.ignores(topic)}


def _undecoded(survey: Survey, vehicle: Vehicle, types: re.Pattern[str]) -> set[str]:
    return {f"{t.name} ({t.type})" for t in survey.others if types.search(t.type) and not vehicle.ignores(t.name)}


def _device(name: str, stream: Stream, given: Sensor, frame: str, transforms: Transforms) -> Device:
    rows = stream.rows
    if not len(rows) or (stream.topic.type in IMAGES and not stream.size):
        raise ValueError(stream.fault)
    if len(stream.frames) > 1 and not given.frame and not given.mount:
        raise ValueError(f"its messages are in several frames, such as {listed(stream.frames)}")
    rows[:, STAMP] = given.times_ns(rows[:, STAMP], rows[:, ARRIVAL])
    rows = rows[np.unique(rows[:, STAMP], return_index=True)[1]]
    lag_ns = int(np.median(rows[:, ARRIVAL] - rows[:, STAMP])) - transforms.pose_lag_ns
    has_poses = transforms.covers(rows[:, STAMP])
    if (abs(lag_ns) > MAX_LAG_NS and given.clock_offset_s is None) or not has_poses.any():
        offset = f"{lag_ns * 1e-9 + (given.clock_offset_s or 0):.3f}"
        raise ValueError(
            f"its times do not fit those of the poses. If it has another clock, set its clock_offset_s in the "
            f"vehicle file ({offset} by the times of arrival), or its clock to arrival"
        )
    if has_poses.mean() < 0.5:
        raise ValueError(f"only {has_poses.mean():.0%} of its messages have a pose; poses must come once a second")
    return Device(name, stream, given, frame, rows[has_poses])


def _info_of(topic: str, stream: Stream, survey: Survey) -> str | None:
    """The CameraInfo beside an image topic, as image_transport lays them out, or else the nearest in its frame."""
    plain = _plain(topic)
    for name in (f"{plain}/camera_info", f"{plain.rpartition('/')[0]}/camera_info"):
        if name in survey.infos:
            return name
    same = [name for name, infos in survey.infos.items() if frame_name(infos[0].header.frame_id) == stream.frame]
    shared = {name: len(commonpath([name, topic])) for name in same}
    nearest = [name for name in same if shared[name] == max(shared.values())]
    return nearest[0] if len(nearest) == 1 else None


def _merit(topic: str, stream: Stream, info: str | None, most: int) -> tuple[bool, ...]:
    """Of one camera's topics: its own image and no overlay, at the full rate, in colour, and least processed."""
    folder, _, leaf = _plain(topic).rpartition("/")
    is_beside = info in (f"{folder}/camera_info", f"{folder}/{leaf}/camera_info")
    is_usual, is_full = bool(IMAGE_NAME.fullmatch(leaf)), len(stream.rows) > 0.8 * most
    quality = "mono" not in leaf, "color" in leaf, not RECTIFIED.search(topic), "raw" in leaf, topic == _plain(topic)
    return is_beside, is_usual, is_full, *(quality if is_usual else ())


def _camera_topics(survey: Survey, vehicle: Vehicle) -> dict[str, str | None]:
    """One topic for each camera, with its CameraInfo."""
    streams, given = _streams(survey, vehicle, IMAGES, vehicle.cameras), vehicle.cameras
    infos = {t: (t in given and given[t].info) or _info_of(t, stream, survey) for t, stream in streams.items()}
    chosen = {topic: infos[topic] for topic in streams if topic in given}
    groups = defaultdict(list)
    for topic, stream in streams.items():
        if not stream.is_depth and not NO_CAMERA.search(topic):
            groups[infos[topic] or _plain(topic).rpartition("/")[0] or topic].append(topic)
    for group in groups.values():
        if not given.keys() & set(group):
            most = max(len(streams[topic].rows) for topic in group)
            merits = {topic: _merit(topic, streams[topic], infos[topic], most) for topic in group}
            best = [topic for topic in group if merits[topic] == max(merits.values())]
            if len(best) > 1 and infos[best[0]]:
                raise ValueError(f"{listed(best)} share {infos[best[0]]}; name the right one in the vehicle file")
            chosen[best[0]] = infos[best[0]]
    frames = {streams[topic].frame for topic, info in chosen.items() if info or topic in given}
    # Beside calibrated cameras, an image without calibration is an overlay, unless it has a frame of its own.
    overlays = frames | {""} if frames else set()
    unknown = {t for t in chosen if streams[t].frame not in overlays and len(streams[t].rows) > 1}
    return {topic: info for topic, info in sorted(chosen.items()) if info or topic in given or topic in unknown}


def _optics(topic: str, info: str | None, given: Camera, survey: Survey) -> Optics:
    stream = survey.streams[topic]
    assert stream.size
    if given.intrinsics:
        return given_optics(given, stream.size)
    if info not in survey.infos:
        raise ValueError(
            "has no intrinsics: record a calibrated CameraInfo beside it, or in the vehicle file set its info or "
            f"intrinsics, or ignore it. The calibrated CameraInfo topics are {listed(survey.infos)}"
        )
    # By ROS's convention both cameras of a stereo pair have the left one's frame. Many drivers give each its own.
    own, frame = survey.infos[info], frame_name(survey.infos[info][0].header.frame_id)
    sharing = (infos[0] for infos in survey.infos.values() if frame_name(infos[0].header.frame_id) == frame)
    sides = {bool(matrix(each, "p")[3]) for each in sharing}
    is_paired = len(sides) == 2 or (sides == {True} and "left" in frame and "right" in topic)
    return recorded_optics(topic, own, given, stream.size, is_paired and not given.mount and not given.frame)


def find_cameras(survey: Survey, vehicle: Vehicle, transforms: Transforms, wanted: Sequence[str]) -> list[Device]:
    """`wanted` holds names or topics, and none means all."""
    topics = _camera_topics(survey, vehicle)
    if not topics and (videos := _undecoded(survey, vehicle, VIDEO)):
        raise ValueError(
            f"has no images that can be read, only {listed(videos)}: supply sensor_msgs/Image or CompressedImage, "
            "or ignore these in the vehicle file"
        )
    stems = {t: (i or _plain(t)).rpartition("/")[0] for t, i in topics.items()}
    names = _names({t: stem if t.startswith(f"{stem}/") else t for t, stem in stems.items()}, vehicle.cameras)
    if unknown := set(wanted) - {*names, *names.values()}:
        raise ValueError(f"no camera is called {listed(unknown)}; the rig has {listed(names.values())}")
    cameras = []
    for topic, info in topics.items():
        if wanted and topic not in wanted and names[topic] not in wanted:
            continue
        stream, given = survey.streams[topic], vehicle.cameras.get(topic, Camera())
        frames = [stream.frame, *(frame_name(each.header.frame_id) for each in survey.infos.get(info or "", []))]
        with _about(topic):
            camera = _device(names[topic], stream, given, max(frames, key=transforms.is_on_vehicle), transforms)
            optics = _optics(topic, info, given, survey)
        # Many drivers name the camera's body frame, with x forward. No camera on a vehicle looks straight up.
        is_body = camera.mounts(transforms, camera.times_ns[:1])[0, 2, 2] > SKYWARDS
        frame_from_sensor = (BODY_FROM_OPTICAL if is_body else np.eye(4)) @ optics.frame_from_camera
        cameras.append(replace(camera, frame_from_sensor=frame_from_sensor, optics=optics))
    mounts = {camera.stream.topic.name: camera.mounts(transforms, cameras[0].times_ns[:1]) for camera in cameras}
    for one, other in combinations(mounts, 2):
        if np.allclose(mounts[one], mounts[other]):
            raise ValueError(
                f"{one}, {other} have the same mount; in the vehicle file, "
                "ignore one if they are one camera, or else set the frame or mount of each"
            )
    return cameras


def _lidar_topics(survey: Survey, vehicle: Vehicle, transforms: Transforms) -> list[str]:
    streams = _streams(survey, vehicle, CLOUDS, vehicle.lidars)
    named = [topic for topic in streams if topic in vehicle.lidars]
    clouds = {
        topic: stream
        for topic, stream in streams.items()
        if not NO_LIDAR.search(f"{topic} {stream.frame}") and not NO_LIDAR_FIELDS & set(stream.fields)
    }
    found = [t for t, stream in clouds.items() if len(stream.rows) > 1 and not transforms.is_elsewhere(stream.frame)]
    for is_derived in (lambda t: DERIVED.search(t.lower()), lambda t: streams[t].frame == transforms.ego):
        if named or not all(map(is_derived, found)):
            found = [topic for topic in found if not is_derived(topic)]
    by_frame = defaultdict(list)
    for topic in found:
        if all(streams[topic].frame != streams[other].frame for other in named):
            by_frame[streams[topic].frame].append(topic)
    for frame, topics in by_frame.items():
        if len(topics) > 1:
            raise ValueError(f"{listed(topics)} share the frame {frame}; name the right ones in the vehicle file")
    if not named and not by_frame and (unusable := _undecoded(survey, vehicle, PACKETS) | clouds.keys()):
        raise ValueError(
            f"has no sweeps that can be read, only {listed(unusable)}: supply sensor_msgs/PointCloud2 in the "
            "LiDAR's frame, as its driver makes from the packets, or ignore these in the vehicle file, "
            "or label with --sensors camera"
        )
    return sorted(named + [topics[0] for topics in by_frame.values()])


def find_lidars(survey: Survey, vehicle: Vehicle, transforms: Transforms) -> list[Device]:
    """The reference comes first: the one that the vehicle file names, or else the highest."""
    topics = _lidar_topics(survey, vehicle, transforms)
    names, ranked = _names({topic: topic for topic in topics}, vehicle.lidars), []
    for topic in topics:
        stream, given = survey.streams[topic], vehicle.lidars.get(topic, Lidar())
        with _about(topic):
            lidar = _device(names[topic], stream, given, stream.frame, transforms)
        mount = lidar.mounts(transforms, lidar.times_ns[:1])[0]
        # Free space is worked out from where the rays start, which a cloud in the vehicle's frame does not say.
        if np.allclose(mount, np.eye(4)) and not LIDAR_NAME.search(stream.frame) and not given.mount:
            highest = transforms.highest_lidar()
            lidar = lidar if highest is None else replace(lidar, frame_from_sensor=highest)
        ranked.append((not given.reference, -round(mount[2, 3], 2), topic, lidar))
    return [lidar for *_, lidar in sorted(ranked)]
