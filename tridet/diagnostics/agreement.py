"""When two results count as the same. They are compared element by element, so small ones cannot hide behind large."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

# Two roundings in the half types, and a reordered sum in float32.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

TermSize = Callable[[Tensor], Tensor]


def median_size(sizes: Tensor) -> Tensor:
    """The median of the sizes that are not zero."""
    present = sizes[sizes > 0]
    return present.median() if present.numel() else sizes.new_zeros(())


def assert_agree(
    actual: Tensor, expected: Tensor, tolerance: float | None = None, term_size: TermSize = median_size, name: str = ""
) -> None:
    """Require `|actual - expected| <= tolerance * (|expected| + term_size)` of every element, and equal NaNs.

    Args:
        tolerance: By default that of the expected dtype. Integers must be equal.
        term_size: An element near zero may be a sum that cancelled, and so keeps the rounding of its terms. This
            takes `|expected|` and gives the size of those terms, for all elements or for each.
    """
    if actual.shape != expected.shape:
        raise AssertionError(f"{name}: the shape is {list(actual.shape)}, expected {list(expected.shape)}")
    differs = actual != expected.to(actual.device)
    if expected.is_floating_point():
        tolerance = TOLERANCE[expected.dtype] if tolerance is None else tolerance
        coarsest = torch.finfo(actual.dtype if actual.is_floating_point() else expected.dtype)
        actual, expected = actual.detach().double(), expected.detach().to(actual.device).double()
        sizes = expected.abs().nan_to_num(0, 0, 0)
        subnormal_step = coarsest.smallest_normal * coarsest.eps
        close = (actual - expected).abs() <= tolerance * (sizes + term_size(sizes)) + subnormal_step
        differs &= ~(close | (actual.isnan() & expected.isnan()))
    if differs.any():
        first = tuple(differs.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}: {int(differs.sum())} of {differs.numel()} elements differ. "
            f"At {list(first)} it is {actual[first].item():.9g}, expected {expected[first].item():.9g}"
        )
