"""Which model a run keeps: the one with the best validation AP so far, or the latest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tridet.evaluation import Scores
from tridet.models import Detector
from tridet.models.weights.checkpoint import Checkpoint


@dataclass
class Selection:
    """Until something has been evaluated, and always without `keeps_best`, the latest model is the one kept."""

    keeps_best: bool
    labels: str  # the fingerprint of the validation split on which `ap` was measured
    ap: float = -1.0  # the highest so far
    improved_at: int = 0  # the step that first reached it
    step: int = 0  # of the kept model's evaluation
    threshold: float | None = None  # which that evaluation suggested
    weights: dict[str, Tensor] | None = field(default=None, repr=False)  # on the CPU; None stands for the latest

    @classmethod
    def resumed(cls, keeps_best: bool, labels: str, saved: Checkpoint | None) -> Selection:
        if saved is None or not (record := (saved.run or {}).get("selection")):
            return cls(keeps_best, labels)
        weights = _copied(saved.weights) if keeps_best and record["ap"] >= 0 else None
        return cls(keeps_best, **{"labels": labels} | record, threshold=saved.threshold, weights=weights)

    def record(self) -> dict[str, Any]:
        """What `resumed` needs, beside the checkpoint's weights and threshold."""
        return {"labels": self.labels, "ap": self.ap, "improved_at": self.improved_at, "step": self.step}

    def consider(self, model: Detector, scores: Scores, step: int) -> None:
        """Of models that score alike, the one that has trained longer is kept."""
        if scores.ap > self.ap:
            self.ap = scores.ap
            self.improved_at = step
        if scores.ap == self.ap or not self.keeps_best:
            self.step = step
            self.threshold = scores.threshold
            if self.keeps_best:
                self.weights = _copied(model.state_dict())

    @property
    def has_scores(self) -> bool:
        return self.ap >= 0

    def rescore(self, scores: Scores) -> None:
        """Take the kept model's scores on changed labels, so that later models are compared with it fairly."""
        self.ap = scores.ap
        self.threshold = scores.threshold

    def keeps_earlier(self, step: int) -> bool:
        """Whether the kept model is older than that of this step."""
        return self.weights is not None and self.step < step


def _copied(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in weights.items()}
