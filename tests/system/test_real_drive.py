import shutil

from splatlabel.pipelines.evaluation.compare import compare, judge
from splatlabel.storage.output import Output

FRAMES = 3


def test_the_start_of_a_real_drive_is_labelled_with_the_default_models(real_data, default_detector, label, tmp_path):
    def later_frames(_, names):
        return [name for name in names if name[:10].isdigit() and int(name[:10]) >= FRAMES]

    source = shutil.copytree(real_data / "kitti", tmp_path / "kitti", ignore=later_frames)
    (outcome,) = label(source, tmp_path / "out", settings={"denoiser": {}}).values()
    assert (outcome.status, outcome.trace, outcome.counts.frames) == ("published", "", FRAMES)
    output = Output(tmp_path / "out")
    verdicts, truth = judge(*compare(output, output.current(), str(real_data / "kitti-truth")))
    cars = (truth.category[truth.frame < FRAMES] == "car").sum()
    assert verdicts.right[verdicts.category == "car"].sum() >= 0.5 * cars > 0
