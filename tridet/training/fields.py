"""Settings to their declared types, whether they come from Python, a command line or a config file."""

from __future__ import annotations

import difflib
import json
import math
import numbers
import os
import re
from collections.abc import Collection, Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def converted(name: str, value: Any, hint: Any) -> Any:
    """`value`, which may be text, as the type `hint`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        if value is None or (isinstance(value, str) and value.lower() in ("", "none", "null", "~")):
            return None
        return converted(name, value, next(argument for argument in arguments if argument is not NoneType))
    if origin is tuple:
        items = re.findall(r"[^\s,\[\]()]+", value) if isinstance(value, str) else value
        return tuple(
            converted(name, item, arguments[0]) for item in (items if isinstance(items, Iterable) else [items])
        )
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"{name} must be one of {', '.join(arguments)}, got {value!r}")
        return value
    if origin is dict:
        if not isinstance(value, Mapping):
            raise ValueError(f"{name} must map names to values, got {value!r}")
        return _untyped(value)
    try:
        return _scalar(value, hint)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{name} must be {_KINDS[hint]}, got {value!r}") from None


def check_names(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            advice = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
            raise ValueError(f"there is no setting {name!r}; {advice}")


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, at every depth of nested dicts."""
    both = {key for key, value in changes.items() if isinstance(value, Mapping) and isinstance(base.get(key), Mapping)}
    return {**base, **changes, **{key: merged(base[key], changes[key]) for key in both}}


def _scalar(value: Any, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    if kind is str:
        return os.fsdecode(value)
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real) or not math.isfinite(float(value)):
        raise ValueError
    if kind is int and not float(value).is_integer():
        raise ValueError
    return int(str(value)) if kind is int and str(value).isdecimal() else kind(float(value))


def _untyped(value: Any) -> Any:
    """Text as the number, truth value or list that it spells, if any. Sequences become lists, as in JSON."""
    if isinstance(value, Mapping):
        return {str(key): _untyped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_untyped(item) for item in value]
    if not isinstance(value, str):
        return value
    for parse in (json.loads, float, lambda text: {**_BOOLEANS, "none": None}[text.lower()]):
        try:
            return parse(value)
        except (KeyError, ValueError):
            pass
    return value
