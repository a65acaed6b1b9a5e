"""What FCOS and Faster R-CNN share: from a batch of pixels to a pyramid of features."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tridet import fusion, ops
from tridet.core.structures import Batch, Detections, Targets, as_targets
from tridet.data.identity import ContentKeys
from tridet.data.split import Id
from tridet.detection.agnostic_nms import keep_across_classes
from tridet.models.config import ModelConfig
from tridet.models.pyramid import make_backbone
from tridet.ops.detections.candidates import Candidates
from tridet.ops.detections.nms import keep_detections

RunRecord = dict[str, Any]  # JSON: the settings, data and progress of a training run


class Detector(nn.Module):
    """`model(batch)` gives the losses, and `model.predict(batch)` the detections."""

    class_keys: tuple[str, ...]  # the state dict's entries whose shape depends on the number of classes
    background_rows: int  # how many of their rows come before those of the first class
    predictors: tuple[str, ...]  # the modules whose outputs go to the losses

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.class_names: tuple[str, ...] | None = None
        self.threshold: float | None = None  # a suggested minimum score, which drawing uses and detecting does not
        self.category_ids: tuple[Id, ...] | None = None  # the training data's id of each class
        self.trained_on: ContentKeys | None = None  # the images that it and its ancestors trained on, if recorded
        self.run: RunRecord | None = None  # of the run that made it
        self._smallest_side = config.body.smallest_side
        self.backbone = make_backbone(config)
        fusion.fuse(self.backbone)

    def features(self, batch: Batch) -> tuple[list[Tensor], tuple[int, int]]:
        """A map for each of `config.strides`, and the size that the images were padded to."""
        if not isinstance(batch, Batch):
            raise TypeError(
                f"expected a tridet.Batch, got {type(batch).__name__}: use Batch.from_lists(images, targets)"
            )
        config = self.config
        weight = next(self.backbone.parameters())
        if batch.images.device != weight.device:
            raise ValueError(f"the batch is on {batch.images.device} and the model on {weight.device}: use batch.to()")
        rounded = [-(-side // config.size_multiple) * config.size_multiple for side in batch.images.shape[2:]]
        size = [max(self._smallest_side, side) for side in rounded]
        images = ops.normalize_images(
            batch.images, batch.image_sizes, config.image_mean, config.image_std, size, fusion.compute_dtype(weight)
        )
        try:
            maps = self.backbone(images)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise ValueError(
                f"batch norm in {config.backbone} pools a pass of one image to one value, and cannot train on that: "
                "give each pass two images or more (--batch-size over --accumulate and the number of processes), "
                "or use pretrained weights with frozen_norm=true"
            ) from error
        levels = [maps] if isinstance(maps, Tensor) else list(maps.values())
        return levels[: len(config.strides)], (images.shape[2], images.shape[3])

    def hidden_weights(self) -> list[Tensor]:
        """The matrices and filters between the backbone and the predictors, which no pretraining has set."""
        body = set(backbone_body(self).parameters())
        pretrained = [f"roi_heads.box_head.{layer}" for layer in self.config.body.box_head_weights]
        others = tuple(f"{module}." for module in (*pretrained, *self.predictors))
        weights = [value for name, value in self.named_parameters() if value.dim() > 1 and not name.startswith(others)]
        return [value for value in weights if value not in body]

    def predict(self, batch: Batch) -> Detections:
        """Detections in the batch's pixels. Runs in evaluation mode and without gradients, whatever the mode."""
        keep = keep_across_classes if self.config.agnostic_nms else keep_detections
        with evaluating(self), torch.no_grad():
            return keep(self.candidates(batch), self.config.nms_threshold, self.config.max_detections)

    def candidates(self, batch: Batch) -> Candidates:
        """The scored boxes that enter the last NMS."""
        raise NotImplementedError


def backbone_body(model: nn.Module) -> nn.Module:
    """The backbone of a detector, tridet's or torchvision's, without its pyramid: the part that pretraining sets."""
    backbone = model.get_submodule("backbone")
    return getattr(backbone, "body", backbone)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def targets_of(batch: Batch) -> Targets:
    if batch.targets is None:
        raise ValueError("the batch has no targets, which losses need; for detections call model.predict(batch)")
    return as_targets(batch.targets, batch.images.shape[0], batch.images.device)
