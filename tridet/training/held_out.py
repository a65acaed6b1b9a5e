"""Finding again, for `tridet eval`, the images that a run held out of its training data."""

from __future__ import annotations

from collections.abc import Sequence

from tridet.data import Split
from tridet.data.split import id_key


def describe(split: Split) -> list[list[str]]:
    """Each image's id and file name."""
    return [[id_key(split.image_id(index)), split.file(index).name] for index in range(len(split))]


def find(split: Split, held_out: Sequence[Sequence[str]]) -> Split | None:
    """Those images of `split`, or None if it is other data: it has fewer than half of them.

    Exporting a data set again may renumber its images, so names decide where the ids no longer agree.
    """
    images, pairs, names = describe(split), {tuple(pair) for pair in held_out}, {name for _, name in held_out}
    chosen = [index for index, pair in enumerate(images) if tuple(pair) in pairs]
    if len(chosen) < len(pairs):
        chosen = [index for index, (_, name) in enumerate(images) if name in names]
    return split.subset(chosen, "held-out") if 2 * len(chosen) >= len(pairs) else None
