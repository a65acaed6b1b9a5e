"""The one error that bad data raises, and the limits past which it is raised."""

from __future__ import annotations

import os

from tridet.runtime.reporter import printable as printable

MAX_IMAGE_PIXELS = 400_000_000
MAX_IMAGE_SIDE = 65_500  # what a JPEG can hold
MAX_JSON_BYTES = 2**30  # a whole data set's labels, or its results
MAX_LIST_BYTES = 2**28  # a list of image names
MAX_LABEL_BYTES = 2**23  # one image's labels, or a list of classes
MAX_YAML_BYTES = 2**20
MAX_BOXES_PER_IMAGE = 10_000
MAX_CLASSES = 20_000

StrPath = str | os.PathLike[str]


class DataError(ValueError):
    """Images, labels or results that cannot be used. The message names the file and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def quoted(value: object) -> str:
    """A value from a file, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
