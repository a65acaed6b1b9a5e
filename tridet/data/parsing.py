"""Label files to values, within the size limits. Every failure is a `DataError` that names the file."""

from __future__ import annotations

import json
import math
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from xml.etree import ElementTree

from tridet.data.errors import MAX_JSON_BYTES, MAX_LABEL_BYTES, MAX_YAML_BYTES, DataError, StrPath, quoted

Key = TypeVar("Key")
Parsed = TypeVar("Parsed")
JsonObject = dict[str, Any]

_FLAGS = {"": False, "0": False, "0.0": False, "false": False, "no": False, "none": False, "unspecified": False}
_FLAGS |= {"1": True, "1.0": True, "true": True, "yes": True}


def read_json(path: StrPath, object_hook: Callable[[JsonObject], object] | None = None) -> object:
    return _parse(path, MAX_JSON_BYTES, "JSON", lambda data: json.loads(data, object_hook=object_hook))


def read_yaml(path: StrPath) -> object:
    """Every scalar stays text, so a class may be called `no` or `007`."""
    import yaml

    return _parse(path, MAX_YAML_BYTES, "YAML", lambda data: yaml.load(data, yaml.BaseLoader), yaml.YAMLError)


def read_toml(path: StrPath) -> JsonObject:
    return _parse(path, MAX_LABEL_BYTES, "TOML", lambda data: tomllib.loads(data.decode("utf-8-sig")))


def read_xml(path: StrPath) -> ElementTree.Element:
    return _parse(path, MAX_LABEL_BYTES, "XML", ElementTree.fromstring, ElementTree.ParseError)


def read_lines(path: StrPath, limit: int = MAX_LABEL_BYTES) -> list[str]:
    """The file's lines, stripped."""
    text = _parse(path, limit, "text", lambda data: data.decode("utf-8-sig"))
    if "\0" in text:
        raise DataError(f"{path} holds null characters: save it as UTF-8 text")
    return [line.strip() for line in text.splitlines()]


def begins_like(path: str, pattern: bytes) -> bool:
    """Whether the first part of a file matches a regular expression."""
    try:
        with open(path, "rb") as file:
            return re.search(pattern, file.read(4096)) is not None
    except OSError:
        return False


def number(value: object, what: str) -> float:
    """A number, quoted or not. This and those below raise `ValueError`: the caller adds the place."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    raise ValueError(f"{what} is missing" if value is None else f"{what} is {quoted(value)}, not a number")


def numbers(values: Sequence[object], what: str) -> list[float]:
    return [value if type(value) is float else number(value, what) for value in values]


def flag(value: object, what: str) -> bool:
    if not value:
        return False
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{what} is {quoted(value)}, not 0 or 1") from None


def stated_size(height: object, width: object) -> tuple[int, int] | None:
    """None where a tool left the size out, or wrote zeros."""
    size = number(height or 0, "the height"), number(width or 0, "the width")
    if not all(0 <= side < math.inf for side in size):
        raise ValueError(f"the image size {width}x{height} is impossible")
    return (round(size[0]), round(size[1])) if min(size) >= 1 else None


def bounds(points: list[float]) -> tuple[float, float, float, float]:
    """The xywh box around x1, y1, x2, y2, ..."""
    if any(map(math.isnan, points)):  # `min` would pass over it
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = points[0::2], points[1::2]
    x, y = min(xs), min(ys)
    return x, y, max(xs) - x, max(ys) - y


def rotated(box: Sequence[float], degrees: object) -> tuple[float, float, float, float]:
    """The xywh box around an xywh box that was turned about its centre, as CVAT stores one."""
    x, y, width, height = box
    angle = math.radians(number(degrees or 0, "the rotation"))
    if not math.isfinite(angle):
        raise ValueError(f"the rotation is {quoted(degrees)}")
    if angle == 0 or min(width, height) < 0:
        return x, y, width, height
    cos, sin = (round(abs(value), 12) for value in (math.cos(angle), math.sin(angle)))
    new_width = width * cos + height * sin
    new_height = width * sin + height * cos
    return x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height


def distinct_classes(names: Mapping[Key, str]) -> dict[Key, str]:
    """Class names by id, with the id added where two share a name."""
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def _parse(
    path: StrPath, limit: int, kind: str, parse: Callable[[bytes], Parsed], malformed: type[Exception] = ValueError
) -> Parsed:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= limit:
                return parse(file.read(size or limit))  # a pipe has no size
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (at byte {error.start}): save it as UTF-8") from error
    except (malformed, ValueError, LookupError, RecursionError) as error:
        raise DataError(f"{path} is not valid {kind}: {' '.join(str(error).split())}") from error
    raise DataError(f"{path} has {size:,} bytes; the limit for such a file is {limit:,}")
