"""A GPU that does nothing, so that the host's share of a call can be timed on a machine that has none.

Triton's real compiler and launcher run over a stand-in for CUDA's library, on CPU tensors. Convolutions and matrix
products only allocate their results. Every allocation is zeroed, so an index that no kernel wrote is in bounds.
This changes the process for good.
"""

import contextlib
import ctypes
import os
import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch

_EMPTY_FUNCTIONS = [
    "cuInit", "cuCtxSetCurrent", "cuCtxGetLimit", "cuCtxSetLimit", "cuCtxSetCacheConfig", "cuFuncSetAttribute",
    "cuFuncSetCacheConfig", "cuLaunchKernelEx", "cuModuleUnload", "cuOccupancyMaxActiveClusters",
    "cuPointerGetAttributes", "cuTensorMapEncodeIm2col", "cuTensorMapEncodeTiled",
]  # fmt: skip
_LIBCUDA = """
enum { WARP_SIZE = 10, MAJOR = 75, MINOR = 76, SHARED_BYTES = 232448, MAX_THREADS = 0 };
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuDevicePrimaryCtxRetain(long *context) { *context = 1; return 0; }
int cuModuleLoadData(long *module) { *module = 1; return 0; }
int cuModuleGetFunction(long *function) { *function = 1; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetAttribute(int *value, int which) {
    *value = which == MAJOR ? 9 : which == MINOR ? 0 : which == WARP_SIZE ? 32 : SHARED_BYTES;
    return 0;
}
int cuFuncGetAttribute(int *value, int which) { *value = which == MAX_THREADS ? 1024 : 0; return 0; }
int cuPointerGetAttribute(long *value, int which, long pointer) { *value = pointer; return 0; }
int cuStreamIsCapturing(long stream, int *status) { *status = 0; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "no device"; return 0; }
""" + "".join(f"int {name}() {{ return 0; }}\n" for name in _EMPTY_FUNCTIONS)
_M_TRIM_THRESHOLD = -1  # from malloc.h
_M_MMAP_THRESHOLD = -3
_aten = torch.library.Library("aten", "IMPL")


def has_driver():
    """Whether NVIDIA's own library is here, in which case the stand-in cannot take its place."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def install(folder):
    """Call this before any of tridet's kernels is imported. `folder` must last as long as kernels are compiled."""
    torch.cuda.is_available()  # PyTorch must settle on "no" before it can find the stand-in
    _load_stand_in(Path(folder))
    _activate_triton()
    _skip_arithmetic()
    _set_up_allocator()
    _add_graphs()
    torch.Tensor.is_cpu = False  # so that Python code takes the branches of a GPU


def _load_stand_in(folder):
    library = folder / "libcuda.so.1"
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=_LIBCUDA, text=True, check=True)
    (folder / "libcuda.so").symlink_to(library)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _activate_triton():
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_device_capability = lambda device=0: (9, 0)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device=0: 0
    triton.runtime.driver.set_active(driver)
    vars(triton.knobs.runtime)["interpret"] = False  # only tridet heeds the next line, and so accepts CPU tensors
    os.environ.update(TRITON_INTERPRET="1", TRIDET_BACKEND="triton")

    from tridet_kernels.runtime import tuning

    tuning.choose = lambda kernel, *_: kernel.default


def _set_up_allocator():
    """Zero each new tensor, and keep freed memory as CUDA's allocator does, so that it costs no page faults."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_cpu_allocator_do_zero_fill").value = True
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def _add_graphs():
    """A capture just runs its work. A replay is one launch and two fills for the generator, as PyTorch's is."""
    from tridet.runtime import graphs

    stream = SimpleNamespace(wait_stream=lambda other: None)
    seed = torch.zeros(1, dtype=torch.int64)
    stand_ins = {
        "CUDAGraph": type("CUDAGraph", (), {"replay": lambda graph: [seed.fill_(0) for _ in range(3)]}),
        "graph": lambda *_, **__: contextlib.nullcontext(),
        "graph_pool_handle": object,
        "Stream": type("Stream", (), {"__new__": lambda *_: stream}),
        "current_stream": lambda device=None: stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "is_current_stream_capturing": lambda: False,
        "memory_reserved": lambda: 0,
        "mem_get_info": lambda: (2**40, 2**40),
        "get_rng_state": lambda device: torch.get_rng_state(),
    }
    vars(torch.cuda).update(stand_ins)
    graphs.DEVICE_TYPES.append("cpu")


def _convolution(x, weight, bias, stride, padding, *_):
    images, _, height, width = x.shape
    filters, _, down, across = weight.shape
    rows = (height + 2 * padding[0] - down) // stride[0] + 1
    columns = (width + 2 * padding[-1] - across) // stride[-1] + 1
    channels_last = x.stride(1) == 1 or (weight.stride(1) == 1 and down > 1)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((images, filters, rows, columns), dtype=x.dtype, memory_format=layout)


def _convolution_backward(gradient, x, weight, bias_shape, *rest):
    to_x, to_weight, to_bias = rest[-1]
    return (
        torch.empty_like(x) if to_x else None,
        torch.empty_like(weight) if to_weight else None,
        weight.new_empty(bias_shape) if to_bias else None,
    )


def _skip_arithmetic():
    with warnings.catch_warnings(action="ignore"):
        _aten.impl("convolution", _convolution, "CPU")
        _aten.impl("convolution_backward", _convolution_backward, "CPU")
        _aten.impl("mm", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), "CPU")
        _aten.impl("addmm", lambda c, a, b, **_: a.new_empty(a.shape[0], b.shape[1]), "CPU")
