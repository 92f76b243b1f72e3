"""Splits work into batches, and spreads it over this process's cores."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any

import numpy as np


def count_usable_cores() -> int:
    """Returns the number of cores on which this process may run."""
    return os.process_cpu_count() or 1


def iter_batches(items: Iterable[Any], size: int) -> Iterator[Any]:
    """Splits items into batches.

    Args:
        items: Any iterable. It is consumed one batch at a time.
        size: The maximum length of a batch.

    Returns:
        An iterator of lists, or of slices if `items` is an array.
    """
    if isinstance(items, np.ndarray):
        return (items[start : start + size] for start in range(0, len(items), size))
    return map(list, batched(items, size, strict=False))


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Maps on a thread pool. It buffers only a few results, so memory stays constant.

    Args:
        function: Work that releases the interpreter lock.
        items: Its arguments.
        threads: By default one for each core.

    Returns:
        An iterator of the results, in the order of `items`.
    """
    threads = threads or count_usable_cores()
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items, buffersize=2 * threads)
