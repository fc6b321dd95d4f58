"""Checks the CUDA paths against the CPU and times them. It needs no data, download, Ray or Dagster.

python benchmarks/gpu_check.py [--device cuda] [--work DIR]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from scipy.spatial import KDTree
from splatlabel.models.denoiser import Denoiser
from splatlabel.models.denoiser.config import PRESETS
from splatlabel.models.detector import Detector
from splatlabel.models.propose import propose
from splatlabel.models.sim import simulate
from splatlabel.models.sim.teaching import lesson
from splatlabel.pipelines.training.examples import examples_of
from splatlabel.pipelines.training.loop import Schedule, Worker, train
from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig

Result = TypeVar("Result")


def timed(name: str, work: Callable[[], Result]) -> Result:
    """The second of two runs, so that compiling and warming up are left out."""
    work()
    started = time.perf_counter()
    result = work()
    print(f"{name}: {time.perf_counter() - started:.2f} s", flush=True)
    return result


def denoiser(device: torch.device, frames: int) -> None:
    drive = simulate(1_000_000, frames=frames, cameras=6)
    draft = timed("propose", lambda: propose(drive.log, drive.detections))
    devices = torch.device("cpu"), device
    ours, theirs = (timed(f"denoise on {on}", partial(Denoiser("joint", on), draft)).slots for on in devices)
    apart = KDTree(theirs.places()).query(ours[ours.score > 0.7].places())[0]
    print(f"confident boxes: median {np.median(apart):.3f} m from the CPU's, {np.mean(apart < 0.1):.1%} within 0.1 m")


def detector(device: torch.device, folder: Path, batch: int) -> None:
    """DETR-R50's architecture with random weights."""
    backbone = ResNetConfig(out_features=["stage4"])
    DetrForObjectDetection(DetrConfig(backbone_config=backbone, id2label={0: "car", 1: "person"})).save_pretrained(
        folder
    )
    DetrImageProcessor().save_pretrained(folder)
    images = list(np.random.default_rng(0).integers(256, size=(batch, 900, 1600, 3), dtype=np.uint8))
    network = Detector(str(folder), device)
    found = timed(f"detect {batch} images on {device}", lambda: network(images))[0]
    expected = Detector(str(folder), torch.device("cpu"))(images[:1])[0]
    print(f"detections of one image: {len(found)} on {device}, {len(expected)} on the CPU")
    if len(found) and len(expected):
        print(f"    median {np.median(KDTree(expected.xyxy_px).query(found.xyxy_px)[0]):.1f} px apart")


def training(device: torch.device, folder: Path, steps: int) -> None:
    examples = examples_of(lesson(1001), None, 1)
    assert examples
    train(examples, PRESETS["shipped"], Schedule(steps, autoencoder_steps=steps), folder, Worker(device, report=print))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    args = parser.parse_args()
    is_trial = args.device.type == "cpu"
    denoiser(args.device, 4 if is_trial else 40)
    detector(args.device, args.work / "detector", 1 if is_trial else 8)
    training(args.device, args.work / f"training-{time.time_ns()}", 5 if is_trial else 300)
