import json
import shutil
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from splatlabel.models.geometry import wrap
from splatlabel.models.reference.batch import Batch, frame_of
from splatlabel.models.reference.config import MOMENTS_S, Architecture
from splatlabel.models.taxonomy import CLASSES
from splatlabel.pipelines.detection import detect_frames, open_detector
from splatlabel.pipelines.training.detector.clips import Clips
from splatlabel.pipelines.training.detector.muon import Muon
from splatlabel.pipelines.training.detector.run import pretrained_resnet
from splatlabel.pipelines.training.detector.trainer import Recipe, Trainer
from splatlabel.storage.dataset import DriveDataset, LabelledLog
from splatlabel.storage.sources import open_source
from splatlabel.storage.user_files.proposals import ProposalFile


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """An untrained ResNet of a few layers, as the hub has them."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("resnet")
    save_file(timm.create_model("test_resnet").state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text('{"architecture": "test_resnet"}')
    return folder


@pytest.fixture(scope="module")
def command(labelled, backbone):
    def command(out, *options):
        small = "--image-size", "96x64", "--batch", 2, "--loaders", 0, "--backbone", backbone
        return list(map(str, ("train", "detector", labelled, "--out", out, *small, *options)))

    return command


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    from splatlabel.pipelines.cli import main

    out = tmp_path_factory.mktemp("detector")
    assert main(command(out, "--steps", 24, "--validate", "sim-1")) == 0
    return out


def test_the_loss_falls_and_a_log_is_kept_apart(trained):
    first, *_, last = map(json.loads, (trained / "curves.jsonl").read_text().splitlines())
    assert last["loss"] < 0.8 * first["loss"] and last["centres"] < first["centres"] and "distillation" in last
    assert list(json.loads((trained / "run.json").read_text())["versions"]) == ["sim-2"]
    assert "pedestrian" in json.loads((trained / "validation.json").read_text())["ap"]
    assert (trained / "curves.png").exists()


def test_detections_return_as_proposals(trained, own_archive, cli, label, rows, tmp_path):
    results, weights = tmp_path / "results.json", trained / "weights.safetensors"
    own_archive.files("sim-2", "CAM_FRONT")[0].write_bytes(b"broken")
    for path in own_archive.files("sim-1", "CAM_FRONT"):
        path.unlink()
    status, printed = cli("detect", own_archive, "--weights", weights, "--to", results, "--floor", 0.01)
    assert status == 1 and "sim-1: failed: 6 of 18 images are lost" in printed
    found = json.loads(results.read_text())["results"]
    assert len(found) == 6 and all(found.values())
    outcome = label(own_archive, tmp_path / "out", "sim-2", proposals=str(results))["sim-2"]
    assert outcome.status == "published" and rows(tmp_path / "out", "labels")
    (version,) = (tmp_path / "out" / "versions" / "sim-2").glob("*/version.json")
    assert json.loads(version.read_text())["user_inputs"]["proposals"]


def test_the_results_are_the_networks_own_boxes(trained, archive, cli, tmp_path):
    results, weights = tmp_path / "results.json", trained / "weights.safetensors"
    assert cli("detect", archive, "--weights", weights, "--to", results, "--floor", 0, "--log", "sim-2")[0] == 0
    log = open_source(archive.root).read("sim-2")
    frames = DriveDataset([LabelledLog.of(log)], image_size=(96, 64), classes=CLASSES, future_s=MOMENTS_S)
    *_, (_, found) = detect_frames(open_detector(weights), frames, range(2))
    read, kept = ProposalFile(results).for_log(log), found.score > 0
    read = read[read.frame == 1]
    assert len(read) and read.category.tolist() == [CLASSES[number] for number in found.category[kept]]
    assert np.allclose(np.hstack([read.centre_m, read.size_m]), found.boxes[kept, :6], atol=1e-3)
    assert np.allclose(wrap(read.yaw_rad - found.boxes[kept, 6].numpy()), 0, atol=1e-3)
    assert np.allclose(read.velocity_mps, found.velocity[kept], atol=0.02)


def test_a_run_that_was_cut_off_ends_with_the_same_weights(command, cli, tmp_path, monkeypatch):
    options, save = ("--steps", 4, "--log", "sim-2"), Trainer.save
    assert cli(*command(tmp_path / "whole", *options))[0] == 0

    def save_and_stop(trainer):
        save(trainer)
        if trainer.done == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "save", save_and_stop)
    monkeypatch.setattr("splatlabel.pipelines.training.detector.run._SAVE_EVERY_S", -1)
    assert cli(*command(tmp_path / "cut", *options))[0] == 130
    status, printed = cli(*command(tmp_path / "cut", *options, "--no-memory"))
    assert status == 2 and "another --no-memory" in printed
    status, printed = cli(*command(tmp_path / "cut", *options))
    assert status == 0 and "from step 2" in printed
    whole, cut = (load_file(tmp_path / name / "weights.safetensors") for name in ("whole", "cut"))
    assert all(torch.equal(whole[name], cut[name]) for name in whole)


def test_mistakes_are_explained(command, cli, trained, archive, backbone, tiny_detector, tmp_path):
    (tmp_path / "text").write_text("weights")
    later = (trained / "weights.safetensors").read_bytes().replace(b'version\\": \\"1', b'version\\": \\"9', 1)
    (tmp_path / "later").write_bytes(later)
    other = shutil.copytree(backbone, tmp_path / "other")
    (other / "config.json").write_text('{"architecture": "resnet18"}')
    detect, run = ("detect", archive, "--to", tmp_path / "results.json", "--weights"), tmp_path / "run"
    for arguments, message in (
        (command(run, "--batch", 3), "--batch must be even"),
        (command(run, "--validate", "sim-9"), "has no log sim-9"),
        (command(run, "--validate", "sim-1", "--validate", "sim-2"), "no log to train on"),
        (command(run, "--backbone", tiny_detector), "not one of timm's ResNets"),
        (command(run, "--backbone", other), "do not fit"),
        (command(run, "--viewpoints", "fitted"), "splatlabel reconstruct"),
        (
            command(shutil.copytree(trained, tmp_path / "done", ignore=shutil.ignore_patterns("state*"))),
            "holds weights",
        ),
        ((*detect, tmp_path / "none"), "no such file"),
        ((*detect, tmp_path / "text"), "holds no weights"),
        ((*detect, trained / "state.safetensors"), "holds no weights"),
        ((*detect, tmp_path / "later"), "upgrade splatlabel"),
        ((*detect, trained / "weights.safetensors", "--log", "sim-9"), "has no log sim-9"),
    ):
        status, printed = cli(*arguments)
        assert status == 2 and message in printed, printed
    assert not (tmp_path / "results.json").exists()


def test_the_experiment_in_small(backbone, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import viewpoints

    drives, size, cpu, made = viewpoints.drives, (96, 64), torch.device("cpu"), Future()
    monkeypatch.setattr(drives, "TRAINING_FRAMES", 3)
    monkeypatch.setattr(drives, "TEST_FRAMES", 1)
    monkeypatch.setattr(drives, "_denoiser", lambda: lambda draft: draft)
    made.set_result(drives.training_drive(1, size, tmp_path, np.inf))
    pool, (name, resnet) = viewpoints.Pool([made], cpu), pretrained_resnet(str(backbone))
    trainer = Trainer(Architecture(CLASSES, size, name, width=32), Recipe(batch=2), resnet, tmp_path / "full", cpu)
    pool.fill()
    viewpoints.train({("full", 0): trainer}, pool, 2, np.inf)
    assert trainer.done == 2 and viewpoints.label_scores(pool, size[0])["ap"]["car"] > 0.2
    test = drives.load(drives.test_drive(0, size, tmp_path, np.inf), cpu)
    original, raised = test["original"][0], test["up+1"][0]
    assert raised.boxes.equal(original.boxes) and not raised.images.equal(original.images)
    assert (raised.ego_from_camera - original.ego_from_camera)[:, 2, 3].tolist() == pytest.approx([1] * 3, abs=1e-3)
    scores = {rig: viewpoints.scores(trainer.network.eval(), [frames]) for rig, frames in test.items()}
    viewpoints.report({"steps": 2, "drives": 1, "test_drives": 1, "runs": {"full": [scores]}})
    assert f"{scores['up+1']['plan_l2_m']:.3f}" in capsys.readouterr().out and scores["up+1"]["plan_l2_m"] < 2


def test_clips_run_forwards_within_a_log_and_reach_every_frame():
    logs, clips, counts = [range(3), range(3, 4), range(4, 30)], Clips(2, 2, True, 0), torch.zeros(30)
    steps = [clips.step(logs) for _ in range(1500)]
    assert clips.turns == 8
    for (before, earlier), (frames, draw) in zip(steps, steps[clips.turns :], strict=False):
        for lane, frame in enumerate(frames):
            goes_on = (
                frame == before[lane] + 1 and frame not in (3, 4) and draw.mirrored[lane] == earlier.mirrored[lane]
            )
            assert draw.fresh[lane] or goes_on
        assert draw.mirrored[:2].equal(draw.mirrored[2:]) and draw.fresh[:2].equal(draw.fresh[2:])
        counts[frames] += 1
    assert counts.min() > 0.2 * counts.mean() and counts[4] > 0.6 * counts[15]


def test_each_clip_meets_its_own_memory_bank_and_a_state_of_0_3_goes_on(labelled, backbone, tmp_path):
    samples = DriveDataset(labelled, ["sim-1"], image_size=(96, 64), classes=CLASSES, future_s=MOMENTS_S)
    frames, (name, resnet) = [frame_of(samples[index], 3) for index in range(3)], pretrained_resnet(str(backbone))
    parts = Architecture(CLASSES, (96, 64), name, width=32), Recipe(2, novel_views=False), resnet, tmp_path
    trainer, ages_s = Trainer(*parts, torch.device("cpu")), []
    trainer.network.register_forward_pre_hook(lambda _, args: ages_s.append(args[0].time_s - args[1].times_s[:, 0]))
    clips, goes_on = trainer.clips(), []
    for _ in range(2 * clips.turns):
        indices, draw = clips.step([range(3)])
        trainer.step(Batch.stack([frames[index] for index in indices]), draw, 0.5)
        goes_on.append(~draw.fresh)
    ages_s = torch.cat(ages_s)[torch.cat(goes_on)].tolist()
    assert len(ages_s) > 3 and ages_s == pytest.approx([0.5] * len(ages_s), abs=1e-3)
    trainer.save()
    state = load_file(path := tmp_path / "state.safetensors")
    save_file({key: value[:2].clone() if "/memory_" in key else value.clone() for key, value in state.items()}, path)
    assert Trainer(*parts, torch.device("cpu")).done == trainer.done


def test_muon_steps_as_torchs_does():
    torch.manual_seed(0)
    for shape in ((8, 20), (20, 8)):
        ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
        optimisers = (
            Muon([{"params": [ours], "lr": torch.tensor(0.1)}], 0.05),
            torch.optim.Muon([theirs], 0.1, 0.05, adjust_lr_fn="match_rms_adamw"),
        )
        for gradient in torch.randn(3, *shape):
            ours.grad, theirs.grad = gradient.clone(), gradient.clone()
            for optimiser in optimisers:
                optimiser.step()
        assert (ours - theirs).norm() < 0.05 * (theirs - 1).norm()
