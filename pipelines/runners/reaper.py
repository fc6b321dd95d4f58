"""Ends the processes of a local Ray when its driver is gone. Left alone, two of them outlive a killed one by a minute.

Run as a script, it waits for the end of its input, and then kills what has its argument in the environment.
"""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def reaping() -> Iterator[dict[str, str]]:
    """Gives the variables that mark a process, and its children, to end with this block or with this process."""
    mark = uuid.uuid4().hex
    with subprocess.Popen([sys.executable, "-I", "-S", __file__, mark], stdin=subprocess.PIPE, start_new_session=True):
        yield {"SPLATLABEL_REAPER": mark, "SPT_NOENV": "1"}  # else Ray overwrites the environment with a process title


def _kill_marked(mark: str) -> bool:
    """Whether there was any."""
    found = False
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"SPLATLABEL_REAPER={mark}".encode() in (folder / "environ").read_bytes():
                os.kill(int(folder.name), signal.SIGKILL)
                found = True
    return found


if __name__ == "__main__":
    sys.stdin.read()
    for _ in range(25):  # one may have been starting another
        if not _kill_marked(sys.argv[1]):
            break
        time.sleep(0.2)
