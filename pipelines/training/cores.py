"""Simulates drives on all cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch


def on_all_cores[Result](work: Callable[[int], Result], seeds: Sequence[int]) -> Iterator[Result]:
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        yield from pool.map(work, seeds)
