import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from splatlabel.pipelines.training.clips import Clips
from splatlabel.pipelines.training.detector_trainer import Trainer
from splatlabel.pipelines.training.muon import Muon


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
    assert main(command(out, "--steps", 40, "--validate", "sim-1")) == 0
    return out


def test_the_loss_falls_and_a_log_is_kept_apart(trained):
    first, *_, last = map(json.loads, (trained / "curves.jsonl").read_text().splitlines())
    assert last["loss"] < 0.8 * first["loss"] and last["centres"] < first["centres"] and "distillation" in last
    assert list(json.loads((trained / "run.json").read_text())["versions"]) == ["sim-2"]
    assert "car" in json.loads((trained / "validation.json").read_text())["ap"]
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


def test_a_run_that_was_cut_off_ends_with_the_same_weights(command, cli, tmp_path, monkeypatch):
    options, save = ("--steps", 4, "--log", "sim-2"), Trainer.save
    assert cli(*command(tmp_path / "whole", *options))[0] == 0

    def save_and_stop(trainer):
        save(trainer)
        if trainer.done == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "save", save_and_stop)
    monkeypatch.setattr("splatlabel.pipelines.training.detector_run._SAVE_EVERY_S", -1)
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
        ((*detect, tmp_path / "none"), "no such file"),
        ((*detect, tmp_path / "text"), "holds no weights"),
        ((*detect, trained / "state.safetensors"), "holds no weights"),
        ((*detect, tmp_path / "later"), "upgrade splatlabel"),
        ((*detect, trained / "weights.safetensors", "--log", "sim-9"), "has no log sim-9"),
    ):
        status, printed = cli(*arguments)
        assert status == 2 and message in printed, printed
    assert not (tmp_path / "results.json").exists()


def test_clips_run_forwards_within_a_log_and_reach_every_frame():
    logs, clips, counts = [range(3), range(3, 4), range(4, 30)], Clips(2, 2, True, 0), torch.zeros(30)
    before, earlier = clips.step(logs)
    for _ in range(1500):
        frames, draw = clips.step(logs)
        for lane, frame in enumerate(frames):
            goes_on = (
                frame == before[lane] + 1 and frame not in (3, 4) and draw.mirrored[lane] == earlier.mirrored[lane]
            )
            assert draw.fresh[lane] or goes_on
        assert draw.mirrored[:2].equal(draw.mirrored[2:]) and draw.fresh[:2].equal(draw.fresh[2:])
        counts[frames] += 1
        before, earlier = frames, draw
    assert counts.min() > 0.2 * counts.mean() and counts[4] > 0.6 * counts[15]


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
