"""What every accelerated detector does first: transform, pad and check its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from tridet.core.structures import Batch, Targets, upload
from tridet.fusion import compute_dtype
from tridet.fusion.backbone import takes_channels_last
from tridet.ops.layers.pad_targets import ANY_LABEL, pad_targets
from tridet.patch.torchvision.parts import is_ready
from tridet.patch.torchvision.stages import graphs_of
from tridet.patch.torchvision.transform import Dicts, FastTransform, Sizes

Detector: TypeAlias = FCOS | RetinaNet | GeneralizedRCNN
_LEAST_CAPACITY = 128  # no image of COCO has more boxes, and the kernels skip the padding


def _capacity(targets: Dicts) -> int:
    """Rows to pad to, such that few graphs serve all batches."""
    return max(_LEAST_CAPACITY, 1 << (max(target["boxes"].shape[0] for target in targets) - 1).bit_length())


def _without_spare_labels(target: dict[str, Tensor]) -> dict[str, Tensor]:
    """torchvision never reads labels beyond the boxes, and scripts often give a background image one."""
    labels, count = target.get("labels"), target["boxes"].shape[0]
    fits = not isinstance(labels, Tensor) or labels.shape == (count,)
    return target if fits else {**target, "labels": target["labels"].flatten()[:count]}


def targets_of(batch: Batch) -> Targets:
    if batch.targets is None:
        raise ValueError("targets should not be None")
    return batch.targets


class Inputs:
    """The transformed images' sizes, and their targets in torchvision's form and padded.

    The targets' values are checked on the device. The first `read` fetches the verdict, so a step needs one sync.

    Args:
        original_shapes: Of the images that the targets belong to, if those were not transformed with them.
        labels: The labels that are allowed. Without this, nothing is checked.
        rounds_rows: Pad the targets to a round number of rows, and not just to the longest.
    """

    def __init__(
        self,
        image_shapes: Sizes,
        targets: Dicts | None,
        device: torch.device,
        original_shapes: Sizes | None = None,
        labels: range | None = None,
        rounds_rows: bool = False,
    ) -> None:
        self.image_shapes = image_shapes
        self.extent = [tuple(map(max, zip(*image_shapes)))]  # all that pooling needs of them, for a compiler to guard
        self.targets = targets
        self._labels = labels
        self._padded = None
        if targets is None:
            self.sizes = upload(image_shapes, torch.int64, device)
        else:
            trimmed = list(map(_without_spare_labels, targets))
            before = original_shapes or image_shapes
            rows = _capacity(targets) if rounds_rows and targets else 1
            self._padded = pad_targets(trimmed, before, image_shapes, device, labels or ANY_LABEL, rows)
            self.sizes = self._padded.image_sizes

    def batch(self, images: Tensor) -> Batch:
        padded = self._padded
        return Batch(images, self.sizes, padded and Targets(padded.boxes, padded.labels, padded.counts))

    def read(self, *counts: Tensor) -> list[list[int]]:
        """[B] tensors as lists. Raises if a box has no area, or a label is not allowed."""
        if self._padded is None or self._labels is None:
            return torch.stack(counts).tolist()
        faults = self._padded.faults
        *values, verdicts = torch.stack([*counts, faults]).tolist() if counts else [faults.tolist()]
        for image, verdict in enumerate(verdicts):
            if verdict and self.targets:
                row = verdict - 1
                box = self._padded.boxes[image, row].tolist()
                if not (box[2] > box[0] and box[3] > box[1]):  # torchvision's own error, which scripts may catch
                    raise AssertionError(
                        "All bounding boxes should have positive height and width. "
                        f"Found invalid box {box} for target at index {image}."
                    )
                label = int(self.targets[image]["labels"].flatten()[row])
                raise ValueError(
                    f"the target at index {image} has label {label}, and the model {self._labels.stop} classes"
                )
        self._labels = None
        return values


# Traced, each image's resizing would reach the backbone as a formula in its size, which takes minutes to compile.
@torch.compiler.disable
def prepare(model: Detector, images: Sequence[Tensor], targets: Dicts | None, labels: range) -> tuple[Batch, Inputs]:
    if model.training:
        if targets is None:
            raise AssertionError("targets should not be none when in training mode")
        for target in targets:
            boxes = target["boxes"]
            if not isinstance(boxes, Tensor):  # torchvision's own errors
                raise AssertionError(f"Expected target boxes to be of type Tensor, got {type(boxes)}.")
            if boxes.dim() != 2 or boxes.shape[1] != 4:
                raise AssertionError(f"Expected target boxes to be a tensor of shape [N, 4], got {boxes.shape}.")
    transform = model.transform
    original_shapes = None
    if not is_ready(transform, FastTransform) or not len(images) or not takes_channels_last(model.backbone):
        batch, targets = transform(images, targets)
    elif not any("masks" in target or "keypoints" in target for target in targets or ()):
        batch, _ = transform(images, dtype=compute_dtype(images[0]))
        original_shapes = [image.shape[-2:] for image in images]  # the boxes are rescaled as they are padded
    else:
        batch, targets = transform(images, targets, dtype=compute_dtype(images[0]))
    targets = targets if model.training else None
    # An R-CNN draws a random number for each row, so it must pad alike with graphs and without.
    rounds_rows = isinstance(model, GeneralizedRCNN) or graphs_of(model) is not None
    inputs = Inputs(batch.image_sizes, targets, batch.tensors.device, original_shapes, labels, rounds_rows)
    return inputs.batch(batch.tensors), inputs
