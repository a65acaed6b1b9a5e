"""tridet's benchmarks: see docs/performance.md."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS = ROOT / "bench" / "test_benchmarks.py"
sys.path.append(str(ROOT / "kernels"))  # for an uninstalled checkout
