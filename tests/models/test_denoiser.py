import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from splatlabel.models.denoiser import Denoiser, checkpoint, flow, sightlines
from splatlabel.models.denoiser.augmentation import reflect
from splatlabel.models.denoiser.autoencoders import voxelise
from splatlabel.models.denoiser.config import PRESETS
from splatlabel.models.denoiser.evidence import PARITY, gather_evidence
from splatlabel.models.denoiser.network import Latents, Network
from splatlabel.models.denoiser.objective import BatchTargets
from splatlabel.models.denoiser.windows import Packer, cut_windows
from splatlabel.models.propose.proposal import prepare, propose_from
from splatlabel.models.saving import save_weights
from splatlabel.models.sim import simulate
from splatlabel.models.sim.teaching import third_party_boxes
from splatlabel.models.sim.video import simulated_looks, simulated_survey
from splatlabel.models.weights import weights_path

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def drive():
    return simulate(4, frames=11, cameras=3)


@pytest.fixture(scope="module")
def draft(drive):
    """Its LiDAR fails halfway."""
    rng, frames = np.random.default_rng(0), drive.log.frames
    log = replace(drive.log, frames=frames[:5] + tuple(replace(frame, sweeps=()) for frame in frames[5:]))
    scans = prepare(log, drive.detections, simulated_survey(drive, log, rng), simulated_looks(drive, rng))
    return propose_from(log, scans, third_party_boxes(drive, rng))


@pytest.fixture(scope="module")
def evidence(draft):
    return gather_evidence(draft, draft.slots)[0]


@pytest.fixture(scope="module")
def network():
    return checkpoint.load_network(weights_path("joint"), CPU)


@pytest.mark.parametrize("shift", range(4))
def test_windows_cover_every_row_and_stay_within_a_track(evidence, shift):
    windows = cut_windows(evidence, shift)
    lengths = np.bincount(evidence.track)[evidence.track]
    assert (np.bincount(windows[windows >= 0]) >= np.where(lengths > 8, 2, 1)).all()
    assert ((evidence.track[windows] == evidence.track[windows[:, :1]]) | (windows < 0)).all()


def test_turning_examples_round_equals_gathering_them_turned_round(draft, evidence):
    turned = gather_evidence(draft, replace(draft.slots, yaw_rad=draft.slots.yaw_rad + np.pi))[0]
    windows = cut_windows(evidence, 0)
    yes, target = (
        torch.ones(len(windows), dtype=bool),
        BatchTargets(*(torch.zeros(len(windows), 8, k) for k in (1, 7, 1, 1, 2))),
    )
    ours, theirs = (Packer(each).pack(windows).to(CPU) for each in (evidence, turned))
    ours = reflect(ours, target, ~yes, yes)[0]
    assert (ours.rows - theirs.rows).abs().mean((0, 1)).max() < 0.005
    assert (ours.raster - theirs.raster).abs().mean() < 0.005
    torch.testing.assert_close(ours.pose, theirs.pose, atol=1e-3, rtol=0)


def predict(network, batch, shape=0.0):
    count, sizes = len(batch.valid), network.architecture
    noisy = Latents(torch.zeros(count, 8, sizes.box_latent), torch.full((count, 4, sizes.shape_latent), shape))
    with torch.no_grad():
        return network(batch.to(CPU), noisy, torch.full((count,), 0.5))


def test_padding_and_company_in_a_batch_change_nothing(network, evidence):
    packer = Packer(evidence)
    windows = np.concatenate(packer.batches(cut_windows(evidence, 0), 64))
    alone, together = (predict(network, packer.pack(windows[rows])) for rows in ([40], [40, -1]))
    torch.testing.assert_close(
        alone.offset_m[0][windows[40] >= 0], together.offset_m[0][windows[40] >= 0], atol=0.03, rtol=0
    )


def test_gaussians_and_boxes_inform_each_other(network, evidence):
    batch = Packer(evidence).pack(cut_windows(evidence, 0)[:32])
    plain = predict(network, batch)
    assert (predict(network, batch, shape=2.0).offset_m - plain.offset_m).abs().max() > 0.01
    assert (
        predict(network, batch._replace(rows=batch.rows.roll(7, 0))).clean.shape - plain.clean.shape
    ).abs().max() > 0.1


def test_the_autoencoders_return_what_they_were_given(network, drive):
    generator = torch.Generator().manual_seed(0)
    boxes = torch.randn(64, 1, 7, generator=generator).expand(-1, 8, -1) * torch.tensor(
        [0.3, 0.3, 0.1, 0.1, 0.1, 0.1, 2]
    )
    category = torch.randint(6, (64, 1), generator=generator).expand(-1, 8)
    with torch.no_grad():
        decoded = network.box_autoencoder.decode(network.box_autoencoder.encode(boxes, category, category >= 0))
        surface = drive.world.surface(car := np.flatnonzero(drive.world.category == 0)[0], 3000, 0)
        voxels = torch.from_numpy(voxelise(2 * surface / drive.world.size_m[car]))[None] / 255
        solid = network.shape_autoencoder.decode(network.shape_autoencoder.encode(voxels))[:, 0] > 0
    assert (decoded.offset - boxes[..., :3]).abs().mean() < 0.02
    assert (decoded.front[..., 1] - boxes[..., 6].sin()).abs().mean() < 0.03
    assert (decoded.classes.argmax(-1) == category).all()
    assert (solid == (voxels[:, 0] > 0)).float().mean() > 0.8


def test_the_curriculum_moves_from_low_noise_to_pure_noise():
    torch.manual_seed(0)
    early, middle, late = (flow.training_levels(4000, progress, True) for progress in (0.05, 0.15, 0.5))
    assert early.max() <= 0.8
    assert ((middle > 0.65) & (middle < 0.9)).float().mean() > 0.6
    assert (late == 1).float().mean() > 0.2
    assert flow.sampling_levels(3) == pytest.approx([1, 10 / 11, 5 / 7])


def test_the_largest_preset_has_the_size_of_the_papers_model():
    with torch.device("meta"):
        network = Network(replace(PRESETS["paper"], image_channels=384))
    assert sum(value.numel() for value in network.parameters()) == pytest.approx(1.42e9, rel=0.03)


def test_weights_of_format_1_load_and_ignore_the_inputs_that_they_never_had(evidence, tmp_path):
    added = np.arange(len(PARITY) - len(sightlines.PARITY), len(PARITY))
    original = Network(PRESETS["tiny"]).eval()
    weights = original.state_dict()
    weights["row.0.weight"] = torch.from_numpy(np.delete(weights["row.0.weight"].numpy(), added, 1).copy())
    assert weights["row.0.weight"].shape[1] == 145
    description = {"format_version": "1", "architecture": asdict(PRESETS["tiny"])}
    save_file(weights, tmp_path / "old.safetensors", {"splatlabel": json.dumps(description)})
    batch = Packer(evidence).pack(cut_windows(evidence, 0)[:32])
    assert batch.rows[..., added].any()
    loaded = predict(checkpoint.load_network(tmp_path / "old.safetensors", CPU), batch)
    batch.rows[..., added] = 0
    torch.testing.assert_close(loaded.offset_m, predict(original, batch).offset_m)


def test_wrong_weights_are_refused_by_name(tmp_path):
    (tmp_path / "pickle.pt").write_bytes(b"\x80\x04not weights at all")
    with pytest.raises(ValueError, match=r"pickle\.pt holds no denoiser weights"):
        Denoiser("joint", CPU, tmp_path / "pickle.pt")
    save_weights(tmp_path / "huge", {}, "splatlabel", {"format_version": "2", "architecture": {"depth": 10**9}})
    with pytest.raises(ValueError, match="huge describes a denoiser whose depth is over 48"):
        Denoiser("joint", CPU, tmp_path / "huge")
    with pytest.raises(ValueError, match="not trained for the denoiser mode 'boxes-only'"):
        Denoiser("boxes-only", CPU, weights_path("joint"))
