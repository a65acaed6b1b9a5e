"""Telling the user what runs on tridet, and what does not and why, for any library."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from tridet.fusion.coverage import Coverage

NOT_ACCELERATED = "it has not been accelerated"


class Replays(NamedTuple):
    """How the calls of one part have run since `accelerate(model, capture=True)`."""

    graphs: int  # the kinds of call that are captured now
    replayed: int
    eager: dict[str, int]  # why the other calls ran eagerly, and to how many each reason applies

    def __str__(self) -> str:
        causes = "".join(f"; {count} ran eagerly, because {cause}" for cause, count in self.eager.items())
        return f"{self.replayed} calls were replayed, and {self.graphs} graphs are held{causes}"


class Report(NamedTuple):
    """The parts of a model, by their paths. A backbone or a head is accelerated only if all its convolutions are."""

    accelerated: list[str]
    left_alone: dict[str, str]  # with the reason
    convolutions: dict[str, Coverage]  # for backbones and heads: `fused` of `total`, and the `reasons` for the rest
    replays: Mapping[str, Replays] = {}  # with `capture=True`

    def add(self, path: str, reason: str | None) -> None:
        if reason is None:
            self.accelerated.append(path)
        else:
            self.left_alone[path] = reason

    def add_convolutions(self, path: str, counts: Coverage) -> None:
        self.convolutions[path] = counts
        causes = "; ".join(f"{count} are not, because of {cause}" for cause, count in counts.reasons.items())
        self.add(path, f"{counts.fused} of {counts.total} convolutions are fused ({causes})" if causes else None)

    def __str__(self) -> str:
        totals = {path: f" (all {counts.total} convolutions)" for path, counts in self.convolutions.items()}
        accelerated = ", ".join(path + totals.get(path, "") for path in self.accelerated)
        reasons = ". ".join(f"{path}: {reason}" for path, reason in self.left_alone.items())
        graphs = "".join(f" CUDA graphs of {path}: {replays}." for path, replays in self.replays.items())
        return f"Accelerated: {accelerated or 'nothing'}." + (reasons and f" Left alone: {reasons}.") + graphs


def announce(outcome: Report) -> None:
    logging.getLogger("tridet").info("%s", outcome)
    if outcome.left_alone.keys() - outcome.convolutions.keys():  # standard models have unfused convolutions too
        warnings.warn(f"tridet.accelerate: {outcome}", stacklevel=3)


def warn_left_alone(part: str, reason: str | None) -> bool:
    """Warn that the library's code runs for this call, if there is a `reason` for it. Returns whether there is."""
    if reason:
        warnings.warn(f"tridet leaves {part} alone: {reason}", stacklevel=1)
    return bool(reason)
