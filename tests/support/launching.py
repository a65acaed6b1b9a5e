"""Run by test_launch, outside the interpreter: launches kernels over a stand-in driver, and prints what it saw.

Triton's own compiler, caches and loading logic run.
"""

import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import torch
import triton
import triton.language as tl

from tests.support.compiling import AbsentGPU
from tridet_kernels.runtime import triton_internals
from tridet_kernels.runtime.launch import kernel


class Driver(AbsentGPU):
    def __init__(self, name):
        super().__init__(name)
        self.utils = self
        self.loaded = 0
        self.unloaded = set()
        self.launches = []
        self.of_unloaded_code = 0
        triton.runtime.driver.set_active(self)

    def get_device_properties(self, device):
        return {"max_shared_mem": 2**16}

    def load_binary(self, *_):
        time.sleep(0.05)  # lets the other threads in
        self.loaded += 1
        module = object()
        return module, module, 32, 0, 1024

    def unload_module(self, module):
        self.unloaded.add(module)

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, *rest):
            self.of_unloaded_code += function is None or function in self.unloaded
            self.launches.append({"grid_and_size": [x, y, z, rest[-1]], "attributes": str(source.attrs)})

        return launch

    def counts(self):
        return {"loaded": self.loaded, "launches": len(self.launches), "of_unloaded_code": self.of_unloaded_code}


def fill_kernel(out: tl.tensor, size: tl.int32):
    tl.store(out, size)


def threads():
    driver, fill, out = Driver("sm_90"), kernel()(fill_kernel), torch.empty(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: fill[(1,)](out, size), range(8)))
    gc.collect()
    fill[(1,)](out, 1)
    return driver.counts()


def dropped():
    driver, fill, out = Driver("sm_90"), kernel()(fill_kernel), torch.empty(4)
    fill[(1,)](out, 1)
    fill.fn.device_caches.clear()
    gc.collect()
    fill[(1,)](out, 1)
    return driver.counts()


def narrow_offsets():
    driver, fill, cache = Driver("gfx942"), kernel()(fill_kernel), {}
    for size in (16, 16, 2**31 + 16, 16):
        fill.launch_at(cache, (1, 1), torch.empty(size, dtype=torch.int8), 1)
    return ["pointer_range" in launch["attributes"] for launch in driver.launches]


def private():
    driver, fill, out, cache = Driver("sm_90"), kernel()(fill_kernel), torch.empty(4), {}
    fill[lambda config: (3,)](out=out, size=5)
    fill.launch_at(cache, (2, 4), out, 6)
    fill.launch_at(cache, (2, 4), out, 7)
    return [launch["grid_and_size"] for launch in driver.launches]


def public():
    with patch.multiple(triton_internals, IS_KNOWN=False, make_binder=None, _driver=None):
        return private()


print(json.dumps({scenario.__name__: scenario() for scenario in (threads, dropped, narrow_offsets, private, public)}))
