import numpy as np
import pyarrow as pa
import pytest
from splatlabel.pipelines.stages.check import check_plausibility, check_schema, profile
from splatlabel.storage.records import Inventory
from splatlabel.storage.tables import Coverage, frame_table, label_table


@pytest.fixture(scope="module")
def tables(drives):
    """A simulated drive's true boxes."""
    log, truth = drives[0].log, drives[0].truth
    ids = {track: str(track) for track in truth.track.tolist()}
    return {
        "labels": label_table(log, "v", truth[truth.num_points > 0], ids),
        "review": label_table(log, "v", truth[truth.num_points == 0], ids),
        "frames": frame_table(log, "v", Inventory(sha256={}, lost={}), Coverage([], 50.0, [], False)),
    }


def changed(tables, column, change):
    labels = tables["labels"]
    values = pa.array(change(labels[column].to_numpy()), labels[column].type)
    return tables | {"labels": labels.set_column(labels.column_names.index(column), column, values)}


def test_true_boxes_pass(tables):
    assert check_schema(tables).passed
    assert check_plausibility(tables).figures["impossible_share"] == 0
    assert profile(tables)["boxes_per_frame"] == pytest.approx(len(tables["labels"]) / 6, abs=0.01)


def test_a_log_without_boxes_passes(tables):
    empty = tables | {"labels": tables["labels"][:0], "review": tables["review"][:0]}
    assert check_schema(empty).passed
    assert not check_plausibility(empty).conclusive
    assert profile(empty) == {"boxes_per_frame": 0, "lidar_share": 0}  # its inventory lists no file that was read


@pytest.mark.parametrize(
    ("column", "change", "says"),
    [
        ("tx_m", lambda values: np.r_[np.nan, values[1:]], "not finite"),
        ("width_m", np.negative, "not positive"),
        ("score", lambda values: values + 1, "outside [0, 1]"),
        ("qw", np.zeros_like, "unit length"),
        ("timestamp_ns", lambda values: values + 1, "no frame has"),
        ("track_uuid", lambda values: ["one"] * len(values), "two boxes"),
        ("category", lambda values: [None, *values[1:]], "labels.category has empty cells"),
        ("log_id", lambda values: ["other"] * len(values), "differ in log_id"),
    ],
)
def test_an_invalid_value_holds_the_log_back(tables, column, change, says):
    broken = changed(tables, column, change)
    check = check_schema(broken)
    assert check.holds_back
    assert says in check.message
    assert not check_plausibility(broken).conclusive


def test_a_missing_column_is_named(tables):
    check = check_schema(tables | {"review": tables["review"].drop_columns("score")})
    assert (check.holds_back, check.message) == (True, "review differs from its schema in score")


@pytest.mark.parametrize(
    ("column", "change", "says"),
    [
        ("length_m", lambda values: values * 3.28, "size"),
        ("vx_mps", lambda values: values + 100, "speed"),
        ("tx_m", lambda values: np.random.default_rng(0).normal(0, 500, len(values)), "jump"),
        ("vy_mps", lambda values: np.random.default_rng(0).normal(0, 12, len(values)), "acceleration"),
    ],
)
def test_impossible_boxes_hold_a_log_back_only_if_they_are_many(tables, column, change, says):
    check = check_plausibility(changed(tables, column, change))
    assert check.holds_back
    assert says in check.message
    few = changed(tables, column, lambda values: np.where(np.arange(len(values)) % 12, values, change(values)))
    check = check_plausibility(few)
    assert (check.passed, check.holds_back) == (False, False)
