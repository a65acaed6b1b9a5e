"""Making an iterator's next items on a thread, while the caller works on the last."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def read_ahead(items: Iterable[Item], count: int) -> Generator[Item, None, None]:
    """The items, none of which is None, made up to `count` ahead. An error is raised in its item's place."""
    iterator = iter(items)
    pool = ThreadPoolExecutor(1, "tridet-read")
    try:
        pending = deque(pool.submit(next, iterator, None) for _ in range(count))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, iterator, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
