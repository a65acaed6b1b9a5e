"""Dividing sums of losses by counts that may span ranks."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def normalise(sums: Tensor, counts: Tensor, process_group: dist.ProcessGroup | None) -> Sequence[Tensor]:
    """Each of `sums / counts`, or of `sums` where nothing was counted. They are not views, so `loss *= 2` works.

    Given a group, the counts are summed over it, and the result is scaled so that the mean over ranks, which is what
    DistributedDataParallel makes of gradients, is the loss of one process on the joint batch.
    """
    if process_group is not None:
        counts = counts.clone()
        dist.all_reduce(counts, group=process_group)
        sums = sums * dist.get_world_size(process_group)
    return torch.ops.aten.unbind_copy.int(sums / (counts + torch.logical_not(counts)))
