import json
import threading

import pytest
from splatlabel.storage.errors import BadInput
from splatlabel.storage.output import REQUESTS_AT_ONCE, TABLES, Output, file_name
from splatlabel.storage.store import FolderStore

KEYS = {"stamp_key": "", "content_key": ""}


def test_log_ids_become_distinct_visible_names():
    ids = ["a/b", "a%2Fb", "../x", "..", "_x", ".x", "%2Ex", "k=v", "é *"]
    names = [file_name(log_id) for log_id in ids]
    assert len(set(names)) == len(ids)
    assert not any(name[0] in "._" or set(name) & set("/=* ") for name in names)
    with pytest.raises(BadInput, match="1 to 200 characters"):
        file_name("x" * 201)


def test_the_slower_of_two_writers_leaves_the_mirrors_on_the_manifest(archive, own_output, label, rows, monkeypatch):
    output = Output(own_output)
    (first,) = output.current(["sim-1"])
    second = label(archive, own_output, "sim-1", settings={"filter": {"threshold": 0.3}})["sim-1"].version_id
    write = FolderStore.write

    def overtaken(store, key, data):
        if key.startswith("review/"):
            monkeypatch.undo()
            output.update("sim-1", output.committing("sim-1", first.origin, second, "fast", KEYS))
        write(store, key, data)

    monkeypatch.setattr(FolderStore, "write", overtaken)
    output.update("sim-1", output.committing("sim-1", first.origin, first.version_id, "slow", KEYS))
    assert [commit.run_id for commit in output.manifest("sim-1").history][2:] == ["slow", "fast"]
    found = rows(own_output, "labels", "review", "frames")
    assert {row["version_id"] for row in found if row["log_id"] == "sim-1"} == {second}


def test_fields_of_a_later_release_survive_and_a_later_format_is_refused(own_output):
    path, output = own_output / "manifests/sim-1.json", Output(own_output)
    (version,) = output.current(["sim-1"])
    path.write_text(json.dumps(json.loads(path.read_text()) | {"later": [1]}))
    output.update("sim-1", output.committing("sim-1", version.origin, version.version_id, "run", KEYS))
    assert json.loads(path.read_text())["later"] == [1]
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(BadInput, match=r"sim-1\.json: format version 2 needs a newer splatlabel"):
        output.manifest("sim-1")


def test_a_versions_files_go_to_s3_side_by_side_but_not_all_at_once(labelled, bucket, monkeypatch):
    (version,), output, written = Output(labelled).current(["sim-1"]), Output(bucket), []
    tables, both = {name: Output(labelled).table(version, name) for name in TABLES}, threading.Barrier(2)

    def write(key, data, **condition):
        if key.endswith(("/0.ply", "/1.ply")):
            both.wait(120)
        written.append(key)

    def splats():
        for number in range(50):
            assert number - len(written) < REQUESTS_AT_ONCE
            yield f"{number}.ply", b"splats"

    monkeypatch.setattr(output.store, "write", write)
    output.write_version(version, tables, splats(), None)
    assert len(set(written)) == 54 and written[-1].endswith("version.json")
