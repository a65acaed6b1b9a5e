"""Swapping the classes of a library that tridet never imports, for subclasses that are made when they are needed."""

from __future__ import annotations

import copy
import copyreg
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tridet.fusion.swap import CACHE, Swapped, has_replaced_methods, is_intercepted, stock_class
from tridet.patch.agreement import (
    Declined,
    agree,
    cpu_trial_mode,
    decline_replaced_methods,
    declining_errors,
    with_gradients,
)
from tridet.runtime.nested import tensors_in


class Override(nn.Module):
    """Methods that stand in for those of a stock module. `super()` reaches the stock ones."""

    survives_copying = True  # if not, a copy or a pickle is the stock module, and holds no trace of tridet
    release = ""  # the library whose form it knows, such as "transformers 5"

    def made_up_arguments(self, generator: torch.Generator) -> dict[str, Any]:
        """Small arguments of `forward`, for `check_override`."""
        raise NotImplementedError

    def obstacle(self) -> str | None:
        """The setting, if any, for which it runs the stock code."""
        return None

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != CACHE}
        stock = stock_class(self)
        if self.survives_copying:
            return _new_derived, (type(self).__bases__[0], stock), state
        return copyreg._reconstructor, (stock, object, None), state  # type: ignore[attr-defined]


@functools.cache
def _derived_class(override: type, stock: type) -> type[Override]:
    """It keeps the stock name and module, by which libraries find their modules and which they write in their files."""
    return type(stock.__name__, (override, Swapped, stock), {"__module__": stock.__module__})


def _new_derived(override: type, stock: type) -> Override:
    return object.__new__(_derived_class(override, stock))


def apply_override(module: nn.Module, override: type) -> None:
    """`fusion.swap.unswap_all` undoes it."""
    module.__class__ = _derived_class(override, stock_class(module))


def check_override(module: nn.Module, override: type[Override]) -> None:
    """Raise `Declined` unless a copy with random weights gives the same results and gradients with `override`."""
    decline_replaced_methods(module)
    if any(map(is_intercepted, list(module.modules())[1:])):  # the trial would call the hook
        raise Declined("one of its parts has a hook or a replaced forward")
    generator = torch.Generator().manual_seed(0)
    with cpu_trial_mode(), torch.random.fork_rng([]):
        with declining_errors(override.release):
            trial = _randomised_copy(module, generator)
            apply_override(trial, override)
            if obstacle := trial.obstacle():
                raise Declined(obstacle)
            arguments = trial.made_up_arguments(generator)
            inputs = [tensor for tensor in tensors_in(list(arguments.values())) if tensor.requires_grad]
            expected = _with_gradients(stock_class(trial).forward(trial, **arguments), inputs)  # type: ignore[attr-defined]
        if not agree(_with_gradients(trial.forward(**arguments), inputs), expected):
            raise Declined("its results or their gradients differ from tridet's on made-up inputs")


def try_override(module: nn.Module, override: type[Override]) -> None:
    """Apply it if `check_override` passes. `why_not_overridden` gives the reason if not."""
    if not isinstance(module, Swapped) and _why_declined(module, override) is None:
        apply_override(module, override)


def why_not_overridden(pairs: Sequence[tuple[nn.Module, type[Override]]], otherwise: str | None) -> str | None:
    """How many of the modules would run their stock code now, and why; None if none would.

    Args:
        otherwise: The reason for a module that could have its override, and does not.
    """
    reasons = []
    for module, override in pairs:
        if not isinstance(module, override):
            reasons.append(_why_declined(module, override) or otherwise)
        else:
            reasons.append("a method was replaced" if has_replaced_methods(module) else module.obstacle())
    left_alone = list(filter(None, reasons))
    if not left_alone:
        return None
    return left_alone[0] if len(left_alone) == len(pairs) else f"in {len(left_alone)} of {len(pairs)}, {left_alone[0]}"


def _why_declined(module: nn.Module, override: type[Override]) -> str | None:
    try:
        check_override(module, override)
    except Declined as declined:
        return str(declined)
    return None


def _randomised_copy(module: nn.Module, generator: torch.Generator) -> Any:
    """In float64, so that rounding cannot flip a ReLU. Weights and norms as they start could hide a difference."""
    replacements: dict[int, Any] = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_floating_point():
            values = torch.rand(tensor.shape, generator=generator).double()
            if tensor.dim() > 1:
                values.sub_(0.5).mul_(3 * tensor[0].numel() ** -0.5)
            else:  # a small variance shows a norm's epsilon
                values = 0.01 + values / 50 if name.endswith("var") else values - 0.3
            replacements[id(tensor)] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    return copy.deepcopy(module, replacements).cpu()


def _with_gradients(results: object, inputs: Sequence[Tensor]) -> object:
    return with_gradients(results, tensors_in(results)[0].square().sum(), inputs)


def made_up(generator: torch.Generator, *shape: int) -> Tensor:
    """An input for `check_override`, from 0 to 1."""
    return torch.rand(shape, generator=generator, dtype=torch.float64).requires_grad_()
