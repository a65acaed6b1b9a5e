"""When a kernel is compiled and tuned, and what the user is told."""

import inspect
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.compiling import all_kernels
from tests.support.processes import ENVIRONMENT

pytest.importorskip("triton")
from tridet_kernels.runtime.launch import kernel
from tridet_kernels.runtime.tuning import MEASURED


@pytest.mark.slow
def test_compiling_is_announced_and_tuning_happens_once_per_variant(tmp_path):
    environment = ENVIRONMENT | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": os.fspath(tmp_path)}
    command = [sys.executable, "-m", "tests.support.tuning"]
    first, second = (subprocess.run(command, env=environment, text=True, capture_output=True) for _ in range(2))
    assert first.stdout.splitlines() == [
        "small: 4 warps, 0 timings",
        "deterministic: 4 warps, 0 timings",
        "capturing: 4 warps, 0 timings",
        "large: 8 warps, 2 timings",
        "another size: 8 warps, 0 timings",
        "capturing, once tuned: 8 warps, 0 timings",
        "deterministic, once tuned: 4 warps, 0 timings",
        "small, once tuned: 4 warps, 0 timings",
        "another dtype: 8 warps, 2 timings",
    ], first.stderr
    assert second.stdout == first.stdout.replace("2 timings", "0 timings")  # Triton keeps both on disk
    assert [run.stderr.count("tridet is compiling its kernels") for run in (first, second)] == [1, 0]


def test_fusing_multiply_and_add_never_rests_on_tritons_default(monkeypatch):
    def empty_kernel():
        pass

    monkeypatch.setattr("tridet_kernels.runtime.launch.KERNELS", {})
    assert [kernel(exact=exact)(empty_kernel).options["enable_fp_fusion"] for exact in (True, False)] == [False, True]


def test_shipped_configs_belong_to_todays_kernels():
    """A stale entry would be passed over in silence, and its kernel tuned again on every user's machine."""
    kernels = all_kernels()
    files = list(MEASURED.glob("*.json"))
    assert files
    for file in files:
        for name, variants in json.loads(file.read_bytes()).items():
            own = kernels[name]
            parameters = inspect.signature(own.fn.fn).parameters
            constants = {name for name, parameter in parameters.items() if parameter.annotation.endswith("constexpr")}
            for variant, config in variants.items():
                assert config in [known.all_kwargs() for known in own.configs], name
                assert constants - set(config) <= set(re.findall(r"(\w+)=", variant)) <= set(parameters), name
