"""The rule that coordinates and sums are float32 or better."""

from __future__ import annotations

import torch
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    """float64 stays as it is; anything else becomes float32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
