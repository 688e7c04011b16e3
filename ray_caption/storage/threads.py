"""Waiting for storage in threads."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

THREADS = min(4, os.cpu_count() or 1)
"""For work in Arrow or DuckDB, which runs outside Python's lock. Each thread holds its own share of the rows."""

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
    """Like `map`, with the next few results under way. A thread pool's own `map` would take in all items at once."""
    with ThreadPoolExecutor(ahead) as pool:
        coming: deque[Future[Result]] = deque()
        for item in items:
            coming.append(pool.submit(function, item))
            if len(coming) > ahead:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


@contextmanager
def consumed_beside(items: Iterable[Item], consume: Callable[[Iterable[Item]], Result]) -> Iterator[Future[Result]]:
    """Run `consume` in a thread while the block runs. If the block raises, as on Ctrl-C, the items end early."""
    is_wanted = True
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(consume, itertools.takewhile(lambda _: is_wanted, items))
        try:
            yield result
            result.result()
        finally:
            is_wanted = False
