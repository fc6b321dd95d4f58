import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from splatlabel.pipelines.cli import main


@pytest.fixture
def call(own_archive, tmp_path, cli):
    def call(*args, source=own_archive):
        options = ["--out", tmp_path / "out", "--detections", own_archive.detections, "--denoiser", "off"]
        return cli("label", source, *options, "--runner", "inline", *args)

    return call


def test_help_imports_nothing_heavy():
    code = "import sys; from splatlabel.pipelines.cli import build_parser as p; p().format_help(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "splatlabel.pipelines.cli" in modules
    assert not {"torch", "ray", "dagster", "numba"} & set(modules)


def test_dagster_loads_the_definitions_without_the_models():
    code = "import sys, splatlabel.dagster_project.definitions; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "dagster" in modules
    assert not {"torch", "ray", "numba"} & set(modules)


def test_a_rerun_with_nothing_to_do_imports_nothing_heavy(archive, own_output):
    code = "import sys; from splatlabel.pipelines.cli import main; main(); print(*sys.modules)"
    options = "--out", own_output, "--detections", archive.detections, "--denoiser", "off"
    text = subprocess.check_output([sys.executable, "-c", code, "label", archive.root, *options], text=True)
    assert "2 unchanged" in text
    assert not {"torch", "ray", "dagster", "numba"} & set(text.split())


def test_a_failed_log_gives_status_1_and_the_rest_are_published(call, own_archive, tmp_path):
    for path in own_archive.files("sim-1", "CAM_FRONT"):
        path.unlink()
    status, text = call()
    assert status == 1
    assert "sim-1: failed: 6 of 18 images are lost" in text
    assert "Logs: 1 failed, 1 published" in text
    assert [path.name for path in (tmp_path / "out/labels").iterdir()] == ["sim-2.parquet"]


def test_a_dry_run_writes_nothing(call, tmp_path):
    status, text = call("--dry-run")
    assert (status, (tmp_path / "out").exists()) == (0, False)
    assert "sim-2: planned: 6 keyframes" in text
    assert "Estimate: 2 of 2 logs need work" in text


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--log", "sim_2"], "has no log sim_2; the nearest is sim-2"),
        (["--config", "none.yaml"], "none.yaml: no such file"),
        (["--proposals", "none.json"], "none.json: no such file"),
        (["--out", "gs://bucket"], "a folder or starts with s3://"),
        (["--out", "s3:/bucket"], "an address in S3 starts with s3://"),
    ],
)
def test_wrong_usage_gives_status_2(call, args, message):
    status, text = call(*args)
    assert status == 2
    assert message in text


def test_an_unknown_layout_is_named(call, own_archive):
    status, text = call(source=own_archive.root / "samples")
    assert status == 2
    assert "found neither nuScenes tables" in text


def test_the_demo_leaves_other_folders_alone(own_archive, capsys):
    assert main(["demo", "--to", str(own_archive)]) == 2
    assert "not a demo's" in capsys.readouterr().err


def test_no_command_lists_them(cli):
    status, text = cli()
    assert (status, "label the logs of a source" in text) == (2, True)


@pytest.mark.parametrize("command", [["status"], ["reconstruct"], ["export", "--format", "kitti", "--to", "unused"]])
def test_a_wrong_output_or_log_is_named(cli, labelled, command):
    status, text = cli(*command, labelled / "labels")
    assert (status, "labels: is not an output; name the --out" in text) == (2, True)
    status, text = cli(*command, labelled, "--log", "sim2")
    assert (status, "has no log sim2; the nearest is sim-2" in text) == (2, True)


def test_a_file_is_neither_an_output_nor_a_source(call, own_archive):
    assert "a file is in its way" in call("--out", own_archive.detections)[1]
    assert "unpack an archive first" in call(source=own_archive.detections)[1]


@pytest.mark.parametrize("command", [["demo", "--to"], ["train", "lifter", "--out"]])
def test_a_local_folder_in_s3_is_refused(capsys, command):
    with pytest.raises(SystemExit):
        main([*command, "s3://bucket/run"])
    assert "must be a path on this machine" in capsys.readouterr().err


def test_the_ui_names_a_port_that_is_taken(cli, archive, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, text = cli("ui", archive, "--out", tmp_path, "--port", taken.getsockname()[1])
    assert (status, "name another with --port" in text) == (2, True)


def test_without_the_devkit_a_command_says_how_to_get_it(labelled):
    without = """
import sys
from splatlabel.pipelines.cli import main

class Absent:
    def find_spec(name, *_):
        if name == "nuscenes":
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent)
sys.exit(main())
"""
    done = subprocess.run([sys.executable, "-c", without, "evaluate", labelled], capture_output=True, text=True)
    assert done.returncode == 2
    assert f"pip install --no-deps nuscenes-devkit=={version('nuscenes-devkit')}" in done.stderr
