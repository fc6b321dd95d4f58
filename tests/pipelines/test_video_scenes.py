"""Scenes without LiDAR: `reconstruct`, depth models, and `train gaussians`."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from splatlabel.models.feedforward.network import Picture
from splatlabel.models.geometry import project, transform
from splatlabel.models.reconstruct import unswept
from splatlabel.models.reconstruct.photos import take_photos
from splatlabel.models.rig import RigChange
from splatlabel.models.sim import simulate
from splatlabel.pipelines.cli import main
from splatlabel.pipelines.demo import save_drives
from splatlabel.pipelines.rendering import Renderer
from splatlabel.pipelines.training.gaussians import run as gaussians
from splatlabel.storage.dataset import DriveDataset
from splatlabel.storage.depth_models import FeedForward, load_backbone, load_depth_model
from splatlabel.storage.errors import BadInput
from splatlabel.storage.hub import pin_model
from splatlabel.storage.output import Output
from splatlabel.storage.viewpoints import Viewpoints

CPU = torch.device("cpu")
QUICK = {"passes": 1, "gaussians": 6000, "megapixels": 0.004}
TINY = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}


@pytest.fixture(scope="module")
def drive():
    return simulate(7, frames=7, image_width=320, cameras=1)


@pytest.fixture(scope="module")
def root(drive, tmp_path_factory):
    """Holds `source`, `out` labelled from its cameras alone, and an untrained `backbone` and `depth` model."""
    root = tmp_path_factory.mktemp("video")
    options = "--detections", save_drives([drive], root / "source"), "--denoiser", "off", "--runner", "inline"
    assert main(list(map(str, ("label", root / "source", "--out", root / "out", "--sensors", "camera", *options)))) == 0
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**TINY)).save_pretrained(root / "backbone")
    backbone = transformers.Dinov2Config(**TINY, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
    sizes = {"reassemble_hidden_size": 16, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8, "head_hidden_size": 8}
    config = transformers.DepthAnythingConfig(backbone_config=backbone, **sizes)
    transformers.DepthAnythingForDepthEstimation(config).save_pretrained(root / "depth")
    for name in ("backbone", "depth"):
        transformers.DPTImageProcessor(size={"height": 56, "width": 56}).save_pretrained(root / name)
    return root


def train(root, out, *options):
    sizes = "--steps", 40, "--megapixels", 0.002, "--learning-rate", 0.005, "--backbone", root / "backbone"
    return main(list(map(str, ("train", "gaussians", root / "source", "--out", out, *sizes, *options))))


@pytest.fixture(scope="module")
def trained(root):
    assert train(root, root / "run", "--sensors", "camera") == 0
    return root / "run"


@pytest.fixture
def fit(root, cli, tmp_path):
    def fit(**settings):
        if not (out := tmp_path / "out").exists():
            shutil.copytree(root / "out", out)
        (tmp_path / "fit.yaml").write_text(json.dumps({"reconstruct": QUICK | settings}))
        return cli("reconstruct", out, "--runner", "inline", "--config", tmp_path / "fit.yaml")

    return fit


def test_a_scene_from_cameras_alone_is_measured_against_the_withheld_lidar(fit, cli, tmp_path):
    assert fit(passes=3, gaussians=20_000, megapixels=0.012)[0] == 0
    assert cli("evaluate", tmp_path / "out", "--scenes", "--samples", 0)[0] == 0
    figures = json.loads(next((tmp_path / "out").rglob("scenes.json")).read_text())["logs"]["sim-7"]["fitted"]
    assert figures["PSNR"] > 22
    assert figures["depth RMSE"] < 8


def test_a_scene_is_fitted_where_the_lidar_failed_halfway(drive, fit, cli, tmp_path):
    detections = save_drives([drive], source := tmp_path / "source")
    for path in sorted(source.glob("samples/**/*.pcd.bin"))[3:]:
        path.unlink()
    options = "--detections", detections, "--denoiser", "off", "--runner", "inline"
    assert cli("label", source, "--out", tmp_path / "out", *options)[0] == fit(passes=2)[0] == 0
    renderer, image = Renderer(tmp_path / "out"), drive.log.frames[-1].images[0]
    painter = renderer.painter(image.timestamp_ns)
    photo = list(take_photos(drive.log, painter.route, QUICK["megapixels"], painter.device))[-1]
    depth_m = painter.paint(photo.view)[1].depth_m.flatten()[photo.depths.pixel]
    assert (depth_m / photo.depths.depth_m - 1).abs().median() < 0.15


@pytest.mark.parametrize("reading", [lambda z: 0.3 * z, lambda z: 700 / z + 4], ids=["metric", "relative"])
def test_a_depth_map_in_any_unit_is_scaled_to_the_known_depths(reading):
    rng, (row, column) = np.random.default_rng(0), np.mgrid[:40, :70]
    true = 1 / (0.02 + 0.004 * row) + 6 * (column > 40)
    cell = rng.choice(np.flatnonzero(row > 10), 200)
    known = true.ravel()[cell] * np.where(rng.random(200) < 0.15, rng.uniform(0.3, 3, 200), rng.normal(1, 0.01, 200))
    assert np.abs(unswept.scaled(reading(true), cell, known) * true - 1).max() < 0.08
    assert unswept.scaled(reading(true), cell[:5], known[:5]) is None
    assert unswept.scaled(rng.random(true.shape), cell, 60 ** rng.random(200)) is None


def test_a_depth_model_is_part_of_what_identifies_a_fit(root, trained, fit, tmp_path, monkeypatch):
    maps, scaled = [], unswept.scaled
    monkeypatch.setattr(unswept, "scaled", lambda *args: maps.append(scaled(*args)) or maps[-1])
    weights = shutil.copy(trained / "weights.safetensors", tmp_path)
    assert "published" in fit(depth_model=str(root / "depth"))[1]
    assert len(maps) == 7
    assert "published" in fit(depth_model=str(weights))[1]
    assert sum(each is not None for each in maps[7:]) > 3
    assert "unchanged" in fit(depth_model=str(trained / "weights.safetensors"))[1]
    assert "published" in fit()[1]
    assert "depth_model" not in Output(tmp_path / "out").current()[0].fit
    status, text = fit(depth_model=str(root / "backbone"))
    assert (status, "is no model that transformers can estimate depth with" in text) == (1, True)


def test_training_lowers_the_depth_error_and_goes_on_after_a_failure(root, trained, tmp_path, monkeypatch, capsys):
    rows = [json.loads(line) for line in (trained / "curves.jsonl").read_text().splitlines()]
    assert rows[-1]["held-out depth error"] < 0.7 * rows[0]["held-out depth error"]
    assert all(rows[-1][name] > 0 for name in ("neighbours", "cycle", "depth"))
    broken, step = tmp_path / "run", gaussians.Trainer.step
    shutil.copytree(trained, broken, ignore=shutil.ignore_patterns("state.*", "weights.*", "curves.*"))

    def failing(self, number, rate):
        monkeypatch.setattr(gaussians, "SAVE_EVERY_S", 0 if number == 30 else 1000)
        if number == 32:
            monkeypatch.setattr(gaussians.Trainer, "step", step)
            raise BadInput("the node went away")
        return step(self, number, rate)

    monkeypatch.setattr(gaussians.Trainer, "step", failing)
    assert [train(root, broken, "--sensors", "camera") for _ in range(2)] == [2, 0]
    assert "from step 30" in capsys.readouterr().out
    ours, theirs = (load_file(folder / "weights.safetensors") for folder in (broken, trained))
    assert all(torch.allclose(ours[name], theirs[name], atol=1e-5) for name in theirs)
    assert train(root, broken) == 2
    assert "differs in its sampling" in capsys.readouterr().err


def test_the_network_gives_gaussians_on_each_pixels_ray(drive, trained):
    image = drive.log.frames[0].images[0]
    pixels = torch.from_numpy(drive.pixels(image)).permute(2, 0, 1)[None]
    inputs = pixels, torch.tensor(image.intrinsics)[None], torch.tensor(image.ego_from_sensor)[None]
    network = pickle.loads(pickle.dumps(FeedForward(trained / "weights.safetensors")))
    places, depth_m = network(*inputs).mean_m.numpy(), network.depth_m(*inputs)[0].numpy()
    at, depth = project(image.intrinsics, transform(np.linalg.inv(image.ego_from_sensor), places))
    assert np.ptp(at, axis=0) == pytest.approx([image.width, image.height], rel=0.06)
    assert np.median(np.abs(depth_m[at[:, 1].astype(int), at[:, 0].astype(int)] / depth - 1)) < 0.02


def test_the_dataset_draws_new_viewpoints_with_it(root, trained):
    network = FeedForward(trained / "weights.safetensors")
    same, raised = (
        DriveDataset(root / "out", viewpoints=Viewpoints(network, [rig]))[0] for rig in (RigChange(), RigChange(up_m=1))
    )
    errors = [(sample["novel_images"].float() - sample["images"]).abs().mean() for sample in (same, raised)]
    assert errors[0] < min(12, errors[1])


@pytest.mark.parametrize(
    ("description", "message"),
    [(None, "cannot be read"), ({}, "other weights"), ({"kind": "gaussians", "format_version": 2}, "upgrade")],
)
def test_other_files_are_refused(description, message, tmp_path):
    metadata = None if description is None else {"splatlabel": json.dumps(description)}
    save_file({"a": torch.zeros(1)}, tmp_path / "w.safetensors", metadata)
    with pytest.raises(BadInput, match=message):
        FeedForward(tmp_path / "w.safetensors")


@pytest.mark.parametrize(
    ("name", "load", "needed", "spare"),
    [
        ("depth", load_depth_model, "fusion_stage.layers.1.", "fusion_stage.layers.0.residual_layer1."),
        ("backbone", load_backbone, "encoder.layer.2.", None),
    ],
)
def test_a_hub_model_is_refused_if_it_lacks_weights_that_count(root, name, load, needed, spare, tmp_path):
    def without(part):
        folder = shutil.copytree(root / name, tmp_path / part)
        weights = load_file(folder / "model.safetensors")
        save_file(kept := {key: each for key, each in weights.items() if part not in key}, folder / "model.safetensors")
        assert len(kept) < len(weights)
        return load(pin_model(str(folder)), CPU)

    with pytest.raises(BadInput, match=f"has no weights for .*{needed}"):
        without(needed)
    if spare:
        picture = Picture(torch.rand(3, 56, 56), np.eye(3), np.eye(4))
        assert torch.equal(without(spare)(picture), load(pin_model(str(root / name)), CPU)(picture))
