"""One recording as a `DriveLog`."""

from collections import Counter
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import yaml

from ....models.drive import DriveLog
from ...digest import digest
from ...errors import BadInput, reading
from ...store import Store
from ..options import Sampling, SourceSettings
from .catalog import Recording
from .containers import open_container, unpacked
from .rig import find_cameras, find_lidars
from .sensors import RecordedSensors
from .survey import Survey
from .timeline import Timeline
from .transforms import Transforms, listed
from .vehicle import Vehicle

MAX_METADATA_BYTES = 4 << 20
MAX_SPLIT_GAP_NS = 10 * 10**9


def _parts(store: Store, recording: Recording) -> list[str]:
    """A ROS 2 bag lists its own. Older ones put the folder in front, and only files in the bag's folder count."""
    if not recording.metadata:
        return list(recording.parts)
    with reading(store.url(recording.metadata)):
        try:
            content = yaml.load(store.read(recording.metadata, MAX_METADATA_BYTES), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        keys = []
        for name in content["rosbag2_bagfile_information"]["relative_file_paths"]:
            if ".." in name.split("/"):
                raise ValueError(f"{name!r} leads outside the bag")
            keys.append(f"{recording.log_id}/{name.rpartition('/')[2]}")
            if keys[-1] not in recording.parts:
                raise ValueError(f"lists {name}, which is not in its folder; is the upload complete?")
    return list(dict.fromkeys(keys))


def _survey(parts: list[tuple[Path, str]], is_guessed: bool) -> Survey:
    survey = Survey()
    for number, part in enumerate(parts):
        with closing(open_container(*part)) as container:
            survey.add(container, number)
    for (_, end_ns, before), (start_ns, _, after) in pairwise(sorted(survey.spans_ns)):
        if is_guessed and start_ns - end_ns > MAX_SPLIT_GAP_NS:
            raise BadInput(
                f"{after} starts {(start_ns - end_ns) * 1e-9:.0f} s after {before} ends; "
                "if they are separate drives, set source.join_splits to false"
            )
    return survey


def read_recording(
    store: Store, recording: Recording, vehicle: Vehicle, sampling: Sampling, settings: SourceSettings, scratch: Path
) -> DriveLog:
    name = store.url(recording.log_id)
    if recording.unfinished:
        raise BadInput(f"{name}: {recording.unfinished}")
    keys, parts = _parts(store, recording), []
    for key in keys:
        with reading(store.url(key)):
            parts.append((unpacked(store.local_file(key, scratch), store.url(key), scratch), store.url(key)))
    survey = _survey(parts, is_guessed=not recording.metadata)
    with reading(name):
        if not survey.streams:
            others = listed(f"{topic.name} ({topic.type}, {topic.encoding})" for topic in survey.others)
            raise ValueError(f"has no ROS messages with images or point clouds; its other topics are {others}")
        transforms = Transforms(survey, vehicle)
        lidars = find_lidars(survey, vehicle, transforms) if sampling.with_lidar else []
        cameras = find_cameras(survey, vehicle, transforms, sampling.cameras)
        if not lidars and not cameras:
            kinds = "a camera or a LiDAR" if sampling.with_lidar else "a camera"
            raise ValueError(f"none of {listed(survey.streams)} is {kinds}; name them in the vehicle file")
        for sensor, count in Counter(device.name for device in lidars + cameras).items():
            if count > 1:
                raise ValueError(f"{count} sensors are called {sensor}; give each a name in the vehicle file")
        timeline = Timeline(recording.log_id, keys, transforms)
        frames = timeline.frames(lidars, cameras, sampling, settings.keyframe_rate_hz)
    sensors = RecordedSensors(parts, timeline.addresses, transforms.path)
    # The first frame changes with the vehicle file, and the recorder's clock does not.
    return DriveLog(recording.log_id, tuple(frames), sensors, digest(min(survey.spans_ns)[0]))
