import json

import numpy as np
import pytest
from scipy.special import expit, logit
from splatlabel.models.calibration import Calibration, fit_calibration
from splatlabel.pipelines.cli import main
from splatlabel.storage.errors import BadInput
from splatlabel.storage.output import Output
from splatlabel.storage.user_files.audit import read_verdicts


def overconfident(count, seed):
    rng = np.random.default_rng(seed)
    raw = expit(rng.normal(3, 3, count))
    return raw, rng.random(count) < expit(0.7 * logit(raw) - 1)


def test_a_fit_to_a_few_hundred_boxes_holds_on_new_ones():
    raw, right = overconfident(50_000, 0)
    fits = [fit_calibration("ours", *overconfident(400, seed), 0.95) for seed in range(1, 21)]
    precisions = [right[fit(raw) >= fit.threshold].mean() for fit in fits]
    assert 0.945 < np.mean(precisions) < 0.97
    assert min(precisions) > 0.91
    assert np.mean([np.abs(fit(raw) - expit(0.7 * logit(raw) - 1)).mean() for fit in fits]) < 0.03


def test_separable_verdicts_give_a_finite_invertible_map():
    raw = np.linspace(0.05, 0.95, 40)
    fit = fit_calibration("ours", raw, raw > 0.5, 0.9)
    assert fit.slope < 10
    assert fit.raw(fit(raw)) == pytest.approx(raw, abs=1e-3)
    assert Calibration()(raw) == pytest.approx(raw)


def test_too_little_evidence_is_refused():
    with pytest.raises(ValueError, match="too few"):
        fit_calibration("ours", *overconfident(10, 0), 0.95)
    with pytest.raises(ValueError, match="no threshold reaches"):
        fit_calibration("ours", np.full(40, 0.9), np.arange(40) % 2 == 0, 0.95)


def test_a_sheet_reads_the_same_from_any_spreadsheet(mutations):
    saved = b'\xef\xbb\xbf\r\n"Right";Box;m\r\nYES;a-1;1,5\r\n;;\r\n 0 ;a-2\r\n;b-1;2\r\nHidden;x\r\n'
    assert read_verdicts(saved) == {"a-1": True, "a-2": False, "x": None}
    for damaged in mutations(saved):
        try:
            assert set(read_verdicts(damaged).values()) <= {True, False, None}
        except ValueError as error:
            assert str(error)


def test_draw_audit_fit_and_label_again(archive, own_output, label, rows, tmp_path, capsys):
    audit, file = tmp_path / "audit", tmp_path / "ours.json"
    draw = ["calibrate", str(own_output), "--draw", "4", "--to", str(audit)]
    fit = ["calibrate", str(own_output), "--audit", str(audit), "--to", str(file), "--precision", "0.6"]
    assert main(draw) == 0
    assert (len(list(audit.glob("*.png"))), main(draw)) == (4, 2)
    published = {(row["timestamp_ns"], row["track_uuid"]): row["score"] for row in rows(own_output)}
    for frame in json.loads((audit / "draw.json").read_text())["frames"]:
        for box in frame["boxes"].values():
            assert box["raw_score"] == pytest.approx(published[frame["timestamp_ns"], box["track_uuid"]], abs=1e-5)

    header, *lines = (audit / "sheet.csv").read_text().splitlines()
    filled = [line.replace(",,", ",yes," if i % 4 else ",no,", 1) for i, line in enumerate(lines)]
    (audit / "sheet.csv").write_text("\n".join([header, lines[0], *filled[1:]]))
    assert main(fit) == 2
    assert "no verdict, though others" in capsys.readouterr().err
    (audit / "sheet.csv").write_text("\n".join([header, *filled]))
    assert main(fit) == 0

    label(archive, own_output, "sim-1", settings={"filter": {"calibration": str(file)}})
    calibration = Output(own_output).current()[0].calibration
    assert calibration.name.startswith("ours-")
    pairs = [
        (row["score"], published[key])
        for row in rows(own_output)
        if row["log_id"] == "sim-1" and (key := (row["timestamp_ns"], row["track_uuid"])) in published
    ]
    after, before = np.array(pairs).T
    assert after == pytest.approx(calibration(before), abs=1e-3)
    assert after != pytest.approx(before, abs=1e-3)


def test_a_calibration_from_annotations_fits_only_its_own_denoiser(archive, labelled, label, tmp_path):
    file = tmp_path / "ours.json"
    options = ["--truth", str(archive), "--frames", "8", "--precision", "0.5", "--to", str(file)]
    assert main(["calibrate", str(labelled), *options]) == 0
    content = json.loads(file.read_text())
    assert (content["audited_frames"], content["denoiser"]) == (8, Output(labelled).current()[0].models.denoiser)
    file.write_text(json.dumps(content | {"denoiser": "another"}))
    with pytest.raises(BadInput, match="fitted to the denoiser another"):
        label(archive, tmp_path / "out", settings={"filter": {"calibration": str(file)}})
