"""Shows that the image-conditioned denoiser learns, by fitting a small one to a real clip from pure noise.

    python benchmarks/image_fit.py NUSCENES --work DIR

Slots stand on a 2 m ground grid, all of one size and heading: one in each cell that holds an object's centre, and as
many in random empty cells. They get no LiDAR and no 2D boxes, so image features are all that tells them apart. The
control is trained alike with the features zeroed. This is a fit to the clip, and says nothing of other clips.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from shared import parser_for
from splatlabel.models.denoiser.autoencoders import SHAPE_TOKENS, voxelise
from splatlabel.models.denoiser.checkpoint import load_network
from splatlabel.models.denoiser.config import PRESETS
from splatlabel.models.denoiser.evidence import gather_evidence
from splatlabel.models.denoiser.image_features import ImageEncoder
from splatlabel.models.denoiser.network import Latents
from splatlabel.models.denoiser.objective import targets_for
from splatlabel.models.denoiser.windows import Packer, cut_windows
from splatlabel.models.devices import best_device
from splatlabel.models.propose import propose
from splatlabel.models.propose.slots import Slots
from splatlabel.models.scene import Detections
from splatlabel.models.taxonomy import CLASSES, FAMILY, TYPICAL_SIZE_M, VEHICLE
from splatlabel.pipelines.training.denoiser.examples import Examples
from splatlabel.pipelines.training.denoiser.loop import Schedule, Worker, train
from splatlabel.storage.sources import Sampling, open_source

GRID_M, RANGE_M = 2.0, 35.0
DEVICE = best_device()


def clip_examples(root: str, frames: slice, encoder: ImageEncoder) -> Examples:
    source, rng = open_source(root, Sampling(frame_rate_hz=0)), np.random.default_rng(0)
    log = source.read(source.log_ids()[0])
    log = replace(log, frames=log.frames[frames])
    draft = propose(log, {image.path: Detections.empty() for frame in log.frames for image in frame.images})
    truth = source.truth(log)
    truth = Slots.from_boxes(truth[np.hypot(*truth.centre_m[:, :2].T) < RANGE_M], draft.scans, CLASSES)
    truth = truth[FAMILY[truth.category] == VEHICLE]
    slots, n = Slots.concatenate([truth, truth]), len(truth)
    xy = np.vstack([truth.centre_m[:, :2], truth.centre_m[:, :2] + rng.uniform(-15, 15, (n, 2))])
    xy, size = (np.floor(xy / GRID_M) + 0.5) * GRID_M, np.tile(TYPICAL_SIZE_M[0], (2 * n, 1))
    ground = np.array([draft.scans[frame].ground.at(xy[[i]])[0] for i, frame in enumerate(slots.frame)])
    slots = replace(slots, track=np.arange(2 * n), category=np.zeros(2 * n, int), size_m=size, yaw_rad=np.zeros(2 * n))
    slots = replace(slots, centre_m=np.column_stack([xy, ground + size[:, 2] / 2]), velocity_mps=np.zeros((2 * n, 2)))
    evidence, matches = gather_evidence(draft, slots)
    blind = {name: getattr(evidence, name) * 0 for name in ("rows", "num_patches", "rasters")}
    evidence = replace(evidence, **blind, patches=evidence.patches[:0], image=encoder(draft, slots, matches, {}))
    targets = targets_for(slots, truth, draft.scans)
    return Examples(evidence, replace(targets, body=targets.body.clip(max=0)), voxelise(np.zeros((1, 3)))[None])


@torch.inference_mode()
def from_pure_noise(weights: Path, examples: Examples) -> str:
    network, windows = load_network(weights, DEVICE), cut_windows(examples.evidence, 0)
    batch, target = Packer(examples.evidence).pack(windows).to(DEVICE), examples.targets_of(windows)[0].to(DEVICE)
    sizes, count = network.architecture, len(windows)
    noise = torch.randn(*windows.shape, sizes.box_latent), torch.randn(count, SHAPE_TOKENS, sizes.shape_latent)
    out = network(batch, Latents(*(part.to(DEVICE) for part in noise)), torch.ones(count, device=DEVICE))
    error = (out.offset_m - target.box[..., :3] * batch.size_m[..., 1:2].sqrt())[target.exists][:, :2].norm(dim=1)
    right = ((out.exists > 0) == target.exists)[batch.valid].float()
    return (
        f"centre error {error.mean():.2f} m over {len(error)} vehicles; right about {right.mean():.0%} of {count} slots"
    )


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("nuscenes")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    encoder = ImageEncoder(str(PRESETS["small"].image_encoder), DEVICE)
    seen = clip_examples(args.nuscenes, slice(28, 32), encoder)
    control = replace(seen, evidence=replace(seen.evidence, image=seen.evidence.image * 0))
    architecture = replace(PRESETS["small"], width=64, depth=2, image_channels=encoder.channels)
    for name, examples in (("with image features", seen), ("control", control)):
        folder = args.work / name.replace(" ", "-")
        train(examples, architecture, Schedule(args.steps, autoencoder_steps=300, batch=32), folder, Worker(DEVICE))
        print(f"{name}: {from_pure_noise(folder / 'weights.safetensors', examples)}", flush=True)
