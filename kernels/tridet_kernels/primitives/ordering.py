"""Floats as integers that sort alike. A GPU's sort places NaN by its sign bit, and may tell -0 from 0."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns a float32's bits into its key, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def sort_key(score: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the float32 `score` does. NaN is less than all numbers."""
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    return mirror_negatives(tl.where(score == score, bits, -1))
