import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from splatlabel.storage.errors import BadInput
from splatlabel.storage.hub import model_folder


@pytest.fixture(scope="session")
def splatlabel():
    return str(Path(sys.executable).with_name("splatlabel"))


@pytest.fixture(scope="session")
def default_detector():
    from splatlabel.pipelines.settings import Settings

    try:
        return model_folder(Settings().detector.model, download=False)
    except (FileNotFoundError, BadInput):
        pytest.skip("the default detector is not downloaded: ./run prefetch")


@pytest.fixture(scope="session")
def server():
    """Runs a command in a process group of its own, and ends that group afterwards."""

    @contextmanager
    def server(command, log, stop=signal.SIGKILL, **options):
        with log.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **options)
        try:
            yield process
        finally:
            process.send_signal(stop)
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    return server


@pytest.fixture(scope="session")
def eventually():
    def eventually(attempt, seconds=180):
        """The first result that is true."""
        deadline, last = time.monotonic() + seconds, None
        while time.monotonic() < deadline:
            try:
                if last := attempt():
                    return last
            except Exception as error:
                last = error
            time.sleep(0.5)
        pytest.fail(f"gave up after {seconds} s: {last!r}")

    return eventually


@pytest.fixture(scope="session")
def assert_same_labels():
    def assert_same_labels(ours, theirs):
        """Another number of threads may change the last bits, and with them the version's id."""
        assert len(ours) == len(theirs) > 0
        for row, other in zip(ours, theirs, strict=True):
            near = {name: pytest.approx(value, abs=2e-3) for name, value in other.items() if isinstance(value, float)}
            assert row == other | near | {"version_id": row["version_id"]}

    return assert_same_labels


@pytest.fixture(scope="session")
def processes():
    def processes(mark):
        """The command lines of the living processes that have this in their environment, by process id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if mark.encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return found

    return processes
