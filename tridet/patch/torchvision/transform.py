"""`GeneralizedRCNNTransform`. One pass resizes, normalises and pads the batch, and nothing waits for the device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection import transform as stock
from torchvision.models.detection.image_list import ImageList

from tridet import ops
from tridet.core.structures import upload
from tridet.fusion.swap import Swapped
from tridet.patch.torchvision.instances import pasted_masks
from tridet.patch.torchvision.parts import find_custom_part

Dicts = list[dict[str, Tensor]]
Sizes = Sequence[Sequence[int]]


def _rescale(dicts: Dicts, key: str, before: Sizes, after: Sizes) -> None:
    """Scale the "boxes" or "keypoints" of all images at once, with torchvision's rounding."""
    counts = [entry[key].shape[0] for entry in dicts]
    rows = []
    for old, new in zip(before, after):
        y, x = new[0] / old[0], new[1] / old[1]
        rows.append((x, y, x, y) if key == "boxes" else ((x, y, 1),))
    joined = torch.cat([entry[key] for entry in dicts])
    joined = joined * upload(np.array(rows, np.float32).repeat(counts, 0), torch.float32, joined.device)
    for entry, scaled in zip(dicts, joined.split_with_sizes(counts)):
        entry[key] = scaled


class FastTransform(Swapped, stock.GeneralizedRCNNTransform):
    why_left_alone = find_custom_part

    def _is_usual(self, images: Sequence[Tensor], targets: Dicts | None) -> bool:
        """Anything else is broadcast or refused in torchvision's entry way."""
        channels = len(self.image_mean)
        return (
            len(self.image_std) == channels
            and all(image.dim() == 3 and image.shape[0] == channels and image.is_floating_point() for image in images)
            and (targets is None or len(targets) == len(images))
            and all(target["boxes"].dim() == 2 for target in targets or ())
            and len({target["keypoints"].shape[1:] if "keypoints" in target else None for target in targets or ()}) <= 1
        )

    def _draw_min_sizes(self, count: int) -> Sequence[int | None]:
        """Each image's shorter side, from the numbers that torchvision would draw; None to leave it as it is."""
        if not self.training:
            return [self.min_size[-1]] * count
        if self._skip_resize:
            return [None] * count
        drawn = torch.empty(count, device="cpu").uniform_(0, len(self.min_size)).numpy()
        return [self.min_size[int(number)] for number in drawn]

    def _resized(self, size: Sequence[int], min_size: int | None) -> tuple[int, int]:
        height, width = size
        if min_size is None:
            return height, width
        if self.fixed_size is not None:
            return self.fixed_size[1], self.fixed_size[0]
        scale = min(min_size / min(size), self.max_size / max(size))
        return int(height * scale), int(width * scale)

    def forward(
        self, images: Sequence[Tensor], targets: Dicts | None = None, *, dtype: torch.dtype | None = None
    ) -> tuple[ImageList, Dicts | None]:
        """Given a `dtype`, the batch is of that dtype and channels-last."""
        images = list(images)
        # The compiler does as well with torchvision's code, and keeps the images' sizes symbolic there.
        if torch.compiler.is_compiling() or not images or self.why_left_alone() or not self._is_usual(images, targets):
            return super().forward(images, targets)
        copies = [dict(target) for target in targets or ()]
        before = [image.shape[1:] for image in images]
        limits = self._draw_min_sizes(len(images))
        sizes = [self._resized(size, limit) for size, limit in zip(before, limits)]
        for image, limit, target in zip(images, limits, copies):
            if limit is not None and "masks" in target:  # it changes the target, and needs only the image's size
                stock._resize_image_and_masks(image[:1], limit, self.max_size, target, self.fixed_size)
        for key in ("boxes", "keypoints"):
            if copies and key in copies[0]:
                _rescale(copies, key, before, sizes)
        padded = [-(-max(sides) // self.size_divisible) * self.size_divisible for sides in zip(*sizes)]
        mean, std = ([float(value) for value in values] for values in (self.image_mean, self.image_std))
        # Normalising commutes with bilinear resizing.
        batch = ops.normalize_images(images, None, mean, std, padded, dtype or images[0].dtype, resize_to=sizes)
        return ImageList(batch if dtype else batch.contiguous(), sizes), copies or None

    @torch.compiler.disable  # it would be compiled anew as each image's size first changes
    def postprocess(self, result: Dicts, image_shapes: Sizes, original_image_sizes: Sizes) -> Dicts:
        if self.training or not result or self.why_left_alone():
            return super().postprocess(result, image_shapes, original_image_sizes)
        _rescale(result, "boxes", image_shapes, original_image_sizes)
        if "masks" in result[0]:
            masks, boxes = ([image[key] for image in result] for key in ("masks", "boxes"))
            for image, pasted in zip(result, pasted_masks(masks, boxes, original_image_sizes)):
                image["masks"] = pasted
        if "keypoints" in result[0]:
            _rescale(result, "keypoints", image_shapes, original_image_sizes)
        return result
