"""Run by torchrun on one device: a step and every exchange through a process group, against the same without one."""

import copy

import torch
import torch.distributed as dist

from tests.support import stock, toy
from tridet import Batch
from tridet.diagnostics.agreement import assert_agree
from tridet.runtime.devices import choose_device
from tridet.runtime.distributed import Ranks, joined
from tridet.training import TrainStep

torch.backends.cudnn.deterministic = True
device = choose_device()
with joined(device):
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ranks = Ranks(dist.group.WORLD)  # `joined` gives a lone process no group
    assert ranks.on_first(lambda: "made once") == "made once"
    assert ranks.gather({"step": 3}) == [{"step": 3}]
    assert ranks.mean(torch.tensor([1.0, 2.0], device=device)).tolist() == [1, 2]
    batch = Batch.from_lists(*stock.batch(device))
    for name in toy.OPTIONS:
        first = toy.model(name, stock.CLASSES, frozen_norm=True).to(device, memory_format=torch.channels_last)
        ranks.copy_from_first(first.buffers())
        results = []
        for group, capture in [(None, False), (ranks.group, False), (ranks.group, device.type == "cuda")]:
            torch.manual_seed(0)
            model = copy.deepcopy(first)
            optimizer = torch.optim.SGD(model.parameters(), 2**-10, fused=True)
            step = TrainStep(model, optimizer, precision="fp32", process_group=group, capture=capture)
            results.append([step(batch) for _ in range(4)][-1])  # which follows from the earlier steps' gradients
        for result in results[1:]:
            for key, expected in results[0].items():
                assert_agree(result[key], expected, 1e-4, name=f"{name}'s {key}")
        del step  # NCCL cannot end while a graph holds one of its collectives
    dist.destroy_process_group()
