"""Muon (Jordan et al., 2024) for a detector's new hidden layers, and fused AdamW for all else.

A detector's first gradients say little more than where objects are, so they are nearly of rank one. AdamW follows them
until the head's features have two or three directions left, too few to tell classes apart. Muon gives every direction
of a layer's update the same length. `torch.optim.Muon` takes neither convolutions nor a loss scale.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tridet.runtime.devices import compute_dtype
from tridet.runtime.torch_internals import foreach_div, foreach_lerp, foreach_lerp_, foreach_mul_

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # of AdamW's update; matching it lets both share rates and decays (Liu et al., 2025)


class MuonWithAdamW(torch.optim.AdamW):
    """Muon in the groups that `make_optimizer` marks `orthogonal`, and AdamW in the others."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = self.param_groups
        for group in groups:
            if group["orthogonal"]:
                self._orthogonal_step(group)
        self.param_groups = [group for group in groups if not group["orthogonal"]]
        try:
            inspect.unwrap(torch.optim.AdamW.step)(self)  # its wrapper would call the step hooks a second time
        finally:
            self.param_groups = groups
        return loss

    def _orthogonal_step(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["exp_avg"] for weight in weights]
        rate = group["lr"]
        # float16's loss scaler sets these two. After an overflow, the step must change nothing.
        if (scale := getattr(self, "grad_scale", None)) is not None:
            gradients = list(foreach_div(gradients, scale))
        if (overflow := getattr(self, "found_inf", None)) is not None:
            overflow = overflow.bool().squeeze()
            gradients = [torch.where(overflow, momentum, gradient) for momentum, gradient in zip(momenta, gradients)]
            rate = rate * ~overflow
        beta = group["betas"][0]
        foreach_lerp_(momenta, gradients, 1 - beta)
        nesterov = foreach_lerp(gradients, momenta, beta)
        foreach_mul_(weights, 1 - rate * group["weight_decay"])

        by_rank: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for weight, direction in zip(weights, nesterov):
            by_rank.setdefault(min(len(weight), weight[0].numel()), []).append((weight, direction))
        for pairs in by_rank.values():
            updates = orthogonalised([direction.flatten(1) for _, direction in pairs], rate)
            for (weight, _), update in zip(pairs, updates):
                weight.sub_(update.reshape(weight.shape), alpha=_ADAMW_RMS * max(update.shape) ** 0.5)


def orthogonalised(matrices: Sequence[Tensor], length: float | Tensor) -> list[Tensor]:
    """The matrices with their singular values near `length`. They have the same shorter side, and run as one batch."""
    wide = [matrix.shape[0] < matrix.shape[1] for matrix in matrices]
    x = pad_sequence([matrix.T if turn else matrix for matrix, turn in zip(matrices, wide)], batch_first=True)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    dtype = x.dtype
    x = x.to(compute_dtype("auto", x.device) if x.is_cuda else dtype)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):  # each singular value s becomes a s + b s^3 + c s^5
        gram = x.mT @ x
        x = torch.baddbmm(x, x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), beta=a)
    tall = [padded[: max(matrix.shape)] for padded, matrix in zip(x.to(dtype) * length, matrices)]
    return [matrix.T if turn else matrix for matrix, turn in zip(tall, wide)]
