"""The rules of the source's layout that `lint-imports` cannot check."""

import graphlib
from collections import Counter

import pytest

from tests.support.processes import ROOT

MAX_MODULES = 16


@pytest.mark.parametrize("package", ["tridet", "kernels", "bench"])
def test_no_folder_has_too_many_modules(package):
    modules = Counter(path.parent for path in (ROOT / package).rglob("*.py") if path.name != "__init__.py")
    assert modules
    assert {folder: count for folder, count in modules.items() if count > MAX_MODULES} == {}


def test_no_module_imports_itself_through_others():
    """`lint-imports` compares siblings, and so misses a circle that passes through a package's `__init__.py`."""
    graph = pytest.importorskip("grimp").build_graph("tridet", "tridet_kernels", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a `CycleError` names the circle
    assert order.index("tridet.ops") < order.index("tridet")
