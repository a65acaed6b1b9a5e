"""Telling one pipeline of transforms from another, so that a run resumes only with its own."""

from __future__ import annotations

import enum
import functools
import inspect
import re
from collections.abc import Mapping

from torch import nn

_MAX_DEPTH = 12  # which also ends a cycle


def describe_pipeline(part: object, depth: int = 0) -> str:
    """Like `repr`, but with the parameters that a `repr` may leave out, such as `RandomApply`'s `p`."""
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(part, list | tuple):
        return f"[{', '.join(describe_pipeline(value, depth + 1) for value in part)}]"
    if isinstance(part, Mapping):
        return ", ".join(f"{name}={describe_pipeline(value, depth + 1)}" for name, value in part.items())
    if isinstance(part, type | enum.Enum) or (parameters := _parameters(part)) is None:
        return plain_repr(part)
    return f"{getattr(part, '__name__', type(part).__name__)}({describe_pipeline(parameters, depth)})"


def plain_repr(part: object) -> str:
    """Without addresses, which differ between processes. Version 0.2.0 recorded a pipeline in this way."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(part))


def _parameters(part: object) -> dict[str, object] | None:
    """What a transform was made with, and not the state that it gathers as it runs. None for a plain value."""
    if isinstance(part, functools.partial):
        return {"function": part.func, "arguments": part.args, **part.keywords}
    if inspect.ismethod(part):
        return {"self": part.__self__}
    if inspect.isfunction(part):
        enclosed = inspect.getclosurevars(part).nonlocals
        literals = [value for value in part.__code__.co_consts if isinstance(value, float)]
        fixed = {name: value for name, value in enclosed.items() if callable(value) or isinstance(value, float)}
        return {"defaults": part.__defaults__, "literals": literals, **fixed}
    if not (callable(part) and hasattr(part, "__dict__")) or inspect.isroutine(part):
        return None
    if isinstance(part, nn.Module) and type(part).__module__.startswith("torch"):
        public = {name: value for name, value in vars(part).items() if name[0] != "_" and name != "training"}
        return public | dict(part.named_children())
    names = inspect.signature(type(part).__init__).parameters
    return {name: getattr(part, name) for name in names if hasattr(part, name)}
