import json

import pytest


@pytest.fixture(scope="session")
def relabel(archive, label, tmp_path_factory):
    """Labels sim-1 as another model would: with other track ids, and boxes that differ a little."""
    coco, path = json.loads(archive.detections.read_text()), tmp_path_factory.mktemp("other") / "detections.json"
    for annotation in coco["annotations"]:
        annotation["bbox"][0] += 0.4
    path.write_text(json.dumps(coco))
    return lambda out, **options: label(archive, out, "sim-1", detections=str(path), **options)["sim-1"]


@pytest.fixture
def review(own_output):
    from splatlabel.pipelines.review import Review
    from splatlabel.storage.output import Output

    return Review(Output(own_output), "sim-1")
