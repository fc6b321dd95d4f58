import json

import gsply
import numpy as np
import pytest
from pyquaternion import Quaternion
from splatlabel.models.scene import Gaussians
from splatlabel.storage.scenes.splats import encode_ply


def test_an_independent_reader_gets_the_gaussians_back(tmp_path):
    rng = np.random.default_rng(0)
    rotation = np.array([Quaternion(q).normalised.elements for q in rng.normal(size=(5, 4))])
    ours = Gaussians(
        rng.normal(size=(5, 3)), rng.uniform(0.01, 1, (5, 3)), rotation, np.linspace(0, 1, 5), rng.random((5, 3))
    )
    (tmp_path / "g.ply").write_bytes(encode_ply(ours))
    theirs = gsply.plyread(tmp_path / "g.ply")
    np.testing.assert_allclose(theirs.means, ours.mean_m, atol=1e-6)
    np.testing.assert_allclose(theirs.quats, ours.rotation_wxyz, atol=1e-6)
    np.testing.assert_allclose(np.exp(theirs.scales), ours.scale_m, rtol=1e-5)
    np.testing.assert_allclose(1 / (1 + np.exp(-theirs.opacities)), ours.opacity, atol=1e-5)
    np.testing.assert_allclose(gsply.sh2rgb(theirs.sh0), ours.rgb, atol=1e-6)


def test_the_scene_file_places_each_object_on_its_labels(labelled, rows):
    (path,) = (labelled / "splats" / "sim-1").glob("*/scene.json")
    scene = json.loads(path.read_text())
    objects = {each["track_uuid"]: each for each in scene["objects"]}
    times = [frame["timestamp_ns"] for frame in scene["frames"]]
    labels = [row for row in rows(labelled) if row["log_id"] == "sim-1"]
    assert len(labels) == sum(len(each["frame"]) for each in objects.values()) > 0
    for row in labels:
        each, frame = objects[row["track_uuid"]], times.index(row["timestamp_ns"])
        scene_from_ego, index = np.reshape(scene["frames"][frame]["scene_from_ego"], (4, 4)), each["frame"].index(frame)
        centre = scene_from_ego @ [row["tx_m"], row["ty_m"], row["tz_m"], 1]
        heading = scene_from_ego[:3, :3] @ Quaternion(row["qw"], 0, 0, row["qz"]).rotate([1, 0, 0])
        assert each["translation_m"][index] == pytest.approx(centre[:3], abs=1e-4)
        assert Quaternion(each["rotation_wxyz"][index]).rotate([1, 0, 0]) == pytest.approx(heading, abs=1e-4)
    for each in (each for each in objects.values() if each["file"]):
        means = gsply.plyread(path.parent / each["file"]).means
        assert (np.median(np.abs(means), axis=0) < np.array(each["size_m"][0]) / 2 + 0.3).all()
    assert np.abs(gsply.plyread(path.parent / scene["ground"]).means).max() < 500
