"""Spreads a log's frames or images over the worker's cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch


def in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, on as many threads as PyTorch has. It works only a little ahead, so a long log is never held whole.

    This pays where `function` spends its time in kernels, decoders or large arrays, and not in Python. Inside it,
    PyTorch and this function keep to one thread.
    """
    if (threads := torch.get_num_threads()) == 1:
        yield from map(function, items)
        return
    started: deque[Future[Result]] = deque()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            for item in items:
                started.append(pool.submit(function, item))
                if len(started) > 2 * threads:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
    finally:
        torch.set_num_threads(threads)  # the last call, on any thread, is the default of those that start later
