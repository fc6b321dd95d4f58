"""Labels a simulated log of the usual length and one ten times as long, and compares their time and memory.

python benchmarks/long_log.py FOLDER [FRAMES]
"""

import os
import subprocess
import sys
import uuid
from multiprocessing import get_context
from pathlib import Path

USUAL_FRAMES = 40  # a nuScenes scene's keyframes
SPLATLABEL = Path(sys.executable).with_name("splatlabel")


def save(frames: int, source: Path) -> None:
    from splatlabel.models.sim import simulate
    from splatlabel.pipelines.demo import save_drives

    save_drives([simulate(1_000_002, frames, image_width=160, cameras=6)], source)


def measure(folder: Path, frames: int) -> tuple[float, float]:
    """CPU seconds and peak GB of the whole command. The simulator has a process of its own, and does not count."""
    source = folder / f"source-{frames}"
    if not source.exists():
        simulator = get_context("spawn").Process(target=save, args=(frames, source))
        simulator.start()
        simulator.join()
    options = "--out", folder / f"out-{uuid.uuid4().hex[:8]}", "--detections", source / "detections.json"
    _, status, usage = os.wait4(subprocess.Popen([SPLATLABEL, "label", source, *options, "--runner", "inline"]).pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


if __name__ == "__main__":
    usual = int(sys.argv[2]) if sys.argv[2:] else USUAL_FRAMES
    lengths = 2, 2, usual, 10 * usual  # the first run compiles, and the second shows the cost of starting
    _, start, short, long = (measure(Path(sys.argv[1]), frames) for frames in lengths)
    for frames, (seconds, peak_gb) in zip(lengths[1:], (start, short, long), strict=True):
        print(f"{frames} frames: {seconds:.0f} s of CPU, {peak_gb:.2f} GB")
    print(f"Ten times the length takes {long[0] / short[0]:.1f} times the time and {long[1] / short[1]:.2f} the memory")
