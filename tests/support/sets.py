"""Made-up predictions and targets for the set ops."""

import torch

CLASSES = 5


def random_boxes(*shape, device="cpu"):
    return (0.1 + 0.6 * torch.rand(*shape, 4)).to(device)


def random_targets(counts, device="cpu", classes=CLASSES - 1):
    return [
        {"boxes": random_boxes(count, device=device), "labels": torch.randint(classes, (count,)).to(device)}
        for count in counts
    ]


def random_predictions(*shape, device="cpu", classes=CLASSES):
    logits = (2 * torch.randn(*shape, classes) - 1).to(device)
    return logits.requires_grad_(), random_boxes(*shape, device=device).requires_grad_()


def with_gradients(losses, inputs):
    """The losses as one table, and the gradients of a sum in which each entry has a weight of its own."""
    table = torch.stack(list(losses.values()))
    weights = 1 + torch.arange(table.numel(), device=table.device).view_as(table) / 4
    return [table.detach(), *torch.autograd.grad((table * weights).sum(), inputs)]
