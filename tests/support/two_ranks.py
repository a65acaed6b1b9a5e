"""Run by torchrun: one step on each rank's own image, and the same step in one process on both images."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import stock, toy
from tridet import Batch
from tridet.training import TrainStep

EVERYTHING = {"rpn": {"samples": 10**4, "train_post_nms": 8}, "roi": {"samples": 100}}


def change_in_one_step(model, batch, group):
    moved = copy.deepcopy(model)
    TrainStep(moved, torch.optim.SGD(moved.parameters(), 1.0), process_group=group)(batch)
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
    joint = change_in_one_step(model, Batch.from_lists(images, targets, size=(64, 96)), None)
    results[f"{name} on {model.config.backbone}"] = joint, change_in_one_step(model, own, dist.group.WORLD)
if rank == 0:
    torch.save(results, Path(sys.argv[1]) / "steps.pt")
dist.destroy_process_group()
