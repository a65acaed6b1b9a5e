"""Run by torchrun: `set_loss` on each rank's half of a batch must average to that of one process on all of it."""

import torch
import torch.distributed as dist

import tridet
from tests.support.sets import random_boxes, random_predictions, random_targets, with_gradients
from tridet import ops
from tridet.diagnostics.agreement import assert_agree


def losses_and_gradients(config, targets, images, group):
    bins = ops.SetBins(bin_logits[:, images], references[images], teacher[images], logits[0, images])
    own = logits[:, images], boxes[:, images], targets[images]
    return with_gradients(ops.set_loss(*own, config, group, denoising=(1, 2), bins=bins), [logits, boxes, bin_logits])


dist.init_process_group("gloo")
torch.manual_seed(0)
logits, boxes = random_predictions(1, 2, 10)
bin_logits, teacher, references = (
    torch.randn(1, 2, 10, 20, requires_grad=True),
    torch.randn(2, 10, 20),
    random_boxes(2, 10),
)
for config, counts in [(ops.SetConfig.detr(), (2, 1)), (ops.SetConfig.d_fine(), (2, 0))]:
    targets = random_targets(counts)
    joint = losses_and_gradients(config, targets, slice(2), None)
    for backend in ("torch", "triton"):
        with tridet.backend(backend):
            own = losses_and_gradients(config, targets, slice(dist.get_rank(), dist.get_rank() + 1), dist.group.WORLD)
        for actual, expected in zip(own, joint, strict=True):
            dist.all_reduce(actual)
            assert_agree(actual / 2, expected)
dist.destroy_process_group()
