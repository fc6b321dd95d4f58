"""Times the model stages on a simulated log of a given length, and prints the peak memory.

python benchmarks/long_log.py FRAMES
"""

import resource
import sys
import time

import torch
from splatlabel.models.compose import compose
from splatlabel.models.denoiser import Denoiser
from splatlabel.models.propose import propose
from splatlabel.models.sim import simulate

if __name__ == "__main__":
    denoiser = Denoiser("joint", torch.device("cpu"))
    for frames in (2, int(sys.argv[1])):  # the first run compiles
        drive = simulate(1_000_002, frames, image_width=64, cameras=6)
        detections, true_boxes = drive.detections, len(drive.truth)
        started = time.process_time()
        compose(denoiser(propose(drive.log, detections)))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{frames} frames, {true_boxes} true boxes: {time.process_time() - started:.1f} s of CPU, {peak_gb:.2f} GB")
