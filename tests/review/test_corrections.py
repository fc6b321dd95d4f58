"""Corrections in an output, through all that can happen to a log."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from splatlabel.models.review import edits
from splatlabel.pipelines.evaluation.calibrate import audit_from_reviews, audit_from_truth
from splatlabel.pipelines.review import Review, reviewed_truth
from splatlabel.pipelines.stages.publish import publish_refinement
from splatlabel.storage.errors import BadInput
from splatlabel.storage.output import Output
from splatlabel.storage.scenes.stored import StoredScene
from splatlabel.storage.sources import open_source
from splatlabel.storage.store import FolderStore


def largest(review, count=2):
    return sorted(review.tracks.values(), key=lambda track: -track.size_m.sum())[:count]


@pytest.fixture
def is_corrected(review, own_output, rows):
    """Makes one track a bicycle and rejects another, and gives the test that the tables show both."""
    cycle, ghost = largest(review)
    review.record(edits.reclassify(cycle, "bicycle", review.labels), "Ada")
    review.record(edits.reject(ghost), "Ada")
    review.publish()
    times_ns = review.base.timeline.times_ns

    def near(track):
        places = dict(zip(times_ns[track.frame].tolist(), track.centre_m[:, :2], strict=True))
        own = (row for row in rows(own_output, "labels") if row["log_id"] == "sim-1" and row["timestamp_ns"] in places)
        return [row for row in own if np.linalg.norm(places[row["timestamp_ns"]] - (row["tx_m"], row["ty_m"])) < 0.5]

    def is_corrected(name="bicycle"):
        found = [(row["track_uuid"], row["category"], row["origin"], row["score"]) for row in near(cycle)]
        return found == [(cycle.uuid[0], name, "correction", 1)] * len(cycle) and not near(ghost)

    return is_corrected


def test_corrections_are_published_apart_from_the_models_version(is_corrected, review, labelled, own_output, rows):
    assert is_corrected()
    (version,), base = review.output.current(["sim-1"]), review.base.version.version_id
    assert (version.base, version.corrections, version.counts.accepted["bicycle"] > 0) == (base, 2, True)
    file = f"versions/sim-1/{base}/labels.parquet"
    assert (own_output / file).read_bytes() == (labelled / file).read_bytes()
    touched = {name for each in review.corrections for name in each.tracks}
    before, after = (
        [row | {"version_id": ""} for row in rows(out) if row["track_uuid"] not in touched]
        for out in (labelled, own_output)
    )
    assert before == after
    assert [path.name for path in (own_output / "splats/sim-1").iterdir()] == [base]
    assert len(StoredScene(review.output, version).piece().ground)
    record = json.loads((own_output / "corrections/sim-1/000002.json").read_text())
    assert (record["format_version"], record["author"], record["action"]) == (1, "Ada", "reject")
    assert review.publish() == version.version_id and len(review.output.manifest("sim-1").history) == 2


def test_they_survive_a_new_threshold_names_and_model_and_every_operation(
    is_corrected, review, archive, own_output, label, relabel, cli, splat_files
):
    output, first = review.output, review.base.version.version_id
    assert cli("snapshot", own_output, "first")[0] == 0
    assert label(archive, own_output, "sim-1")["sim-1"].status == "unchanged"
    settings = {"filter": {"threshold": 0.3}, "classes": {"rename": {"bicycle": "bike"}}}
    assert label(archive, own_output, "sim-1", settings=settings)["sim-1"].status == "published"
    assert is_corrected("bike")

    outcome, (seen,) = relabel(own_output), output.current(["sim-1"])
    assert (outcome.version_id, seen.unmatched) == (seen.version_id, []) and is_corrected()
    assert review.refresh() and not set(review.base.labels.uuid) & review.corrections[0].tracks

    review.record(edits.accept(review.tracks[review.queue()[0].uuid]), "Ada")  # while the scene is being fitted
    review.publish()
    publish_refinement(output, seen, "fitted", splat_files(output, seen), "run", fit={})
    (fitted,) = output.current(["sim-1"])
    assert (fitted.base, fitted.fit, fitted.corrections) == ("fitted", {}, 3) and is_corrected()

    status, text = cli("retract", own_output, "--log", "sim-1", "--version", fitted.version_id)
    assert status == 2 and "is version fitted with corrections" in text
    assert cli("retract", own_output, "--log", "sim-1")[0] == 0 and output.manifest("sim-1").current is None
    assert cli("restore", own_output, "--log", "sim-1", "--version", "fitted")[0] == 0 and is_corrected()

    assert cli("collect", own_output, "--keep-days", 0)[0] == 0 and is_corrected()
    (member, _) = json.loads((own_output / "snapshots/first.json").read_text())["logs"]
    assert (own_output / member["splats"] / "scene.json").exists() and (own_output / member["labels"]).exists()
    assert len(StoredScene(output, output.current(["sim-1"])[0]).piece().ground)
    assert cli("restore", own_output, "--snapshot", "first")[0] == 0 and is_corrected()
    assert (output.manifest("sim-1").uncorrected, output.manifest("sim-1").corrections) == (first, 3)

    assert cli("forget", own_output, "--log", "sim-1", "--yes")[0] == 0
    assert not [path for path in own_output.rglob("*") if path.is_file() and b'"Ada"' in path.read_bytes()]
    with pytest.raises(BadInput, match="forgotten"):
        review.record(edits.accept(largest(review)[0]), "Ada")


def test_an_undo_is_a_further_record_and_brings_the_models_rows_back(review, labelled, own_output, rows, cli):
    (track,) = largest(review, 1)
    review.record(edits.flip(track), "Ada")
    review.record(edits.split(review.tracks[track.uuid[0]], track.frame[2]), "Bo")
    with pytest.raises(BadInput, match="correction 2, by Bo, builds on it"):
        review.undo(1, "Ada")
    review.undo(2, "Ada")
    assert "the labels lack the last ones" in cli("correct", own_output)[1]
    status, text = cli("correct", own_output, "--undo", 1, "--author", "Cy")
    assert status == 0 and "(undone), Ada" in text and "4. undo of 1, Cy" in text and "lack" not in text
    before, after = ([row | {"version_id": ""} for row in rows(out)] for out in (labelled, own_output))
    assert before == after
    (own_output / "corrections/sim-1/000002.json").unlink()
    assert "000002.json: is gone" in cli("correct", own_output)[1]


@pytest.mark.parametrize("is_s3", [False, True])
def test_reviewers_at_once_lose_nothing_and_cannot_overrule_each_other_unseen(own_output, upload, request, is_s3):
    output = Output(upload(own_output, request.getfixturevalue("bucket")) if is_s3 else own_output)
    reviews = [Review(output, "sim-1") for _ in range(4)]
    late, tracks = reviews.pop(), largest(reviews[0], 6)

    def work(number):
        for track in tracks[number::3]:
            reviews[number].record(edits.flip(track), f"reviewer {number}")
            reviews[number].publish()

    # moto does not make a conditional put atomic, so there the reviewers only start from the same state.
    with ThreadPoolExecutor(1 if is_s3 else 3) as pool:
        list(pool.map(work, range(3)))
    with pytest.raises(BadInput, match=r"reviewer 0 has just changed this track \(flip\)"):
        late.record(edits.flip(tracks[0]), "late")
    table = output.table(output.current(["sim-1"])[0], "labels").to_pylist()
    assert {row["track_uuid"] for row in table if row["origin"] == "correction"} == {track.uuid[0] for track in tracks}
    assert len(late.corrections) == 6


def test_a_correction_made_while_a_run_commits_is_in_the_new_version(review, own_output, relabel, monkeypatch):
    (track,), swap = largest(review, 1), FolderStore.swap

    def overtaken(store, key, *rest):
        if key.startswith("manifests/"):
            monkeypatch.undo()
            review.record(edits.flip(track), "Ada")
            review.publish()
        swap(store, key, *rest)

    monkeypatch.setattr(FolderStore, "swap", overtaken)
    old, outcome = review.base.version, relabel(own_output)
    (version,) = review.output.current(["sim-1"])
    assert (outcome.status, version.corrections) == ("published", 1) and version.scene_key != old.scene_key


def test_damaged_records_name_their_file(is_corrected, own_output, mutations):
    path = own_output / "corrections/sim-1/000001.json"
    for data in mutations(path.read_bytes(), 40):
        path.write_bytes(data)
        try:
            Review(Output(own_output), "sim-1")
        except BadInput as error:
            assert "000001.json" in str(error)


def test_a_log_serves_as_truth_once_it_is_signed_off(is_corrected, review, archive, labelled):
    output, log = review.output, open_source(str(archive)).read("sim-1")
    with pytest.raises(BadInput, match="have not been reviewed"):
        reviewed_truth(output, log)
    with pytest.raises(BadInput, match="no frame has been reviewed in full"):
        audit_from_reviews(output, output.current())
    accepted = review.labels[review.labels.accepted]
    review.record(edits.sign_off(review.labels), "Ada")
    review.publish()
    truth = reviewed_truth(output, log)
    assert sorted(truth.category) == sorted(accepted.category) and len(set(truth.track)) == len(set(accepted.uuid))
    audit, model = audit_from_reviews(output, output.current()), review.base.labels
    model = model[np.linalg.norm(model.centre_m[:, :2], axis=1) <= 50]
    is_right = model.accepted & ~np.isin(model.uuid, [*review.corrections[0].tracks, *review.corrections[1].tracks])
    assert np.allclose(audit.raw_score, model.score, atol=1e-5) and audit.right.tolist() == is_right.tolist()
    audits = (audit_from_truth(o, o.current(), str(archive), None, 0) for o in (output, Output(labelled)))
    assert np.array_equal(*(each.raw_score for each in audits))  # a correction's score of 1 is not the model's
