"""Every private PyTorch name that tridet uses, each with a fallback for a version that lacks it.

A fallback uses public API, or gives the cautious answer, which sends its caller down a slower path that is always
right. The choice is made once, at import, so that a call costs no more than the private name would.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals


def _private(path: str, fallback: Any = None) -> Any:
    """`torch.<path>`, or `fallback` if this version has no such name."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


# Tracers and dispatch modes

# Whether a dispatch mode may be active: fake tensors, a tracer, a counter or selective checkpointing.
in_dispatch_mode: Callable[[], int] = _private("_C._len_torch_dispatch_stack", lambda: True)
in_jit_trace: Callable[[], object] = _private("_C._get_tracing_state", torch.jit.is_tracing)
_dispatch_modes = _private("utils._python_dispatch._get_current_dispatch_mode_stack")
_modes_tell_their_kind = _private("utils._python_dispatch.TorchDispatchMode.is_infra_mode") is not None


def in_tracing_mode() -> bool:
    """Whether a dispatch mode may be making fake tensors or recording a graph, and not just watching."""
    if not in_dispatch_mode():
        return False
    return not (_dispatch_modes and _modes_tell_their_kind) or any(mode.is_infra_mode() for mode in _dispatch_modes())


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, asked outside the tracer: PyTorch 2.11's says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def recompile_limit(limit: int) -> AbstractContextManager[object]:
    """A context in which `torch.compile` may compile one function for `limit` kinds of input."""
    config = _private("_dynamo.config", torch.compiler.config)
    return config.patch(recompile_limit=limit)


def _require(condition: bool) -> None:
    if not condition:
        raise RuntimeError("a size is outside the range that the traced graph was made for")


# Tells a tracer a fact about a symbolic size, and checks it when the graph runs.
assume: Callable[[bool], None] = _private("_check", _require)
ANTIALIASED_RESIZE = _private("ops.aten._upsample_bilinear2d_aa.default")  # None if ATen has no such op

_reparametrize = _private("nn.utils.stateless._reparametrize_module")
_scan = _private("ops.higher_order.scan")


class _WithoutConstants(torch.overrides.TorchFunctionMode):
    """Makes tensors of Python numbers by ops, since the graph of a loop's body cannot be saved with a tensor in it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.new_tensor:
            return _filled(args[1], {"dtype": args[0].dtype, "device": args[0].device} | kwargs)
        return _filled(args[0], kwargs) if function is torch.tensor else function(*args, **kwargs)


def _filled(values: Any, options: Mapping[str, Any]) -> Tensor:
    if isinstance(values, list | tuple):
        return torch.stack([_filled(value, options) for value in values])
    return torch.full((), values, **options)


def map_rows(
    module: nn.Module, function: Callable[..., Sequence[Tensor]], rows: Sequence[Tensor], shared: Tensor
) -> Sequence[Tensor]:
    """The stacked results of `function(*row, shared)`, which uses `module`. In an export, the graph has the loop."""
    if not is_exporting() or _scan is None:
        return [torch.stack(results) for results in zip(*(function(*row, shared) for row in zip(*rows)))]
    state = dict(module.named_parameters()) | dict(module.named_buffers())

    def step(count: Tensor, *inputs: Tensor) -> list[Tensor]:
        """A loop's body may read no tensor but its arguments."""
        arguments, weights = inputs[: len(rows) + 1], inputs[len(rows) + 1 :]
        with _reparametrize(module, dict(zip(state, weights))), _WithoutConstants():
            return [count + 1, *function(*arguments)]

    return _scan(step, [torch.zeros(())], list(rows), (shared, *state.values()))[1:]


# Autograd


class _WithoutSetupContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        return None


@torch.compiler.assume_constant_result
def _probe_func_transform() -> bool:
    """`torch.func` refuses a `Function` that has no `setup_context`."""
    try:
        _WithoutSetupContext.apply()
    except Exception:
        return True
    return False


_ZERO = torch.zeros((), device="cpu")


@torch.compiler.assume_constant_result
def _probe_forward_ad() -> bool:
    """`unpack_dual` returns its very argument, except during forward-mode differentiation."""
    try:
        return forward_ad.unpack_dual(_ZERO).primal is not _ZERO
    except Exception:
        return True


_in_func_transform = _private("_C._are_functorch_transforms_active", _probe_func_transform)
_knows_dual_level = _private("autograd.forward_ad._current_level") is not None


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Both need plain PyTorch ops."""
    return _in_func_transform() or (forward_ad._current_level >= 0 if _knows_dual_level else _probe_forward_ad())


_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)


def has_saved_tensor_hooks() -> bool:
    """Whether hooks, such as `save_on_cpu`, may replace the tensors that autograd saves."""
    return _saved_tensor_hooks(False) is not None


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the several microseconds that it spends on `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def _bookkeeping_guard() -> Callable[[], AbstractContextManager[object]]:
    names = ("AutocastCPU", "AutocastCUDA", "AutogradFunctionality", "ADInplaceOrView")
    keys = [_private(f"_C.DispatchKey.{name}") for name in names]
    key_set, guard = _private("_C.DispatchKeySet"), _private("_C._ExcludeDispatchKeyGuard")
    if any(part is None for part in (*keys, key_set, guard)):
        return contextlib.nullcontext
    return functools.partial(guard, functools.reduce(operator.or_, map(key_set, keys)))


# A context that may skip autocast and autograd, which cost microseconds a call, for code that needs neither.
skip_bookkeeping = _bookkeeping_guard()
_counts_versions = _private("Tensor._version") is not None


def version_of(tensor: Tensor) -> object:
    """A value that equals an earlier one only if the tensor has not been changed in place since."""
    return tensor._version if _counts_versions else object()


# CUDA graphs

_graph_task = _private("_C._current_graph_task_id", lambda: 0)
# Gives each of two Python tensors the other's storage and autograd state. None if this version cannot.
swap_contents: Callable[[Tensor, Tensor], None] | None = _private("_C._swap_tensor_impl")
is_profiling: Callable[[], bool] = _private("autograd._profiler_enabled", lambda: True)
_POOL_ENDINGS = [_private(f"_C._cuda_{name}") for name in ("endAllocateToPool", "releasePool")]


def in_backward() -> bool:
    """Whether this thread may be running a backward pass."""
    return _graph_task() != -1


def abandon_capture(device: torch.device, pool: object) -> None:
    """Tell the allocator that a capture into `pool` is over, unless it knows. Till then it never empties its cache."""
    with contextlib.suppress(RuntimeError):
        for end in filter(None, _POOL_ENDINGS if device.type == "cuda" else ()):
            end(torch.cuda.current_device(), pool)


# Modules

# For `isinstance`: every kind of batch norm.
BATCH_NORMS = _private(
    "nn.modules.batchnorm._BatchNorm", (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
)
_HOOK_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_DICTS = ("_modules", "_parameters", "_buffers", *_HOOK_DICTS)
GLOBAL_HOOK_DICTS = [_private(f"nn.modules.module._global{name}") for name in _HOOK_DICTS]
# `module_dicts` and `GLOBAL_HOOK_DICTS` may be used only if this is true.
KNOWS_MODULE_DICTS = None not in GLOBAL_HOOK_DICTS and vars(nn.Module()).keys() >= set(_MODULE_DICTS)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` may run a forward or backward hook, its own or a global one."""
    return not KNOWS_MODULE_DICTS or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made it, for one call."""
    return "_is_replica" in vars(module)


def child_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Its children by name: the module's live dict if `KNOWS_MODULE_DICTS`, else a copy."""
    return module._modules if KNOWS_MODULE_DICTS else dict(module.named_children())


def module_dicts(module: nn.Module) -> list[dict[Any, Any]]:
    """The live dicts of its children, parameters, buffers and hooks."""
    return [vars(module)[name] for name in _MODULE_DICTS]


def _find_dict_version() -> Callable[[dict[Any, Any]], object]:
    version = _private("_C._dynamo.guards.dict_version")
    module = nn.Module()
    with contextlib.suppress(RuntimeError, TypeError):  # some builds of Python have no such versions
        before = version(vars(module))
        module.training = False
        if version(vars(module)) != before:
            return version
    return lambda entries: object()


# A value that equals an earlier one only if no entry of the dict has been set or removed since.
dict_version = _find_dict_version()


# One launch for a list of tensors


def _foreach(method: str) -> Callable[..., Any]:
    """`Tensor.<method>` over a list. Each further operand is a list as long, or one value for all."""

    def one_by_one(tensors: Sequence[Tensor], *operands: Any) -> list[Tensor]:
        columns = [value if isinstance(value, (list, tuple)) else [value] * len(tensors) for value in operands]
        return list(map(getattr(Tensor, method), tensors, *columns))

    return _private(f"_foreach_{method}", one_by_one)


foreach_copy_ = _foreach("copy_")
foreach_div = _foreach("div")
foreach_lerp = _foreach("lerp")
foreach_lerp_ = _foreach("lerp_")
foreach_mul = _foreach("mul")
foreach_mul_ = _foreach("mul_")
