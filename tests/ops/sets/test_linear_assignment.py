"""`linear_assignment` against SciPy. Ties allow other pairs than SciPy's, so the totals are compared."""

import pytest
import torch

from tridet import ops

optimize = pytest.importorskip("scipy.optimize")


def random_costs(kind, *shape):
    if kind == "ties":
        return torch.randint(3, shape).float()
    if kind == "alike":  # all rows want the same columns, which makes for long paths
        return torch.rand(*shape[:-1], 1) * torch.rand(*shape[:-2], 1, shape[-1]) - 5
    cost = torch.randn(shape)
    if kind == "not finite":
        for value in (torch.nan, torch.inf, -torch.inf, torch.finfo().max):
            cost[torch.rand(shape) < 0.15] = value
        cost[0, 0] = cost[1, :, 0] = torch.nan
        return cost * 1e12  # so that no fixed stand-in for such costs would do
    return cost


def assert_optimal(cost, counts, box_index):
    """First as few pairs as possible whose cost is not finite, and then the least total of the others."""
    for matrix, count, chosen in zip(cost.double().cpu(), counts, box_index.cpu(), strict=True):
        matrix = matrix[:, :count]
        bad = ~(matrix.abs() < 1e30)
        finite = matrix.masked_fill(bad, 0)
        scale = max(1.0, finite.abs().max().item()) if count else 1.0
        expected = optimize.linear_sum_assignment((finite + bad * 1e4 * scale).numpy())
        (rows,) = torch.where(chosen >= 0)
        columns = chosen[rows]
        assert len(rows) == len(columns.unique()) == min(matrix.shape)
        assert chosen.min() >= -1
        assert bad[rows, columns].sum() == bad[expected].sum()
        assert finite[rows, columns].sum().item() == pytest.approx(finite[expected].sum().item(), abs=1e-5 * scale)


KINDS = pytest.mark.parametrize("kind", ["normal", "ties", "alike", "not finite"])


@KINDS
def test_finds_scipys_total_cost(kind, backend, device):
    for queries, counts in [(6, [6, 9, 0, 4]), (1, [1, 3])]:
        cost = random_costs(kind, len(counts), queries, max(counts)).to(device)
        for matrix, count in zip(cost, counts):
            matrix[:, count:] = torch.nan
        assert_optimal(cost, counts, ops.linear_assignment(cost, torch.tensor(counts, device=device)))


@KINDS
def test_many_random_problems_without_kernels(kind):
    for queries, boxes in torch.randint(1, 30, (20, 2)).tolist():
        cost = random_costs(kind, 2, queries, boxes)
        assert_optimal(cost, [boxes] * 2, ops.linear_assignment(cost))


@pytest.mark.slow
@KINDS
def test_rows_longer_than_a_block(kind, kernels, device):
    for queries, boxes in [(530, 8), (8, 300), (14, 14)]:
        cost = random_costs(kind, 2, queries, boxes).to(device)
        assert_optimal(cost, [boxes] * 2, ops.linear_assignment(cost))


def test_ties_go_to_a_free_query_and_then_the_lowest(backend, device):
    assert ops.linear_assignment(torch.zeros(4, 3, device=device)).tolist() == [0, 1, 2, -1]


def test_no_saving_makes_up_for_a_cost_that_is_not_finite(backend, device):
    cost = torch.tensor([[-9, 0, torch.inf], [torch.nan, -9, 0], [0, torch.inf, -torch.inf]], device=device)
    assert ops.linear_assignment(cost).tolist() == [1, 2, 0]


def test_strides_dtypes_and_counts_that_broadcast(backend, device):
    cost = torch.randn(2, 2, 3, 10, device=device).bfloat16()[..., ::2].mT
    box_index = ops.linear_assignment(cost, torch.tensor([-1, 99], device=device, dtype=torch.int32))
    assert_optimal(cost.flatten(0, 1), [0, 3, 0, 3], box_index.flatten(0, 1))


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_nothing_to_match(shape, backend, device):
    assert torch.equal(ops.linear_assignment(torch.zeros(shape, device=device)).cpu(), torch.full(shape[:2], -1))


@pytest.mark.parametrize(
    ("cost", "counts", "message"),
    [
        ([[1.0]], None, "cost must be a tensor"),
        (torch.zeros(3), None, r"cost must be \[..., Q, N\]"),
        (torch.zeros(2, 2, dtype=torch.int64), None, "cost must be float32"),
        (torch.zeros(2, 2, 2), [1, 2], "counts must be a tensor"),
        (torch.zeros(2, 2, 2), torch.ones(2), "counts must be integers"),
        (torch.zeros(2, 2, 2), torch.ones(3, dtype=torch.int64), "do not broadcast"),
    ],
)
def test_bad_arguments(cost, counts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.linear_assignment(cost, counts)
