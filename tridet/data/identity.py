"""An image is its content: a copy or a link is the same image, whatever it is called.

Files are told apart by size, then by a sample, and only then by all their bytes, so few are ever read whole.
"""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

_SAMPLE_BYTES = 4096
_READERS = 8  # threads; reading and hashing both release the GIL
_UNREADABLE = 0  # the key of a file that cannot be read

Signature = tuple[str, ...]  # the results of the probes, or of the first few
ContentKeys = NDArray[np.int64]  # of each file, 64 bits of the SHA-256 of all its bytes


def _size(path: str) -> str:
    return str(os.path.getsize(path))


def _sample(path: str) -> str:
    with open(path, "rb") as file:
        file.seek(os.fstat(file.fileno()).st_size // 2)
        return hashlib.sha256(file.read(_SAMPLE_BYTES)).hexdigest()[:8]


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


_PROBES = (_size, _sample, _digest)


def signature(path: str, known: set[Signature] | None = None) -> Signature | None:
    """All that identifies a file. None if it cannot be read or, as soon as that shows, is not one of the `known`."""
    probed: Signature = ()
    for probe in _PROBES:
        try:
            probed += (probe(path),)
        except (OSError, ValueError):
            return None
        if known is not None and probed not in known:
            return None
    return probed


def content_keys(files: Iterable[str]) -> ContentKeys:
    """Eight bytes that stand for each file, by which a checkpoint remembers its training images."""

    def key(path: str) -> int:
        try:
            return int.from_bytes(bytes.fromhex(_digest(path)[:16]), "big", signed=True)
        except (OSError, ValueError):
            return _UNREADABLE

    with ThreadPoolExecutor(_READERS) as readers:
        return np.fromiter(readers.map(key, files), np.int64)


def of_same_size(files: Iterable[str], others: Iterable[str]) -> list[str]:
    """The `files` that could be copies of the `others`."""
    sizes = set(map(_size, filter(os.path.isfile, others)))
    return [file for file in files if os.path.isfile(file) and _size(file) in sizes]


def is_among(files: Sequence[str], keys: ContentKeys) -> NDArray[np.bool_]:
    """For each file, whether its content is that of one of the `keys`."""
    keys = keys[keys != _UNREADABLE]
    return np.isin(content_keys(files), keys) if len(keys) else np.zeros(len(files), bool)


def with_beginnings(signatures: Iterable[Signature]) -> set[Signature]:
    """What `signature` takes as `known`."""
    return {whole[:length] for whole in signatures for length in range(1, len(whole) + 1)}


def identities(files: Sequence[str]) -> list[Hashable]:
    """For each file, a value that is equal for equal contents. A file that cannot be read equals no other."""
    keys: dict[str, Signature] = dict.fromkeys(files, ())
    unreadable = set()
    for probe in _PROBES:
        sharing = Counter(keys.values())
        for file, key in keys.items():
            if sharing[key] > 1 or not key:
                try:
                    keys[file] += (probe(file),)
                except (OSError, ValueError):
                    keys[file] = ("unreadable", file)
                    unreadable.add(file)
    return [position if file in unreadable else keys[file] for position, file in enumerate(files)]
