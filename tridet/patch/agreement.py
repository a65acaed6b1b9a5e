"""A library's rules change between releases, so its results are compared with tridet's before anything is replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tridet.runtime.backend import backend
from tridet.runtime.nested import map_tensors, tensors_in

_TOLERANCE = 1e-3


class Declined(Exception):
    """tridet must not stand in for a part of a model. The message says why."""


@contextlib.contextmanager
def trial_mode(device: torch.device) -> Iterator[None]:
    """Gradients on and autocast off, whatever the caller has set."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextlib.contextmanager
def cpu_trial_mode() -> Iterator[None]:
    """`trial_mode` on the CPU, even if the caller has forced the kernels or chosen another default device."""
    with torch.device("cpu") as device, trial_mode(device), backend("torch"):
        yield


@contextlib.contextmanager
def declining_errors(release: str) -> Iterator[None]:
    """Decline a part whose form is unknown. Keep tridet's ops outside this, since a kernel that fails is never hidden.

    Args:
        release: The one whose form tridet knows, such as "Ultralytics 8.4".
    """
    try:
        yield
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Declined(f"it does not work as those of {release} do ({error!r})") from error


def decline_replaced_methods(part: object) -> None:
    """Decline a part on which one of its class's methods has been set."""
    if replaced := [name for name in vars(part) if callable(getattr(type(part), name, None))]:
        raise Declined(f"its {replaced[0]} was replaced")


def with_gradients(results: object, total: Tensor, inputs: Sequence[Tensor]) -> object:
    """`results` beside the gradients of the scalar `total`, which are zeros for an input that it does not use."""
    return results, torch.autograd.grad(total, inputs, allow_unused=True, materialize_grads=True)


def agree(ours: object, theirs: object) -> bool:
    """Whether two nestings of tensors have the same form, and values that differ only by rounding."""
    same_nesting = map_tensors(lambda _: None, ours) == map_tensors(lambda _: None, theirs)
    return same_nesting and all(map(_close, tensors_in(ours), tensors_in(theirs)))


def _close(actual: Tensor, expected: Tensor) -> bool:
    """An element near zero may be a sum that cancelled, so it gets the slack of an average one."""
    slack = _TOLERANCE * expected.detach().abs().float().mean().nan_to_num().item()
    return actual.shape == expected.shape and torch.allclose(actual, expected.to(actual), rtol=_TOLERANCE, atol=slack)
