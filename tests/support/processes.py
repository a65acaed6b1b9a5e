"""For tests that start Python, which must find an uninstalled checkout too."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PATHS = [str(ROOT), str(ROOT / "kernels"), *sys.path]  # and every package that this process finds
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(_PATHS), "OMP_NUM_THREADS": "1"}


def as_flags(settings):
    return [text for name, value in settings.items() for text in (f"--{name.replace('_', '-')}", str(value))]
