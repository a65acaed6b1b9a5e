"""Chooses the device for tests and benchmarks: a GPU if there is one, else the CPU with Triton's interpreter."""

import os

import pytest
import torch

pytest_plugins = ["bench.plugin"]

if not torch.cuda.is_available():
    # Triton reads this when it is first imported. Only tests that force the Triton backend reach the interpreter.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # never a benchmark: pytest-benchmark refuses to run under xdist
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_configure(config):
    if config.option.benchmark_only:  # the benchmarks do not need hypothesis
        return
    from hypothesis import HealthCheck, Phase, settings

    settings.register_profile(
        "quick",
        max_examples=12,
        phases=[Phase.explicit, Phase.generate],
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
