"""Whether a part of a model is still torchvision's, so that tridet may stand in for it.

This is asked at every call, since users replace parts and add hooks after `accelerate` too.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

from torch import nn

from tridet.fusion.replaced import replaced_function
from tridet.fusion.swap import has_replaced_methods, is_intercepted, stock_class
from tridet.patch.reporting import warn_left_alone

MAX_LOG_RATIO = math.log(1000 / 16)  # torchvision's default, and the only one that tridet's kernels have


def _why_custom(part: object, *ignored: str) -> str | None:
    if has_replaced_methods(part, *ignored):
        return "one of its methods was replaced"
    name = replaced_function(type(part))
    return name and f"torchvision's {name} was replaced"


def find_custom_part(owner: nn.Module, parts: Mapping[str, type] | None = None) -> str | None:
    """Why tridet must not stand in for `owner`, if it must not.

    Args:
        parts: By path, the exact class of each part that tridet would not call.
    """
    if reason := _why_custom(owner, "forward"):  # a wrapper round `forward` has called tridet's
        return reason
    for path, kind in (parts or {}).items():
        part = reduce(getattr, path.split("."), owner)
        if type(part) is not kind:
            return f"its {path} is custom"
        if reason := _why_custom(part):
            return f"its {path} is custom: {reason}"
        if vars(part).get("bbox_xform_clip", MAX_LOG_RATIO) != MAX_LOG_RATIO:
            return f"its {path} has another bbox_xform_clip"
        if isinstance(part, nn.Module) and is_intercepted(part):
            return f"its {path} has hooks"
    return None


def declines(module: Any) -> bool:
    """Whether a `Fast` module must run torchvision's code this time. If so the user is told why."""
    return warn_left_alone(stock_class(module).__name__, module.why_left_alone())


def is_ready(part: nn.Module, fast: type) -> bool:
    """Whether `part` is a `fast` whose padded methods may be called in place of its `forward`."""
    return type(part) is fast and not is_intercepted(part) and part.why_left_alone() is None  # type: ignore[operator]
