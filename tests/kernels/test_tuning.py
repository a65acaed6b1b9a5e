"""When a kernel is tuned. Triton's own tuner runs, with a stand-in for the GPU's clock and for launching."""

import subprocess
import sys

import pytest

from tests.support.processes import ENVIRONMENT

pytest.importorskip("triton")


def test_tuning_happens_once_per_variant_and_is_kept_on_disk(tmp_path):
    environment = ENVIRONMENT | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.tuning"]
    first, second = (subprocess.check_output(command, env=environment, text=True).splitlines() for _ in range(2))
    assert first == [
        "small: 4 warps, 0 timings",
        "deterministic: 4 warps, 0 timings",
        "capturing: 4 warps, 0 timings",
        "large: 8 warps, 2 timings",
        "another size: 8 warps, 0 timings",
        "capturing, once tuned: 8 warps, 0 timings",
        "deterministic, once tuned: 4 warps, 0 timings",
        "another dtype: 8 warps, 2 timings",
    ]
    assert second == [line.replace("2 timings", "0 timings") for line in first]
