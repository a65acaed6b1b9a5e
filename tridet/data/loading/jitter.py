"""The random zoom, shift and change of colours that each training image gets."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_JITTER = 3
DRAWS = 6  # random numbers for each image: its zoom, its shift down and across, and its three changes of colour
_LUMA = np.array([0.299, 0.587, 0.114])
_IDENTITY = np.eye(3)


class Jitter(NamedTuple):
    """Each amount `x` stands for a factor from `1 / (1 + x)` to `1 + x`, whose logarithm is uniform.

    The methods take `draws` of [..., DRAWS], which are uniform from 0 to 1.
    """

    scale: float = 0.0
    color: float = 0.0  # of brightness, contrast and saturation, each on its own

    def zoomed(self, sizes: NDArray[np.int64], draws: NDArray[np.float64]) -> NDArray[np.int64]:
        """[..., 2] heights and widths."""
        zoom = (1 + self.scale) ** (2 * draws[..., :1] - 1)
        return np.maximum(1, np.rint(sizes * zoom)).astype(np.int64)

    def shifts(self, draws: NDArray[np.float64]) -> NDArray[np.float64]:
        """[..., 2] the share of its room by which an image is moved down and across."""
        return draws[..., 1:3]

    def colours(self, draws: NDArray[np.float64]) -> NDArray[np.float32]:
        """[..., 3, 4]: for each channel, the weights of red, green and blue, and an offset."""
        factors = (1 + self.color) ** (2 * draws[..., 3:, None, None] - 1)
        brightness, contrast, saturation = (factors[..., number, :, :] for number in range(3))
        matrices = np.empty((*draws.shape[:-1], 3, 4), np.float32)
        matrices[..., :3] = brightness * contrast * (saturation * _IDENTITY + (1 - saturation) * _LUMA)
        matrices[..., 3:] = brightness * (1 - contrast) * 128
        return matrices
