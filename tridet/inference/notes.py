"""What to tell the user when a model's settings may hide objects."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tridet.data.loading.sampling import resized
from tridet.models.config import ModelConfig

_FAR_SMALLER = 2.5  # times smaller than in training, which is beyond what augmentation shows a model
_USUAL_SHRINKING = 2  # of the training images, where their size is not recorded


def cap_notes(cutoffs: NDArray[np.float64], config: ModelConfig, min_score: float) -> list[str]:
    """A note if the cap on detections was filled by boxes that all reach `min_score`. See `Detected` for `cutoffs`."""
    full_images = int((cutoffs >= min_score).sum())
    if full_images == 0:
        return []
    subject = "an image has" if full_images == 1 else f"{full_images} images have"
    place = " in one tile" if config.tile_size else ""
    return [
        f"{subject} {config.max_detections} detections{place} that reach {min_score}, which is the most that the model "
        "gives, so objects may be missing: raise --max-detections (in Python, max_detections)"
    ]


def size_notes(sizes: NDArray[np.int64], trained: ModelConfig, running: ModelConfig) -> list[str]:
    """A note if images of these [N, 2] sizes are shrunk far more than the training images were."""
    if running.tile_size:
        return []
    usual = trained.trained_size or (_USUAL_SHRINKING * trained.min_size, _USUAL_SHRINKING * trained.max_size)
    shrinking = _shrinking(sizes, running)
    is_far_larger = shrinking >= _FAR_SMALLER * max(1, _shrinking(np.array([usual]), trained)[0])
    if not is_far_larger.any():
        return []
    height, width = sizes[shrinking.argmax()]
    count = is_far_larger.sum()
    subject = f"an image of {width}x{height} is" if count == 1 else f"{count} images, up to {width}x{height}, are"
    if trained.trained_size is None:
        comparison = f"the model's input of {running.min_size} by at most {running.max_size} px"
    else:
        comparison = f"those of about {usual[1]}x{usual[0]} that the model learned from"
    return [
        f"{subject} far larger than {comparison}, and small objects vanish in shrinking: "
        f"to find them, pass --tile-size {trained.tile_size or max(usual)}"
    ]


def _shrinking(sizes: NDArray[np.int64], config: ModelConfig) -> NDArray[np.float64]:
    return sizes.max(axis=1) / resized(sizes, config.min_size, config.max_size).max(axis=1)
