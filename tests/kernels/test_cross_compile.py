"""Every kernel, compiled for GPUs that need not be present, by the installed Triton and by the oldest supported."""

import os
import re

import pytest
import torch

import tridet
from tests.support.compiling import SHARED_KIB, all_kernels, compiler, launches_of
from tridet.diagnostics.workload import all_workloads
from tridet.runtime.backend import OLDEST_TRITON

pytest.importorskip("triton")
pytestmark = pytest.mark.cross_compile
KERNELS = all_kernels()
each_kernel = pytest.mark.parametrize("name", KERNELS)
SPILL_BYTES = 32  # ptxas spills a few registers by choice, to fit one more block on a multiprocessor


@pytest.fixture(scope="module")
def launches():
    """By kernel: each distinct launch, with the last setting that made it."""
    by_kernel = {name: {} for name in KERNELS}
    with tridet.backend("triton"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")  # which lets tensors on the CPU through
        for workload in all_workloads():
            settings = workload.settings(torch.device("cpu"))
            for setting in settings:
                for launch in sorted(launches_of(workload, setting), key=repr):
                    by_kernel[launch.name][launch] = setting, setting is settings[-1]
    return by_kernel


@pytest.fixture(scope="module")
def compile_launch():
    with compiler() as function:
        yield function


@pytest.fixture(scope="module")
def compile_on_oldest():
    folder = os.environ.get("OLDEST_TRITON")
    if not folder:
        pytest.skip("needs OLDEST_TRITON, the folder that it is installed in")
    with compiler(os.path.abspath(folder)) as function:
        yield function


def assert_compile(compile_launch, jobs):
    def fault_of(compiled, target):
        if isinstance(compiled, str):
            return compiled
        if compiled.shared_bytes > SHARED_KIB[target] * 1024:
            return f"{compiled.shared_bytes} bytes of shared memory"
        if compiled.spill_bytes > SPILL_BYTES and target in ("sm_80", "sm_90"):
            return f"spills {compiled.spill_bytes} bytes"
        return "float atomics" if re.search(r"\b(atom|red)\.\S*\.b?f(16|32|64)", compiled.ptx) else None

    assert jobs
    faults = [
        f"{target}, config {config}: {fault}\n    {launch.arguments[0]}, {dict(launch.constants)}"
        for launch, target, config in jobs
        if (fault := fault_of(compile_launch(launch, target, config), target))
    ]
    assert not faults, "\n".join(faults)


def usual(launches):
    """Those of each workload's last setting, which is bfloat16 and channels-last where it has a choice."""
    return [launch for launch, (_, last) in launches.items() if last] or list(launches)


@each_kernel
def test_compiles_for_every_gpu(name, launches, compile_launch):
    """For sm_90, every variant, and the usual ones in every config. Elsewhere one, in a dtype that all GPUs have.

    A matrix product is lowered differently in float32, so a kernel that has one is compiled everywhere in that too.
    """
    kernel_launches = launches[name]
    jobs = [(launch, "sm_90", 0) for launch in kernel_launches]
    jobs += [
        (launch, "sm_90", config)
        for launch in usual(kernel_launches)
        for config in range(1, len(KERNELS[name].configs))
    ]
    by_dtype = {setting.dtype: launch for launch, (setting, _) in kernel_launches.items()}
    everywhere = [by_dtype.get(torch.float16) or list(kernel_launches)[-1]]
    if torch.float32 in by_dtype and re.search(r"\b(wg)?mma", compile_launch(everywhere[0], "sm_90", 0).ptx):
        everywhere.append(by_dtype[torch.float32])
    assert_compile(compile_launch, jobs + [(launch, target, 0) for launch in everywhere for target in SHARED_KIB])


@each_kernel
def test_compiles_on_the_oldest_triton(name, launches, compile_on_oldest):
    jobs = [(launch, "sm_90", 0) for launch in usual(launches[name])]
    assert_compile(compile_on_oldest, jobs)
    assert compile_on_oldest(*jobs[0]).triton.startswith("{}.{}.".format(*OLDEST_TRITON))


@pytest.mark.parametrize(
    "name",
    [
        *("roi_align_kernel", "roi_align_backward_kernel", "background_kernel", "background_backward_kernel"),
        *("epilogue_kernel", "epilogue_backward_kernel", "canvas_epilogue_kernel", "canvas_epilogue_backward_kernel"),
        *("pointwise_kernel", "pointwise_backward_kernel", "max_pool_kernel", "resize_backward_kernel"),
        *("group_norm_moments_kernel", "group_norm_kernel", "group_norm_sums_kernel", "group_norm_backward_kernel"),
        *("batch_moments_kernel", "batch_norm_kernel", "batch_norm_backward_kernel"),
    ],
)
def test_large_maps_move_16_bytes_at_a_time(name, launches, compile_launch):
    chosen = [
        launch
        for launch, (setting, _) in launches[name].items()
        if setting.dtype == torch.bfloat16 and setting.channels_last
    ]
    assert chosen
    for launch in chosen:
        ptx = compile_launch(launch, "sm_90", 0).ptx
        assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx), launch.constants
        assert "st.global.v4.b32" in ptx or name != "roi_align_backward_kernel"
