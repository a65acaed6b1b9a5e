"""Telling the layers that their launches will be replayed as a CUDA graph, so that the host's time does not count."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

# An entry for each open block. All threads share it, since a checkpointed layer runs again in autograd's thread.
_open_blocks: list[None] = []


@contextmanager
def replayed() -> Iterator[None]:
    """Put it around a capture and around its warm-up calls, which then compile the kernels that the capture needs.

    Cover the backward pass too: a checkpointed layer must run the same code both times.
    """
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()


def is_replayed() -> bool:
    return bool(_open_blocks)
