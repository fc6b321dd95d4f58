"""The files in format1/ are documents as the first release stores them. Never edit them to make a test pass."""

import json
from pathlib import Path

import pytest
from splatlabel.storage.detection_cache import Entry
from splatlabel.storage.records import CalibrationFile, Manifest, Version
from splatlabel.storage.scenes.splats import SceneFile

KINDS = {
    "manifest": Manifest,
    "version": Version,
    "scene": SceneFile,
    "calibration": CalibrationFile,
    "detections": Entry,
}


@pytest.mark.parametrize("name", KINDS)
def test_documents_of_the_first_release_open_without_loss(name):
    data = (Path(__file__).parent / "format1" / f"{name}.json").read_bytes()
    assert json.loads(data).items() <= json.loads(KINDS[name].decode(name, data).encode()).items()
