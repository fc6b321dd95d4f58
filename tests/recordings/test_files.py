"""Containers, trees of recordings, and damage."""

import os
import pickle
import shutil
import tracemalloc
from datetime import date

import numpy as np
import pytest
import yaml
import zstandard
from mcap.writer import CompressionType, IndexType
from splatlabel.pipelines.stages.ingest import captures, check_captures, identity_of
from splatlabel.storage.errors import BadInput
from splatlabel.storage.sources import SourceSettings, open_source
from splatlabel.storage.sources.recordings import containers
from tape import IMAGE, MS, Tape, image_message

UNINDEXED = {"index_types": IndexType.NONE, "use_statistics": False, "use_summary_offsets": False}
WRITERS = {
    "ros1": lambda tape, at: tape.ros1(at / "a b#?%20.bag"),
    "ros1 bz2": lambda tape, at: tape.ros1(at / "a.bag", "BZ2"),
    "ros1 lz4": lambda tape, at: tape.ros1(at / "A.BAG", "LZ4"),
    "sqlite": lambda tape, at: tape.ros2(at / "a").rename(at / "a b#?%20"),
    "sqlite without its folder": lambda tape, at: tape.ros2(at / "a") / "a.db3",
    "sqlite, compressed file": lambda tape, at: tape.ros2(at / "a", compression="FILE"),
    "sqlite, compressed messages": lambda tape, at: tape.ros2(at / "a", compression="MESSAGE"),
    "ros2 mcap": lambda tape, at: tape.ros2(at / "a", "MCAP"),
    "ros2 mcap, compressed file": lambda tape, at: tape.ros2(at / "a", "MCAP", "FILE"),
    "mcap zstd": lambda tape, at: tape.mcap(at / "a.mcap", chunk_size=20_000),
    "mcap lz4 of ros1": lambda tape, at: tape.mcap(at / "a.mcap", True, compression=CompressionType.LZ4),
    "mcap unindexed": lambda tape, at: tape.mcap(at / "a.mcap", use_chunking=False, **UNINDEXED),
}


def assert_is_the_drive(log, drive):
    assert [frame.timestamp_ns for frame in log.frames] == [frame.timestamp_ns for frame in drive.log.frames]
    for index in (4, 0, 5, 2):
        ours, true = log.frames[index], drive.log.frames[index]
        np.testing.assert_allclose(ours.world_from_ego, drive.true_pose(true.timestamp_ns), atol=1e-6)
        np.testing.assert_allclose(ours.sweeps[0].ego_from_sensor, true.sweeps[0].ego_from_sensor, atol=1e-9)
        points = log.sensors.points(ours.sweeps[0])
        np.testing.assert_allclose(points.xyz_m, drive.points(true.sweeps[0]).xyz_m[::100], atol=0.01)
        images = {image.sensor: image for image in ours.images}
        for expected in true.images:
            image = images[expected.sensor.lower()]
            assert (image.timestamp_ns, image.lens) == (expected.timestamp_ns, None)
            np.testing.assert_allclose(image.world_from_ego, drive.true_pose(image.timestamp_ns), atol=1e-3)
            np.testing.assert_allclose(image.ego_from_sensor, expected.ego_from_sensor, atol=1e-9)
            np.testing.assert_array_equal(image.intrinsics, expected.intrinsics)
            np.testing.assert_array_equal(log.sensors.pixels(image), drive.pixels(expected))


@pytest.mark.parametrize("kind", WRITERS)
def test_each_container_gives_the_simulated_drive(kind, tape, drive, read, tmp_path):
    path = WRITERS[kind](tape, tmp_path)
    log = read(path)
    assert log.log_id == path.name
    assert_is_the_drive(log, drive)


@pytest.mark.parametrize("kind", ["ros1", "sqlite, compressed file", "mcap zstd"])
def test_recordings_are_read_from_s3_in_another_process(kind, tape, drive, bucket, upload, tmp_path):
    name = WRITERS[kind](tape, tmp_path / "source" / "car").name
    upload(tmp_path / "source", bucket)
    assert open_source(f"{bucket}/car/{name}").log_ids() == [name]
    pending = pickle.loads(pickle.dumps(open_source(bucket).pending(f"car/{name}")))
    (tmp_path / "scratch").mkdir()
    assert_is_the_drive(pickle.loads(pickle.dumps(pending.read(tmp_path / "scratch"))), drive)
    assert len(list((tmp_path / "scratch").iterdir())) == 1


def split_ros2(tape, folder):
    """In the manner of Foxy, which puts the folder in front of each part."""
    folder.mkdir(parents=True)
    for number, part in enumerate(tape.split(11)):
        part.mcap(folder / f"{folder.name}_{number}.mcap")
    names = [f"{folder.name}/{folder.name}_{number}.mcap" for number in range(11)]
    (folder / "metadata.yaml").write_text(yaml.dump({"rosbag2_bagfile_information": {"relative_file_paths": names}}))
    return folder


def test_split_bags_form_one_log(tape, drive, read, tmp_path):
    for number, part in enumerate(tape.split(3)):
        part.ros1(tmp_path / "plain" / f"run_{number}.bag")
        part.ros1(tmp_path / "dated" / f"run_2024-05-01-10-0{number}-00_{number}.bag")
    for address in (tmp_path / "plain", tmp_path / "plain/run_0.bag", tmp_path / "dated"):
        assert_is_the_drive(read(address), drive)
    assert_is_the_drive(read(split_ros2(tape, tmp_path / "two")), drive)


def test_parts_far_apart_in_time_are_not_joined_silently(tape, read, tmp_path):
    tape.mcap(tmp_path / "drive_0.mcap")
    Tape([*message[:2], message[2] + 3600_000 * MS, message[3]] for message in tape.messages).mcap(
        tmp_path / "drive_1.mcap"
    )
    with pytest.raises(BadInput, match=r"drive_1.mcap starts 3599 s after .*join_splits"):
        read(tmp_path)
    source = open_source(tmp_path, settings=SourceSettings(join_splits=False))
    assert [len(source.read(log_id).frames) for log_id in source.log_ids()] == [6, 6]


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def test_a_tree_is_listed_without_opening_anything(tmp_path):
    touch(tmp_path, "a/2024/05/01/x.mcap", "a/d_1.bag", "a/d_2.bag", "a/d_2.orig.bag", "a/.d_3.bag.Xy12", ".t/y.bag")
    touch(tmp_path, *(f"b/r_2024-05-02-10-0{minute}-00_{number}.bag" for minute, number in enumerate((0, 1, 0))))
    touch(tmp_path, "c/live_0.bag", "c/live_1.bag.active", "c/hole_0.bag", "c/hole_2.bag", "c/notes.txt")
    touch(tmp_path, "d/whole/whole_0.db3", "d/whole/metadata.yaml", "d/open/open_0.db3", "d/w.db3", "d/w.db3-wal")
    entries = open_source(tmp_path).entries()
    assert {log_id: entry.unfinished[:27] for log_id, entry in entries.items()} == {
        "a/2024/05/01/x.mcap": "",
        "a/d_1.bag": "",
        "a/d_2.bag": "",
        "b/r_2024-05-02-10-00-00_0.bag": "",
        "b/r_2024-05-02-10-02-00_0.bag": "",
        "c/hole_0.bag": "its part 1 is missing; if t",
        "c/live_0.bag": "live_1.bag.active is still ",
        "d/open": "it has no metadata.yaml, so",
        "d/w.db3": "w.db3 is still being record",
        "d/whole": "",
    }
    assert entries["a/2024/05/01/x.mcap"].start == date(2024, 5, 1)
    assert entries["b/r_2024-05-02-10-00-00_0.bag"].start == date(2024, 5, 2)
    assert entries["d/whole"].size_bytes == len("d/whole/whole_0.db3d/whole/metadata.yaml")
    for address, cause in (("d/open", "ros2 bag reindex"), ("c/live_0.bag", "rosbag reindex")):
        with pytest.raises(BadInput, match=cause):
            (source := open_source(tmp_path / address)).read(*source.log_ids())
    touch(tmp_path, "a/vehicle.yaml", "b/r_2024-05-02-10-03-00_1.bag")
    changed = [i for i, entry in open_source(tmp_path).entries().items() if entry.stamp != entries[i].stamp]
    assert changed == ["a/2024/05/01/x.mcap", "a/d_1.bag", "a/d_2.bag", "b/r_2024-05-02-10-02-00_0.bag"]


@pytest.mark.parametrize(
    ("kind", "repair"),
    [("ros1", "rosbag reindex"), ("mcap zstd", "mcap recover"), ("sqlite without its folder", ".recover")],
)
def test_a_truncated_recording_fails_and_says_how_to_mend_it(kind, repair, tape, read, tmp_path):
    path = WRITERS[kind](tape, tmp_path)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(BadInput, match=f"truncated or damaged .*{repair}"):
        read(path)


def test_a_bag_that_was_never_closed_says_so(tape, read, tmp_path):
    data = (path := tape.ros1(tmp_path / "a.bag")).read_bytes()
    at = data.index(b"index_pos=") + 10
    path.write_bytes(data[:at] + bytes(8) + data[at + 8 :])
    with pytest.raises(BadInput, match="not indexed"):
        read(path)


@pytest.mark.parametrize("kind", ["ros1", "mcap unindexed", "sqlite without its folder"])
def test_damage_gives_a_message_or_a_log_and_never_a_crash(kind, tape, read, tmp_path):
    tiny = tape.split(2)[0].without("/cam_1/image_raw", "/cam_1/camera_info")
    tiny = tiny.changed("/cam_front/image_raw", **image_message(np.zeros((4, 4), np.uint8), "mono8"))
    tiny = tiny.changed("/cam_front/camera_info", width=4, height=4)
    data, rng, results = (path := WRITERS[kind](tiny, tmp_path)).read_bytes(), np.random.default_rng(0), set()
    marks = np.flatnonzero(np.frombuffer(data, np.uint8))
    for _ in range(40):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.choice(marks, 6)] = rng.choice([0, 1, 127, 255], 6)
        path.write_bytes(damaged.tobytes())
        try:
            results.add(any(not check.fault for check in check_captures(read(path), None)))
        except BadInput as error:
            results.add(path.name in str(error))
    assert results == {True}


def test_metadata_cannot_reach_outside_its_bag(tape, read, tmp_path):
    outside, bag = tape.mcap(tmp_path / "other/secret.mcap"), split_ros2(tape, tmp_path / "source/bag")
    for name, cause in ((str(outside), "not in its folder"), ("../../other/secret.mcap", "leads outside")):
        content = {"rosbag2_bagfile_information": {"relative_file_paths": [name]}}
        (bag / "metadata.yaml").write_text(yaml.dump(content))
        with pytest.raises(BadInput, match=cause):
            read(tmp_path / "source")


def test_links_are_followed_only_where_an_operator_would_put_them(tape, tmp_path, caplog):
    disk, root = tape.mcap(tmp_path / "disk/a.mcap").parent, tmp_path / "source"
    (root / "upload").mkdir(parents=True)
    shutil.copytree(disk, tmp_path / "private")
    links = {"mounted": disk, "a.mcap": disk / "a.mcap", "latest": root / "upload", "upload/loop": root}
    links |= {"upload/b.mcap": disk / "a.mcap", "upload/deep": tmp_path / "private"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    source = open_source(root)
    assert source.log_ids() == ["a.mcap", "mounted/a.mcap", "upload/b.mcap"]
    assert "upload/deep is left out" in caplog.text
    assert len(source.read("a.mcap").frames) == len(source.read("mounted/a.mcap").frames) == 6
    with pytest.raises(BadInput, match="a link leads outside"):
        source.read("upload/b.mcap")
    source = open_source(root, settings=SourceSettings(linked_folders=[str(tmp_path)]))
    assert len(source.read("upload/b.mcap").frames) == len(source.read("upload/deep/a.mcap").frames) == 6


@pytest.mark.parametrize("kind", ["ros1 bz2", "mcap lz4 of ros1", "mcap zstd", "sqlite, compressed messages"])
def test_a_chunk_is_not_unpacked_beyond_the_limit(kind, tape, read, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_CHUNK_BYTES", 1 << 20)
    large = Tape(tape.messages).add("/x", IMAGE, 0, "", image_message(np.zeros((1100, 1000), np.uint8), "mono8"))
    with pytest.raises(BadInput, match="over the limit"):
        read(WRITERS[kind](large, tmp_path))


def test_a_file_is_not_unpacked_beyond_the_limit(read, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_CHUNK_BYTES", 1 << 20)
    (tmp_path / "a.db3.zstd").write_bytes(zstandard.compress(bytes(8 << 20)))
    with pytest.raises(BadInput, match="200 times its size"):
        read(tmp_path)


def test_memory_does_not_follow_the_size_of_a_recording(tape, read, tmp_path):
    large = image_message(np.zeros((1000, 1000), np.uint8), "mono8")
    for number in range(5):
        tape = tape.changed("/cam_1/image_raw", f"/cam_1/debug{number}", keep=True, **large)
    read(path := tape.ros1(tmp_path / "a.bag"))  # loads the libraries
    tracemalloc.start()
    log = read(path)
    contents = {len(log.sensors.content(capture)) for capture in captures(log)}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert min(contents) > 0 and peak < path.stat().st_size / 4


def test_a_log_keeps_its_identity_when_its_clock_is_corrected(tape, played):
    corrected = played(tape, {"lidars": {"/top/points": {"clock_offset_s": 0.02}}})
    later = Tape([*message[:2], message[2] + MS, message[3]] for message in tape.messages)
    assert identity_of(played(tape)) == identity_of(corrected) != identity_of(played(later))
