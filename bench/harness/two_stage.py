"""Faster R-CNN's two stages in training, from the heads' outputs to their gradients.

Each stage returns tridet's call and torchvision's. Both give the losses, their gradients, and any proposals.
"""

import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.roi_heads import fastrcnn_loss

from bench.harness.inputs import backward, image_list, proposals_near, weightless
from tridet import Targets, ops
from tridet.core.structures import Proposals
from tridet.detection import stock
from tridet.detection.roi_head import sample_proposals
from tridet.detection.rpn import rpn_losses, rpn_proposals

STRIDES = (4, 8, 16, 32, 64)


def rpn(s, proposals=2000, samples=256):
    generator = AnchorGenerator([8 * stride for stride in STRIDES], (0.5, 1, 2))
    limits = {f"rpn_{when}_nms_top_n_train": proposals for when in ("pre", "post")}
    options = {"rpn_anchor_generator": generator, "rpn_batch_size_per_image": samples, **limits}
    module = weightless(FasterRCNN, num_classes=81, **options).rpn
    heads, targets, sizes = (s.maps(3, STRIDES), s.maps(12, STRIDES, std=0.2)), s.targets(80), s.image_sizes()
    inputs, config, target_list = [*heads[0], *heads[1]], stock.rpn_config(module), targets.to_list()
    module.head.forward, cells, shapes = lambda _: heads, config.cell_anchors(STRIDES), s.level_shapes(STRIDES)

    def head_at(centres):
        return [ops.gather_patches(maps, centres)[0].flatten(1) for maps in heads]

    def ours():
        anchors = ops.anchor_grid(cells, shapes, config.steps(shapes, STRIDES, s.image_size), s.device)
        losses = rpn_losses(head_at, anchors, 3, targets, sizes, config)
        return losses, backward(losses, inputs), rpn_proposals(*heads, anchors, sizes, config, training=True)

    def theirs():
        boxes, losses = module(image_list(s), dict(enumerate(heads[0])), target_list)
        return losses, backward(losses, inputs), boxes

    return ours, theirs


def roi_training(s, proposals=2000, samples=512):
    """The head is a stand-in whose outputs do not depend on the order of the samples."""
    module = weightless(FasterRCNN, num_classes=81, box_batch_size_per_image=samples).roi_heads
    boxes, labels, counts = s.targets(80)
    targets, config = Targets(boxes, labels + 1, counts), stock.roi_config(module)
    target_list, boxes = targets.to_list(), proposals_near(s, targets, proposals)
    counts = torch.full_like(counts, proposals)
    inputs = [s.randn(width, 4, std=1 / s.image_size[1]) for width in (81, 324)]

    def head(rois):
        return [rois.to(s.dtype) @ weight.T for weight in inputs]

    def ours():
        sampled = sample_proposals(Proposals(boxes, boxes[..., 0], counts), targets, config, first_label=1)
        losses = ops.roi_loss(*head(sampled.boxes.flatten(0, 1)), sampled)
        return losses, backward(losses, inputs), None

    def theirs():
        sampled, _, *labels_and_deltas = module.select_training_samples(list(boxes), target_list)
        losses = dict(
            zip(("loss_classifier", "loss_box_reg"), fastrcnn_loss(*head(torch.cat(sampled)), *labels_and_deltas))
        )
        return losses, backward(losses, inputs), None

    return ours, theirs
