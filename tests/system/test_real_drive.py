import shutil

from splatlabel.pipelines.evaluation.compare import compare, judge
from splatlabel.pipelines.evaluation.scenes import SceneTest, evaluate_scenes
from splatlabel.pipelines.reconstruction import reconstruct
from splatlabel.pipelines.settings import load_settings
from splatlabel.storage.output import Output
from splatlabel.storage.store import open_store

FRAMES = 3


def test_the_start_of_a_real_drive_is_labelled_and_fitted(real_data, default_detector, label, tmp_path):
    def later_frames(_, names):
        return [name for name in names if name[:10].isdigit() and int(name[:10]) >= FRAMES]

    source = shutil.copytree(real_data / "kitti", tmp_path / "kitti", ignore=later_frames)
    (outcome,) = label(source, tmp_path / "out", settings={"denoiser": {}}).values()
    assert (outcome.status, outcome.trace, outcome.counts.frames) == ("published", "", FRAMES)
    output = Output(tmp_path / "out")
    verdicts, truth = judge(*compare(output, output.current(), str(real_data / "kitti-truth")))
    cars = (truth.category[truth.frame < FRAMES] == "car").sum()
    assert verdicts.right[verdicts.category == "car"].sum() >= 0.5 * cars > 0

    fit = {"passes": 10, "megapixels": 0.02, "gaussians": 20_000}
    settings = load_settings(overrides={"reconstruct": fit, "compute": {"runner": "inline"}})
    *_, fitted = reconstruct(output.store.address, [outcome.log_id], settings, "test")
    assert (fitted.status, fitted.trace) == ("published", "")
    report = evaluate_scenes(output.store.address, [], SceneTest(None, 0, 0, None, ""), open_store(tmp_path / "scores"))
    assert report["logs"][outcome.log_id]["fitted"]["PSNR"] > 19
