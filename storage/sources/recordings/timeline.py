"""Groups the messages of a rig's sensors into frames."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from numpy import ndarray

from ....models.drive import Capture, Frame, Image, Sweep
from ..options import Sampling, times_between
from .rig import Device
from .sensors import Address, RecordedSweep
from .survey import ARRIVAL, PART, PLACE
from .transforms import Transforms
from .vehicle import Lidar

RATE_SLACK = 0.1  # a 10 Hz sensor may run at 10.1
NEAR_NS = (60_000_000, 300_000_000)  # the least and most that a capture may lie from its frame
SILENT_NS, SILENT_PERIODS = 10**9, 2.5  # a sensor has failed if it is silent for longer than both


def _period_ns(times_ns: ndarray) -> float:
    return float(np.median(np.diff(times_ns))) if len(times_ns) > 1 else 1e9


def _nearest(times_ns: ndarray, wanted_ns: ndarray) -> Int[ndarray, " n"]:
    return np.searchsorted(times_ns[:-1] + np.diff(times_ns) // 2, wanted_ns)


def _keyframes(times_ns: ndarray, rate_hz: float) -> Int[ndarray, " n"]:
    """Every so many of the reference sensor's messages, counted in time so that a dropped one shifts nothing."""
    period_ns = _period_ns(times_ns)
    stride = np.ceil(1e9 / rate_hz / period_ns - RATE_SLACK)
    chosen = [0]
    for index in range(1, len(times_ns)):
        if stride <= 1 or times_ns[index] - times_ns[chosen[-1]] >= (stride - 0.5) * period_ns:
            chosen.append(index)
    return np.array(chosen)


def _with_rate(times_ns: ndarray, keys: ndarray, rate_hz: float) -> Int[ndarray, " n"]:
    """The keyframes, and the messages that bring them to a rate."""
    wanted_ns = np.array(times_between(times_ns[keys].tolist(), rate_hz), np.int64)
    return np.union1d(keys, _nearest(times_ns, wanted_ns))


def _moments(device: Device, sampling: Sampling, rate_hz: float) -> dict[int, bool]:
    """The times of the frames that a device would lead, and whether each is a keyframe."""
    keys = _keyframes(device.times_ns, rate_hz)
    wanted_hz = sampling.image_rate_hz if device.optics else max(sampling.frame_rate_hz, sampling.image_rate_hz)
    used = _with_rate(device.times_ns, keys, wanted_hz)
    return dict(zip(device.times_ns[used].tolist(), np.isin(used, keys).tolist(), strict=True))


def _led_in_turn(devices: Sequence[Device], sampling: Sampling, rate_hz: float) -> dict[int, bool]:
    """While the devices before it are silent, the next one leads."""
    moments, heard_ns = _moments(devices[0], sampling, rate_hz), devices[0].times_ns
    period_ns = _period_ns(heard_ns) if len(heard_ns) > 2 else 0
    silent_ns, clear_ns = max(SILENT_NS, SILENT_PERIODS * period_ns), max(period_ns, 1e9 / rate_hz) / 2
    for device in devices[1:]:
        own_ns, after = device.times_ns, np.searchsorted(heard_ns, device.times_ns)
        start_ns, end_ns = np.r_[own_ns[0], heard_ns][after], np.r_[heard_ns, own_ns[-1]][after]
        is_clear = np.abs(heard_ns[_nearest(heard_ns, own_ns)] - own_ns) > clear_ns
        leads_ns = own_ns[(end_ns - start_ns > silent_ns) & is_clear]
        own = _moments(device, sampling, rate_hz)
        moments |= {time_ns: own[time_ns] for time_ns in leads_ns.tolist() if time_ns in own}
        heard_ns = np.union1d(heard_ns, leads_ns)
    return dict(sorted(moments.items()))


def _match(device: Device, times_ns: ndarray, is_key: ndarray) -> dict[int, int]:
    """For each frame that has one, the row of the nearest message. Two frames never share it: a keyframe wins."""
    nearest = _nearest(device.times_ns, times_ns)
    distance_ns = np.abs(device.times_ns[nearest] - times_ns)
    is_near = distance_ns <= np.clip(0.55 * _period_ns(device.times_ns), *NEAR_NS)
    frames = {int(nearest[frame]): int(frame) for frame in np.lexsort((-distance_ns, is_key)) if is_near[frame]}
    return {frame: row for row, frame in frames.items()}


class Timeline:
    def __init__(self, log_id: str, parts: Sequence[str], transforms: Transforms) -> None:
        self.log_id, self.parts, self.transforms = log_id, parts, transforms
        self.addresses: dict[str, Address] = {}

    def frames(self, lidars: list[Device], cameras: list[Device], sampling: Sampling, rate_hz: float) -> list[Frame]:
        """They are timed by the first LiDAR, or else the first camera."""
        moments = _led_in_turn(lidars + cameras, sampling, rate_hz)
        times_ns, is_key = np.array(list(moments)), np.array(list(moments.values()))
        everywhere = np.arange(len(moments))
        pictured = _with_rate(times_ns, np.flatnonzero(is_key), sampling.image_rate_hz) if lidars else everywhere
        captures: list[list[Capture]] = [[] for _ in moments]
        for device in lidars + cameras:
            frames = pictured if device.optics else everywhere
            matched = _match(device, times_ns[frames], is_key[frames])
            if not matched:
                raise ValueError(f"{device.stream.topic.name}: none of its messages lies near a frame in time")
            for frame, capture in zip(matched, self._captures(device, list(matched.values())), strict=True):
                captures[frames[frame]].append(capture)
        poses = self.transforms.path.at_each(times_ns)
        return [
            Frame(
                f"{self.log_id}/{time_ns}",
                time_ns,
                pose,
                key,
                tuple(capture for capture in own if isinstance(capture, Image)),
                tuple(capture for capture in own if isinstance(capture, Sweep)),
            )
            for (time_ns, key), pose, own in zip(moments.items(), poses, captures, strict=True)
            if own
        ]

    def _captures(self, device: Device, chosen: list[int]) -> list[Capture]:
        times_ns, topic, optics = device.times_ns[chosen], device.stream.topic, device.optics
        poses = zip(self.transforms.path.at_each(times_ns), device.mounts(self.transforms, times_ns), strict=True)
        paths = self._paths(device)
        captures: list[Capture] = []
        for index, time_ns, (pose, mount) in zip(chosen, times_ns.tolist(), poses, strict=True):
            row = device.rows[index].tolist()
            self.addresses[paths[index]] = Address(topic, row[PART], tuple(row[PLACE]), row[ARRIVAL])
            common = device.name, paths[index], time_ns, pose, mount
            if optics:
                captures.append(Image(*common, optics.intrinsics, optics.width, optics.height, lens=optics.lens))
            else:
                given = device.given
                assert isinstance(given, Lidar)
                options = device.frame_from_sensor, device.deskew, given.time_field, given.clock == "arrival"
                captures.append(RecordedSweep(*common, *options))
        return captures

    def _paths(self, device: Device) -> list[str]:
        """`FILE#TOPIC@ARRIVAL`, and `+N` for the Nth further message of the topic that arrived in that nanosecond."""
        seen: Counter[tuple[int, int]] = Counter()
        paths = []
        for part, arrival_ns in device.rows[:, [PART, ARRIVAL]].tolist():
            repeat = f"+{seen[part, arrival_ns]}" if (part, arrival_ns) in seen else ""
            paths.append(f"{self.parts[part]}#{device.stream.topic.name}@{arrival_ns}{repeat}")
            seen[part, arrival_ns] += 1
        return paths
