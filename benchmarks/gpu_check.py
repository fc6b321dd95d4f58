"""Checks the CUDA paths against the CPU and times them. It needs gsplat, but no data, download or running Ray.

python benchmarks/gpu_check.py [--device cuda] [--work DIR] [--only PART...] [--nuscenes DIR]
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from shared import parser_for
from splatlabel.models.denoiser import Denoiser
from splatlabel.models.denoiser.config import PRESETS
from splatlabel.models.detector import Detector
from splatlabel.models.propose import propose
from splatlabel.models.reconstruct.assets import View
from splatlabel.models.render import Camera, Cloud, Rendering, render
from splatlabel.models.sim import simulate
from splatlabel.models.sim.teaching import lesson
from splatlabel.pipelines.demo import DETECTIONS, save_drives
from splatlabel.pipelines.plan import Plan, Request
from splatlabel.pipelines.reconstruction import reconstruct
from splatlabel.pipelines.rendering import Renderer
from splatlabel.pipelines.run import label
from splatlabel.pipelines.runners.host import Host
from splatlabel.pipelines.settings import Settings, load_settings
from splatlabel.pipelines.training.denoiser.examples import examples_of
from splatlabel.pipelines.training.denoiser.loop import Schedule, Worker, train
from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig


def timed[Result](name: str, work: Callable[[], Result]) -> Result:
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


def save_random_detector(folder: Path) -> None:
    """With DETR-R50's architecture."""
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), id2label={0: "car", 1: "person"})
    DetrForObjectDetection(config).save_pretrained(folder)
    DetrImageProcessor().save_pretrained(folder)


def labeling(device: torch.device, folder: Path, frames: int, nuscenes: Path | None) -> None:
    """A log of scene-0103's size in a warm worker. Without that scene the figure is a sum of stages: a detector with
    random weights looks at a simulated log's images, and the other stages get the simulator's 2D boxes."""
    host = Host(device.type == "cuda")

    def seconds(source: Path, settings: Settings, **options: Any) -> dict[str, float]:
        for _ in range(2):
            (job,) = Plan(Request(str(source), mkdtemp(dir=folder), settings, **options)).steps()
            *_, outcome = host.do(job)
            assert not outcome.is_bad, outcome
        return outcome.seconds

    save_random_detector(random := folder / "detector")
    if nuscenes:
        stages = seconds(nuscenes, Settings(), log_ids=["scene-0103"])
    else:
        if not (source := folder / f"{frames}-frames").exists():  # it takes minutes, so it is kept
            save_drives([simulate(1_000_000, frames, image_width=1600, cameras=6)], unfinished := mkdtemp(dir=folder))
            Path(unfinished).rename(source)
        looking = seconds(source, load_settings(overrides={"detector": {"model": str(random)}}), until="observe")
        stages = seconds(source, Settings(), detections=str(source / DETECTIONS)) | {"observe": looking["observe"]}
    what = "scene-0103" if nuscenes else "the sum of stages"
    print(f"warm label, {what}: {sum(stages.values()):.1f} s;", *(f"{name} {s:.1f}" for name, s in stages.items()))


def detector(device: torch.device, folder: Path, batch: int) -> None:
    save_random_detector(folder)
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


def reconstruction(device: torch.device, folder: Path, frames: int, preset: str) -> None:
    """A log of scene-0103's size is fitted, and one of its views is drawn by both back ends."""
    source, out = folder / "source", str(folder / "out")
    settings = load_settings(preset=preset, overrides={"compute": {"runner": "inline"}})
    detections = save_drives([simulate(1_000_000, frames, image_width=400, cameras=6)], source)
    (outcome,) = label(Request(str(source), out, settings, detections=detections))
    *_, outcome = reconstruct(out, [outcome.log_id], settings, "benchmark")
    print(f"reconstruct --preset {preset}: {outcome.status} {outcome.detail} {outcome.seconds} {outcome.trace}")
    renderer = Renderer(out)
    piece, results = renderer.painter(renderer.scene.from_ns).piece, []
    look = next(iter(piece.cameras.values()))
    view = View("", 0, piece.route.scene_from_ego[0] @ look.ego_from_camera, look.intrinsics, 1, 1).resized(400, 225)
    for on in (torch.device("cpu"), device):
        leaves = [*Cloud.of(piece.background, on), torch.tensor(np.linalg.inv(view.scene_from_camera)).float().to(on)]
        *cloud, pose = (leaf.requires_grad_() for leaf in leaves)
        drawn = render(Cloud(*cloud), Camera(pose, view.intrinsics, view.width, view.height))
        (drawn.colour.square().sum() + drawn.disparity.sum()).backward()
        results.append([each.detach().cpu() for each in (*drawn, *(leaf.grad for leaf in leaves))])
    for name, ours, theirs in zip((*Rendering._fields, *Cloud._fields, "pose"), *results, strict=True):
        print(f"    {name}: relative difference {(ours - theirs).norm() / ours.norm():.1e}")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    parser.add_argument("--only", nargs="+", metavar="PART", help="by the names of the functions here")
    parser.add_argument("--nuscenes", type=Path, metavar="DIR", help="label scene-0103, with the real detector")
    args = parser.parse_args()
    is_trial, work = args.device.type == "cpu", args.work / str(time.time_ns())
    parts = {
        labeling: (args.work / "labeling", 1 if is_trial else 40, args.nuscenes),
        denoiser: (4 if is_trial else 40,),
        detector: (work / "detector", 1 if is_trial else 8),
        training: (work / "training", 5 if is_trial else 300),
        reconstruction: (work / "scene", *((2, "default") if is_trial else (35, "long"))),
    }
    for part, arguments in parts.items():
        if not args.only or part.__name__ in args.only:
            part(args.device, *arguments)
