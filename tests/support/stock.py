"""Small torchvision detectors, and inputs for them. They are built as its own are, but cheap enough to interpret."""

from functools import partial

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn, retinanet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

CHANNELS, CLASSES = 32, 4
SIZES = {"min_size": 64, "max_size": 96}


def unsettle(model):
    """Move norms and biases off their first values, which would hide many faults."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 and tensor.is_floating_point() and "cls_logits" not in name:
                tensor.add_(torch.rand_like(tensor) * 0.2 - 0.1)
    return model


def backbone(norm=FrozenBatchNorm2d, dense=False):
    def down(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), norm(outputs))

    body = nn.ModuleDict(
        {
            "conv1": nn.Conv2d(3, 8, 7, 2, 3, bias=False),
            "bn1": norm(8),
            "relu": nn.ReLU(inplace=True),
            "maxpool": nn.MaxPool2d(3, 2, 1),
            "layer1": nn.Sequential(
                Bottleneck(8, 4, 2, down(8, 16), norm_layer=norm), Bottleneck(16, 4, norm_layer=norm)
            ),
            "layer2": nn.Sequential(BasicBlock(16, 24, 2, down(16, 24), norm_layer=norm)),
        }
    )
    extra = LastLevelP6P7(CHANNELS, CHANNELS) if dense else None
    built = BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [16, 24], CHANNELS, extra)
    assert isinstance(built.body, IntermediateLayerGetter)
    return built


def _spread(conv, deviation):
    """So that scores differ by far more than rounding."""
    nn.init.normal_(conv.weight, std=deviation)


def fcos(**options):
    anchors, head = AnchorGenerator((8, 16, 32, 64), (1.0,)), FCOSHead(CHANNELS, 1, CLASSES, num_convs=1)
    for part in (head.classification_head, head.regression_head):
        part.conv[1] = nn.GroupNorm(8, CHANNELS)  # with one channel a group, the bias before it has no gradient
    _spread(head.classification_head.cls_logits, 0.15)
    nn.init.constant_(head.regression_head.bbox_reg.bias, 1.5)
    options = {"detections_per_img": 20, "topk_candidates": 30, **SIZES, **options}
    return unsettle(detection.FCOS(backbone(dense=True), CLASSES, anchor_generator=anchors, head=head, **options))


def retina(v2=False, **options):
    anchors = AnchorGenerator(tuple((size, size * 1.4) for size in (16, 32, 64, 128)), (0.5, 2.0))
    head = retinanet.RetinaNetHead(CHANNELS, 4, CLASSES, norm_layer=partial(nn.GroupNorm, 8) if v2 else None)
    for part in (head.classification_head, head.regression_head):
        part.conv = nn.Sequential(part.conv[0])
        _spread(part.conv[0][0], 0.1)
    _spread(head.classification_head.cls_logits, 0.15)
    head.regression_head._loss_type = "giou" if v2 else "l1"
    body = backbone(nn.BatchNorm2d if v2 else FrozenBatchNorm2d, dense=True)
    options = {"detections_per_img": 20, "topk_candidates": 30, **SIZES, **options}
    return unsettle(detection.RetinaNet(body, CLASSES, anchor_generator=anchors, head=head, **options))


def rcnn(family=detection.FasterRCNN, v2=False, **options):
    """Its samplers take everything, so that no loss depends on chance."""
    pool = partial(MultiScaleRoIAlign, ["0", "1"], sampling_ratio=2, canonical_scale=32)
    parts = {
        "rpn_anchor_generator": AnchorGenerator((16, 32, 64), (0.5, 2.0)),
        "rpn_head": RPNHead(CHANNELS, 2, conv_depth=2 if v2 else 1),
        "box_roi_pool": pool(3),
        "box_head": faster_rcnn.TwoMLPHead(CHANNELS * 9, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "rpn_batch_size_per_image": 2000,
        "box_batch_size_per_image": 100,
        "box_detections_per_img": 4,
        **{
            f"rpn_{when}_nms_top_n_{mode}": count
            for when, count in (("pre", 20), ("post", 5))
            for mode in ("train", "test")
        },
    }
    for conv in parts["rpn_head"].modules():
        if isinstance(conv, nn.Conv2d):
            _spread(conv, 0.07)
    if v2:
        parts["box_head"] = faster_rcnn.FastRCNNConvFCHead((CHANNELS, 3, 3), [8], [16], nn.BatchNorm2d)
    if family is detection.MaskRCNN:
        parts["mask_roi_pool"], parts["mask_predictor"] = pool(4), mask_rcnn.MaskRCNNPredictor(8, 8, CLASSES)
        parts["mask_head"] = mask_rcnn.MaskRCNNHeads(CHANNELS, [8], 1, nn.BatchNorm2d if v2 else None)
    if family is detection.KeypointRCNN:
        parts["keypoint_roi_pool"], parts["keypoint_head"] = pool(4), keypoint_rcnn.KeypointRCNNHeads(CHANNELS, [8])
        parts["keypoint_predictor"] = keypoint_rcnn.KeypointRCNNPredictor(8, 2)
    return unsettle(family(backbone(nn.BatchNorm2d if v2 else FrozenBatchNorm2d), **{**parts, **SIZES, **options}))


def single_map_rcnn():
    """A backbone that returns one tensor, as in torchvision's tutorial."""
    body = nn.Sequential(
        Conv2dNormActivation(3, 8, stride=4, norm_layer=FrozenBatchNorm2d, activation_layer=nn.Hardswish),
        Conv2dNormActivation(8, CHANNELS, stride=2, groups=8, norm_layer=None),
    )
    body.out_channels = CHANNELS
    model = rcnn(rpn_anchor_generator=AnchorGenerator((32,), (0.5, 2.0)))
    model.backbone = unsettle(body)
    return model


FAMILIES = {
    "fcos": fcos,
    "retinanet": retina,
    "retinanet_v2": partial(retina, v2=True),
    "faster_rcnn": rcnn,
    "faster_rcnn_v2": partial(rcnn, v2=True),
    "faster_rcnn_single_map": single_map_rcnn,
    "mask_rcnn": partial(rcnn, detection.MaskRCNN),
    "mask_rcnn_v2": partial(rcnn, detection.MaskRCNN, v2=True),
    "keypoint_rcnn": partial(rcnn, detection.KeypointRCNN),
}


def batch(device, images=2, empty=False):
    """Images of different sizes, with boxes, masks and keypoints. With `empty`, the last has no object."""
    pictures, targets = [], []
    for index in range(images):
        height, width = ((50, 71), (60, 44))[index % 2]
        count = 0 if empty and index == images - 1 else 3 - index % 2
        corner = torch.rand(count, 2) * torch.tensor([width, height]) * 0.4
        boxes = torch.cat([corner, corner + (0.25 + 0.3 * torch.rand(count, 2)) * torch.tensor([width, height])], 1)
        points = boxes[:, None, :2] + torch.rand(count, 2, 2) * (boxes[:, None, 2:] - boxes[:, None, :2])
        target = {
            "boxes": boxes,
            "labels": torch.randint(1, CLASSES, (count,)),
            "masks": (torch.rand(count, height, width) > 0.5).byte(),
            "keypoints": torch.cat([points, torch.ones(count, 2, 1)], 2),
        }
        pictures.append(torch.rand(3, height, width).to(device))
        targets.append({key: value.to(device) for key, value in target.items()})
    return pictures, targets
