"""Run by torchrun: one step on each rank's own image, and the same step in one process on both images.

Then further steps that are replayed by the stand-in for CUDA graphs, on ranks that began with different weights.
"""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import stock, toy
from tests.support.cuda_graphs import StandIn
from tridet import Batch
from tridet.training import TrainStep

EVERYTHING = {"rpn": {"samples": 10**4, "train_post_nms": 8}, "roi": {"samples": 100}}


def change(model, batch, group, steps=1, capture=False):
    moved = copy.deepcopy(model)
    if capture and rank:
        stock.unsettle(moved)
    optimizer = torch.optim.SGD(moved.parameters(), 1.0 if steps == 1 else 2**-10, fused=True)
    step = TrainStep(moved, optimizer, process_group=group, capture=capture)
    for _ in range(steps):
        step(batch)
    return torch.cat([(new - old).detach().flatten() for new, old in zip(moved.parameters(), model.parameters())])


dist.init_process_group("gloo")
rank, results = dist.get_rank(), {}
for name, options in (
    ("fcos_tiny", {}),
    ("fcos_tiny", {"backbone": "timm/test_vit"}),
    ("faster_rcnn_tiny", EVERYTHING),
):
    torch.manual_seed(0)
    model = toy.model(name, stock.CLASSES, frozen_norm=True, **options).double()
    images, targets = stock.batch("cpu", empty=True)
    own = Batch.from_lists([images[rank]], [targets[rank]], size=(64, 96))
    both = Batch.from_lists(images, targets, size=(64, 96))
    label = f"{name} on {model.config.backbone}"
    results[label] = change(model, both, None), change(model, own, dist.group.WORLD)
    if model.config.backbone != "toy":
        continue
    with pytest.MonkeyPatch.context() as patch:
        gpu = StandIn()
        gpu.install(patch)
        captured = change(model, own, dist.group.WORLD, steps=4, capture=True)
        assert gpu.replays == 2
    results[f"{label}, captured"] = change(model, both, None, steps=4), captured
if rank == 0:
    torch.save(results, Path(sys.argv[1]) / "steps.pt")
dist.destroy_process_group()
