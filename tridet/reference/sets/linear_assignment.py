"""The linear assignment problem, by shortest augmenting paths (Jonker and Volgenant, 1987), in float64."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

LARGEST_COST = 1e30  # a cost beyond this counts as not finite, so that sums of costs stay within float32
FREE = -1


def _augment(cost: np.ndarray, row: int, owners: np.ndarray, duals: np.ndarray) -> None:
    """Give `row` a column, by the cheapest chain of reassignments that ends at a free column (Dijkstra's search)."""
    distances = cost[row] - duals
    previous = np.full(len(duals), FREE)  # the column before each on its shortest path
    closed = np.zeros(len(duals))  # infinite once a column's distance is final
    free = np.flatnonzero(owners == FREE)
    while True:
        column = (distances + closed).argmin()
        nearest_free = free[distances[free].argmin()]
        reached = distances[column]
        if distances[nearest_free] <= reached:
            break
        closed[column] = np.inf
        reduced = cost[owners[column]] - duals
        onward = np.maximum(reduced - reduced[column], 0) + reached  # rounding must not reopen a column
        previous[onward < distances] = column
        np.minimum(distances, onward, out=distances)
    duals += np.minimum(distances - reached, 0)
    column = nearest_free
    while previous[column] != FREE:
        owners[column] = owners[previous[column]]
        column = previous[column]
    owners[column] = row


def _column_owners(cost: np.ndarray) -> np.ndarray:
    """Each column's row or `FREE`, for no more rows than columns."""
    rows, columns = cost.shape
    finite = np.abs(cost) <= LARGEST_COST
    if not finite.all():  # one such pair must cost more than any choice among the others can save
        low, high = (cost[finite].min(), cost[finite].max()) if finite.any() else (0.0, 0.0)
        cost = np.where(finite, cost, high + max((rows + 1) * (high - low), abs(high), 1 / LARGEST_COST))
    # Each row claims its cheapest column, and the lowest row wins. Only the others have to search.
    claimants = np.flatnonzero(finite.any(1))
    claimed, first = np.unique(cost.argmin(1)[claimants], return_index=True)
    owners = np.full(columns, FREE)
    owners[claimed] = claimants[first]
    searching = np.ones(rows, bool)
    searching[claimants[first]] = False
    duals = np.zeros(columns)
    for row in np.flatnonzero(searching).tolist():
        _augment(cost, row, owners, duals)
    return owners


def solve(costs: Tensor) -> Tensor:
    """[P, Q]: each query's box or -1, for [P, Q, N] costs."""
    problems, queries, boxes = costs.shape
    box_index = np.full((problems, queries), FREE, np.int64)
    if queries and boxes:
        for result, cost in zip(box_index, costs.detach().cpu().double().numpy()):
            if boxes <= queries:
                result[:] = _column_owners(np.ascontiguousarray(cost.T))
            else:
                owners = _column_owners(np.ascontiguousarray(cost))
                result[owners[owners != FREE]] = np.flatnonzero(owners != FREE)
    return torch.from_numpy(box_index).to(costs.device)


def linear_assignment(cost: Tensor, counts: Tensor | None) -> Tensor:
    """[P, Q], for [P, Q, N] costs of which problem p has the first `counts[p]` columns."""
    if counts is None:
        return solve(cost)
    return torch.cat([solve(matrix[None, :, : max(count, 0)]) for matrix, count in zip(cost, counts.tolist())])
