import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from splatlabel.models.denoiser.checkpoint import save_network
from splatlabel.models.denoiser.config import PRESETS
from splatlabel.models.denoiser.network import Network
from splatlabel.models.sim import simulate, teaching
from splatlabel.models.sim.teaching import lesson
from splatlabel.pipelines.cli import main
from splatlabel.pipelines.training.cores import on_all_cores
from splatlabel.pipelines.training.denoiser import lessons, loop
from splatlabel.pipelines.training.denoiser.examples import Examples, examples_of
from splatlabel.pipelines.training.lifter import fit_lifters, lifter_examples

TINY = "--preset", "tiny", "--steps", "4", "--batch", "8"


def curves(folder):
    return [json.loads(line) for line in (folder / "curves.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def examples():
    return examples_of(lesson(1009), None, 1)


def test_examples_of_two_logs_keep_their_own_tracks_and_shapes(examples, tmp_path):
    examples.save(tmp_path / "one.safetensors")
    both, rows = Examples.concatenate([examples, Examples.load(tmp_path / "one.safetensors")]), len(examples.targets)
    np.testing.assert_array_equal(
        both.evidence.rasters[both.evidence.track[rows:]], examples.evidence.rasters[examples.evidence.track]
    )
    real = examples.targets.body >= 0
    assert 0.2 < real.mean() < 1
    assert ((both.targets.body[rows:] >= len(examples.shapes)) == real).all()


def test_the_loss_falls_and_a_run_that_is_cut_off_goes_on(examples, tmp_path, monkeypatch):
    def cut_off(figures):
        if figures["step"] == 40:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_SAVE_EVERY_S", 0)
    monkeypatch.setattr(loop, "_LOG_EVERY", 20)
    run = examples, PRESETS["tiny"], loop.Schedule(100, autoencoder_steps=40, batch=16, learning_rate=0.01), tmp_path
    with pytest.raises(KeyboardInterrupt):
        loop.train(*run, loop.Worker(torch.device("cpu"), report=cut_off))
    before = load_file(tmp_path / "state.safetensors")
    loop.train(*run, loop.Worker(torch.device("cpu")))
    after, logged = load_file(tmp_path / "state.safetensors"), curves(tmp_path)
    assert [row["step"] for row in logged] == [20, 40, 60, 80, 100]
    assert after["1/0/step"] == 100  # AdamW's own count
    assert torch.equal(before["network/box_autoencoder.read.weight"], after["network/box_autoencoder.read.weight"])
    assert logged[-1]["exists"] < 0.8 * logged[0]["exists"]
    assert logged[-1]["class"] < 0.8 * logged[0]["class"]


@pytest.mark.parametrize(("kind", "seed"), [("lidar", 6), ("camera", 7)])
def test_each_lifter_learns_which_places_are_right(kind, seed):
    examples = lifter_examples(lesson(seed))
    features, right, _ = (np.concatenate(column) for column in zip(*examples, strict=True))
    said = getattr(fit_lifters(examples, 150), kind)(torch.from_numpy(features))[:, 0].detach().numpy() > 0
    assert np.mean(said == right) > max(0.85, 1.05 - right.mean())


def test_work_on_all_cores_keeps_its_order():
    assert list(on_all_cores(abs, [-1, -2])) == [1, 2]


def test_simulation_trains_weights_that_label(archive, label, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(teaching, "simulate", lambda seed, frames, rate_hz: simulate(seed, 5, rate_hz, 192))
    monkeypatch.setattr(lessons, "on_all_cores", map)
    command = ["train", "denoiser", "--out", str(tmp_path / "run"), "--drives", "2", *TINY]
    assert main(command) == 0
    assert (tmp_path / "run" / "curves.png").exists()
    settings = {"denoiser": {"mode": "joint", "weights": str(tmp_path / "run" / "weights.safetensors")}}
    assert label(archive, tmp_path / "out", "sim-1", settings=settings)["sim-1"].status == "published"
    assert main([*command, "--mode", "boxes-only"]) == 2
    assert "holds a run with another joint" in capsys.readouterr().err


def test_weights_that_no_run_wrote_are_not_replaced(tmp_path, cli):
    (tmp_path / "weights.safetensors").write_bytes(b"a user's own")
    status, text = cli("train", "denoiser", "--out", tmp_path, "--drives", 1, *TINY)
    assert (status, "holds the weights of another run" in text) == (2, True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"a user's own"]


def test_only_weights_of_one_origin_are_averaged(tmp_path, cli):
    earlier, tuned, stranger, mean = (tmp_path / name for name in ("earlier", "tuned", "stranger", "mean"))
    save_network(Network(PRESETS["tiny"]), stranger)
    save_network(network := Network(PRESETS["tiny"]), earlier)
    network.box_out.weight.data += 1
    save_network(network, tuned)
    status, text = cli("train", "average", tuned, stranger, "--to", mean)
    assert (status, "was not fine-tuned from" in text, mean.exists()) == (2, True, False)
    assert cli("train", "average", tuned, earlier, "--share", 0.25, "--to", mean)[0] == 0
    gain = load_file(mean)["box_out.weight"] - load_file(earlier)["box_out.weight"]
    torch.testing.assert_close(gain, torch.full_like(gain, 0.75), atol=2e-3, rtol=0)
    assert cli("train", "average", tuned, earlier, "--to", earlier)[0] == 2


def test_a_users_logs_train_a_model_that_reads_images(archive, label, tmp_path):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, patch_size=4, image_size=32)
    Dinov2Model(config).save_pretrained(tmp_path / "encoder")
    BitImageProcessor().save_pretrained(tmp_path / "encoder")
    source = "--source", str(archive), "--log", "sim-1", "--detections", str(archive.detections)
    encoder = "--image-encoder", str(tmp_path / "encoder")
    assert main(["train", "denoiser", "--out", str(tmp_path), *source, *encoder, *TINY]) == 0
    (path,) = (tmp_path / "examples").rglob("*.safetensors")
    assert Examples.load(path).evidence.image.std(0).min() > 0
    settings = {"denoiser": {"mode": "joint", "weights": str(tmp_path / "weights.safetensors")}}
    assert label(archive, tmp_path / "out", "sim-2", settings=settings)["sim-2"].status == "published"


def test_two_workers_fine_tune_on_ray_train(archive, tmp_path):
    save_network(Network(replace(PRESETS["tiny"], joint=False)), start := tmp_path / "start.safetensors")
    source = "--source", archive.root, "--log", "sim-1", "--detections", archive.detections, "--start", start
    program = "import sys; from splatlabel.pipelines.cli import main; sys.exit(main())"
    options = "--out", tmp_path / "run", *source, "--workers", "2", *TINY
    command = [sys.executable, "-c", program, "train", "denoiser", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert [row["step"] for row in curves(tmp_path / "run")] == [4]
    before, after = load_file(start), load_file(tmp_path / "run" / "weights.safetensors")
    assert torch.equal(before["box_autoencoder.read.weight"], after["box_autoencoder.read.weight"])
    assert not torch.equal(before["box_out.weight"], after["box_out.weight"])
