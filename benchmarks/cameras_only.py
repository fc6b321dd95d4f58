"""Prints how far the scores of labels without LiDAR can be trusted under hard conditions, on simulated drives.

    python benchmarks/cameras_only.py [CONDITION]... [--drives N]

The survey of the video is simulated from the truth, with errors, except under `rendered`. A box is right when a true
box of its class lies within 1 m; each true box counts once. benchmarks/accuracy.py has the real drives.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np
import torch
from shared import parser_for
from splatlabel.models.calibration import Calibration
from splatlabel.models.compose import compose_boxes
from splatlabel.models.denoiser import Denoiser
from splatlabel.models.propose.proposal import prepare, propose_from
from splatlabel.models.scene import Boxes
from splatlabel.models.sim import simulate
from splatlabel.models.sim.drive import SimulatedDrive
from splatlabel.models.sim.video import simulated_looks, simulated_survey
from splatlabel.models.video import SurveyedFrame
from splatlabel.pipelines.evaluation.compare import match

CONDITIONS = ("driving", "standing", "night", "slope", "half", "rendered")
FRAMES, RANGE_M, STEEP = 20, 50.0, 0.04


def drives(condition: str) -> Iterator[SimulatedDrive]:
    for seed in count(1_000_000):  # training never draws these
        drive = simulate(seed, FRAMES, image_width=640 if condition == "rendered" else None, cameras=6)
        poses = np.array([drive.true_pose(frame.timestamp_ns) for frame in drive.log.frames])
        driven_m, is_steep = np.linalg.norm(poses[-1, :3, 3] - poses[0, :3, 3]), np.abs(poses[:, 2, 0]).mean() > STEEP
        if driven_m < 0.5 if condition == "standing" else driven_m > 20 and (is_steep or condition != "slope"):
            yield drive


def label(drive: SimulatedDrive, condition: str, denoiser: Denoiser) -> Boxes:
    rng, frames, swept = np.random.default_rng(drive.seed), drive.log.frames, FRAMES // 2 * (condition == "half")
    log = replace(drive.log, frames=frames[:swept] + tuple(replace(frame, sweeps=()) for frame in frames[swept:]))
    survey = simulated_survey(drive, log, rng)
    if condition == "night":
        bare = {index: SurveyedFrame(frame.surveyed_from_world) for index, frame in survey.frames.items()}
        survey = replace(survey, frames=bare, ego_height_m=rng.normal(survey.ego_height_m, 0.15), ego_height_std_m=0.15)
    known = () if condition == "rendered" else (survey, simulated_looks(drive, rng))
    boxes = compose_boxes(denoiser(propose_from(log, prepare(log, drive.detections, *known))))
    return boxes[boxes.frame >= swept]


def judge(boxes: Boxes, truth: Boxes) -> list[tuple[float, bool]]:
    """The score of each box, and whether it is right. A box on an object that LiDAR would not hit is left out."""
    hits = match(boxes, truth).tolist()
    return [(score, hit >= 0) for score, hit in zip(boxes.score, hits, strict=True) if hit < 0 or truth.num_points[hit]]


def measure(condition: str, number: int, denoiser: Denoiser) -> None:
    judged, objects = [], 0
    for drive in islice(drives(condition), number):
        boxes, truth = label(drive, condition, denoiser), drive.truth
        boxes = boxes[(boxes.score >= 0.1) & (np.hypot(*boxes.centre_m[:, :2].T) < RANGE_M)]
        judged += judge(boxes, truth)
        is_asked = (truth.frame >= FRAMES // 2 * (condition == "half")) & (truth.num_points > 0)
        objects += (is_asked & (np.hypot(*truth.centre_m[:, :2].T) < RANGE_M)).sum()
    score, right = np.array(judged).T
    accepted = right[score >= Calibration().threshold]
    error = np.abs(np.bincount(np.minimum(score * 10, 9).astype(int), right - score)).sum() / len(score)
    print(
        f"{condition}: precision {accepted.mean():.3f}  recall {accepted.sum() / objects:.3f}  "
        f"calibration error {error:.3f}  mean score {score.mean():.3f}  right {right.mean():.3f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("conditions", nargs="*", metavar="CONDITION", help=f"of {', '.join(CONDITIONS)}; default: all")
    parser.add_argument("--drives", type=int, default=4, help="for each condition; default: %(default)s")
    args = parser.parse_args()
    if set(args.conditions) - set(CONDITIONS):
        parser.error("give only the conditions that --help lists")
    for wanted in args.conditions or CONDITIONS:
        measure(wanted, args.drives, Denoiser("joint", torch.device("cpu")))
