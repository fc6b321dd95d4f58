"""How long `splatlabel view` takes from its start until a log is on the page, in headless Chromium.

python benchmarks/viewer.py OUT [OPTIONS OF THE COMMAND]

The browser runs already, as a user's does. The 3D view is drawn small, since without a GPU that is the slow part.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from shared import SPLATLABEL

FLAGS = ["--enable-unsafe-swiftshader", "--disable-background-networking", "--disable-component-update"]


def cpu_s(process):
    user, system = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def main():
    with sync_playwright() as playwright:
        flags = [*FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.set_default_timeout(300_000)
        started = time.perf_counter()
        command = [SPLATLABEL, "view", *sys.argv[1:], "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:

            def note(what):
                print(f"{what:24} {time.perf_counter() - started:5.1f} s; the server's CPU {cpu_s(server):4.1f} s")

            try:
                address = server.stdout.readline().split()[-1]
                note("address printed")
                page.goto(f"{address}?fixedDpr=0.1")
                page.get_by_text("tracks are open").wait_for()
                note("queue")
                page.locator("img[src^='blob:']").first.wait_for()
                note("boxes and images")
                page.get_by_text("Reading the scene").wait_for(state="detached")
                note("points and splats")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
