"""Prints the time and memory figures of docs/recordings.md.

    python benchmarks/recordings.py [--work DIR]

It writes about 1 GB of recordings, with random images and clouds of the sizes that vehicles record, and removes them.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from shared import parser_for
from splatlabel.pipelines.stages.ingest import captures
from splatlabel.storage.sources import open_source

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/recordings"))
import tape as ros

START_NS, POINTS, WIDTH, HEIGHT = 1_700_000_000 * 10**9, 65_536, 1920, 1080


def drive(seconds: int) -> ros.Tape:
    """A LiDAR at 10 Hz, a JPEG camera with distortion at 10 Hz, and poses at 100 Hz."""
    rng, tape, pose = np.random.default_rng(0), ros.Tape(), np.eye(4)
    columns = dict(zip("xyz", rng.normal(0, 20, (3, POINTS)).astype("f4"), strict=True))
    cloud = ros.cloud_message(columns | {"t": np.linspace(0, 1e8, POINTS).astype("u4")})
    pixels = cv2.resize(rng.integers(256, size=(54, 96, 3), dtype=np.uint8), (WIDTH, HEIGHT))
    image = {"format": "jpeg", "data": cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 75])[1]}
    info = {"width": WIDTH, "height": HEIGHT, "k": [1200, 0, 960, 0, 1200, 540, 0, 0, 1], "d": [-0.3, 0.1, 0, 0, 0]}
    tape.transform(START_NS, "base_link", "lidar", pose).transform(START_NS, "base_link", "camera", pose)
    for step in range(seconds * 100):
        time_ns, pose[0, 3] = START_NS + step * 10 * ros.MS, step / 10
        tape.transform(time_ns, "odom", "base_link", pose, "/tf")
        if step % 10 == 0:
            tape.add("/points", ros.CLOUD, time_ns, "lidar", cloud)
            tape.add("/camera/image_raw/compressed", ros.JPEG, time_ns, "camera", image)
            tape.add("/camera/camera_info", ros.INFO, time_ns, "camera", info | {"distortion_model": "plumb_bob"})
    return tape


def measure(path: Path) -> str:
    """In a fresh process: opening the log, and fetching every message in random order."""
    import splatlabel.storage.sources.recordings.reading  # noqa: F401

    def cpu_s(action):
        start = time.process_time()
        return action(), time.process_time() - start

    log, open_s = cpu_s(lambda: open_source(path).read(path.name))
    shuffled = np.random.default_rng(0).permutation(np.array(captures(log)))
    size, fetch_s = cpu_s(lambda: sum(len(log.sensors.content(capture)) for capture in shuffled))
    log.sensors.pixels(log.frames[0].images[0])
    image_s = cpu_s(lambda: [log.sensors.pixels(frame.images[0]).size for frame in log.frames[:10]])[1] / 10
    sweep_s = cpu_s(lambda: [len(log.sensors.points(frame.sweeps[0])) for frame in log.frames[:10]])[1] / 10
    peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return (
        f"{size / 1e6:.0f} MB, open {open_s:.2f} s, fetch {fetch_s:.2f} s, peak {peak_kb / 1e3:.0f} MB, "
        f"{image_s * 1e3:.0f} ms an image, {sweep_s * 1e3:.0f} ms a sweep"
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--work", help="where to write; by default the temporary folder")
    work = parser.parse_args().work
    for kind, name in (("ros1", "a.bag"), ("ros2", "a"), ("mcap", "a.mcap")):
        for seconds in (8, 80):
            context = multiprocessing.get_context("spawn")
            with tempfile.TemporaryDirectory(dir=work) as folder, ProcessPoolExecutor(1, context) as pool:
                path = getattr(drive(seconds), kind)(Path(folder) / name)
                print(f"{kind}, {seconds} s: {pool.submit(measure, path).result()}", flush=True)
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory(dir=work) as folder:
            for number in range(count):
                (day := Path(folder, f"car{number % 50}", f"day{number % 2000}")).mkdir(parents=True, exist_ok=True)
                (day / f"run{number}_0.bag").write_bytes(b"0")
            start = time.process_time()
            listed = len(open_source(folder).entries())
            print(f"listing {listed:,} recordings: {time.process_time() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
