"""Prints the figures of docs/checks.md: how often the camera-to-LiDAR check holds back sound and faulty logs.

    python benchmarks/checks.py [--data DATA --cache DIR] [whole] [clips] [simulation]

DATA holds nuscenes/ (scene-0103) and kitti/ (raw drive 0001). DIR keeps their 2D detections. Each case is proposed
afresh from its faulty log, as in a real run.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.random import Generator
from shared import observed, parser_for
from splatlabel.models.checks import Check
from splatlabel.models.checks.agreement import check_agreement
from splatlabel.models.checks.faults import mistimed, turned
from splatlabel.models.drive import DriveLog, Image, Points, Sweep
from splatlabel.models.propose import propose
from splatlabel.models.scene import Detections
from splatlabel.models.sim import simulate

Found = Mapping[str, Detections]
Case = tuple[str, DriveLog, Found]
AXES = {"pitch": np.eye(3)[0], "yaw": np.eye(3)[1], "roll": np.eye(3)[2]}
SEEDS = range(4_000_000, 4_000_032)
SHAPES = ((20, 2.0), (30, 10.0), (12, 2.0), (20, 5.0))  # frames and their rate


class Remembered:
    """A log's points by path, so that a wrong timestamp does not change them. `share` thins them, as rain does."""

    def __init__(self, log: DriveLog, share: float = 1.0) -> None:
        self.source, self.share = log.sensors, share
        self.sweeps = {sweep.path: sweep for frame in log.frames for sweep in frame.sweeps}
        self.read = cache(lambda path: self.source.points(self.sweeps[path]))

    def pixels(self, image: Image) -> np.ndarray:
        return self.source.pixels(image)

    def points(self, sweep: Sweep) -> Points:
        points = self.read(sweep.path)
        return points[np.random.default_rng(0).random(len(points)) < self.share]


def cameras(log: DriveLog) -> list[str]:
    return sorted({image.sensor for frame in log.frames for image in frame.images})


def all_off(log: DriveLog, degrees: float, rng: Generator) -> DriveLog:
    for camera in cameras(log):
        axis = rng.normal(size=3)
        log = turned(log, camera, degrees * axis / np.linalg.norm(axis))
    return log


def sound_cases(log: DriveLog, found: Found, rng: Generator) -> Iterator[Case]:
    yield "sound", log, found
    worn = mistimed(all_off(log, 1.0, rng), cameras(log), rng.choice([-0.05, 0.05]))
    yield "sound, cameras off by 1 degree and 50 ms", worn, found
    poor = {}
    for path, boxes in found.items():
        size = np.tile(boxes.xyxy_px[:, 2:] - boxes.xyxy_px[:, :2], 2)
        shaken = replace(boxes, xyxy_px=boxes.xyxy_px + rng.normal(0, 0.06, size.shape) * size)
        poor[path] = shaken[rng.random(len(boxes)) < 0.5]
    yield "sound, the same in bad weather", replace(worn, sensors=Remembered(log, 0.4)), poor


def fault_cases(log: DriveLog, found: Found, camera: str, sign: int) -> Iterator[Case]:
    for name, axis in AXES.items():
        yield f"one camera, 3 degrees of {name}", turned(log, camera, 3 * sign * axis), found
    yield "one camera, 300 ms", mistimed(log, [camera], 0.3 * sign), found


def whole_cases(log: DriveLog, found: Found, rng: Generator) -> Iterator[Case]:
    yield from sound_cases(log, found, rng)
    lidar = log.frames[0].sweeps[0].sensor
    for sign in (-1, 1):
        for camera in cameras(log):
            yield from fault_cases(log, found, camera, sign)
        yield "the LiDAR, 3 degrees of yaw", turned(log, lidar, [0, 0, 3 * sign]), found
        yield "all cameras, 300 ms", mistimed(log, cameras(log), 0.3 * sign), found
        yield "the LiDAR, 300 ms", mistimed(log, [lidar], 0.3 * sign), found
        for sensors in ([rng.choice(cameras(log))], cameras(log), [lidar]):
            yield "timestamps alone, 300 ms", mistimed(log, sensors, 0.3 * sign, poses_follow=False), found
    for camera in cameras(log):
        yield "one camera, 20 to 180 degrees", turned(log, camera, [0, rng.uniform(20, 180), 0]), found


def some_cases(log: DriveLog, found: Found, rng: Generator) -> Iterator[Case]:
    yield from sound_cases(log, found, rng)
    yield from fault_cases(log, found, rng.choice(cameras(log)), rng.choice([-1, 1]))


def clips(log: DriveLog, frames: int) -> Iterator[DriveLog]:
    for camera in cameras(log):
        alone = [replace(f, images=tuple(image for image in f.images if image.sensor == camera)) for f in log.frames]
        for start in range(0, len(alone), frames):
            yield replace(log, frames=tuple(alone[start : start + frames]))


def report(title: str, cases: Iterator[Case]) -> None:
    results: dict[str, list[Check]] = defaultdict(list)
    seconds = []
    for name, log, found in cases:
        draft = propose(log, found)
        started = time.process_time()
        results[name].append(check_agreement(draft))
        seconds.append(time.process_time() - started)
    print(f"{title}: median {np.median(seconds):.2f} s of CPU a check")
    for name, checks in results.items():
        held, failed = sum(check.holds_back for check in checks), sum(not check.passed for check in checks)
        unsure = sum("not enough evidence" in check.message for check in checks)
        counts = f"{held} of {len(checks)} held back, {failed - held} warned, {unsure} short of evidence for a camera"
        print(f"    {name}: {counts}\n        e.g. {checks[0].message}", flush=True)


def simulated_cases(rng: Generator) -> Iterator[Case]:
    for seed in SEEDS:
        drive = simulate(seed, *SHAPES[seed % len(SHAPES)])
        yield from some_cases(drive.log, drive.detections, rng)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("benchmark-work/cache"))
    parser.add_argument("parts", nargs="*", default=["whole", "clips", "simulation"])
    args = parser.parse_args()
    for drive in ("nuscenes", "kitti") if args.data else ():
        log, found = observed(args.data / drive, args.cache)
        log = replace(log, sensors=Remembered(log))
        rng = np.random.default_rng(0)
        if "whole" in args.parts:
            report(f"{log.log_id}, whole", whole_cases(log, found, rng))
        if "clips" in args.parts and drive == "nuscenes":
            cases = (case for clip in clips(log, 10) for case in some_cases(clip, found, rng))
            report(f"{log.log_id}, 5 s of one camera", cases)
    if "simulation" in args.parts:
        report("simulated drives", simulated_cases(np.random.default_rng(0)))
