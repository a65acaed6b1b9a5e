"""Hungarian matching beside SciPy and torch-hungarian, and DETR's losses, forward and backward, beside transformers'.

The predictions are random, as at the start of training, when matching takes the most steps.
"""

import functools
import importlib.util

import torch

from bench.case import Case
from bench.cases import autocast
from bench.harness import detr
from tridet import ops

CLASSES = 80
LAYERS = 6
GAINS = {"classification": 1.0, "l1": 5.0, "giou": 2.0, "distribution": 0.15, "distillation": 1.5}
PEER_MODULES = {"SciPy": "scipy", "torch-hungarian": "torch_linear_assignment", "transformers": "transformers"}


def installed(targets):
    return {peer: target for peer, target in targets.items() if importlib.util.find_spec(PEER_MODULES[peer])}


def random_boxes(s, *shape):
    sizes = 0.05 + 0.45 * torch.rand(*shape, 2)
    return torch.cat([0.25 + 0.5 * torch.rand(*shape, 2), sizes], -1).to(s.device).requires_grad_()


def build_solver(contender, s, sets, queries):
    """The cost is the L1 distance between random boxes."""
    problems = sets * s.images
    cost = torch.cdist(random_boxes(s, problems, queries), random_boxes(s, problems, s.boxes), p=1).detach()
    if contender == "tridet":
        return lambda: ops.linear_assignment(cost)
    if contender == "torch-hungarian":
        from torch_linear_assignment import batch_linear_assignment

        return lambda: batch_linear_assignment(cost)
    from scipy.optimize import linear_sum_assignment

    def with_scipy():
        box_index = torch.full(cost.shape[:2], -1)
        for row, matrix in zip(box_index.numpy(), cost.cpu().numpy()):
            chosen, boxes = linear_sum_assignment(matrix)
            row[chosen] = boxes
        return box_index.to(s.device)

    return with_scipy


def labels_and_targets(s):
    """The same boxes, as transformers takes them and as tridet does."""
    labels = detr.labelled_batch([s.boxes] * s.images, (1, 1), CLASSES, s.device)["labels"]
    return labels, [{"boxes": label["boxes"], "labels": label["class_labels"]} for label in labels]


def build_matching(contender, s, sets, queries):
    logits, boxes = s.randn(sets, s.images, queries, CLASSES, mean=-4), random_boxes(s, sets, s.images, queries)
    labels, targets = labels_and_targets(s)
    if contender == "tridet":
        return functools.partial(ops.set_assign, logits, boxes, targets, ops.SetConfig.rt_detr())
    from transformers import RTDetrConfig
    from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher

    matcher = RTDetrHungarianMatcher(RTDetrConfig())
    return autocast(s)(lambda: [matcher({"logits": x, "pred_boxes": y}, labels) for x, y in zip(logits, boxes)])


def build_losses(contender, s, family, queries):
    """The decoder's layers with their denoising queries, and the encoder's proposals. D-FINE has a first plain head."""
    has_bins = family == "d_fine"
    groups = max(1, 100 // s.boxes)
    leading = 2 * groups * s.boxes
    shape = (s.images, LAYERS + has_bins, leading + queries)
    logits, boxes = s.randn(*shape, CLASSES, mean=-4), random_boxes(s, *shape)
    proposed_logits, proposals = s.randn(s.images, queries, CLASSES, mean=-4), random_boxes(s, s.images, queries)
    inputs = [logits, boxes, proposed_logits, proposals]
    bin_logits = references = None
    if has_bins:
        bin_logits = s.randn(s.images, LAYERS, leading + queries, 4 * 33)
        references = random_boxes(s, *bin_logits.shape[:3]).detach()
        inputs.append(bin_logits)
    labels, targets = labels_and_targets(s)

    if contender == "tridet":
        config = getattr(ops.SetConfig, family)()
        gains = torch.tensor(list(GAINS.values())[: 5 if has_bins else 3] * 2, device=s.device)[:, None]

        def total():
            sets = [logits.transpose(0, 1), proposed_logits], [boxes.transpose(0, 1), proposals]
            bins = None
            if has_bins:
                layers = bin_logits.transpose(0, 1), references.transpose(0, 1)
                bins = ops.SetBins(*layers, bin_logits[:, -1], logits[:, -1])
            losses = ops.set_loss(*sets, targets, config, denoising=(groups, s.boxes), bins=bins)
            return (torch.stack(list(losses.values())) * gains).sum()

        return lambda: torch.autograd.grad(total(), inputs)

    import transformers
    from transformers.loss.loss_utils import LOSS_MAPPING

    name = detr.FAMILIES[family]
    config = getattr(transformers, f"{name}Config")(num_labels=CLASSES, auxiliary_loss=True)
    slots = (2 * s.boxes * torch.arange(groups)[:, None] + torch.arange(s.boxes)).flatten().to(s.device)
    denoising = {"dn_positive_idx": [slots] * s.images, "dn_num_group": groups, "dn_num_split": [leading, queries]}
    stacks = logits, boxes, proposed_logits, proposals, denoising
    bins = {"predicted_corners": bin_logits, "initial_reference_points": references}
    loss = autocast(s)(LOSS_MAPPING[f"{name}ForObjectDetection"])
    return lambda: torch.autograd.grad(
        loss(logits[:, -1], labels, s.device, boxes[:, -1], config, *stacks, **bins)[0], inputs
    )


def sizes(boxes, **others):
    return {**others, "images": 8, "queries": 300, "boxes": boxes}


SOLVERS = installed({"SciPy": None, "torch-hungarian": None})
UNTARGETED = installed({"transformers": None})
TENFOLD = installed({"transformers": 10})
CASES = [
    Case("linear_assignment", build_solver, sizes(7, sets=7), gpu=SOLVERS),
    Case("linear_assignment", build_solver, sizes(50, sets=7), gpu=SOLVERS, cpu=installed({"SciPy": None})),
    Case("set_assign", build_matching, sizes(50, sets=7), gpu=UNTARGETED, cpu=UNTARGETED),
    Case("set_loss", build_losses, sizes(7, family="rt_detr", dtype=torch.bfloat16), gpu=TENFOLD),
    Case("set_loss", build_losses, sizes(50, family="d_fine", dtype=torch.bfloat16), gpu=TENFOLD),
    Case("set_loss", build_losses, sizes(7, family="rt_detr"), cpu=UNTARGETED),
    Case("set_loss", build_losses, sizes(50, family="d_fine"), cpu=UNTARGETED),
]
