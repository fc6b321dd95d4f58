import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import PIL.Image

ROOT = Path(__file__).parents[2]
FOLDERS = ("models", "storage", "pipelines", "dagster_project")


def test_a_wheel_from_a_git_url_runs_the_demo_beside_foreign_packages(tmp_path):
    def call(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    repository, environment, work = (tmp_path / name for name in ("repository", "venv", "work"))
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, repository / folder, ignore=shutil.ignore_patterns("__pycache__"))
        (work / folder).mkdir(parents=True)
        (work / folder / "__init__.py").write_text("raise ImportError('the wrong package')")
    sources = {f"splatlabel/{path.relative_to(repository)}" for path in repository.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, repository)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        call("git", *step, cwd=repository)
    pip = [sys.executable, "-m", "pip"]
    call(
        *pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", f"git+{repository.as_uri()}"
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert sources - set(zipfile.ZipFile(wheel).namelist()) == set()

    # The new environment borrows the dependencies, but not the editable install, whose own .pth file is not read.
    venv.create(environment, symlinks=True)
    call(*pip, "--python", environment / "bin/python", "install", "--no-deps", "--no-index", wheel)
    (site,) = environment.glob("lib/*/site-packages")
    for compiled in ROOT.glob("models/**/__pycache__/*.nb[ic]"):  # numba takes them if the source is the same
        shutil.copy(compiled, site / "splatlabel" / compiled.relative_to(ROOT))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(site) in call(environment / "bin/python", "-c", "import splatlabel.models as m; print(m.__file__)")

    text = call(environment / "bin/splatlabel", "demo", cwd=work)
    report = json.loads((work / "splatlabel-demo/evaluation/metrics.json").read_text())
    assert "2D boxes are simulated" in text
    assert report["all"]["precision"] > 0.7
    assert report["all"]["recall"] > 0.3
    assert PIL.Image.open(work / "splatlabel-demo/result.png").width > 1000
