import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture
def tracks(own_output, rows):
    """Of sim-1's accepted boxes, the longest first."""
    found = {}
    for row in rows(own_output, "labels"):
        if row["log_id"] == "sim-1":
            found.setdefault(row["track_uuid"], []).append(row)
    return sorted(found.values(), key=lambda own: (-len(own), -own[0]["num_interior_pts"]))


@pytest.fixture
def take(own_output, tmp_path, cli):
    def take(rows, *options):
        names = dict.fromkeys(name for row in rows for name in row)
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), tmp_path / "mine.parquet")
        return cli("correct", own_output, "--import", tmp_path / "mine.parquet", "--author", "Ada", *options)

    return take


def test_boxes_and_verdicts_replace_their_tracks_once(tracks, take, own_output, rows):
    def verdict(track, **cells):
        return {"log_id": "sim-1", "track_uuid": track[0]["track_uuid"], **cells}

    def published(name):
        return [row for row in rows(own_output) if row["track_uuid"] == name]

    taller = [row | {"height_m": 5.0, "num_interior_pts": None} for row in tracks[0]]
    renamed = [row | {"track_uuid": "mine", "tx_m": row["tx_m"] + 0.2, "author": "Bo"} for row in tracks[1]]
    file = [
        *taller,
        *renamed,
        *tracks[4],
        verdict(tracks[2], action="reject"),
        verdict(tracks[3], category="motorcycle"),
    ]
    assert "would correct 4 tracks" in take(file, "--dry-run")[1] and not (own_output / "corrections").exists()
    assert "corrected 4 tracks" in take(file)[1]
    assert [(row["height_m"], row["origin"]) for row in published(taller[0]["track_uuid"])] == [(5, "correction")] * 6
    assert published(taller[0]["track_uuid"])[0]["num_interior_pts"] >= tracks[0][0]["num_interior_pts"] > 0
    assert [row["tx_m"] for row in published("mine")] == pytest.approx([row["tx_m"] for row in renamed], abs=1e-5)
    assert not published(tracks[1][0]["track_uuid"]) and not published(tracks[2][0]["track_uuid"])
    assert {row["category"] for row in published(tracks[3][0]["track_uuid"])} == {"motorcycle"}
    assert "corrected 0 tracks" in take(file)[1] and len(list(own_output.glob("corrections/sim-1/*.json"))) == 2
    assert take([row | {"track_uuid": "again"} for row in renamed])[0] == 0 and not published("mine")


def test_a_file_as_a_data_frame_saves_it_gives_the_same_labels(tracks, take):
    def untidy(row):
        row = row | {"category": f" {row['category'].upper()} ", "action": "Accept ", "tx_m": str(row["tx_m"])}
        return {
            f"{name.title()} ": value for name, value in (row | {"timestamp_ns": 1.0 * row["timestamp_ns"]}).items()
        }

    assert "corrected 1 tracks" in take([{}, *map(untidy, reversed(tracks[0])), {"Tz_M ": float("nan")}])[1]
    assert "corrected 0 tracks" in take(tracks[0])[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"log_id": "other"}, "the log other must be"),
        ({"track_uuid": None}, "has no track_uuid"),
        ({"action": "maybe"}, "'maybe' is none of accept, reject, flip"),
        ({"action": "reject", "track_uuid": "old"}, "track old of sim-1: the current version has no such track"),
        ({"category": "Pedestrain", "track_uuid": "new"}, "'Pedestrain' is not one of the log's classes"),
        ({"category": "a\x1b[2J"}, "has control characters"),
        ({"timestamp_ns": 5}, "no labelled frame has the timestamp_ns 5"),
        ({"length_m": -1.0}, "a size is not between"),
        ({"tx_m": 5e5}, "centres are in its ego frame"),
        ({"ty_m": float("nan")}, "ty_m has empty cells"),
        ({"qw": 3.0}, "not a unit quaternion"),
        ({}, "two boxes in one frame"),
    ],
)
def test_a_fault_is_named_and_nothing_is_stored(tracks, take, own_output, change, message):
    rest = tracks[1][1:] if change else tracks[1]
    status, text = take([*tracks[0], *rest, tracks[1][0] | change])
    assert status == 2 and "mine.parquet" in text and message in text
    assert not (own_output / "corrections").exists()
