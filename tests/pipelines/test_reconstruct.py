"""`reconstruct`, `render` and `evaluate --scenes` on a simulated drive, for which any view's true picture exists."""

import json
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import cv2
import gsply
import lpips
import numpy as np
import PIL.Image
import pytest
import timm
import torch
import torchvision
from dagster import AssetKey, DagsterInstance, materialize
from scipy.spatial.transform import Rotation
from splatlabel.dagster_project.reconstruction import reconstruction
from splatlabel.dagster_project.resources import Labeler
from splatlabel.models.geometry import pose_from
from splatlabel.models.reconstruct import photos, pieces
from splatlabel.models.reconstruct.fit import Fit
from splatlabel.models.render import Camera, Cloud, render
from splatlabel.models.sim import simulate
from splatlabel.pipelines.cli import main
from splatlabel.pipelines.demo import save_drives
from splatlabel.pipelines.evaluation import perception
from splatlabel.pipelines.rendering import Renderer
from splatlabel.pipelines.stages import reconstruct as stage
from splatlabel.storage.output import Output
from splatlabel.storage.user_files.lanes import encode_lanes

LOG = "sim-2"
QUICK = {"passes": 1, "gaussians": 6000, "megapixels": 0.003}


def psnr(a, b):
    return -10 * np.log10(np.mean(np.square(np.asarray(a, float) - b)) / 255**2)


def fit(out, *options, **settings):
    config = out.parent / "fit.yaml"
    config.write_text(json.dumps({"reconstruct": settings}))
    return main(["reconstruct", str(out), "--runner", "inline", "--config", str(config), *options])


def current(out):
    return Output(out).current([LOG])[0]


def folder(out):
    return out / "splats" / LOG / current(out).version_id


def view_of(image, name="view", **changes):
    return {
        "name": name,
        "camera": image.sensor,
        "timestamp_ns": image.timestamp_ns,
        "world_from_camera": image.world_from_sensor.tolist(),
        "intrinsics": image.intrinsics.tolist(),
        "width": image.width,
        "height": image.height,
    } | changes


@pytest.fixture(scope="module")
def drive():
    return simulate(2, frames=8, image_width=160, cameras=3)


@pytest.fixture(scope="module")
def seeded(drive, label, tmp_path_factory):
    root = tmp_path_factory.mktemp("seeded")
    outcomes = label(root / "source", root / "out", detections=save_drives([drive], root / "source"))
    assert outcomes[LOG].status == "published"
    return root / "out"


@pytest.fixture(scope="module")
def fitted(seeded, tmp_path_factory):
    out = shutil.copytree(seeded, tmp_path_factory.mktemp("fitted") / "out")
    assert fit(out, passes=7, gaussians=40_000, hold_out=8) == 0
    return out


@pytest.fixture
def own(seeded, tmp_path):
    return shutil.copytree(seeded, tmp_path / "out")


@pytest.fixture
def draw(cli, tmp_path):
    def draw(out, views):
        (tmp_path / "views.json").write_text(json.dumps(views))
        return cli("render", out, "--log", LOG, "--views", tmp_path / "views.json", "--to", tmp_path / "pictures")

    return draw


def test_the_fit_shows_seen_withheld_and_shifted_views(drive, seeded, fitted, draw, tmp_path):
    seen, withheld = drive.log.frames[2].images[0], drive.log.frames[4].images[0]
    camera, true_pose, time_s = drive.view(seen)
    aside = pose_from(Rotation.identity(), np.array([1.5, 0, 0]))
    views = [view_of(seen, "seen"), view_of(withheld, "withheld")]
    views.append(view_of(seen, "aside", world_from_camera=(seen.world_from_sensor @ aside).tolist()))
    truth = [drive.pixels(seen), drive.pixels(withheld), drive.world.picture(camera, true_pose @ aside, time_s)]

    def scores(out):
        assert draw(out, views)[0] == 0
        pictures = (PIL.Image.open(tmp_path / "pictures" / f"{view['name']}.png") for view in views)
        return np.array([psnr(*pair) for pair in zip(pictures, truth, strict=True)])

    before, after = scores(seeded), scores(fitted)
    assert (after > [20, 17.5, 18.5]).all()
    assert (after > before + 4).all()
    assert after[1] > psnr(drive.pixels(drive.log.frames[3].images[0]), truth[1]) + 2
    assert after[2] > psnr(truth[0], truth[2]) + 2


def test_labels_stay_and_a_rerun_does_nothing(seeded, fitted, rows):
    version = current(fitted)
    assert version.parent == current(seeded).version_id
    assert [row | {"version_id": ""} for row in rows(fitted)] == [row | {"version_id": ""} for row in rows(seeded)]
    assert not list((fitted / "work").rglob("fit-*"))
    assert fit(fitted, passes=7, gaussians=40_000, hold_out=8) == 0
    assert current(fitted) == version


def by_another_reader(scene_file, frame, suffix):
    """The piece's Gaussians at one frame, put together as the manual says."""
    scene, parts = json.loads(scene_file.read_text()), []
    placed = [(scene[name], Rotation.identity(), np.zeros(3)) for name in ("ground", "background", "sky")]
    for each in (each for each in scene["objects"] if each["file"] and frame in each["frame"]):
        at = each["frame"].index(frame)
        placed.append(
            (each["file"], Rotation.from_quat(np.roll(each["rotation_wxyz"][at], -1)), each["translation_m"][at])
        )
    for file, rotation, translation in placed:
        path = (scene_file.parent / file).with_suffix(suffix)
        data = gsply.plyread(path) if suffix == ".ply" else gsply.read_spz(path)
        turned = np.roll((rotation * Rotation.from_quat(np.roll(data.quats, -1, 1))).as_quat(), 1, 1)
        mean = rotation.apply(np.array(data.means)) + translation
        parts.append((mean, np.exp(data.scales), turned, 1 / (1 + np.exp(-data.opacities)), gsply.sh2rgb(data.sh0)))
    cloud = Cloud(*(torch.tensor(np.concatenate(column)).float() for column in zip(*parts, strict=True)))
    return cloud, np.reshape(scene["frames"][frame]["scene_from_ego"], (4, 4))


@pytest.mark.parametrize(("suffix", "least_db"), [(".ply", 50), (".spz", 32)])
def test_another_reader_gets_the_same_picture(drive, fitted, suffix, least_db):
    frame = drive.log.frames[3]
    image = frame.images[0]
    cloud, scene_from_ego = by_another_reader(folder(fitted) / "fitted/000/scene.json", 3, suffix)
    pose = torch.tensor(np.linalg.inv(scene_from_ego @ image.ego_from_sensor)).float()
    optics = image.intrinsics, image.width, image.height
    theirs = render(cloud, Camera(pose, *optics)).colour.clamp(0, 1).permute(1, 2, 0).numpy() * 255
    ours = Renderer(fitted).picture(None, frame.timestamp_ns, frame.world_from_ego @ image.ego_from_sensor, *optics)
    assert psnr(ours, theirs) > least_db


def test_evaluate_tells_fitted_from_withheld_and_shifted_views(drive, fitted, cli, tmp_path):
    (tmp_path / "lanes.json").write_bytes(encode_lanes(drive.lane_lines(), 0.15))
    options = "--samples", 0, "--shift", 1.5, "--lanes", tmp_path / "lanes.json", "--to", tmp_path
    assert cli("evaluate", fitted, "--scenes", *options)[0] == 0
    figures = json.loads((tmp_path / "scenes.json").read_text())["logs"][LOG]
    assert [figures[kind]["views"] for kind in ("fitted", "withheld", "shifted")] == [21, 3, 24]
    assert figures["fitted"]["PSNR"] > figures["withheld"]["PSNR"] > 17
    assert 0.7 < figures["fitted"]["SSIM"] < 1
    assert figures["fitted"]["depth RMSE"] < 8
    assert figures["shifted"]["NTL-IoU"] is not None
    assert figures["shifted"]["PSNR"] is None


def test_evaluate_runs_the_networks_behind_lpips_and_fid(fitted, tiny_detector, cli, tmp_path, monkeypatch):
    """With untrained trunks in place of the hub's. The reference is the lpips package, as it loads itself."""
    torch.manual_seed(0)
    trunk = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    for conv in (part for part in trunk if isinstance(part, torch.nn.Conv2d)):
        torch.nn.init.kaiming_normal_(conv.weight)
    hub = {perception.VGG: trunk.state_dict(prefix="features.")}
    hub[perception.INCEPTION] = timm.create_model("inception_v3", num_classes=0).state_dict()
    monkeypatch.setattr(perception, "weights_of", hub.get)
    monkeypatch.setattr("torchvision.models.vgg16", lambda **_: SimpleNamespace(features=trunk))
    monkeypatch.setattr(perception, "fast_dtype", lambda _: torch.float32)
    (tmp_path / "s.yaml").write_text(json.dumps({"detector": {"model": str(tiny_detector)}}))
    options = "--samples", 2, "--shift", 0, "--config", tmp_path / "s.yaml", "--to", tmp_path
    assert cli("evaluate", fitted, "--scenes", *options)[0] == 0
    figures = json.loads((tmp_path / "scenes.json").read_text())["logs"][LOG]["fitted"]
    assert 0 < figures["LPIPS"] < 1 and figures["FID"] is not None

    ours, (a, b) = perception.Lpips(torch.device("cpu")), torch.rand(2, 3, 32, 48)
    monkeypatch.setattr("torch.load", partial(torch.load, weights_only=False))
    theirs = lpips.LPIPS(net="vgg", verbose=False)(a[None], b[None], normalize=True)
    assert ours(a, b) == pytest.approx(theirs.item(), rel=1e-4)


def test_a_video_follows_the_path(drive, fitted, cli, tmp_path):
    assert cli("render", fitted, "--video", "--left", 1, "--fps", 4, "--width", 160, "--to", tmp_path)[0] == 0
    video = cv2.VideoCapture(str(tmp_path / "CAM_FRONT.mp4"))
    frames = [video.read()[1][..., ::-1] for _ in range(int(video.get(cv2.CAP_PROP_FRAME_COUNT)))]
    first, last = (drive.pixels(drive.log.frames[index].images[0]) for index in (0, -1))
    assert len(frames) == 15
    assert psnr(frames[0][:50], first[:50]) > psnr(frames[0][:50], last[:50])
    assert psnr(frames[-1][:50], last[:50]) > psnr(frames[-1][:50], first[:50])
    assert "no camera is called rear" in cli("render", fitted, "--video", "--camera", "rear", "--to", tmp_path)[1]


def test_an_interrupted_fit_in_pieces_goes_on_to_the_same_scene(drive, own, seeded, tmp_path, monkeypatch, draw):
    settings = QUICK | {"novel_depth": True, "restorer": "learnt", "ntdnet": "small"}
    monkeypatch.setattr(pieces, "_MOST_PHOTOS", 12)
    monkeypatch.setattr(stage, "FEW_PHOTOS", 20)
    assert fit(own, **settings) == 0
    broken, step, steps = shutil.copytree(seeded, tmp_path / "broken"), Fit.step, []

    def failing(self):
        steps.append(self.done)
        monkeypatch.setattr(stage, "SAVE_EVERY_S", 0 if len(steps) == 33 else 1000)
        if len(steps) == 34:
            raise OSError("the node went away")
        step(self)

    monkeypatch.setattr(Fit, "step", failing)
    assert fit(broken, **settings) == 1
    assert not current(broken).fit
    assert fit(broken, **settings) == 0
    assert steps[34] == steps[33] > 0
    assert steps.count(0) == len(json.loads((folder(own) / "scene.json").read_text())["fitted"]) == 2
    assert current(broken).version_id == current(own).version_id
    for piece in folder(own).glob("fitted/*"):
        assert sum(len(gsply.plyread(path).means) for path in piece.rglob("*.ply")) <= QUICK["gaussians"]
    assert draw(own, [view_of(frame.images[0], frame.frame_id) for frame in drive.log.frames])[0] == 0

    painter, image = Renderer(own).painter(drive.log.frames[1].timestamp_ns), drive.log.frames[1].images[0]
    plain = type(painter)(replace(painter.piece, deformation={}), painter.device)
    view = photos.view_of(image, painter.route, 1.0)
    assert torch.equal(painter.paint(view)[0], plain.paint(view)[0])
    aside = view.moved(2 * painter.route.ego_at(view.time_ns)[:3, 1])
    assert not torch.equal(painter.paint(aside)[0], plain.paint(aside)[0])


def test_a_users_restorer_is_called_and_checked(own, tmp_path, monkeypatch, capsys):
    (tmp_path / "mending.py").write_text("def cropped(render, photo):\n    return render[:, 1:]\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert fit(own, **QUICK, restorer="mending:cropped") == 1
    assert "the restorer must give a finite picture" in capsys.readouterr().out
    assert fit(own, **QUICK, restorer="mending:absent") == 2


def test_a_new_threshold_keeps_the_fit(own, seeded, label, monkeypatch):
    assert fit(own, **QUICK) == 0
    before, source = (folder(own) / "fitted/000/background.ply").read_bytes(), seeded.parent / "source"
    label(source, own, detections=str(source / "detections.json"), settings={"filter": {"threshold": 0.5}})
    assert not current(own).fit
    monkeypatch.delattr(Fit, "step")
    assert fit(own, **QUICK) == 0
    assert (folder(own) / "fitted/000/background.ply").read_bytes() == before
    assert current(own).calibration.threshold == 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timestamp_ns": 5}, "s outside sim-2"),
        ({"name": "../up"}, "not that of a file"),
        ({"world_from_camera": np.eye(4)[:3].tolist()}, "must be 4 x 4"),
        ({"world_from_camera": (2 * np.eye(4)).tolist()}, "a rotation and a translation"),
        ({"intrinsics": np.eye(3)[::-1].tolist()}, "intrinsics must be"),
        ({"width": 10**6, "height": 10**6}, "over the limit"),
        ({"width": None}, "view 2: width"),
        ({"name": "FIRST"}, "2 views are named first"),
    ],
)
def test_a_bad_view_is_named_and_nothing_is_drawn(drive, fitted, draw, tmp_path, change, message):
    image = drive.log.frames[0].images[0]
    status, said = draw(fitted, [view_of(image, "first"), view_of(image, "second") | change])
    assert (status, message in said, "views.json" in said) == (2, True, True)
    assert not (tmp_path / "pictures").exists()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("fitted/000/background.ply", lambda data: data[:-10], "is damaged"),
        ("fitted/000/sky.ply", lambda data: data[:-4] + b"\xff" * 4, "is damaged"),
        ("fitted/000/ground.ply", lambda data: data.replace(b"version 1", b"version 9"), "needs a newer splatlabel"),
        ("fitted/000/scene.json", lambda data: data[:200], ""),
        ("fitted/000/scene.json", lambda data: data.replace(b'"sky.ply"', b'"../../../x.ply"'), "leads outside"),
        ("scene.json", lambda data: data.replace(b'"format_version":1', b'"format_version":9'), "needs a newer"),
    ],
)
def test_a_damaged_or_newer_scene_is_named(drive, fitted, draw, tmp_path, file, damage, message):
    path = folder(shutil.copytree(fitted, tmp_path / "out")) / file
    path.write_bytes(damage(path.read_bytes()))
    status, said = draw(tmp_path / "out", [view_of(drive.log.frames[0].images[0])])
    assert (status, message in said, file in said or "outside" in said) == (2, True, True)


def test_what_needs_a_fit_says_so(seeded, cli, tmp_path):
    for command in (["render", "--video"], ["evaluate", "--scenes"]):
        status, said = cli(*command, seeded, "--to", tmp_path)
        assert (status, "run `splatlabel reconstruct`" in said) == (2, True)


def test_dagster_shows_each_logs_fit_or_its_failure(own, tmp_path):
    (tmp_path / "s.yaml").write_text(json.dumps({"compute": {"runner": "inline"}, "reconstruct": QUICK}))
    labeler = Labeler(source="unused", out=str(own), config=str(tmp_path / "s.yaml"))
    both = {"dagster/asset_partition_range_start": LOG, "dagster/asset_partition_range_end": "unlabelled"}
    with DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        instance.add_dynamic_partitions("logs", [LOG, "unlabelled"])
        options = {"instance": instance, "resources": {"labeler": labeler}, "tags": both, "raise_on_error": False}
        assert not materialize([reconstruction], **options).success
        assert instance.get_materialized_partitions(AssetKey("fitted_splats")) == {LOG}
    assert current(own).fit["passes"] == 1


def test_an_output_in_s3_is_fitted_from_a_moved_source(drive, seeded, bucket, upload, cli, draw, tmp_path):
    out, source = upload(seeded, f"{bucket}/out"), upload(seeded.parent / "source", f"{bucket}/moved")
    (tmp_path / "s.yaml").write_text(json.dumps({"reconstruct": QUICK}))
    assert cli("reconstruct", out, "--source", source, "--runner", "inline", "--config", tmp_path / "s.yaml")[0] == 0
    assert current(out).fit
    assert draw(out, [view_of(drive.log.frames[0].images[0])]) == (0, f"Pictures: 1, in {tmp_path / 'pictures'}\n")


@pytest.mark.parametrize("frames", [1, 2])
def test_a_log_of_hardly_any_frames_is_fitted(frames, label, tmp_path):
    detections = save_drives([simulate(2, frames=frames, image_width=96, cameras=1)], tmp_path / "source")
    label(tmp_path / "source", tmp_path / "out", detections=detections)
    assert fit(tmp_path / "out", **QUICK, novel_depth=True, restorer="learnt") == 0
    assert Renderer(tmp_path / "out").scene.document.fitted
