"""Floats as integers that sort alike. A GPU's sort places NaN by its sign bit, and may tell -0 from 0."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into its key, and back."""
    return tl.where(bits < 0, bits ^ (2 ** (bits.dtype.primitive_bitwidth - 1) - 1), bits)


@triton.jit
def sort_key(score: tl.tensor) -> tl.tensor:
    """An integer as wide as `score`. NaN comes before all numbers."""
    bits = score.to(tl.int64 if score.dtype == tl.float64 else tl.int32, bitcast=True)
    return mirror_negatives(tl.where(score == score, tl.where(score == 0, 0, bits), -1))
