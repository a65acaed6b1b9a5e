"""Matrix products that keep float32's precision, which `tl.dot` gives up by default."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_hip

from tridet_kernels.runtime.launch import INTERPRETING


@triton.constexpr_function
def float32_product() -> str:
    """All of these keep float32's precision. From sm_90 on, TF32 would have to transpose an operand first."""
    if is_hip() or INTERPRETING:
        return "ieee"
    return "bf16x6" if cuda_capability_geq(9, 0) else "tf32x3"


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """left @ right in float32. A float32 matrix beside one in half precision goes in two parts, and is not rounded."""
    if left.dtype == tl.float32 and right.dtype == tl.float32:
        total = tl.dot(left, right, input_precision=float32_product())
    elif left.dtype == tl.float32:
        rounded = left.to(right.dtype)
        total = tl.dot((left - rounded.to(tl.float32)).to(right.dtype), right, tl.dot(rounded, right))
    elif right.dtype == tl.float32:
        rounded = right.to(left.dtype)
        total = tl.dot(left, (right - rounded.to(tl.float32)).to(left.dtype), tl.dot(left, rounded))
    else:
        total = tl.dot(left, right)
    return total
