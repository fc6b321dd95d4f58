"""The plug-in of docs/recordings.md, as it stands there."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from splatlabel.pipelines.stages.ingest import check_geometry
from splatlabel.storage.errors import BadInput
from splatlabel.storage.output import Output
from splatlabel.storage.sources import Sampling, SourceSettings, open_source, reopen_source
from splatlabel.storage.user_files.coco import encode_coco

MANUAL = Path(__file__).parents[2] / "docs/recordings.md"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the module path, with the plug-in in it."""
    (site := tmp_path / "site").mkdir()
    (site / "acme_logs.py").write_text(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[-1])
    monkeypatch.syspath_prepend(site)
    yield site
    sys.modules.pop("acme_logs", None)


@pytest.fixture(scope="module")
def private(drives, tmp_path_factory):
    root, drive, rows = tmp_path_factory.mktemp("private"), drives[0], []
    (root / "run1").mkdir()
    for number, frame in enumerate(drive.log.frames):
        (sweep,), image = frame.sweeps, frame.images[0]
        np.save(root / f"run1/{number}.npy", drive.points(sweep).xyz_m)
        PIL.Image.fromarray(drive.pixels(image)).save(root / f"run1/{number}.png")
        rows.append({"time_ns": frame.timestamp_ns, "pose": frame.world_from_ego.tolist()})
    rig = {"lidar": sweep.ego_from_sensor, "camera": image.ego_from_sensor, "intrinsics": image.intrinsics}
    content = {name: matrix.tolist() for name, matrix in rig.items()} | {"size": [image.width, image.height]}
    (root / "run1/acme.json").write_text(json.dumps(content | {"frames": rows}))
    images = [frame.images[0] for frame in drive.log.frames]
    coco = json.loads(encode_coco(images, drive.detections))
    for number, row in enumerate(coco["images"]):
        row["file_name"] = f"run1/{number}.png"
    (root / "boxes.json").write_text(json.dumps(coco))
    return root


def test_a_named_plugin_is_labelled_and_reopened(site, private, label, rows, tmp_path):
    options = {"settings": {"source": {"plugin": "acme_logs:AcmeSource"}}, "detections": str(private / "boxes.json")}
    outcome = label(private, tmp_path / "out", **options)["run1"]
    assert (outcome.status, outcome.trace) == ("published", ""), outcome.detail
    assert len(rows(tmp_path / "out", "frames")) == 6 and rows(tmp_path / "out")
    assert label(private, tmp_path / "out", **options)["run1"].status == "unchanged"
    (version,) = Output(tmp_path / "out").current()
    assert version.origin.format == "acme"
    assert len(reopen_source(version.origin, version.settings).read("run1").frames) == 6


def test_an_installed_plugin_needs_no_setting(site, private, archive, bucket, upload):
    with pytest.raises(BadInput, match="found neither"):
        open_source(private)
    (record := site / "acme_logs-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-logs\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[splatlabel.sources]\nacme = acme_logs:AcmeSource\n")
    source = open_source(upload(private, bucket))
    assert source.entries()["run1"].size_bytes == sum(file.stat().st_size for file in (private / "run1").iterdir())
    log = source.read("run1")
    np.testing.assert_array_equal(log.sensors.points(log.frames[2].sweeps[0]).xyz_m, np.load(private / "run1/2.npy"))
    assert open_source(archive.root).format == "nuscenes"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent:X", "cannot be imported"), ("json:loads", "not a subclass"), ("acme_logs:AcmeSource", "not recognise")],
)
def test_a_wrong_plugin_is_named(name, cause, site, archive):
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        open_source(archive.root, settings=SourceSettings(plugin=name))


def test_a_plugin_need_not_know_of_cameras_alone(site, private, tmp_path):
    source = open_source(private, Sampling(sensors="camera"), SourceSettings(plugin="acme_logs:AcmeSource"))
    log = source.pending("run1").read(tmp_path)
    assert {(len(frame.images), len(frame.sweeps)) for frame in log.frames} == {(1, 0)}
    for name in ("intrinsics", "world_from_ego"):
        frame = replace(log.frames[0], images=(replace(log.frames[0].images[0], **{name: None}),))
        with pytest.raises(BadInput, match=f"supply .* {name}"):
            check_geometry(replace(log, frames=(frame,)))
