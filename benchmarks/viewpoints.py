"""The experiment of docs/detector.md: what our labels and novel views are worth to the reference detector.

    python benchmarks/viewpoints.py --work DIR [--minutes M] [RUN]...

It simulates and labels drives, trains all runs side by side on one device, and scores them on other drives through six
rigs. DIR keeps the drives, about 25 MB each, and every run's state: repeat the command to go on. The device holds all
drives. The defaults suit a CPU. With --minutes, training begins while drives are still being made, and both are cut to
fit the time; all runs still get the same drives and the same number of steps.
"""

import json
import os
import time
from collections import deque
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import viewpoint_drives as drives
from shared import parser_for
from splatlabel.models.devices import best_device
from splatlabel.models.reference.batch import Batch
from splatlabel.models.reference.config import Architecture
from splatlabel.models.reference.network import Found, Network
from splatlabel.models.reference.optics import picked
from splatlabel.models.reference.scoring import score
from splatlabel.models.taxonomy import CLASSES
from splatlabel.pipelines.cli.train import image_size
from splatlabel.pipelines.runners.memory import keep_freed_memory
from splatlabel.pipelines.training.detector.run import pretrained_resnet
from splatlabel.pipelines.training.detector.trainer import Recipe, Trainer


class Run(NamedTuple):
    labels: str = "ours"
    novel_views: bool = False
    memory: bool = False
    distillation: bool = False
    seeds: int = 1


RUNS = {
    "plain": Run(seeds=2),
    "full": Run(novel_views=True, memory=True, distillation=True, seeds=2),
    "true-labels": Run("true", seeds=2),
    "views": Run(novel_views=True),
    "views+memory": Run(novel_views=True, memory=True),
    "views+distillation": Run(novel_views=True, distillation=True),
}
COLUMNS = {
    "mAP": ["map"],
    "Car AP": ["ap", "car"],
    "mAP within 30 m": ["near", "map"],
    "Car AP within 30 m": ["near", "ap", "car"],
    "Forecast error (m)": ["forecast_error_m"],
    "L2 (m)": ["plan_l2_m"],
    "Collisions (%)": ["collision_rate"],
}
FIRST_DRIVES, DRIVES_SHARE = 8, 0.74  # with --minutes: training waits for so many, and none begins after this share
WORTH_COMPILING = 1000  # steps
REPORT_EVERY, SAVE_EVERY_S, TEST_BATCH, NEAR_M = 200, 300.0, 50, 30.0


class Pool:
    """The training frames on the device. It grows as drives are finished."""

    def __init__(self, pending: list[Future], device: torch.device) -> None:
        self.pending, self.device = deque(pending), device
        self.frames: drives.Drive = {}
        self.logs: list[range] = []

    def fill(self, least: float = 0) -> None:
        while self.pending and (len(self.logs) < least or self.pending[0].done()):
            if path := self.pending.popleft().result():
                for kind, frames in drives.load(path, self.device).items():
                    self.frames.setdefault(kind, []).extend(frames)
                self.logs.append(range(len(self.frames["ours"]))[-drives.TRAINING_FRAMES :])

    def batch(self, run: Run, indices: list[int], step: int) -> Batch:
        views = [run.labels, f"novel{step % drives.NOVEL_VIEWS}"][: 1 + run.novel_views]
        return Batch.stack([self.frames[kind][index] for kind in views for index in indices])


def train(trainers: dict[tuple[str, int], Trainer], pool: Pool, steps: int, until_s: float) -> None:
    clips, started = {key: trainer.clips() for key, trainer in trainers.items()}, time.time()
    step, saved = min(trainer.done for trainer in trainers.values()), started
    for key, trainer in trainers.items():
        for _ in range(trainer.done):
            clips[key].step(pool.logs)
    while (progress := max((step + 0.5) / steps, (time.time() - started) / max(until_s - started, 1))) < 1:
        pool.fill()
        step += 1
        due = {key: trainer for key, trainer in trainers.items() if trainer.done < step}
        for key, trainer in due.items():
            if trainer.stream:
                trainer.stream.synchronize()  # or the host would run ahead of the clock
            indices, draw = clips[key].step(pool.logs)
            with torch.cuda.stream(trainer.stream):
                trainer.step(pool.batch(RUNS[key[0]], indices, step), draw, progress)
        if step % min(REPORT_EVERY, steps) == 0:
            figures = (f"{name} {trainer.report()['loss']:.2f}" for (name, _), trainer in due.items())
            print(f"step {step}, {time.time() - started:.0f} s, {len(pool.logs)} drives:", *figures, flush=True)
        if time.time() - saved > SAVE_EVERY_S:
            for trainer in trainers.values():
                trainer.save()
            saved = time.time()


def scores(network: Network, tests: list[list[Batch]]) -> dict[str, Any]:
    """Each drive begins with an empty memory."""
    found, labels = [], []
    for start in range(0, len(tests), TEST_BATCH):
        memory = None
        for frames in zip(*tests[start : start + TEST_BATCH], strict=True):
            each, memory = network.detect(batch := Batch.stack(frames), memory)
            found.append(each)
            labels.append(batch._replace(images=batch.time_s))
    everything, truth = (
        Found(*map(torch.cat, zip(*found, strict=True))),
        Batch(*map(torch.cat, zip(*labels, strict=True))),
    )
    near, width = (
        truth._replace(covered_range_m=truth.covered_range_m.clamp(max=NEAR_M)),
        network.architecture.image_size[0],
    )
    return score(everything, truth, CLASSES, width) | {"near": score(everything, near, CLASSES, width)}


def label_scores(pool: Pool, width: int) -> dict[str, Any]:
    """Our accepted labels of some training frames, judged as a detector would be."""
    ours, true = (Batch.stack(pool.frames[kind][:: len(pool.logs) // 30 + 1]) for kind in ("ours", "true"))
    travel = ours.future[..., :2] - ours.boxes[:, :, None, :2]
    order = ours.weight.argsort(descending=True)
    found = (picked(field, order) for field in (ours.boxes, ours.category, ours.weight, ours.velocity, travel))
    return score(Found._make([*found, ours.ego_future]), true, CLASSES, width)


def figure(results: dict[str, Any], run: str, rigs: list[str], *path: str) -> np.ndarray:
    """For each seed, the mean over the rigs."""
    values = [[seed[rig] for rig in rigs] for seed in results["runs"][run]]
    for key in path:
        values = [[each.get(key, np.nan) for each in seed] for seed in values]
    return np.mean(values, 1)


def _table(head: list[str], rows: list[list[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)), sep="\n")


def report(results: dict[str, Any]) -> None:
    """In Markdown. Two seeds are given as their mean, and how far each lies from it."""
    original, moved, runs = ["original"], list(drives.VR_DRIVE), results["runs"]

    def cell(run: str, rigs: list[str], *path: str) -> str:
        values = figure(results, run, rigs, *path) * (100 if "collision" in path[0] else 1)
        return f"{values.mean():.3f}" + (f" ± {np.ptp(values) / 2:.3f}" if len(values) > 1 else "")

    print("{steps} steps for each run, {drives} training drives, {test_drives} test drives.".format_map(results))
    for rigs, title in ((original, "Original rig"), (moved, "Mean of the five rigs")):
        _table([title, *COLUMNS], [[run, *(cell(run, rigs, *path) for path in COLUMNS.values())] for run in runs])
    for title in ("mAP", "L2 (m)"):
        rows = [[run, *(cell(run, [rig], *COLUMNS[title]) for rig in drives.RIGS)] for run in runs]
        _table([title, *drives.RIGS], rows)
    blind = (cell(next(iter(runs)), original, f"blind_{name}") for name in ("plan_l2_m", "collision_rate"))
    print("\nThe blind plan has an L2 of {} m and {}% collisions.".format(*(each.split()[0] for each in blind)))
    if labels := results.get("labels"):
        print(f"Our accepted labels themselves have mAP {labels['map']:.3f} and car AP {labels['ap']['car']:.3f}.")
    for title in ("mAP", "mAP within 30 m") if runs.keys() >= {"plain", "true-labels"} else ():
        ours, true = (figure(results, run, original, *COLUMNS[title]).mean() for run in ("plain", "true-labels"))
        print(f"Our labels give {ours / true:.1%} of the {title} that true labels give.")
    for title in ("mAP", "mAP within 30 m", "L2 (m)") if runs.keys() >= {"plain", "full"} else ():
        plain, full = (
            (figure(results, run, moved, *COLUMNS[title]) - figure(results, run, original, *COLUMNS[title])).mean()
            for run in ("plain", "full")
        )
        print(f"On the five rigs {title} changes by {plain:+.3f} plain and {full:+.3f} full: {full / plain:.0%}.")


def _become_worker() -> None:
    os.nice(5)
    torch.set_num_threads(1)
    keep_freed_memory()


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"of {', '.join(RUNS)}; by default all")
    parser.add_argument("--work", type=Path, required=True, metavar="DIR")
    parser.add_argument("--drives", type=int, default=110)
    parser.add_argument("--test-drives", type=int, default=40)
    parser.add_argument("--steps", type=int, default=2200)
    parser.add_argument("--minutes", type=float, default=np.inf, help="from the start until training ends")
    parser.add_argument("--image-size", type=image_size, default="320x128")
    parser.add_argument("--seeds", type=int, default=2, help="at most, for each run")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    parser.add_argument("--width", type=int, default=96, help="of the features; also the number of queries")
    parser.add_argument("--backbone", default="timm/test_resnet.r160_in1k")
    args, started = parser.parse_args(), time.time()
    (folder := args.work / "drives-{}x{}".format(*args.image_size)).mkdir(parents=True, exist_ok=True)
    # The workers are forked before this process touches a GPU.
    workers = max(len(os.sched_getaffinity(0)) - 1, 1)
    with ProcessPoolExecutor(workers, get_context("fork"), _become_worker) as makers:
        end_s, last_s = started + 60 * args.minutes, started + 60 * args.minutes * DRIVES_SHARE
        place = args.image_size, folder
        pending = [makers.submit(drives.training_drive, number, *place, last_s) for number in range(args.drives)]
        pending_tests = [makers.submit(drives.test_drive, number, *place, end_s) for number in range(args.test_drives)]
        device, trainers = best_device(), {}
        is_long_on_cpu = device.type == "cpu" and args.steps >= WORTH_COMPILING
        backbone, resnet = pretrained_resnet(args.backbone)
        for name, run in ((name, RUNS[name]) for name in args.runs or RUNS):
            architecture = Architecture(CLASSES, args.image_size, backbone, args.width, args.width, memory=run.memory)
            for seed in range(min(run.seeds, args.seeds)):
                recipe = Recipe(args.batch, args.learning_rate, run.novel_views, run.distillation, seed, is_long_on_cpu)
                trainers[name, seed] = Trainer(architecture, recipe, resnet, args.work / f"{name}-{seed}", device)
        pool = Pool(pending, device)
        pool.fill(FIRST_DRIVES if np.isfinite(args.minutes) else np.inf)
        train(trainers, pool, args.steps, end_s)
        tests = [drives.load(path, device) for each in pending_tests if (path := each.result())]
    for trainer in trainers.values():
        trainer.save()
    # For so few batches, searching and compiling would take longer than they save.
    torch.backends.cudnn.benchmark = False
    torch.compiler.set_stance("force_eager")
    results: dict[str, Any] = {"steps": min(trainer.done for trainer in trainers.values()), "drives": len(pool.logs)}
    results |= {"test_drives": len(tests), "labels": label_scores(pool, args.image_size[0]), "runs": {}}
    for (name, _), trainer in trainers.items():
        with torch.cuda.stream(trainer.stream):
            by_rig = {rig: scores(trainer.network.eval(), [test[rig] for test in tests]) for rig in drives.RIGS}
        results["runs"].setdefault(name, []).append(by_rig)
        (args.work / "results.json").write_text(json.dumps(results))
    report(results)


if __name__ == "__main__":
    main()
