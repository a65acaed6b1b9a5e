"""A run's log as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

_MOST_POINTS = 500
_FIGURES = ("AP", "AP50", "AP75", "recall50@300")


def plot_curves(log: Sequence[dict[str, Any]], path: Path) -> None:
    """Save the losses and the validation figures against the step."""
    from matplotlib.figure import Figure  # not pyplot, which would pick a window system

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    losses = [{"step": line["step"], "total": line["loss"], **line["losses"]} for line in log if "loss" in line]
    for name in dict.fromkeys(name for line in losses for name in line if name != "step"):
        points = np.array([(line["step"], line.get(name, np.nan)) for line in losses])
        means = np.array([run.mean(axis=0) for run in np.array_split(points, min(len(points), _MOST_POINTS))])
        left.plot(*means.T, label=name, marker="." if len(means) < 30 else None)
    for name in _FIGURES:
        if scored := [(line["step"], line[name]) for line in log if line.get(name) is not None]:
            right.plot(*zip(*scored), label=name, marker="o")
    left.set(title="Training loss", xlabel="Step", yscale="log")
    right.set(title="Validation", xlabel="Step", ylim=(0, 1.02))
    for axes in (left, right):
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    figure.savefig(path, dpi=110)
