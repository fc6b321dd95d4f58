"""`export` as the devkit, and a KITTI reader that shares no code with it, see it."""

import csv
import json

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from nuscenes import NuScenes
from nuscenes.can_bus.can_bus_api import NuScenesCanBus
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.common.loaders import load_prediction
from nuscenes.eval.detection.evaluate import DetectionEval
from nuscenes.eval.tracking.data_classes import TrackingBox
from nuscenes.utils import splits
from nuscenes.utils.data_classes import LidarPointCloud
from nuscenes.utils.geometry_utils import points_in_box
from pyquaternion import Quaternion
from splatlabel.models.drive import Image
from splatlabel.models.geometry import box_corners, pose_from, project, transform
from splatlabel.models.rig import looking
from splatlabel.models.views.visibility import outlines, probe
from splatlabel.pipelines.cli import main
from splatlabel.storage.export import destination
from splatlabel.storage.export.kitti import Eye
from splatlabel.storage.export.stock_names import CAMERA_YAWS_DEG, plain, scene_names
from splatlabel.storage.sources.kitti_text import read_oxts
from splatlabel.storage.store import FolderStore, open_store

CENTRE, SIZE = ("tx_m", "ty_m", "tz_m"), ("length_m", "width_m", "height_m")


def contents(address):
    store = open_store(address)
    return {key: store.read(key) for key in store.walk() if not key.startswith(".splatlabel")}


def opened(folder):
    return NuScenes("v1.0-trainval", str(folder), verbose=False)


@pytest.fixture(scope="module")
def exported(labelled, tmp_path_factory):
    """All formats, in one folder."""
    folder = tmp_path_factory.mktemp("exported")
    for name in ("nuscenes", "nuscenes-results", "kitti"):
        assert main(["export", str(labelled), "--format", name, "--to", str(folder)]) == 0
    return folder


@pytest.fixture
def export(cli, tmp_path):
    def export(out, *options, to=tmp_path / "to", kind="nuscenes"):
        return cli("export", out, "--format", kind, "--to", to, *options)

    return export


def assert_boxes_equal_the_tables(nusc, labels):
    assert len(nusc.sample_annotation) == len(labels) > 0
    by_key = {(row["timestamp_ns"] // 1000, row["track_uuid"]): row for row in labels}
    for sample in nusc.sample:
        lidar = nusc.get("sample_data", sample["data"]["LIDAR_TOP"])
        ego = nusc.get("ego_pose", lidar["ego_pose_token"])
        for box in nusc.get_boxes(lidar["token"]):
            instance = nusc.get("instance", nusc.get("sample_annotation", box.token)["instance_token"])
            row = by_key[sample["timestamp"], instance["track_uuid"]]
            box.translate(-np.array(ego["translation"]))
            box.rotate(Quaternion(ego["rotation"]).inverse)
            np.testing.assert_allclose([*box.center, *box.wlh[[1, 0, 2]]], [row[n] for n in CENTRE + SIZE], atol=1e-4)
            assert Quaternion.absolute_distance(box.orientation, Quaternion([row[f"q{a}"] for a in "wxyz"])) < 1e-5
            assert instance["label"] == row["category"]


def test_the_devkit_finds_the_tables_boxes_on_their_points(exported, labelled, archive, rows):
    nusc = opened(exported)
    assert_boxes_equal_the_tables(nusc, rows(labelled, "labels"))
    path, boxes, _ = nusc.get_sample_data(nusc.sample[8]["data"]["LIDAR_TOP"])
    points = LidarPointCloud.from_file(path).points[:3]
    counts = [nusc.get("sample_annotation", box.token)["num_lidar_pts"] for box in boxes]
    np.testing.assert_allclose([points_in_box(box, points).sum() for box in boxes], counts, atol=2, rtol=0.02)
    assert len(json.loads((exported / "v1.0-trainval/ignore_annotation.json").read_text())) == len(
        rows(labelled, "review")
    )
    assert all((exported / row["filename"]).resolve().is_relative_to(archive.root) for row in nusc.sample_data)


def test_stock_tools_find_what_they_look_for(exported, drives):
    nusc = opened(exported)
    assert sorted((scene["name"] in splits.train, scene["name"] in splits.val) for scene in nusc.scene) == [
        (0, 1),
        (1, 0),
    ]
    assert all(row["filename"].rpartition("/")[0] == f"samples/{row['channel']}" for row in nusc.sample_data)
    assert {row["channel"] for row in nusc.sensor} == {"LIDAR_TOP", "CAM_FRONT", "CAM_FRONT_LEFT", "CAM_FRONT_RIGHT"}
    assert {row["visibility_token"] for row in nusc.sample_annotation} >= {"1", "4"}
    poses = NuScenesCanBus(str(exported)).get_messages(nusc.scene[1]["name"], "pose", print_warnings=False)
    step = np.linalg.inv(drives[1].log.frames[1].world_from_ego) @ drives[1].log.frames[3].world_from_ego
    np.testing.assert_allclose(poses[2]["vel"], step[:3, 3], atol=0.3)


def test_the_submission_scores_on_the_source_and_on_the_export(exported, labelled, archive, rows, tmp_path):
    config = config_factory("detection_cvpr_2019")
    results = json.loads((exported / "detection.json").read_text())["results"]
    assert results.keys() == {row["token"] for row in archive.table("sample")}
    assert sum(map(len, results.values())) == sum(row["num_interior_pts"] != 0 for row in rows(labelled))
    own = DetectionEval(
        opened(exported), config, str(exported / "detection.json"), "splatlabel_all", str(tmp_path), False
    )
    assert own.evaluate()[0].mean_dist_aps["car"] > 0.99
    config_factory("tracking_nips_2019")
    tracks = load_prediction(str(exported / "tracking.json"), 500, TrackingBox)[0]
    assert {box.tracking_id for box in tracks.all} == {r["track_uuid"] for r in rows(labelled) if r["num_interior_pts"]}


def read_calibration(path):
    lines = [np.array(line.split(" ")[1:], float) for line in path.read_text().splitlines()]
    return lines[2].reshape(3, 4), lines[4].reshape(3, 3) @ lines[5].reshape(3, 4)


def kitti_corners(fields):
    height, width, length, x, y, z, turn = map(float, fields[8:15])
    cos, sin = np.cos(turn), np.sin(turn)
    sides = [(a, b, c) for a in (-length / 2, length / 2) for c in (-width / 2, width / 2) for b in (0, -height)]
    return np.array([(x + cos * a + sin * c, y + b, z - sin * a + cos * c) for a, b, c in sides])


def test_kitti_labels_project_onto_their_pixels_and_points(exported, labelled, drives, rows):
    listed, labels, checked = list(csv.DictReader((exported / "frames.csv").open())), rows(labelled, "labels"), 0
    for entry, frame in zip(listed, (frame for drive in drives for frame in drive.log.frames), strict=True):
        image, name = frame.images[0], entry["number"]
        projection, camera_from_velodyne = read_calibration(exported / f"training/calib/{name}.txt")
        sweep = np.fromfile(exported / f"training/velodyne/{name}.bin", "<f4").reshape(-1, 4)
        points = np.c_[sweep[:, :3], np.ones(len(sweep))] @ camera_from_velodyne.T
        plane = np.array((exported / f"training/planes/{name}.txt").read_text().splitlines()[3].split(), float)
        assert plane[1] < -0.99 and 1.2 < plane[3] < 2.3 and camera_from_velodyne[2, 0] > 0.99
        lines = [line.split(" ") for line in (exported / f"training/label_2/{name}.txt").read_text().splitlines()]
        assert lines and {len(fields) for fields in lines} == {15}
        assert [fields[0] == "DontCare" for fields in lines] == sorted(fields[0] == "DontCare" for fields in lines)
        own = [row for row in labels if row["timestamp_ns"] == frame.timestamp_ns]
        camera_from_ego = np.linalg.inv(image.world_from_sensor) @ frame.world_from_ego
        for fields in (fields for fields in lines if fields[0] != "DontCare" and fields[1] == "0.00"):
            corners = kitti_corners(fields)
            pixels = np.c_[corners, np.ones(8)] @ projection.T
            pixels = pixels[:, :2] / pixels[:, 2:]
            np.testing.assert_allclose([*pixels.min(0), *pixels.max(0)], np.array(fields[4:8], float), atol=1.5)
            row = min(own, key=lambda r: abs(r["length_m"] - float(fields[10])) + abs(r["width_m"] - float(fields[9])))
            true = box_corners(
                *(np.array([row[n] for n in each]) for each in (CENTRE, SIZE)), 2 * np.arctan2(row["qz"], row["qw"])
            )
            if Eye(image, np.zeros(3)).image is image:
                np.testing.assert_allclose(
                    pixels, project(image.intrinsics, transform(camera_from_ego, true))[0], atol=1.5
                )
            axes = corners[[4, 2, 1]] - corners[0]
            shares = (points - corners[0]) @ axes.T / np.square(axes).sum(1)
            assert (np.abs(shares - 0.5) < 0.55).all(1).sum() >= 0.8 * row["num_interior_pts"] - 1
            checked += 1
    assert checked > 30 and any("DontCare" in path.read_text() for path in exported.glob("training/label_2/*"))


def test_kitti_tracking_has_the_same_objects_and_the_poses(exported, drives):
    root = exported / "tracking/training"
    tracked = [line.split(" ") for line in (root / "label_02/0001.txt").read_text().splitlines()]
    lines = [line.split(" ") for line in (exported / "training/label_2/000008.txt").read_text().splitlines()]
    assert [fields[4:] for fields in tracked if fields[0] == "2"] == [fields[2:] for fields in lines]
    assert len({(f[0], f[1]) for f in tracked if f[1] != "-1"}) == sum(f[2] != "DontCare" for f in tracked)
    assert (root / "image_02/0001/000002.png").read_bytes() == (exported / "training/image_2/000008.png").read_bytes()
    sides = [(exported / f"ImageSets/{side}.txt").read_text().split() for side in ("train", "val")]
    assert sorted(sides) == [[f"{n:06}" for n in range(start, start + 6)] for start in (0, 6)]
    packets = (root / "oxts/0001.txt").read_text().splitlines()
    for step in (0, 5):
        (exported / f"{step}.txt").write_text(packets[step])
    first, last = read_oxts(FolderStore(exported), ["0.txt", "5.txt"])
    start, end = (drives[1].log.frames[step].images[0].world_from_ego for step in (0, 5))
    np.testing.assert_allclose(np.linalg.inv(first) @ last, np.linalg.inv(start) @ end, atol=1e-3)


def test_a_tilted_camera_is_levelled_with_its_picture():
    mount, intrinsics = pose_from(looking(30, -12, 4), np.ones(3)), np.array([[200.0, 0, 100], [0, 200, 60], [0, 0, 1]])
    eye, pixels = Eye(Image("cam", "", 0, np.eye(4), mount, intrinsics, 200, 120), np.zeros(3)), np.zeros((120, 200))
    pixels[69:72, 139:142] = 1
    point = transform(np.linalg.inv(eye.image.ego_from_sensor) @ mount, np.linalg.solve(intrinsics, [140, 70, 1]))
    found = np.argwhere(eye.levelled(pixels) > 0.5).mean(0)[::-1]
    np.testing.assert_allclose(found, project(eye.image.intrinsics, point)[0], atol=0.5)
    np.testing.assert_allclose(eye.image.ego_from_sensor[:3, 1], [0, 0, -1], atol=1e-12)


def test_outlines_and_visibility_of_known_boxes():
    intrinsics, pose = np.array([[100.0, 0, 100], [0, 100, 50], [0, 0, 1]]), pose_from(looking(0), np.zeros(3))
    boxes = np.array([[x, y, 0, 2, 2, 2, 0.0] for x, y in ((11, 0), (30, 0), (20, 20), (-9, 0), (0, -2))])
    found = outlines(boxes, intrinsics, pose)
    np.testing.assert_allclose(found[0], [90, 40, 110, 60])
    assert np.isnan(found[3]).all() and found[4, 0] == 200 and found[4, 2] > 1000
    inside, visible = (each.mean(1) for each in probe(boxes, intrinsics, pose, (200, 100), None))
    assert inside[:2].tolist() == [1, 1] and visible[[0, 1, 3, 4]].tolist() == [1, 0, 0, 0] and 0.4 < visible[2] < 0.6
    wall_on_the_left = np.array([[0.2, 0.0]])
    assert 0.3 <= probe(boxes, intrinsics, pose, (200, 100), wall_on_the_left)[1][0].mean() <= 0.7


@pytest.mark.parametrize(
    ("kind", "key"), [("nuscenes", "v1.0-trainval/scene.json"), ("kitti", "training/calib/000001.txt")]
)
def test_files_of_others_are_never_overwritten_or_removed(own_output, archive, label, export, tmp_path, kind, key):
    (theirs := tmp_path / "to" / key).parent.mkdir(parents=True)
    theirs.symlink_to("nowhere")
    status, said = export(own_output, "--log", "sim-1", kind=kind)
    assert status and f"{key}: is in the way" in said and str(theirs.readlink()) == "nowhere"
    theirs.unlink()
    assert export(own_output, "--log", "sim-1", kind=kind)[0] == 0
    theirs.write_text("edited")
    label(archive, own_output, "sim-1", settings={"filter": {"threshold": 0.99}})
    status, said = export(own_output, "--log", "sim-1", kind=kind)
    assert status and "or it was changed since" in said and theirs.read_text() == "edited"
    for where in (own_output, archive.root):
        assert export(own_output, to=where, kind=kind)[0] == 2


def test_an_interrupted_export_resumes_and_a_repeated_one_writes_nothing(labelled, export, monkeypatch, tmp_path):
    assert export(labelled, to=tmp_path / "whole")[0] == 0
    put, written = destination.Destination._put, []

    def failing(self, file):
        written.append(file.key)
        if len(written) == 30:
            raise KeyboardInterrupt
        put(self, file)

    monkeypatch.setattr(destination.Destination, "_put", failing)
    monkeypatch.setattr(destination, "BATCH_BYTES", 1)
    assert export(labelled)[0] == 130
    status, said = export(labelled)
    assert (status, "sim-1: unchanged" in said, len(written) - len(set(written))) == (0, True, 1)
    assert contents(tmp_path / "to") == contents(tmp_path / "whole")
    written.clear()
    (tmp_path / "to" / (gone := min(key for key in contents(tmp_path / "to") if "sim-2" in key))).unlink()
    assert export(labelled)[0] == 0 and written == [gone]


def test_logs_add_up_and_a_forgotten_one_goes(own_output, exported, export, cli, tmp_path):
    for log_id in ("sim-1", "sim-2"):
        assert export(own_output, "--log", log_id, kind="kitti")[0] == 0
    assert contents(tmp_path / "to").items() <= contents(exported).items()
    (tmp_path / "to/training/calib/notes.txt").write_text("mine")
    assert cli("forget", own_output, "--log", "sim-1", "--yes")[0] == 0
    assert export(own_output, "--log", "sim-2", kind="kitti")[0] == 0
    assert sorted(path.stem for path in (tmp_path / "to/training/calib").iterdir()) == [
        *(f"{n:06}" for n in range(6, 12)),
        "notes",
    ]
    assert "sim-1" not in (tmp_path / "to/frames.csv").read_text()


def test_from_s3_to_s3_gives_the_same_files(labelled, archive, exported, bucket, upload, export):
    out, source = upload(labelled, f"{bucket}/out"), upload(archive.root, f"{bucket}/source")
    assert export(out, "--source", source, to=f"{bucket}/to")[0] == 0
    assert contents(f"{bucket}/to").items() <= contents(exported).items() and len(contents(f"{bucket}/to")) > 60
    assert "2 unchanged" in export(out, "--source", source, to=f"{bucket}/to")[1]


def test_own_names_corrections_and_padding(archive, own_output, label, rows, export, cli, tmp_path):
    label(archive, own_output, "sim-2", settings={"classes": {"rename": {"car": "a thing", "pedestrian": "a thing"}}})
    doubtful = [row for row in rows(own_output, "review") if row["log_id"] == "sim-2"]
    track = [row | {"tx_m": row["tx_m"] + 0.2} for row in doubtful if row["track_uuid"] == doubtful[0]["track_uuid"]]
    pq.write_table(pa.Table.from_pylist(track), tmp_path / "fix.parquet")
    assert cli("correct", own_output, "--import", tmp_path / "fix.parquet", "--author", "test")[0] == 0
    labels = [row for row in rows(own_output, "labels") if row["log_id"] == "sim-2"]
    assert any(row["origin"] == "correction" for row in labels)
    assert export(own_output, "--log", "sim-2", "--pad-cameras", "--copy")[0] == 0
    assert_boxes_equal_the_tables(nusc := opened(tmp_path / "to"), labels)
    assert {row["category_name"] for row in nusc.sample_annotation} >= {"vehicle.car", "human.pedestrian.adult"}
    assert all(sample["data"].keys() == {"LIDAR_TOP", *CAMERA_YAWS_DEG} for sample in nusc.sample)
    assert not np.any(PIL.Image.open(nusc.get_sample_data_path(nusc.sample[0]["data"]["CAM_BACK"])))
    assert not any(path.is_symlink() for path in (tmp_path / "to").rglob("*"))
    assert export(own_output, "--log", "sim-2", "--own-names")[0] == 0
    nusc = opened(tmp_path / "to")
    assert nusc.scene[0]["name"] == "sim-2" and "a thing" in {row["name"] for row in nusc.category}
    assert sorted(path.name for path in (tmp_path / "to/samples").iterdir()) == [
        "CAM_1",
        "CAM_2",
        "CAM_FRONT",
        "LIDAR_TOP",
    ]
    assert export(own_output, "--log", "sim-2", "--own-names", kind="kitti")[0] == 0
    assert "a_thing 0.00" in (tmp_path / "to/training/label_2/000002.txt").read_text()


def test_a_log_without_lidar_keeps_its_boxes_in_stock_tools(archive, label, rows, export, tmp_path):
    label(
        archive,
        out := tmp_path / "out",
        "sim-2",
        settings={"sampling": {"sensors": "camera"}, "filter": {"threshold": 0.1}},
    )
    for kind in ("nuscenes", "nuscenes-results", "kitti"):
        assert export(out, kind=kind)[0] == 0
    assert_boxes_equal_the_tables(nusc := opened(tmp_path / "to"), rows(out, "labels"))
    assert LidarPointCloud.from_file(nusc.get_sample_data_path(nusc.sample[0]["data"]["LIDAR_TOP"])).nbr_points() == 0
    assert {row["num_lidar_pts"] for row in nusc.sample_annotation} == {1}
    assert not json.loads((tmp_path / "to/detection.json").read_text())["meta"]["use_lidar"]


def test_scenes_keep_their_own_names_where_stock_tools_know_them():
    assert scene_names(["scene-0103"], (), False, True) == ("v1.0-mini", {"scene-0103": "scene-0103"}, {"scene-0103"})
    folder, names, held = scene_names(["a", "scene-0001", "scene-0002"], ["scene-0002"], False, True)
    assert (folder, names["scene-0001"], held) == ("v1.0-trainval", "scene-0001", {"scene-0002"})
    assert names["a"] in splits.train[2:] and names["scene-0002"] in splits.val
    assert len({plain(name, 20) for name in ("a/b", "a_b", "../a", "x" * 30, "x" * 31)}) == 5 and "/" not in plain(
        "../a", 20
    )
