import shutil

import numpy as np
import pytest
from splatlabel.pipelines.evaluation.compare import compare, judge, ranges_m
from splatlabel.pipelines.evaluation.scenes import SceneTest, evaluate_scenes
from splatlabel.pipelines.reconstruction import reconstruct
from splatlabel.pipelines.settings import load_settings
from splatlabel.storage.output import Output
from splatlabel.storage.store import open_store

FRAMES = 3


@pytest.fixture(scope="module")
def start(real_data, default_detector, label, tmp_path_factory):
    """Labels the first frames of KITTI's drive, and compares them with its truth. The 2D boxes are shared."""

    def later_frames(_, names):
        return [name for name in names if name[:10].isdigit() and int(name[:10]) >= FRAMES]

    def start(out, without="", **filter_settings):
        source = shutil.copytree(real_data / "kitti", out.with_name("kitti"), ignore=later_frames)
        for folder in source.glob(f"*/*/{without}") if without else ():
            shutil.rmtree(folder)
        (outcome,) = label(source, out, settings={"denoiser": {}, "filter": filter_settings}, cache=cache).values()
        assert (outcome.status, outcome.trace, outcome.counts.frames) == ("published", "", FRAMES)
        (comparison,) = compare(Output(out), Output(out).current(), str(real_data / "kitti-truth"))
        return outcome, comparison

    cache = str(tmp_path_factory.mktemp("cache"))
    return start


def test_the_start_of_a_real_drive_is_labelled_and_fitted(start, tmp_path):
    (outcome, comparison), output = start(tmp_path / "out"), Output(tmp_path / "out")
    verdicts, truth = judge(comparison)
    cars = (truth.category[truth.frame < FRAMES] == "car").sum()
    assert verdicts.right[verdicts.category == "car"].sum() >= 0.5 * cars > 0

    fit = {"passes": 10, "megapixels": 0.02, "gaussians": 20_000}
    settings = load_settings(overrides={"reconstruct": fit, "compute": {"runner": "inline"}})
    *_, fitted = reconstruct(output.store.address, [outcome.log_id], settings, "test")
    assert (fitted.status, fitted.trace) == ("published", "")
    report = evaluate_scenes(output.store.address, [], SceneTest(None, 0, 0, None, ""), open_store(tmp_path / "scores"))
    assert report["logs"][outcome.log_id]["fitted"]["PSNR"] > 19


def test_it_is_labelled_without_its_sweeps_too(start, tmp_path):
    """Three frames give little parallax, so a box need only be near its car. One of those is a van."""
    outcome, comparison = start(tmp_path / "out", without="velodyne_points/data", floor=0)
    labels, (_, truth) = comparison.labels, judge(comparison)
    assert (outcome.lidar_share, set(labels.num_points)) == (0, {-1})
    cars = truth[truth.frame < FRAMES]
    apart_m = np.linalg.norm(cars.centre_m[:, None] - labels.centre_m, axis=2)
    is_near = (apart_m < 0.1 * ranges_m(cars)[:, None]) & (cars.frame[:, None] == labels.frame)
    assert is_near.any(axis=1).mean() >= 0.4
    assert is_near.any(axis=0)[comparison.accepted].all()
