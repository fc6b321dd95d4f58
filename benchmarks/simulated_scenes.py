"""Measures `reconstruct` where the truth is known.

python benchmarks/simulated_scenes.py variants --work DIR   each variant's views 3 m beside the path
python benchmarks/simulated_scenes.py length --work DIR     time and memory for a log, and one ten times as long
"""

import json
import shutil
import time
from pathlib import Path

import numpy as np
from scenes import VARIANTS
from scipy.spatial.transform import Rotation
from shared import parser_for, splatlabel
from splatlabel.models.geometry import pose_from
from splatlabel.models.reconstruct.metrics import psnr
from splatlabel.models.sim import SimulatedDrive, simulate
from splatlabel.models.sim.drive import LANE_WIDTH_M
from splatlabel.pipelines.demo import save_drives
from splatlabel.pipelines.rendering import Renderer
from splatlabel.storage.user_files.lanes import encode_lanes

SEEDS, SHIFT_M = (1_000_000,), 3.0


def labelled(drive: SimulatedDrive, folder: Path) -> Path:
    if not (folder / "out").exists():
        options = "--detections", save_drives([drive], folder / "source"), "--runner", "inline"
        splatlabel("label", folder / "source", "--out", folder / "out", *options)
    return folder / "out"


def fitted(out: Path, name: str, settings: dict[str, object]) -> Path:
    shutil.copytree(out, copy := out.with_name(name), dirs_exist_ok=True)
    (config := out.with_name(f"{name}.yaml")).write_text(json.dumps({"reconstruct": settings}))
    started, gigabytes = time.perf_counter(), splatlabel("reconstruct", copy, "--config", config, "--runner", "inline")
    print(f"{out.parent.name} {name}: {time.perf_counter() - started:.0f} s, {gigabytes:.2f} GB", flush=True)
    return copy


def variants(work: Path) -> None:
    for seed in SEEDS:
        drive, folder, views = simulate(seed, 16, image_width=320, cameras=6), work / str(seed), []
        out = labelled(drive, folder)
        (folder / "lanes.json").write_bytes(encode_lanes(drive.lane_lines(), LANE_WIDTH_M))
        side = -np.sign(drive.world.street.ego_path[0, 1])  # towards the road's middle
        shift = pose_from(Rotation.identity(), np.array([0, side * SHIFT_M, 0]))
        for image in (image for frame in drive.log.frames[1::2] for image in frame.images):
            camera, _, time_s = drive.view(image)
            true = drive.world.picture(
                camera, drive.true_pose(image.timestamp_ns) @ shift @ camera.ego_from_camera, time_s
            )
            pose = image.world_from_ego @ shift @ image.ego_from_sensor
            views.append((true, (image.sensor, image.timestamp_ns, pose, image.intrinsics, image.width, image.height)))
        for name in (name for name in VARIANTS if name not in ("default", "long")):
            renderer = Renderer(copy := fitted(out, name, VARIANTS[name][1]))
            errors = [np.square((renderer.picture(*view) - true.astype(float)) / 255).mean() for true, view in views]
            splatlabel("evaluate", copy, "--scenes", "--samples", 0, "--lanes", folder / "lanes.json")
            print(f"{seed} {name}: {np.mean(list(map(psnr, errors))):.2f} dB beside the path", flush=True)


def length(work: Path) -> None:
    for frames in (40, 400):
        drive = simulate(SEEDS[0], frames, image_width=128, cameras=6)
        fitted(labelled(drive, work / f"{frames}-frames"), "fit", {"passes": 1})


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=("variants", "length"))
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    args = parser.parse_args()
    {"variants": variants, "length": length}[args.part](args.work)
