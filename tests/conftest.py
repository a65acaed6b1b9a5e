import signal

import pytest
import torch

import tridet
from tests.support.cuda_graphs import cuda_graphs  # noqa: F401
from tridet.runtime.backend import HAS_TRITON


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # comparisons in float32 need float32 convolutions


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_works():
    """A shell's background job ignores Ctrl-C, which some tests send to themselves or to their children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def kernels():
    """Run the test on the Triton kernels."""
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    with tridet.backend("triton"):
        yield


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    """Run the test once on each backend."""
    if request.param == "triton":
        request.getfixturevalue("kernels")
    with tridet.backend(request.param):
        yield request.param


@pytest.fixture(params=["triton", "torch", "reference"])
def every_backend(request):
    """For an op with a form in `tridet/cpu`: run the test on its kernels, on that form, and on its reference."""
    if request.param == "triton":
        request.getfixturevalue("kernels")
    with tridet.backend(request.param):
        yield request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
