"""Prints every accuracy figure of docs/results.md.

    python benchmarks/accuracy.py --data DATA --judge score.py --work DIR [PART]...

DATA holds nuscenes/ (scene-0103), kitti/ (raw drive 0001), kitti-truth/ and centerpoint-scene-0103.json. The judge is a
script that takes annotated tables and an output folder and prints nuScenes' metrics as JSON. The `simulation` part
needs neither. DIR keeps the outputs and the 2D detections, so a second run is quick.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.common.data_classes import EvalBoxes
from nuscenes.eval.common.utils import center_distance
from nuscenes.eval.detection.algo import accumulate, calc_ap
from nuscenes.eval.detection.data_classes import DetectionBox
from scipy.spatial import KDTree
from shared import judged, observed, parser_for, splatlabel
from splatlabel.models.compose import compose, compose_boxes
from splatlabel.models.denoiser import Denoiser
from splatlabel.models.drive import DriveLog
from splatlabel.models.geometry import transform, turn
from splatlabel.models.points import containment
from splatlabel.models.propose import Draft, propose
from splatlabel.models.propose.scans import frame_points
from splatlabel.models.propose.slots import Slots
from splatlabel.models.propose.upkeep import resample
from splatlabel.models.scene import Boxes
from splatlabel.models.sim import simulate
from splatlabel.models.taxonomy import CLASSES
from splatlabel.pipelines.evaluation.compare import in_view
from splatlabel.storage.sources import open_source

PROTOCOL = config_factory("detection_cvpr_2019")
ABLATIONS = Path(__file__).parent / "ablations"
SEEDS = range(1_000_000, 1_000_030)  # training never draws these
WITHHOLD_EVERY = 4
CPU = torch.device("cpu")


def report(name: str, figures: dict[str, Any]) -> None:
    classes = {key: figures.pop(key) for key in list(figures) if isinstance(figures[key], dict)}
    print(f"{name}:", *(f"{key} {value}" for key, value in figures.items() if key != "mAP"), sep="  ")
    for key in (key for key in CLASSES if key in classes):
        print(f"    {key}:", *(f"{metric} {value}" for metric, value in classes[key].items()), sep="  ", flush=True)


def label(args: argparse.Namespace, name: str, drive: str, *options: str | Path) -> None:
    out = args.work / name.replace(" ", "-")
    places = args.data / drive, "--out", out, "--cache", args.work / "cache"
    splatlabel("backfill", *places, "--runner", "inline", *options, is_quiet=True)
    report(name, judged(args.judge, args.data / ("kitti-truth" if drive == "kitti" else drive), out))


def real(args: argparse.Namespace) -> None:
    for drive in ("nuscenes", "kitti"):
        for mode in ("joint", "boxes-only", "off"):
            label(args, f"{drive} {mode}", drive, "--denoiser", mode)


def cameras(args: argparse.Namespace) -> None:
    for drive in ("nuscenes", "kitti"):
        for mode in ("joint", "off"):
            label(args, f"{drive} cameras {mode}", drive, "--sensors", "camera", "--denoiser", mode)


def proposals(args: argparse.Namespace) -> None:
    theirs = args.data / "centerpoint-scene-0103.json"
    report("CenterPoint", judged(args.judge, args.data / "nuscenes", theirs))
    label(args, "CenterPoint as proposals", "nuscenes", "--proposals", theirs)


def ablations(args: argparse.Namespace) -> None:
    for weights in sorted(ABLATIONS.glob("*.safetensors")):
        settings = args.work / f"{weights.stem}.yaml"
        settings.write_text(json.dumps({"denoiser": {"weights": str(weights.resolve())}}))
        label(args, f"nuscenes {weights.stem}", "nuscenes", "--config", settings)


def _distances(draft: Draft, log: DriveLog, truth: Boxes, withheld: range) -> Iterator[np.ndarray]:
    """For each true box of the withheld frames: from its points to the nearest of the objects' Gaussians."""
    scene = compose(draft)
    slots = Slots.from_boxes(scene.boxes, draft.scans, draft.classes)
    for index in withheld:
        posed = []
        for track in (t for t in slots.tracks() if t.track[0] in scene.splats.objects and index in t.frame):
            box = resample(track, np.array([index]), draft.scans, draft.times_s)
            if box.score[0] >= 0.1:
                posed.append(turn(scene.splats.objects[box.track[0]].mean_m, box.yaw_rad[0]) + box.centre_m[0])
        true = Slots.from_boxes(truth[truth.frame == index], draft.scans, CLASSES)
        points = frame_points(log, log.frames[index], draft.scans[index].scene_from_world)[0]
        owner = containment(
            points, true.centre_m + np.array([0, 0, 0.1]), true.size_m - [0, 0, 0.2], true.yaw_rad
        ).owner
        distance = KDTree(np.concatenate(posed)).query(points[owner >= 0])[0].clip(max=1.0)
        yield from (distance[owner[owner >= 0] == box] for box in np.unique(owner[owner >= 0]))


def gaussians(args: argparse.Namespace) -> None:
    """Every fourth sweep is withheld. Distances are capped at 1 m, so that a missed object does not swamp the mean."""
    log, detections = observed(args.data / "nuscenes", args.work / "cache")
    truth, withheld = open_source(args.data / "nuscenes").truth(log), range(2, len(log.frames) - 1, WITHHOLD_EVERY)
    truth = truth[np.hypot(*truth.centre_m[:, :2].T) < 50]
    frames = tuple(replace(frame, sweeps=()) if index in withheld else frame for index, frame in enumerate(log.frames))
    draft = propose(replace(log, frames=frames), detections)
    for mode, result in (("off", draft), ("joint", Denoiser("joint", CPU)(draft))):
        boxes = list(_distances(result, log, truth, withheld))
        by_point, by_box = np.concatenate(boxes).mean(), np.mean([box.mean() for box in boxes])
        print(f"withheld sweeps, {mode}: mean over points {by_point:.4f} m, over {len(boxes)} boxes {by_box:.4f} m")


def _add(found: EvalBoxes, log: DriveLog, boxes: Boxes) -> None:
    limit = np.array([PROTOCOL.class_range[name] for name in boxes.category])
    boxes = boxes[(boxes.num_points != 0) & (boxes.score >= 0.1) & (np.hypot(*boxes.centre_m[:, :2].T) < limit)]
    for index, frame in enumerate(log.frames):
        own = boxes[boxes.frame == index]
        own = own[in_view(frame, transform(frame.world_from_ego, own.centre_m))]
        rows = zip(own.centre_m, own.size_m, own.category.tolist(), own.score.tolist(), strict=True)
        found.add_boxes(
            frame.frame_id,
            [
                DetectionBox(frame.frame_id, c, s, (1, 0, 0, 0), detection_name=n, detection_score=p)
                for c, s, n, p in rows
            ],
        )


def simulation(args: argparse.Namespace) -> None:
    """Rigs that see all round, or have one camera and are scored where it looks."""
    denoisers = {mode: Denoiser(mode, CPU) for mode in ("joint", "boxes-only")}  # type: ignore[arg-type]
    denoisers |= {
        path.stem: Denoiser("joint", CPU, path)
        for path in sorted(ABLATIONS.glob("*.safetensors"))
        if "ablations" in args.parts
    }
    truth, found = EvalBoxes(), {name: EvalBoxes() for name in [*denoisers, "off"]}
    for number, seed in enumerate(SEEDS[: args.drives]):
        drive = simulate(seed, frames=24, cameras=(6, 7, 6, 1)[number % 4])
        draft = propose(drive.log, drive.detections)
        _add(truth, drive.log, drive.truth)
        for name, boxes in found.items():
            _add(boxes, drive.log, compose_boxes(denoisers[name](draft) if name in denoisers else draft))
    print(
        "simulation, true boxes:",
        *(f"{c} {sum(box.detection_name == c for box in truth.all)}" for c in CLASSES),
        sep="  ",
    )
    for name, boxes in found.items():
        curves = {c: [accumulate(truth, boxes, c, center_distance, d) for d in PROTOCOL.dist_ths] for c in CLASSES}
        scores = {
            c: np.mean([calc_ap(curve, PROTOCOL.min_recall, PROTOCOL.min_precision) for curve in curves[c]])
            for c in CLASSES
        }
        print(f"simulation {name}, AP:", *(f"{c} {score:.3f}" for c, score in scores.items()), sep="  ", flush=True)


PARTS = {part.__name__: part for part in (real, cameras, proposals, gaussians, ablations, simulation)}

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--judge", type=Path)
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    parser.add_argument("--drives", type=int, default=12, help="simulated drives, up to 30; default: %(default)s")
    arguments = parser.parse_args()
    arguments.parts = arguments.parts or list(PARTS)
    if set(arguments.parts) - set(PARTS) or (
        arguments.parts != ["simulation"] and not (arguments.data and arguments.judge)
    ):
        parser.error("give --data and --judge, and only the parts that --help lists")
    arguments.work.mkdir(parents=True, exist_ok=True)
    for wanted in arguments.parts:
        PARTS[wanted](arguments)
