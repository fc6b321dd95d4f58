"""What is known of a nuScenes archive's logs without reading them, and the links that it may hold."""

import shutil
from datetime import date

import pytest
from splatlabel.pipelines.stages.ingest import captures, check_captures
from splatlabel.storage.sources import Sampling, nuscenes, open_source
from splatlabel.storage.sources.dates import date_in


@pytest.mark.parametrize("single_files", [0, 2000])
def test_a_stamp_follows_its_own_logs_files_and_rows(own_archive, monkeypatch, single_files):
    monkeypatch.setattr(nuscenes, "MAX_SINGLE_FILES", single_files)
    source = open_source(own_archive.root)
    entries = source.entries()

    def changed():
        before = dict(entries)
        entries.update(open_source(own_archive.root).entries())
        return [log_id for log_id in entries if entries[log_id].stamp != before[log_id].stamp]

    sizes = [(own_archive.root / capture.path).stat().st_size for capture in captures(source.read("sim-1"))]
    first = entries["sim-1"]
    assert (first.size_bytes, first.start, first.whole) == (sum(sizes), date(2023, 11, 14), True)
    assert open_source(own_archive.root, Sampling(cameras=["CAM_1"])).entries(["sim-1"])["sim-1"].stamp == first.stamp
    own_archive.files("sim-2", "CAM_1")[3].unlink()
    assert changed() == ["sim-2"] and not entries["sim-2"].whole
    for table in ("ego_pose", "calibrated_sensor"):
        with own_archive.editing(table) as rows:
            rows[0]["translation"][0] += 0.1
        assert changed() == ["sim-1"]
    shutil.rmtree(own_archive.root / "samples/sim-1")
    assert changed() == ["sim-1"] and entries["sim-1"].unfinished


def test_folders_on_other_disks_and_mirrors_of_links_are_read(archive, tmp_path):
    def faults(root):
        return {check.fault[:20] for check in check_captures(open_source(root).read("sim-1"), None)}

    def link(target, name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(target)

    disk = shutil.copytree(archive.root / "samples", tmp_path / "disk")
    for root in ("mounted", "deep"):
        link(archive.root / "v1.0-mini", f"{root}/v1.0-mini")
    link(disk, "mounted/samples")
    link(disk / "sim-1", "deep/samples/sim-1")
    for file in (path for path in archive.root.rglob("*") if path.is_file()):
        link(file, "mirror" / file.relative_to(archive.root))
    assert faults(tmp_path / "mounted") == faults(tmp_path / "mirror") == {""}
    assert faults(tmp_path / "deep") == {"a link leads outside"}


@pytest.mark.parametrize(
    ("path", "day"),
    [
        ("2023-12-31/rosbag2_2024_05_01-10_00_00", 1),
        ("a/20240502T101500.mcap", 2),
        ("20240503101500.bag", 3),
        ("2024/05/04/20249999.bag", 4),
        ("1714557600.bag", None),
    ],
)
def test_dates_in_names(path, day):
    assert date_in(path) == (day and date(2024, 5, day))
