import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from splatlabel.storage.errors import BadInput
from splatlabel.storage.sources import open_source
from splatlabel.storage.tables import label_table
from splatlabel.storage.user_files.coco import CocoFile
from splatlabel.storage.user_files.proposals import ProposalFile


@pytest.fixture(scope="module")
def source(archive):
    return open_source(archive.root)


@pytest.fixture(scope="module")
def log(source):
    return source.read("sim-1")


def coco(name, **box):
    return {
        "images": [{"id": "a", "file_name": name}],
        "categories": [{"id": 1, "name": " Person"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {"image_id": "a", "category_id": 1, "bbox": [10, 5, 500, 20]} | box,
            {"image_id": "a", "category_id": 2, "bbox": [1, 2, 3, 4]},
        ],
    }


def read_coco(path, content, log, other_paths=()):
    path.write_text(json.dumps(content), "utf-8-sig")
    return CocoFile(path, lambda: [log.frames[0].images[0].path, *other_paths]).for_log(log)


@pytest.mark.parametrize(
    "spell", [str, "/data/{}".format, lambda p: ".\\" + p.replace("/", "\\"), lambda p: p.split("/", 2)[2]]
)
def test_coco_boxes_find_their_image(log, tmp_path, spell):
    image = log.frames[0].images[0]
    ((path, found),) = read_coco(tmp_path / "c.json", coco(spell(image.path)), log).items()
    assert (path, found.category.tolist(), found.score.tolist()) == (image.path, [3], [1.0])
    assert found.xyxy_px.tolist() == [[10, 5, image.width, 25]]


def test_a_coco_name_that_fits_another_log_too_is_refused(log, tmp_path):
    name = log.frames[0].images[0].path.rpartition("/")[2]
    with pytest.raises(BadInput, match="fits several images"):
        read_coco(tmp_path / "c.json", coco(name), log, [f"elsewhere/{name}"])


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ({"score": 87}, "score from 0 to 1"),
        ({"bbox": [0.1, 0.1, 0.2, 0.3]}, "in pixels"),
        ({"bbox": [1, 2, 3]}, "is not x, y, width, height"),
        ({"image_id": "b"}, "is not listed"),
    ],
)
def test_wrong_coco_boxes_are_refused(log, tmp_path, box, cause):
    with pytest.raises(BadInput, match=rf"c\.json.*{cause}"):
        read_coco(tmp_path / "c.json", coco(log.frames[0].images[0].path, **box), log)


def test_a_log_that_the_coco_file_lacks_is_not_taken_for_empty(log, tmp_path):
    with pytest.raises(BadInput, match="lists no image of sim-1"):
        read_coco(tmp_path / "c.json", coco("other.jpg"), log)


@pytest.fixture
def submission(archive, log):
    """The annotations of two frames, which are in the format of a submission's rows already."""
    frames = [log.frames[0].frame_id, log.frames[4].frame_id]
    extra = {"detection_name": "Car", "detection_score": 0.5, "velocity": [float("nan")] * 2}
    rows = archive.table("sample_annotation")
    return {"results": {f: [row | extra for row in rows if row["sample_token"] == f] for f in frames}}


def test_a_submission_is_moved_into_the_ego_frames(source, log, submission, tmp_path):
    submission["results"][log.frames[0].frame_id][0]["detection_name"] = "Forklift"
    (tmp_path / "r.json").write_text(json.dumps(submission))
    boxes, truth = ProposalFile(tmp_path / "r.json").for_log(log), source.truth(log)
    truth = truth[np.isin(truth.frame, [0, 4])]
    np.testing.assert_allclose(np.hstack([boxes.centre_m, boxes.size_m]), np.hstack([truth.centre_m, truth.size_m]))
    assert (set(boxes.category), set(boxes.track), boxes.velocity_mps.any()) == ({"car", "Forklift"}, {-1}, False)
    with pytest.raises(BadInput, match="lists no frame of sim-2"):
        ProposalFile(tmp_path / "r.json").for_log(source.read("sim-2"))


def test_parquet_proposals_need_only_the_geometry(source, log, tmp_path):
    truth = source.truth(log)
    truth = truth[np.lexsort((truth.track, truth.frame))]  # the order of a table
    table = label_table(log, "v", truth, {track: f"{track:04}" for track in truth.track})
    pq.write_table(table, tmp_path / "all.parquet")
    pq.write_table(table.drop_columns(["score", "track_uuid", "vx_mps", "attribute"]), tmp_path / "few.parquet")
    whole, few = (ProposalFile(tmp_path / name).for_log(log) for name in ("all.parquet", "few.parquet"))
    assert (whole.track.tolist(), set(few.track), set(few.score)) == (truth.track.tolist(), {-1}, {1.0})
    np.testing.assert_allclose(few.yaw_rad, truth.yaw_rad, atol=1e-5)
    np.testing.assert_allclose(whole.velocity_mps, truth.velocity_mps, atol=1e-5)
    pq.write_table(table.drop_columns(["qw"]), tmp_path / "few.parquet")
    with pytest.raises(BadInput, match="'qw' is missing"):
        ProposalFile(tmp_path / "few.parquet").for_log(log)


@pytest.mark.parametrize("kind", ["coco.json", "results.json", "boxes.parquet"])
def test_damaged_files_are_read_or_refused_by_name(source, log, submission, mutations, tmp_path, kind):
    path, refused = tmp_path / kind, 0
    if kind == "boxes.parquet":
        pq.write_table(label_table(log, "v", source.truth(log)[:1], {0: "a"}), path)
    else:
        few = {"results": {frame: rows[:2] for frame, rows in submission["results"].items()}}
        path.write_text(json.dumps(coco(log.frames[0].images[0].path) if kind == "coco.json" else few))
    for damaged in mutations(path.read_bytes()):
        path.write_bytes(damaged)
        try:
            if kind == "coco.json":
                assert all(np.isfinite(found.xyxy_px).all() for found in CocoFile(path, list).for_log(log).values())
            else:
                assert np.isfinite(ProposalFile(path).for_log(log).centre_m).all()
        except BadInput as error:
            assert kind in str(error)
            refused += 1
    assert refused > 20


def test_a_small_file_of_very_many_proposals_is_refused_unread(tmp_path):
    rows = pa.table({"log_id": pa.nulls(1_000_000, pa.int8())})
    with pq.ParquetWriter(tmp_path / "p.parquet", rows.schema) as writer:
        for _ in range(51):
            writer.write_table(rows)
    with pytest.raises(BadInput, match="51,000,000 rows are over the limit"):
        ProposalFile(tmp_path / "p.parquet")
