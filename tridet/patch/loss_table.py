"""From `set_loss_table` to the total and the dict that a library returns, in two launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tridet.core.structures import upload
from tridet.ops.sets.set_loss import LossTable


class Entry(NamedTuple):
    """One key of a loss dict."""

    key: str
    row: str  # its name in the table
    set_index: int
    gain: float


class _Layout(NamedTuple):
    places: dict[str, int]  # in the flattened table
    logged_only: list[str]
    gains: Tensor  # 0 for what no key uses


@functools.lru_cache(maxsize=256)
def _layout(
    entries: Callable[..., Iterable[Entry]], options: Hashable, rows: tuple[str, ...], sets: int, device: torch.device
) -> _Layout:
    places, logged_only = {}, []
    gains = [0.0] * (len(rows) * sets)
    for key, row, set_index, gain in entries(options):
        places[key] = rows.index(row) * sets + set_index
        gains[places[key]] = gain
        if row == "cardinality_error":
            logged_only.append(key)
    with torch.inference_mode(False):  # training may use what validation cached
        return _Layout(places, logged_only, upload(gains, torch.float32, device))


def total_and_dict(
    table: LossTable, entries: Callable[..., Iterable[Entry]], options: Hashable, dict_has_gains: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """`entries(options)` lists the dict's keys. It is called once for each form of table."""
    values = table.values.reshape(-1)
    layout = _layout(entries, options, tuple(table.names), table.values.shape[1], values.device)
    weighted = values * layout.gains
    scalars = (weighted if dict_has_gains else values).unbind()
    named = {key: scalars[place] for key, place in layout.places.items()}
    for key in layout.logged_only:
        named[key] = named[key].detach()
    return weighted.sum(), named
