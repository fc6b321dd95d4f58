"""A log's result depends neither on the number of cores, nor on whether the kernels were compiled just now."""

import subprocess
import sys
import time
from dataclasses import replace
from functools import cache
from itertools import count, islice
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from splatlabel.models.compose import compose
from splatlabel.models.propose import propose
from splatlabel.models.sim import simulate
from splatlabel.models.threads import in_threads
from splatlabel.models.video import patches


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_keep_the_order_work_only_a_little_ahead_and_pass_on_errors(set_threads, threads):
    def uneven(number):
        time.sleep(0.003 * (number % 3 == 0))
        return number, torch.get_num_threads()

    set_threads(threads)
    numbers = count()
    assert list(islice(in_threads(uneven, numbers), 20)) == [(number, 1) for number in range(20)]
    assert next(numbers) <= 20 + 2 * threads
    with pytest.raises(ZeroDivisionError):
        list(in_threads(lambda number: 1 / number, range(-9, 9)))
    assert torch.get_num_threads() == threads


def test_a_drive_that_loses_its_lidar_gives_one_scene_on_any_number_of_threads(set_threads):
    drive = simulate(6, frames=5, image_width=256, cameras=2)
    frames = tuple(replace(frame, sweeps=frame.sweeps * (index < 2)) for index, frame in enumerate(drive.log.frames))
    log = replace(drive.log, frames=frames, sensors=SimpleNamespace(pixels=cache(drive.pixels), points=drive.points))
    results = []
    for threads in (1, 4):
        set_threads(threads)
        draft = propose(log, drive.detections)
        scene = compose(draft)
        tables = draft.scans[3].landmarks, scene.boxes, scene.splats.ground, scene.splats.background
        assert all(map(len, tables))
        results.append([table.columns() for table in (*tables, *scene.splats.objects.values())])
    np.testing.assert_equal(*results)


def matched_patches():
    rng = np.random.default_rng(0)
    grey = cv2.resize(rng.integers(256, size=(40, 60), dtype=np.uint8), (240, 160))
    warp, epipole = np.column_stack([np.eye(3), [20.0, 0, 0]]), np.array([1.0, 0, 0])
    pair = patches.Pyramid.of(grey), patches.Pyramid.of(np.roll(grey, 7, 1)), warp, epipole
    spots, peaks = np.pad(rng.uniform(30, 130, (100, 2)), ((0, 0), (0, 3))), np.tile([0.45, -1.0, 0.0], (100, 3, 1))
    patches.search(*pair, spots, np.tile([0.0, 1.0], (100, 1)), peaks)
    return np.column_stack([peaks[:, 0], patches.align(*pair, spots, peaks[:, 0, 1].copy())])


def test_patches_match_alike_when_the_kernels_come_from_the_cache(tmp_path):
    """Only a run that begins with an empty cache, as in CI, compares the two."""
    found = matched_patches()
    subprocess.run([sys.executable, __file__, tmp_path / "found.npy"], check=True)
    assert np.median(found[:, 1]) == pytest.approx(7 / 20, abs=0.01)
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), found)


if __name__ == "__main__":
    np.save(sys.argv[1], matched_patches())
