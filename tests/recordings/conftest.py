import sys
from itertools import count
from pathlib import Path

import pytest
import yaml
from splatlabel.models.sim import simulate
from splatlabel.storage.sources import Sampling, SourceSettings, open_source

sys.path.insert(0, str(Path(__file__).parent))  # for tape.py


@pytest.fixture(scope="session")
def drive():
    return simulate(2, frames=6, rate_hz=10, image_width=96, cameras=2)  # at 13 m/s


@pytest.fixture(scope="session")
def tape(drive):
    """Shared: its methods that return a new tape leave it as it is."""
    from tape import record

    return record(drive, every=100)


@pytest.fixture(scope="session")
def read():
    """The only log at an address."""

    def read(address, sampling=None, **settings):
        source = open_source(address, Sampling(**sampling or {}), SourceSettings(**settings))
        (log_id,) = source.log_ids()
        return source.read(log_id)

    return read


@pytest.fixture
def played(read, tmp_path):
    """The log of a tape, with a vehicle file beside it."""
    numbers = count()

    def played(tape, vehicle=None, **options):
        path = tape.mcap(tmp_path / str(next(numbers)) / "drive.mcap")
        if vehicle:
            path.with_name("vehicle.yaml").write_text(yaml.safe_dump(vehicle))
        return read(path, **options)

    return played
