import json
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
from splatlabel.pipelines.cli import main
from splatlabel.pipelines.evaluation.compare import match
from splatlabel.pipelines.evaluation.report import evaluate
from splatlabel.pipelines.labeling import worker
from splatlabel.storage.store import FolderStore


@pytest.fixture
def evaluate_boxes(archive, label, tmp_path, monkeypatch):
    """Publishes given boxes in place of the model's for sim-1, and evaluates them."""

    def evaluate_boxes(boxes, tracking):
        compose = worker.compose
        monkeypatch.setattr(worker, "compose", lambda draft: replace(compose(draft), boxes=boxes))
        assert label(archive, tmp_path / "out", "sim-1")["sim-1"].status == "published"
        return evaluate(str(tmp_path / "out"), FolderStore(tmp_path / "report"), tracking=tracking)

    return evaluate_boxes


@pytest.fixture
def truth(drives):
    return drives[0].truth[drives[0].truth.num_points > 0]


def test_the_truth_itself_scores_perfectly(evaluate_boxes, drives):
    truth = drives[0].truth
    assert (truth.num_points[truth.category == "car"] == 0).any()
    report = evaluate_boxes(truth[truth.category == "car"], tracking=True)
    assert report["detection"]["mean_dist_aps"]["car"] == pytest.approx(1)
    errors = report["detection"]["label_tp_errors"]["car"]
    assert max(errors[name] for name in ("trans_err", "scale_err", "orient_err", "attr_err")) < 1e-3
    assert report["tracking"]["label_metrics"]["amota"]["car"] == pytest.approx(1)
    assert (report["by_class"]["car"]["precision"], report["by_class"]["car"]["recall"]) == (1, 1)
    assert sum(band["true_boxes"] for band in report["by_range"].values()) == report["all"]["true_boxes"]


def test_errors_show_in_their_own_range(evaluate_boxes, truth):
    is_far = np.linalg.norm(truth.centre_m[:, :2], axis=1) >= 30
    names = np.where(is_far, "barrier", truth.category)
    report = evaluate_boxes(replace(truth, category=names, score=truth.score * 0.8), tracking=False)
    assert [band["recall"] for band in report["by_range"].values()] == [1, 1, 0]
    assert report["ap_by_range"]["car"][1:] == pytest.approx([1, 0])
    assert report["all"]["calibration_error"] == pytest.approx(0.2)


def test_no_boxes_at_all_is_a_recall_of_zero(evaluate_boxes, truth):
    report = evaluate_boxes(truth[:0], tracking=True)
    assert (report["all"]["recall"], report["all"]["precision"]) == (0, None)


def test_a_true_box_makes_only_one_label_right(truth):
    labels = truth[[0, 0, 0]]
    labels = replace(
        labels, score=np.array([0.5, 0.6, 0.9]), centre_m=labels.centre_m + np.outer([0, 0.9, 1.1], [1, 0, 0])
    )
    assert match(labels, truth[:1]).tolist() == [-1, 0, -1]


def test_the_command_scores_chosen_logs_against_tables_in_s3(archive, labelled, bucket, upload, tmp_path, capsys):
    truth = upload(archive.root / "v1.0-mini", f"{bucket}/v1.0-mini")
    assert (
        main(["evaluate", str(labelled), "--log", "sim-2", "--truth", truth, "--to", str(tmp_path), "--no-tracking"])
        == 0
    )
    report = json.loads((tmp_path / "metrics.json").read_text())
    assert f"{report['all']['recall']:.3f}" in capsys.readouterr().out
    assert (list(report["versions"]), report["calibrations"]) == (["sim-2"], ["default"])
    assert len(json.loads((tmp_path / "detection.json").read_text())["results"]) == 6
    assert all(PIL.Image.open(tmp_path / f"{name}.png").width > 500 for name in ("precision_recall", "reliability"))
