"""What a data set holds, and which of its objects a detector would never learn from."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from tridet.core.structures import IGNORED, Targets, real_rows
from tridet.data import Dataset, Split
from tridet.data.loading.batches import padded_targets
from tridet.data.loading.sampling import BatchPlan, evaluation_plans, padded, resized
from tridet.evaluation.assigners import (
    AnchorAssigner,
    Assigned,
    Assigner,
    FCOSAssigner,
    is_elongated,
    too_long,
    too_small,
)

_IMAGES_AT_ONCE = 8
_DUPLICATE_IOU = 0.8
_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}

Cause = Literal[
    "duplicate",  # a box that nearly equals it takes its place
    "small",  # it slips through the finest grid, or shares its few cells with a neighbour
    "thin",  # it lies between the rows or columns of the level that takes boxes of its length
    "long",  # its ends are beyond the head's bins on every level
    "border",  # its anchors cross the image's border, and are ignored
    "hidden",  # other boxes take all of its locations or anchors
]


@dataclass(frozen=True)
class MissedObject:
    """An object that gets no location or anchor."""

    split: str
    file: str
    name: str  # of its class
    box: list[float]  # xyxy, in the image's own pixels
    input_size: list[float]  # width and height as the model sees it
    cause: Cause


@dataclass(frozen=True)
class Analysis:
    """Ratios run from 0 to 1, or are None with nothing to count. Crowds and difficult boxes are `ignored`."""

    images: int
    boxes: int
    empty_images: int
    ignored: int
    dropped: int
    clipped: int
    splits: dict[str, dict[str, int]]  # images and boxes
    per_class: dict[str, dict[str, int]]  # images, boxes and missed
    sizes: dict[str, int]  # COCO's small, medium and large, by the labelled area
    input_sizes: dict[str, float]  # percentiles of the square root of the boxes' area, as the model sees them
    most_boxes: int  # in one image
    best_possible_recall: float | None  # boxes that get at least one location or anchor
    ambiguous: float | None  # positive locations that more than one box claims; None but for FCOS's own rule
    ambiguous_different_classes: float | None
    positives: int
    positives_per_stride: dict[int, int]
    missed: int
    missed_objects: list[MissedObject]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def analyze(
    data: Dataset | Split,
    *,
    min_size: int,
    max_size: int,
    assigner: Assigner,
    device: torch.device | str = "cpu",
    progress: Callable[[int, int], object] | None = None,
) -> Analysis:
    """Count the labels of every split, and run the real assignment on them at the model's input size.

    No image is opened. `progress` is told how many of the images with objects are done, and of how many.
    """
    if min(min_size, max_size) < 1:
        raise ValueError(f"min_size and max_size must be at least 1, got {min_size} and {max_size}")
    splits = [data] if isinstance(data, Split) else list(_each_image_once(data))
    counts = np.concatenate([split.object_counts() for split in splits])
    totals = _Totals(assigner, np.zeros(len(assigner.strides), np.int64))
    done = 0
    total = int((counts > 0).sum())
    for split in splits:
        per_image = split.object_counts()
        order = np.argsort(per_image, kind="stable")  # images with similar counts need little padding
        labelled = split.subset(order[per_image[order] > 0])
        box_counts = labelled.box_counts()
        sizes = resized(labelled.sizes, min_size, max_size)
        for plan in evaluation_plans(sizes, padded(sizes), _IMAGES_AT_ONCE):
            rows = int(box_counts[plan.indices].max())
            targets = Targets(*map(torch.from_numpy, padded_targets(labelled, plan, rows)))
            assigned = assigner(targets.to(device), torch.tensor(plan.sizes, device=device), plan.shape)
            totals.add(labelled, plan, targets, assigned)
            done += len(plan.indices)
            if progress is not None:
                progress(done, total)

    boxes = int(counts.sum())
    positives = int(totals.per_level.sum())
    has_claims = positives > 0 and isinstance(assigner, FCOSAssigner)
    areas = np.concatenate([split.areas[split.is_object()] for split in splits])
    sides = np.percentile(totals.sides, list(_PERCENTILES.values())).round(1).tolist() if totals.sides else []
    return Analysis(
        images=len(counts),
        boxes=boxes,
        empty_images=len(counts) - total,
        ignored=sum(len(split.boxes) for split in splits) - boxes,
        dropped=sum(int(split.dropped.sum()) for split in splits),
        clipped=sum(int(split.clipped.sum()) for split in splits),
        splits={split.name: {"images": len(split), "boxes": int(split.is_object().sum())} for split in splits},
        per_class=_per_class(splits, Counter(missed.name for missed in totals.missed)),
        sizes=dict(zip(("small", "medium", "large"), np.histogram(areas, [0, 32**2, 96**2, np.inf])[0].tolist())),
        input_sizes=dict(zip(_PERCENTILES, sides)),
        most_boxes=int(counts.max(initial=0)),
        best_possible_recall=1 - len(totals.missed) / boxes if boxes else None,
        ambiguous=totals.ambiguous / positives if has_claims else None,
        ambiguous_different_classes=totals.contested / positives if has_claims else None,
        positives=positives,
        positives_per_stride=dict(zip(assigner.strides, totals.per_level.tolist())),
        missed=len(totals.missed),
        missed_objects=sorted(totals.missed, key=lambda missed: missed.file),
    )


@dataclass
class _Totals:
    assigner: Assigner
    per_level: np.ndarray
    ambiguous: int = 0
    contested: int = 0
    sides: list[float] = field(default_factory=list)
    missed: list[MissedObject] = field(default_factory=list)

    def add(self, split: Split, plan: BatchPlan, targets: Targets, assigned: Assigned) -> None:
        positive = assigned.box_index >= 0
        self.per_level += [int(level.sum()) for level in positive.split(assigned.level_lengths, dim=1)]
        if assigned.ambiguous is not None and assigned.contested is not None:
            self.ambiguous += int(assigned.ambiguous.sum())
            self.contested += int(assigned.contested.sum())
        real = real_rows(targets) & (targets.labels != IGNORED)
        extents = targets.boxes[..., 2:] - targets.boxes[..., :2]
        self.sides += extents[real].prod(dim=1).sqrt().tolist()
        unlearned = real.clone()
        unlearned[positive.nonzero()[:, 0].cpu(), assigned.box_index[positive].cpu()] = False
        for slot, row in unlearned.nonzero().tolist():
            index = plan.indices[slot]
            box = targets.boxes[slot, row].numpy() * np.tile((split.sizes[index] / plan.sizes[slot])[::-1], 2)
            extent = extents[slot, row].double().numpy()
            learned = targets.boxes[slot, real[slot] & ~unlearned[slot]]
            is_duplicate = (box_iou(targets.boxes[slot, row, None], learned) >= _DUPLICATE_IOU).any()
            missed = MissedObject(
                split=split.name,
                file=split.files[index],
                name=split.classes[int(targets.labels[slot, row])],
                box=box.round(2).tolist(),
                input_size=extent.round(1).tolist(),
                cause="duplicate" if is_duplicate else self._cause(targets.boxes[slot, row], plan, slot),
            )
            self.missed.append(missed)

    def _cause(self, box: Tensor, plan: BatchPlan, slot: int) -> Cause:
        """Why a box that has no duplicate was missed. Other boxes are to blame only if it is assigned without them."""
        shorter, longer = sorted((box[2:] - box[:2]).tolist())
        is_small = too_small(shorter, self.assigner.strides)
        if too_long(longer, self.assigner):
            return "long"
        if shorter < min(self.assigner.strides) or (is_small and not is_elongated(shorter, longer)):
            return "small"
        alone = Targets.from_list([{"boxes": box[None], "labels": torch.zeros(1, dtype=torch.int64)}])
        if (self.assigner(alone, torch.tensor([plan.sizes[slot]]), plan.shape).box_index >= 0).any():
            return "small" if is_small else "hidden"
        if isinstance(self.assigner, AnchorAssigner) and self.assigner.config.ignore_border:
            return "border"
        return "thin"


def _each_image_once(dataset: Dataset) -> Iterator[Split]:
    """Some data sets give the same images as their validation and their test split."""
    seen: set[str] = set()
    for split in dataset.splits.values():
        files = list(split.files)
        yield split.subset([index for index, file in enumerate(files) if not (file in seen and os.path.isfile(file))])
        seen.update(files)


def _per_class(splits: list[Split], missed: Counter[str]) -> dict[str, dict[str, int]]:
    classes = splits[0].classes
    boxes, images = np.zeros((2, len(classes)), np.int64)
    for split in splits:
        objects = split.is_object()
        boxes += np.bincount(split.labels[objects], minlength=len(classes))
        pairs = np.unique(split.box_images()[objects] * len(classes) + split.labels[objects])
        images += np.bincount(pairs % max(1, len(classes)), minlength=len(classes))
    return {
        name: {"images": int(images[label]), "boxes": int(boxes[label]), "missed": missed[name]}
        for label, name in enumerate(classes)
    }
