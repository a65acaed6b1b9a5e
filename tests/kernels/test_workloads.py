"""What every kernel must pass. A kernel joins by having a workload in tridet/diagnostics/workloads."""

import dataclasses

import pytest
import torch

from tests.support.compiling import all_kernels, launches_of
from tridet.diagnostics.agreement import assert_agree
from tridet.diagnostics.workload import all_workloads

pytestmark = pytest.mark.usefixtures("kernels")
each_workload = pytest.mark.parametrize("workload", all_workloads(), ids=lambda workload: workload.name)


@each_workload
def test_equals_its_reference(workload, device):
    workload.compare(workload.settings(device)[-1])


@pytest.mark.slow
@each_workload
def test_equals_its_reference_in_the_other_dtypes_and_layouts(workload, device):
    settings = workload.settings(device)
    for setting in settings[:-1] + (workload.settings(device, large=True) if device.type == "cuda" else []):
        workload.compare(setting)


@pytest.mark.slow
@each_workload
def test_gives_the_same_bits_twice(workload, device):
    call = workload.build(workload.settings(device, large=device.type == "cuda")[-1])
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(call())
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@each_workload
def test_new_sizes_do_not_recompile(workload, device):
    setting = workload.settings(device)[-1]
    other = dataclasses.replace(setting, image_size=(72, 100), boxes=16)
    assert launches_of(workload, other) == launches_of(workload, setting)


def test_every_kernel_has_a_workload(device):
    launched = {
        launch.name
        for workload in all_workloads()
        for setting in workload.settings(device)
        for launch in launches_of(workload, setting)
    }
    assert launched == set(all_kernels())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_small_elements_cannot_hide_behind_a_large_one(dtype):
    expected = torch.tensor([64.0] + [1e-3] * 99, dtype=dtype)
    assert_agree(expected * (1 + torch.finfo(dtype).eps), expected)
    for wrong in (0.0, torch.nan, torch.inf):
        with pytest.raises(AssertionError, match="1 of 100 elements differ"):
            assert_agree(torch.cat([expected[:-1], expected.new_tensor([wrong])]), expected)
