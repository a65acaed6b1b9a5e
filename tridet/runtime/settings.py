"""Settings are fields of plain dataclasses. pydantic checks those that come from flags, files and keywords.

A field's metadata gives its range in pydantic's words (`ge`, `lt`, ...), which in a tuple holds for every number.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import json
import os
from collections.abc import Collection, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

Config = TypeVar("Config")

FRACTION = {"ge": 0, "le": 1}
POSITIVE = {"gt": 0}
NOT_NEGATIVE = {"ge": 0}

_LIMITS = ("ge", "gt", "le", "lt", "allow_inf_nan")
_NONE = ("", "none", "null", "~")


def checked(values: Mapping[str, Any], *classes: type, prefix: str = "") -> dict[str, Any]:
    """`values`, which are some of the fields of these dataclasses and may be text, in their types and ranges.

    A nested config may be given whole or as a dict of some of its fields, and comes back as a dict. Where the
    field may be of several classes, a whole config comes back as it is.
    """
    fields = {field.name: field for config in classes for field in dataclasses.fields(config)}
    hints = {name: hint for config in classes for name, hint in get_type_hints(config).items()}
    converted = {}
    for name, value in values.items():
        _check_name(name, fields, prefix)
        hint = hints[name]
        configs = [kind for kind in _kinds(hint) if isinstance(kind, type) and dataclasses.is_dataclass(kind)]
        if not configs:
            converted[name] = _validated(prefix + name, _parsed(value, hint), hint, fields[name].metadata)
        elif isinstance(value, Mapping) or type(value) is hint:
            nested = value if isinstance(value, Mapping) else vars(value)
            converted[name] = checked(nested, *configs, prefix=f"{prefix}{name}.")
        elif type(value) in _kinds(hint):
            converted[name] = value
        else:
            names = " or ".join(config.__name__ for config in configs)
            raise ValueError(f"{prefix}{name} must be a {names} or a dict of its fields, got {value!r}")
    return converted


def replaced(config: Config, changes: Mapping[str, Any]) -> Config:
    """`dataclasses.replace`, in which a dict changes some fields of a nested config. Types are not checked."""
    values = dict(vars(config))
    for name, value in changes.items():
        _check_name(name, values)
        nested = dataclasses.is_dataclass(values[name]) and isinstance(value, Mapping)
        values[name] = replaced(values[name], value) if nested else _as_tuples(value)
    return type(config)(**values)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, at every depth of nested dicts."""
    both = {key for key, value in changes.items() if isinstance(value, Mapping) and isinstance(base.get(key), Mapping)}
    return {**base, **changes, **{key: merged(base[key], changes[key]) for key in both}}


def _check_name(name: str, known: Collection[str], prefix: str = "") -> None:
    if name not in known:
        close = difflib.get_close_matches(str(name), known, 1) or known
        raise ValueError(f"there is no setting {prefix + str(name)!r}; try {', '.join(close)}")


def _kinds(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _parsed(value: Any, hint: Any) -> Any:
    """What a flag's text spells: nothing, or JSON unless the setting is itself text. One value is a tuple of one."""
    kinds = _kinds(hint)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and NoneType in kinds and value.lower() in _NONE:
        return None
    if isinstance(value, str) and not any(kind in (str, tuple[str, ...]) for kind in kinds):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if get_origin(hint) is tuple and isinstance(value, str | int | float):
        return (value,)
    return value


def _validated(name: str, value: Any, hint: Any, metadata: Mapping[str, Any]) -> Any:
    import pydantic  # only here, so that configs, models and steps work where it is not installed

    limits: dict[str, Any] = {key: metadata[key] for key in _LIMITS if key in metadata}
    limits.setdefault("allow_inf_nan", False)
    number = (pydantic.Field(**limits), pydantic.BeforeValidator(_not_a_truth_value))
    try:
        return pydantic.TypeAdapter(_annotate_numbers(hint, number)).validate_python(value)
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise ValueError(f"{name} cannot be {value!r}: {cause[0].lower()}{cause[1:]}") from None


def _annotate_numbers(hint: Any, annotations: tuple[Any, ...]) -> Any:
    origin = get_origin(hint)
    if hint in (int, float):
        return Annotated[hint, *annotations]
    if origin in (None, Literal):
        return hint
    arguments = tuple(_annotate_numbers(argument, annotations) for argument in get_args(hint))
    return (Union if origin is UnionType else origin)[arguments]


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
