"""Finding every workload. Checking, tuning and the compile tests all run the same ones."""

import importlib
import pkgutil

from tridet.diagnostics import workloads
from tridet.diagnostics.workloads.declaration import DTYPES, Setting, Workload

__all__ = ["DTYPES", "Setting", "Workload", "all_workloads"]


def all_workloads() -> list[Workload]:
    """Those declared in the modules of `tridet.diagnostics.workloads`, by name."""
    names = [module.name for module in pkgutil.iter_modules(workloads.__path__, f"{workloads.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return sorted((value for value in values if isinstance(value, Workload)), key=lambda entry: entry.name)
