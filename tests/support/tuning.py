"""Run by test_launch, outside the interpreter: launches an in-place kernel as a GPU would, and prints each choice.

Triton's own compiler and tuner run. Only the clock and the launch itself are stand-ins.
"""

from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.compiler.compiler import CompiledKernel

from tests.support.compiling import AbsentGPU
from tridet_kernels.runtime import tuning
from tridet_kernels.runtime.launch import kernel, warps

launched = []
timings = []


class Driver(AbsentGPU):
    def get_benchmarker(self):
        def clock(call, quantiles):
            call()
            timings.append(1 / launched[-1].metadata.num_warps)  # more warps are faster here
            return [timings[-1]] * 3

        return clock


def load(compiled):
    def run(*arguments):
        launched.append(compiled)
        arguments[9][0].add_(1)

    compiled._run = run


@kernel(*warps(4, 8), in_place=["counters"])
def count_kernel(counters: tl.tuple):
    tl.store(counters[0], tl.load(counters[0]) + 1)


def show(title, programs, dtype=torch.float32, capturing=False, deterministic=False, cache=None):
    counter = torch.zeros(1, dtype=dtype)
    timings.clear()
    torch.use_deterministic_algorithms(deterministic)
    with patch("torch.cuda.is_current_stream_capturing", lambda: capturing):
        if cache is None:
            count_kernel[(programs,)]((counter,))
        else:
            count_kernel.launch_at(cache, (programs, 1), (counter,))
    assert counter == 1, "tuning changed the data"
    assert ("f32" in launched[-1].asm["ttir"].partition("public")[2].partition("{tt.")[0]) == (dtype == torch.float32)
    print(f"{title}: {launched[-1].metadata.num_warps} warps, {len(timings)} timings")


triton.runtime.driver.set_active(Driver("sm_90"))
CompiledKernel._init_handles = load
tuning.measured_configs = lambda device: {}
cache = {}
show("small", 8, cache=cache)
show("deterministic", 300, deterministic=True, cache=cache)
show("capturing", 300, capturing=True, cache=cache)
show("large", 300, cache=cache)
show("another size", 401)
show("capturing, once tuned", 500, capturing=True, cache=cache)
show("deterministic, once tuned", 300, deterministic=True, cache=cache)
show("small, once tuned", 8)
show("another dtype", 300, torch.bfloat16)
