"""Seeded inputs shaped like COCO training batches."""

import torch
from torchvision.models.detection.image_list import ImageList

from tridet.diagnostics.workload import Setting

COCO = (800, 1344)
FCOS_STRIDES = (8, 16, 32, 64, 128)


def setting(device, images, size=COCO, dtype=torch.float32, channels_last=False, boxes=7):
    return Setting(device, dtype, channels_last, images, size, boxes)


def image_list(s):
    """What torchvision's detectors pass around, with no pixels behind it."""
    return ImageList(torch.empty((), device=s.device).expand(s.images, 3, *s.image_size), [s.image_size] * s.images)


def flattened(levels, channels):
    """Per-level [B, A * channels, H, W] maps as the [B, L, channels] that torchvision's dense heads return."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, channels) for level in levels], 1)


def backward(losses, inputs):
    return torch.autograd.grad(sum(losses.values()), inputs)


def weightless(detector, **options):
    """A torchvision detector around an empty backbone, for timing its own logic."""
    backbone = torch.nn.Identity()
    backbone.out_channels = 32
    return detector(backbone, **options)


def proposals_near(s, targets, count):
    """[B, count, 4] boxes clustered round the ground truth, as an RPN's are, and a quarter of them anywhere."""
    matched = torch.randint(targets.boxes.shape[1], (s.images, count, 1), generator=s.generator).to(s.device)
    ground_truth = targets.boxes.take_along_dim(matched, 1)
    sides = (ground_truth[..., 2:] - ground_truth[..., :2]).repeat(1, 1, 2)
    jitter = torch.rand((s.images, count, 4), generator=s.generator).to(s.device)
    boxes = ground_truth + (jitter - 0.5) * 0.7 * sides
    boxes[:, : count // 4] = s.random_boxes(s.images, count // 4)
    return boxes
