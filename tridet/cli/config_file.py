"""The settings in a --config file."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tridet.data.parsing import read_json, read_toml, read_yaml
from tridet.training.config import checked_settings

_READERS: dict[str, Callable[[str], object]] = {".json": read_json, ".toml": read_toml}


def read_config(path: str) -> dict[str, Any]:
    """YAML, JSON or TOML, by the suffix. Keys are the flags' names, with dashes or underscores."""
    path = os.path.expanduser(path)
    content = _READERS.get(Path(path).suffix.lower(), read_yaml)(path)
    if not isinstance(content, dict | None):
        raise ValueError(f"{path} must map settings to values, as in `epochs: 8`")
    settings = {str(name).replace("-", "_"): value for name, value in (content or {}).items()}
    try:
        return checked_settings(settings)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
