"""How many objects a region proposal network finds, whatever their class."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import box_iou

from tridet.data import Split
from tridet.evaluation.matching import Pairs, take_in_order
from tridet.evaluation.results import Results, check_results

_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def proposal_recall(split: Split, proposals: Results, limits: Sequence[int] = (100, 300, 1000)) -> dict[str, float]:
    """For the best N proposals of each image: `recall50@N`, at IoU 0.5, and `AR@N`, the mean over 0.5 to 0.95.

    A proposal matches one object at most, and the pairs that overlap most are matched first. Labels are not used.
    """
    check_results(split, proposals, labelled=False)
    recalled = {limit: np.zeros(len(_THRESHOLDS)) for limit in limits}
    for index, in_image in enumerate(proposals.by_image(len(split))):
        objects = torch.from_numpy(split.objects(index)[0]).double()
        overlaps = box_iou(objects, torch.from_numpy(in_image.corners()[: max(limits)])).numpy()
        for limit in recalled:
            recalled[limit] += (_matched(overlaps[:, :limit])[:, None] >= _THRESHOLDS).sum(axis=0)
    total = max(1, int(split.is_object().sum()))
    figures: dict[str, float] = {}
    for limit, counts in recalled.items():
        figures |= {f"recall50@{limit}": float(counts[0] / total), f"AR@{limit}": float(counts.mean() / total)}
    return figures


def _matched(overlaps: NDArray[np.float64]) -> NDArray[np.float64]:
    """The IoU of each matched pair, from [objects, proposals]."""
    objects, proposals = np.nonzero(overlaps >= _THRESHOLDS[0])
    pairs = Pairs(proposals, objects, overlaps[objects, proposals])
    return take_in_order(pairs.select(np.argsort(-pairs.ious, kind="stable"))).ious
