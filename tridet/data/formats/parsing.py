"""Label files to values, within the size limits. Every failure is a `DataError` that names the file."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import yaml

from tridet.data.errors import MAX_JSON_BYTES, MAX_LABEL_BYTES, DataError, StrPath, quoted

_FLAGS = {"": False, "0": False, "0.0": False, "false": False, "no": False, "none": False, "unspecified": False}
_FLAGS |= {"1": True, "1.0": True, "true": True, "yes": True}


def read_json(path: StrPath, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    return _parse(path, MAX_JSON_BYTES, "JSON", lambda data: json.loads(data, object_hook=object_hook))


def read_yaml(path: StrPath) -> Any:
    """Every scalar stays text, so a class may be called `no` or `007`."""
    return _parse(path, MAX_LABEL_BYTES, "YAML", lambda data: yaml.load(data, yaml.BaseLoader))


def read_xml(path: StrPath) -> ElementTree.Element:
    return _parse(path, MAX_LABEL_BYTES, "XML", _xml_without_entities)


def read_lines(path: StrPath, limit: int = MAX_LABEL_BYTES) -> list[str]:
    """The file's lines, stripped."""
    return [line.strip() for line in _parse(path, limit, "UTF-8 text", _text).splitlines()]


def number(value: Any, what: str) -> float:
    """A number, quoted or not. This and the next two raise `ValueError`: the caller adds the place."""
    try:
        if not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{what} is missing" if value is None else f"{what} is {quoted(value)}, not a number")


def flag(value: Any, what: str) -> bool:
    try:
        return _FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{what} is {quoted(value)}, not 0 or 1") from None


def stated_size(height: Any, width: Any) -> tuple[int, int] | None:
    """None where a tool left the size out, or wrote zeros."""
    size = number(height or 0, "the height"), number(width or 0, "the width")
    if not all(0 <= side < math.inf for side in size):
        raise ValueError(f"the image size {width}x{height} is impossible")
    return (round(size[0]), round(size[1])) if min(size) >= 1 else None


def bounds(points: list[float]) -> tuple[float, float, float, float]:
    """The xywh box around x1, y1, x2, y2, ..."""
    if any(math.isnan(value) for value in points):  # `min` would pass over it
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def _parse(path: StrPath, limit: int, kind: str, parse: Callable[[bytes], Any]) -> Any:
    try:
        size = os.path.getsize(path)
        if size > limit:
            raise DataError(f"{path} has {size:,} bytes; the limit for such a file is {limit:,}")
        with open(path, "rb") as file:
            return parse(file.read(limit))
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, RecursionError, expat.ExpatError, yaml.YAMLError) as error:
        raise DataError(f"{path} is not valid {kind}: {' '.join(str(error).split())}") from error


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _xml_without_entities(data: bytes) -> ElementTree.Element:
    def refuse(name: str, *_: Any) -> None:
        raise ValueError(f"it declares the entity {quoted(name)}, and labels may declare none")

    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.EntityDeclHandler = refuse
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.Parse(data, True)
    return builder.close()
