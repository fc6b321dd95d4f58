"""Join a Ray cluster, or start a local one that talks to nothing beyond loopback."""

import logging
import os
import secrets
import signal
import site
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ...storage.errors import BadInput, redacted
from ..scratch import scratch_folder
from .reaper import reaping

OBJECT_STORE_BYTES = 256 << 20  # only tables of poses pass through it; sensor data does not
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}
# Despite its name this works on Linux too. Ray then binds to loopback, and skips the socket towards a public DNS
# server by which it finds its own address. It is read when Ray is imported.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# A local Ray's processes admit each other by this. Left alone, Ray would keep it in a home that they do not share.
LOCAL_TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
# Ray would start a worker for each core at once. Actors have their own environment, and so could use none of them.
NO_SPARE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def ray_session(address: str | None = None) -> Iterator[None]:
    """Enter this before anything imports Ray. A connection that the caller already has is used and left open."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    switches = NO_REPORTS | ({} if address else LOOPBACK_ONLY | LOCAL_TOKEN)
    with environment(switches), scratch_folder() as home, reaping() as marks:
        import ray

        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            if address:
                try:
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                    raise BadInput(redacted(f"{address}: could not join a Ray cluster: {error}")) from None
            else:
                with environment(marks):
                    _start_local(home)
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)  # Ray's own handler aborts without clearing up
            yield
        finally:
            ray.shutdown()


def _start_local(home: Path) -> None:
    import ray

    # Ray asks the metadata addresses of three clouds where it runs, unless this file is in its home. Workers get the
    # real home back, for the model cache and AWS credentials. Their scratch files go with this one, even if
    # they are killed.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    workers = {"env_vars": {"HOME": str(Path.home()), "TMPDIR": str(home)}}
    with environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()} | NO_SPARE_WORKERS):
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            runtime_env=workers,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
