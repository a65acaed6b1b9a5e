"""Many convolutions' weights made ready in one launch: frozen batch norm folded in, cast, and laid out channels-last.

This is done at every forward pass, so that no change to a weight can be missed.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tridet_kernels.primitives.levels import floats, pick
from tridet_kernels.runtime.launch import INTERPRETING, LaunchCache, cdiv, kernel, warps

FILTERS = tl.constexpr(16 if INTERPRETING else 2)  # per program: a GPU wants many, and the interpreter few
COLUMNS = tl.constexpr(1024)  # of a filter, per step
MAX_WEIGHTS = 24  # per launch, since their pointers are the kernel's arguments
ALIGNMENT = tl.constexpr(128)  # in elements: where a folded weight, or a norm's terms, may start


class Table(NamedTuple):
    """For each weight of a launch. See `levels` for why they are floats."""

    first_programs: tuple[float, ...]
    filters: tuple[float, ...]
    inputs: tuple[float, ...]
    taps: tuple[float, ...]
    transposed: tuple[float, ...]  # 1 if it is stored as [filters, inputs, taps], and 0 if that is channels-last
    starts: tuple[float, ...]  # in `folded`, in units of ALIGNMENT
    first_terms: tuple[float, ...]  # in `terms`: its filters' shifts start here, and their scales follow
    eps: tuple[float, ...]


class Norms(NamedTuple):
    gammas: tuple[torch.Tensor, ...]
    betas: tuple[torch.Tensor, ...]
    means: tuple[torch.Tensor, ...]
    variances: tuple[torch.Tensor, ...]


class Filters(NamedTuple):
    """What a program takes."""

    weight: tl.tensor  # which of the launch's
    index: tl.tensor  # [FILTERS, 1]
    count: tl.tensor
    inputs: tl.tensor
    taps: tl.tensor
    transposed: tl.tensor
    term: tl.tensor


@triton.jit
def _program_filters(table: tl.tuple) -> tl.tuple:
    weight = tl.zeros((), tl.int32)
    for other in tl.static_range(1, len(table.first_programs)):
        weight += (tl.program_id(0) >= table.first_programs[other]).to(tl.int32)
    first = (tl.program_id(0) - pick(table.first_programs, weight).to(tl.int32)) * FILTERS
    index = first + tl.arange(0, FILTERS)[:, None]
    return Filters(
        weight,
        index,
        pick(table.filters, weight).to(tl.int32),
        pick(table.inputs, weight).to(tl.int32),
        pick(table.taps, weight).to(tl.int32),
        pick(table.transposed, weight) != 0,
        pick(table.first_terms, weight).to(tl.int32) + index,
    )


@triton.jit
def _scale_and_transpose(
    source: tl.tensor, target: tl.tensor, scale: tl.tensor, filters: tl.tuple, rows: tl.tensor, columns: tl.tensor
) -> None:
    """target = scale * source. If the weight is transposed, a filter goes from [rows, columns] to [columns, rows]."""
    start = filters.index.to(tl.int64) * (rows * columns)
    source += start
    target += start
    for first in range(0, rows * columns, COLUMNS):
        place = first + tl.arange(0, COLUMNS)[None, :]
        mask = (filters.index < filters.count) & (place < rows * columns)
        read = place
        if filters.transposed:
            read = place % rows * columns + place // rows
        tl.store(target + place, tl.load(source + read, mask).to(tl.float32) * scale, mask)


@kernel(*warps(8))
def fold_weights_kernel(
    folded: tl.tensor,  # [filters, taps, inputs] for each weight
    weights: tl.tuple,
    norms: tl.tuple,  # or None
    terms: tl.tensor,  # [2, filters] for each weight
    table: tl.tuple,
) -> None:
    """scale = gamma / sqrt(variance + eps); shift = beta - mean * scale; folded = scale * weight."""
    filters = _program_filters(table)
    scale = 1.0
    if norms is not None:
        real = filters.index < filters.count
        variance = tl.load(pick(norms.variances, filters.weight) + filters.index, real).to(tl.float32)
        gamma = tl.load(pick(norms.gammas, filters.weight) + filters.index, real)
        beta = tl.load(pick(norms.betas, filters.weight) + filters.index, real)
        mean = tl.load(pick(norms.means, filters.weight) + filters.index, real)
        scale = gamma * tl.rsqrt(variance + pick(table.eps, filters.weight))
        tl.store(terms + filters.term, beta - mean * scale, real)
        tl.store(terms + filters.term + filters.count, scale, real)
    target = folded + pick(table.starts, filters.weight).to(tl.int64) * ALIGNMENT
    _scale_and_transpose(pick(weights, filters.weight), target, scale, filters, filters.inputs, filters.taps)


@kernel(*warps(8))
def fold_weights_backward_kernel(
    upstream: tl.tuple,  # [filters, taps, inputs] each
    gradients: tl.tuple,  # laid out as the weights
    terms: tl.tensor,  # None without norms
    table: tl.tuple,
) -> None:
    """gradient = scale * upstream."""
    filters = _program_filters(table)
    scale = 1.0 if terms is None else tl.load(terms + filters.term + filters.count, filters.index < filters.count)
    source = pick(upstream, filters.weight)
    _scale_and_transpose(source, pick(gradients, filters.weight), scale, filters, filters.taps, filters.inputs)


class View(NamedTuple):
    """The arguments of `as_strided` that give a weight's folded form."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int


class _Launch(NamedTuple):
    members: list[int]  # which weights
    norms: Norms | None
    grid: tuple[int, int]
    table: Table
    cache: LaunchCache


class Folding:
    """The launches for some weights. A weight's norm is its gamma, beta, mean and variance, or is empty."""

    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        norms: Sequence[Sequence[torch.Tensor]],
        eps: Sequence[float],
        dtype: torch.dtype,
        trained: Sequence[bool],
    ) -> None:
        self.weights = weights
        self.dtype = dtype
        self.eps = eps
        self.norms = norms
        self.contiguous = [w.is_contiguous() or not w.is_contiguous(memory_format=torch.channels_last) for w in weights]
        self.dense = all(weight.is_contiguous() == flag for weight, flag in zip(weights, self.contiguous))
        *self.starts, self.size = _aligned_starts([weight.numel() for weight in weights])
        *self.shift_starts, self.term_count = _aligned_starts([2 * len(weight) for weight in weights])
        self.views = []
        for weight, start in zip(weights, self.starts):
            _, inputs, height, width = weight.shape
            self.views.append(View(tuple(weight.shape), (height * width * inputs, 1, width * inputs, inputs), start))
        self.launches = self._launches(range(len(weights)))
        self.backward_launches = self._launches([index for index in range(len(weights)) if trained[index]])

    def _launches(self, chosen: Sequence[int]) -> list[_Launch]:
        kinds: dict[tuple[torch.dtype, ...], list[int]] = {}  # one launch takes one kind
        for index in chosen:
            dtypes = tuple(tensor.dtype for tensor in (self.weights[index], *self.norms[index]))
            kinds.setdefault(dtypes, []).append(index)
        return [
            self._launch(alike[start : start + MAX_WEIGHTS])
            for alike in kinds.values()
            for start in range(0, len(alike), MAX_WEIGHTS)
        ]

    def _launch(self, members: list[int]) -> _Launch:
        rows = []
        programs = 0
        for index in members:
            filters, inputs, height, width = self.weights[index].shape
            transposed = self.contiguous[index] and height * width > 1
            places = self.starts[index] // ALIGNMENT.value, self.shift_starts[index]
            rows.append((programs, filters, inputs, height * width, transposed, *places, self.eps[index]))
            programs += cdiv(filters, FILTERS.value)
        norms = Norms(*zip(*[self.norms[index] for index in members])) if self.norms[members[0]] else None
        return _Launch(members, norms, (programs, 1), Table(*map(floats, zip(*rows))), cache={})

    def _dense_weights(self) -> Sequence[torch.Tensor]:
        if self.dense:
            return self.weights
        return [weight.contiguous() if flag else weight for weight, flag in zip(self.weights, self.contiguous)]

    def forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        """All the folded weights, for `views` to pick from; and the norms' terms, for `shift_starts`."""
        weights = self._dense_weights()
        folded = weights[0].new_empty(self.size, dtype=self.dtype)
        terms = folded.new_empty(self.term_count, dtype=torch.float32)
        for members, norms, grid, table, cache in self.launches:
            sources = tuple([weights[index] for index in members])
            fold_weights_kernel.launch_at(cache, grid, folded, sources, norms, terms, table)
        return folded, terms

    def backward(self, upstream: Sequence[torch.Tensor | None], terms: torch.Tensor) -> list[torch.Tensor | None]:
        """The trained weights' gradients, in their own dtype and layout, from those of their folded forms."""
        weights = self._dense_weights()
        gradients: list[torch.Tensor | None] = [None] * len(weights)
        for members, norms, grid, table, cache in self.backward_launches:
            for index in members:
                gradients[index] = torch.empty_like(weights[index])
            sources = tuple([upstream[index] for index in members])
            targets = tuple([gradients[index] for index in members])
            fold_weights_backward_kernel.launch_at(cache, grid, sources, targets, terms if norms else None, table)
        return gradients


def _aligned_starts(sizes: Sequence[int]) -> list[int]:
    """Where each of these starts when they are laid end to end, and then their total."""
    return list(accumulate([cdiv(size, ALIGNMENT.value) * ALIGNMENT.value for size in sizes], initial=0))
