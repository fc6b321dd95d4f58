import ipaddress
import os
import re
import shutil
import subprocess

import pytest
from splatlabel.models.sim import simulate
from splatlabel.pipelines.demo import save_drives
from splatlabel.pipelines.runners.cluster import LOOPBACK_ONLY, NO_REPORTS

NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
TRACE = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=connect,sendto,sendmsg,sendmmsg"]
ADDRESS = re.compile(r'port=htons\((\d+)\)[^"]*(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def is_loopback(port, host):
    """A name lookup counts as leaving, wherever the resolver is."""
    return port != "53" and ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def test_a_default_run_tries_no_address_but_loopback(splatlabel, default_detector, tmp_path):
    if (
        not shutil.which("unshare")
        or subprocess.run([*NAMESPACE, "strace", "--version"], capture_output=True).returncode
    ):
        pytest.skip("needs strace, ip and the right to make a network namespace")
    save_drives([simulate(1, frames=2, image_width=192, cameras=1)], tmp_path / "source")
    # The product must set its own switches, and not live on those of the tests.
    switches = ("AWS_", "HF_HUB_OFFLINE", *NO_REPORTS, *LOOPBACK_ONLY)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(switches)}
    command = [splatlabel, "label", tmp_path / "source", "--out", tmp_path / "out"]
    subprocess.run([*NAMESPACE, *TRACE, "-o", tmp_path / "trace", *command], env=environment, check=True, timeout=600)
    tried = set(ADDRESS.findall((tmp_path / "trace").read_text()))
    assert tried
    assert [address for address in tried if not is_loopback(*address)] == []
    assert len(list((tmp_path / "out/cache").rglob("*.json"))) == 2
