"""The selection that ranks candidates and draws samples, against `torch.topk`."""

import pytest
import torch

pytest.importorskip("triton")
from tridet_kernels.primitives.selection import NOTHING, select

pytestmark = pytest.mark.usefixtures("kernels")
KEYS = {
    "random": lambda index: torch.randint_like(index, -(2**31), 2**31),
    "equal": torch.zeros_like,
    "extreme": lambda index: torch.where(torch.rand(index.shape) < 0.01, 2**31 - 1, 1 - 2**31),
    "rising": lambda index: index,
    "periodic": lambda index: (index % 64 == 0) * 1000 + torch.randint_like(index, 1000),
    "clustered": lambda index: -(index % 300 - 100).abs() - (index // 300 - 9).abs(),
}


def assert_selects(kind, per_level, lengths, limit, device):
    """The rows of a level are full, thinned out, and empty, by turns."""
    levels = []
    for length in lengths:
        index = torch.arange(length).repeat(per_level, 1)
        real = torch.rand(index.shape) < torch.tensor([1, 0.03, 0]).repeat(per_level)[:per_level, None]
        levels.append(torch.where(real, KEYS[kind](index) * 2**32 + (2**31 - 1 - index), NOTHING.value))
    padded = [torch.nn.functional.pad(level, (0, limit), value=NOTHING.value) for level in levels]
    expected = torch.cat([level.topk(limit).values for level in padded])
    ranks = torch.cat([level.flatten() for level in levels]).to(device)
    assert torch.equal(select(ranks, per_level, lengths, limit).cpu(), expected), (per_level, lengths, limit)


@pytest.mark.parametrize("kind", KEYS)
def test_equals_topk(kind, device):
    torch.manual_seed(0)
    assert_selects(kind, 2, [9001, 70], 300, device)


@pytest.mark.parametrize(("lengths", "limit"), [([1], 1), ([0, 5], 9), ([2100], 2100), ([600], 2500), ([8200], 1)])
def test_rows_of_any_length_for_any_limit(lengths, limit, device):
    torch.manual_seed(0)
    assert_selects("random", 3, lengths, limit, device)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KEYS)
def test_equals_topk_at_random_sizes(kind, device):
    torch.manual_seed(list(KEYS).index(kind))
    bits = 21 if device.type == "cuda" else 15
    for _ in range(6):
        limit, *lengths = (2 ** (torch.rand(4) * bits)).long().tolist()
        assert_selects(kind, 3, lengths, 1 + limit // 8, device)
