"""`rerig` on a simulated drive, for which the true picture of any rig exists."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
from dagster import AssetKey, DagsterInstance, materialize
from nuscenes import NuScenes
from nuscenes.utils.geometry_utils import transform_matrix
from pyquaternion import Quaternion
from splatlabel.dagster_project.rerig import rerigging
from splatlabel.dagster_project.resources import Labeler
from splatlabel.models.rig import PRESETS, RigChange, looking
from splatlabel.pipelines.cli import main
from splatlabel.storage.dataset import DriveDataset
from splatlabel.storage.errors import BadInput
from splatlabel.storage.user_files.rig import read_rig
from splatlabel.storage.viewpoints import Viewpoints

LOG = "sim-2"
CAMERA = {"translation_m": [1.7, 0, 1.6], "yaw_deg": 10, "fov_deg": 50, "width": 96, "height": 64}


@pytest.fixture(scope="module")
def fitted(labelled, tmp_path_factory):
    """Only sim-2 is fitted."""
    out = shutil.copytree(labelled, tmp_path_factory.mktemp("fitted") / "out")
    (config := out.parent / "fit.yaml").write_text("reconstruct: {passes: 2, gaussians: 20000, megapixels: 0.006}")
    assert main(["reconstruct", str(out), "--log", LOG, "--runner", "inline", "--config", str(config)]) == 0
    return out


@pytest.fixture
def rerig(fitted, cli, tmp_path):
    def rerig(*options, log=LOG):
        return cli("rerig", fitted, "--to", tmp_path / "to", "--log", log, "--runner", "inline", *options)

    return rerig


def opened(tmp_path):
    return NuScenes("v1.0-trainval", str(tmp_path / "to"), verbose=False)


def poses(nusc, row):
    pair = nusc.get("ego_pose", row["ego_pose_token"]), nusc.get("calibrated_sensor", row["calibrated_sensor_token"])
    return [transform_matrix(each["translation"], Quaternion(each["rotation"])) for each in pair]


def psnr(a, b, counted):
    return -10 * np.log10(np.square(np.asarray(a, float) - b)[counted].mean() / 255**2)


def test_pictures_calibration_and_boxes_are_those_of_the_changed_rig(rerig, fitted, drives, rows, tmp_path):
    drive, change = drives[1], RigChange(pitch_deg=-5, up_m=0.5, forward_m=0.3)
    assert rerig("--pitch", -5, "--up", 0.5, "--forward", 0.3)[0] == 0
    nusc, real = opened(tmp_path), drive.log.frames[3].images[0]
    row = nusc.get("sample_data", nusc.sample[3]["data"]["CAM_FRONT"])
    np.testing.assert_allclose(poses(nusc, row), [real.world_from_ego, change.apply(real.ego_from_sensor)], atol=1e-6)
    camera, _, time_s = drive.view(real)
    true = drive.world.picture(
        camera, drive.true_pose(real.timestamp_ns) @ change.apply(camera.ego_from_camera), time_s
    )
    picture, unseen = (
        np.array(PIL.Image.open(tmp_path / "to" / row[name])) for name in ("filename", "unseen_filename")
    )
    assert psnr(picture, true, unseen == 0) > psnr(picture, drive.pixels(real), unseen == 0) + 3
    assert row["unseen_share"] == pytest.approx((unseen > 0).mean(), abs=1e-4) and row["unseen_share"] < 0.3
    assert len(nusc.sample_annotation) == sum(each["log_id"] == LOG for each in rows(fitted, "labels"))
    assert {each["visibility_token"] for each in nusc.sample_annotation} >= {"1", "4"}
    online = DriveDataset(fitted, LOG, cameras=["CAM_FRONT"], viewpoints=Viewpoints("fitted", [change]))[3]
    assert psnr(online["novel_images"][0].permute(1, 2, 0), picture, unseen == 0) > 30
    assert "1 unchanged" in rerig("--pitch", -5, "--up", 0.5, "--forward", 0.3)[1]


def test_a_lane_shift_moves_the_vehicle_and_leaves_the_points_in_place(rerig, drives, tmp_path):
    assert rerig("--preset", "lane-left", "--width", 64)[0] == 0
    nusc, frame = opened(tmp_path), drives[1].log.frames[1]
    ego, mount = poses(nusc, nusc.get("sample_data", nusc.sample[1]["data"]["CAM_FRONT"]))
    np.testing.assert_allclose(mount, frame.images[0].ego_from_sensor, atol=1e-6)
    np.testing.assert_allclose((np.linalg.inv(frame.images[0].world_from_ego) @ ego)[:3, 3], [0, 3, 0], atol=1e-6)
    ego, mount = poses(nusc, nusc.get("sample_data", nusc.sample[1]["data"]["LIDAR_TOP"]))
    np.testing.assert_allclose(ego @ mount, frame.sweeps[0].world_from_sensor, atol=1e-6)


def test_a_rig_file_has_its_own_lenses_and_unseen_views_are_withheld(rerig, tmp_path):
    cameras = {"ahead": CAMERA, "sky": CAMERA | {"pitch_deg": 75}, "deep": CAMERA | {"translation_m": [0, 0, -3]}}
    (tmp_path / "rig.json").write_text(json.dumps({"cameras": cameras}))
    status, said = rerig("--rig", tmp_path / "rig.json", "--own-names")
    assert (status, "6 views, 12 withheld" in said) == (0, True)
    nusc, report = opened(tmp_path), json.loads((tmp_path / "to/rerig.json").read_text())
    assert {(view["channel"], view["cause"]) for view in report["withheld"]} == {
        ("sky", "unseen"),
        ("deep", "under the ground"),
    }
    path, boxes, intrinsics = nusc.get_sample_data(nusc.sample[2]["data"]["ahead"])
    assert PIL.Image.open(path).size == (96, 64) and boxes and nusc.sample[2]["data"].keys() == {"LIDAR_TOP", "ahead"}
    np.testing.assert_allclose(intrinsics[0], [48 / np.tan(np.radians(25)), 0, 48])
    status, said = rerig("--up", 1, log="sim-1")
    assert (status, "give each rig a folder of its own" in said) == (2, True)


def test_mistakes_say_what_to_do(rerig, tmp_path):
    status, said = rerig("--pitch", 5, log="sim-1")
    assert (status, "run `splatlabel reconstruct" in said, (tmp_path / "to").exists()) == (1, True, False)
    for options, message in [
        (("--preset", "tall"), ", ".join(PRESETS)),
        (("--preset", "up+1", "--up", 1), "either a preset or offsets"),
        (("--rig", tmp_path / "none.yaml"), "none.yaml: no such file"),
    ]:
        status, said = rerig(*options)
        assert (status, message in said) == (2, True)
    assert "every view is under the ground" in rerig("--up", -9)[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"translation_m": [1700, 0, 1600]}, "translation_m.0: Input should be less than"),
        ({"yaw_deg": None}, "needs either yaw_deg"),
        ({"yaw_deg": None, "quaternion_wxyz": [1, 1, 0, 0]}, "not a unit quaternion"),
        ({"fov_deg": None}, "needs either intrinsics or fov_deg"),
        ({"fov_deg": None, "intrinsics": [0.8, 0.8, 0.5, 0.5]}, "in pixels"),
        ({"fov_deg": None, "intrinsics": [-90, 90, 48, 32]}, "in pixels"),
        ({"fov_deg": None, "intrinsics": [[90, 0, 0], [0, 90, 0], [48, 32, 1]]}, r"must be \[fx, fy, cx, cy\]"),
        ({"width": 9000, "height": 9000}, "over the limit"),
        ({"widht": 96}, "the nearest is width"),
        ({"pitch_deg": "nan"}, "pitch_deg"),
    ],
)
def test_an_invalid_rig_file_is_explained(tmp_path, changes, message):
    (tmp_path / "rig.yaml").write_text(json.dumps({"cameras": {"front": CAMERA | changes}}))
    with pytest.raises(BadInput, match=f"rig.yaml: cameras.front.*{message}.*A rig file reads like this"):
        read_rig(str(tmp_path / "rig.yaml"))


def test_a_rig_file_takes_nuscenes_calibration_and_survives_damage(tmp_path, mutations):
    matrix, rotation = [[90, 0, 48], [0, 91, 32], [0, 0, 1]], [0.5, -0.5, 0.5, -0.5]
    camera = CAMERA | {"yaw_deg": None, "fov_deg": None, "intrinsics": matrix, "quaternion_wxyz": rotation}
    (path := tmp_path / "rig.yaml").write_bytes(data := json.dumps({"cameras": {"front": camera}}, indent=1).encode())
    (read,) = read_rig(str(path))
    assert read.intrinsics.tolist() == matrix and np.allclose(read.ego_from_camera[:3, :3], looking(0).as_matrix())
    for damaged in (b"", b"cameras:", b"cameras: 3", b"cameras: {a: , A: }", *mutations(data, 80)):
        path.write_bytes(damaged)
        try:
            assert all(np.isfinite(each.intrinsics).all() for each in read_rig(str(path)))
        except BadInput as error:
            assert str(path) in str(error)


def test_dagster_shows_each_logs_views_or_its_failure(fitted, tmp_path):
    (tmp_path / "s.yaml").write_text("compute: {runner: inline}")
    labeler = Labeler(source="unused", out=str(fitted), config=str(tmp_path / "s.yaml"))
    both = {"dagster/asset_partition_range_start": "sim-1", "dagster/asset_partition_range_end": LOG}
    config = {"ops": {"rerigging": {"config": {"to": str(tmp_path / "to"), "preset": "pitch+5", "width": 48}}}}
    with DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        instance.add_dynamic_partitions("logs", ["sim-1", "unlabelled", LOG])
        options = {"instance": instance, "resources": {"labeler": labeler}, "tags": both, "raise_on_error": False}
        assert not materialize([rerigging], run_config=config, **options).success
        assert instance.get_materialized_partitions(AssetKey("rerigged")) == {LOG}
        event = instance.get_latest_materialization_event(AssetKey("rerigged"))
    assert event.asset_materialization.metadata["views"].value == 18 == len(opened(tmp_path).sample_data) - 6
