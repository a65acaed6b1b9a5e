"""What a backbone declares about itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class BuildOptions(NamedTuple):
    """The fields of a model's config that its backbone must honour."""

    frozen_norm: bool
    norm_eps: float
    frozen_stages: int


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """An image classifier without its head. One that gives several maps gets a feature pyramid on top."""

    # Takes the indices of the wanted maps. The module returns its only map, or a dict of those, finest first.
    build: Callable[[BuildOptions, Sequence[int]], nn.Module]
    # For a module that gives one map: makes new layers that turn it and the images into the dict of the wanted maps
    neck: Callable[[Sequence[int]], nn.Module] | None = None
    strides: tuple[int, ...]  # of each map that it can give
    channels: tuple[int, ...]  # likewise
    # The Hugging Face repository of its pretrained weights, or a function that fetches the classifier's state dict
    weights: str | Callable[[], Mapping[str, Tensor]]
    classifier_key: Callable[[str], str] = str  # from a key of the module's state dict to the classifier's
    # Layers of Faster R-CNN's box head that start from the classifier's, and the names that those may have
    box_head_weights: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    smallest_side: int = 1  # of an input
    size_multiple: int = 1  # of an input's sides
    # What its weights expect pixels in [0, 1] to be normalised by
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD
    takes_norm_eps: bool = True  # False if its norms have their own

    @property
    def has_pyramid(self) -> bool:
        return len(self.strides) > 1

    @property
    def is_vit(self) -> bool:
        """Whether it is a plain vision transformer, which is the only kind that needs a neck."""
        return self.neck is not None
