"""The loss of YOLOv8, 11 and 26 in plain, batched PyTorch, behind the names that Ultralytics' criteria have.

It stands in where Ultralytics is not installed. It is written from the published rules, and shares no code with tridet.
"""

import atexit
import functools
import importlib.util
import math
import os
import shutil
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
from PIL import Image
from torch import nn
from torch.nn import functional

HAS_ULTRALYTICS = importlib.util.find_spec("ultralytics") is not None
STRIDES = (8, 16, 32)


def complete_iou(first, second):
    sizes = [box[..., 2:] - box[..., :2] for box in (first, second)]
    shared = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).clamp(min=0).prod(-1)
    iou = shared / (sizes[0].prod(-1) + sizes[1].prod(-1) - shared + 1e-7)
    hull = first[..., 2:].maximum(second[..., 2:]) - first[..., :2].minimum(second[..., :2])
    shift = (first[..., :2] + first[..., 2:] - second[..., :2] - second[..., 2:]) / 2
    angles = [(size[..., 0] / (size[..., 1] + 1e-7)).atan() for size in sizes]
    aspect = (2 / math.pi * (angles[0] - angles[1])) ** 2
    trade_off = (aspect / (1 - iou + aspect + 1e-7)).detach()
    return iou - shift.square().sum(-1) / (hull.square().sum(-1) + 1e-7) - trade_off * aspect


class TaskAlignedAssigner:
    def __init__(self, topk, topk2):
        self.topk = topk
        self.topk2 = topk2 or topk
        self.alpha = 0.5
        self.beta = 6.0
        self.eps = 1e-9
        self.grow_below = 16

    @torch.no_grad()
    def __call__(self, logits, predicted, points, boxes, labels):
        """Each location's row of `boxes` [B, N, 4], and its soft target. Pairs are [B, N, L]."""
        sizes = boxes[..., 2:] - boxes[..., :2]
        reach = torch.where(sizes < self.grow_below, 16, sizes) / 2
        offsets = points - (boxes[..., None, :2] + boxes[..., None, 2:]) / 2
        inside = (offsets.abs() < reach[:, :, None]).all(-1) & (sizes > 0).all(-1, keepdim=True)
        overlap = complete_iou(boxes[:, :, None], predicted[:, None]).clamp(min=0) * inside
        score = logits.take_along_dim(labels[..., None], 1).float().sigmoid() ** self.alpha * overlap**self.beta
        claims = _best(score, self.topk)
        row = torch.where(claims.sum(1) > 1, overlap.argmax(1), claims.byte().argmax(1))
        won = (row[:, None] == torch.arange(boxes.shape[1], device=row.device)[:, None]) & claims.any(1, keepdim=True)
        if self.topk2 != self.topk:
            won = _best(score * won, self.topk2)
        score = score * won
        quality = score * (overlap * won).amax(2, keepdim=True) / (score.amax(2, keepdim=True) + self.eps)
        return row, quality.amax(1)


def _best(score, count):
    return torch.zeros_like(score, dtype=torch.bool).scatter(2, score.topk(count).indices, True) & (score > 0)


class v8DetectionLoss:
    def __init__(self, model, topk=10, topk2=None):
        self.hyp = model.args
        self.nc = model.nc
        self.reg_max = model.reg_max
        self.stride = model.stride
        self.device = model.stride.device
        self.loss_names = ("box_loss", "cls_loss", "dfl_loss" if self.reg_max > 1 else "l1_loss")
        self.assigner = TaskAlignedAssigner(topk, topk2)

    def __call__(self, preds, batch):
        return self.loss(preds, batch)

    def loss(self, preds, batch):
        return self.padded_loss(preds, padded(batch, len(preds["scores"])))

    def padded_loss(self, preds, rows):
        """Every shape here is fixed by those of the arguments, so this compiles as one graph."""
        logits = preds["scores"]
        points, strides, extent = _grid(preds["feats"], self.device)
        centres = rows[..., 1:3] * extent
        sizes = rows[..., 3:] * extent
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        labels = rows[..., 0].long()
        outputs = preds["boxes"].float().mT.unflatten(2, (4, -1))
        bins = torch.arange(self.reg_max, device=self.device)
        sides = (outputs.softmax(-1) * bins).sum(-1) if self.reg_max > 1 else outputs[..., 0]
        predicted = torch.cat([points - sides[..., :2] * strides, points + sides[..., 2:] * strides], -1)

        row, quality = self.assigner(logits, predicted, points, boxes, labels)
        assigned = boxes.take_along_dim(row[..., None], 1)
        soft = torch.zeros_like(logits, dtype=torch.float32).scatter(
            1, labels.gather(1, row)[:, None], quality[:, None]
        )
        target_distances = torch.cat([points - assigned[..., :2], assigned[..., 2:] - points], -1) / strides
        if self.reg_max > 1:
            shares = (1 - (target_distances.clamp(0, self.reg_max - 1.01)[..., None] - bins).abs()).clamp(min=0)
            side_losses = -(shares * outputs.log_softmax(-1)).sum(-1)
        else:
            side_losses = (sides - target_distances).abs() * strides / extent.repeat(2)
        sums = [
            self.hyp.box * (quality * (1 - complete_iou(predicted, assigned))).sum(),
            self.hyp.cls * functional.binary_cross_entropy_with_logits(logits.float(), soft, reduction="sum"),
            self.hyp.dfl * (quality * side_losses.mean(-1)).sum(),
        ]
        losses = torch.stack(sums) / quality.sum().clamp(min=1)
        return losses * len(logits), dict(zip(self.loss_names, losses.detach().unbind()))


def _grid(maps, device):
    """Cell centres [L, 2], their strides [L, 1], and the image's width and height."""
    points = []
    strides = []
    for level, stride in zip(maps, STRIDES):
        cells = torch.cartesian_prod(*[torch.arange(side, device=device) for side in level.shape[2:]])
        points.append((cells.flip(1) + 0.5) * stride)
        strides.append(torch.full((len(cells), 1), stride, device=device))
    return torch.cat(points), torch.cat(strides), points[0][-1] + STRIDES[0] / 2


def padded(batch, images):
    """[B, N, 5] labels and boxes, with rows of zeros to fill."""
    counts = torch.bincount(batch["batch_idx"].long(), minlength=images)
    rows = torch.cat([batch["cls"], batch["bboxes"]], 1).split(counts.tolist())
    return functional.pad(nn.utils.rnn.pad_sequence(rows, batch_first=True), (0, 0, 0, int(not len(batch["cls"]))))


class TwoHeads:
    def __init__(self, model):
        self.one2many = v8DetectionLoss(model)
        self.one2one = v8DetectionLoss(model, topk=7, topk2=1)

    def __call__(self, preds, batch):
        many, _ = self.one2many.loss(preds["one2many"], batch)
        one, logged = self.one2one.loss(preds["one2one"], batch)
        return 0.8 * many + 0.2 * one, logged


class StandIn(nn.Module):
    """A network without layers."""

    def __init__(self, name, classes):
        super().__init__()
        self.nc = classes
        self.reg_max = 1 if "26" in name else 16
        self.register_buffer("stride", torch.tensor(STRIDES, dtype=torch.float32))

    def init_criterion(self):
        return TwoHeads(self) if self.reg_max == 1 else v8DetectionLoss(self)


@functools.cache
def offline_ultralytics():
    """Ultralytics, set to download, install and send nothing, and to keep its settings in a temporary folder."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=folder)
    with patch.object(torch, "save", torch.save), patch.object(Image, "open", Image.open):  # importing replaces both
        import ultralytics.nn.tasks
        import ultralytics.utils.nms
    ultralytics.settings.update({name: False for name, value in ultralytics.settings.items() if value is True})
    (ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # it fetches this font even if it draws nothing
    return ultralytics


def network(name, classes, device, real=HAS_ULTRALYTICS, overlap_mask=True, scale=None, **options):
    """Ultralytics' network of this name, such as yolo11n-seg, or the stand-in, with default gains and a criterion."""
    if real:
        kind = {"seg": "SegmentationModel", "pose": "PoseModel"}.get(name.rpartition("-")[2], "DetectionModel")
        tasks = offline_ultralytics().nn.tasks
        layout = tasks.yaml_model_load(f"{name}.yaml")
        if scale:  # depth, width and the most channels
            layout["scales"] = {layout["scale"]: scale}
        model = getattr(tasks, kind)(layout, nc=classes, verbose=False, **options)
    else:
        model = StandIn(name, classes)
    model.to(device)
    model.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5, pose=12.0, kobj=1.0, epochs=10, overlap_mask=overlap_mask)
    model.criterion = model.init_criterion()
    return model


def predictions(s, criterion):
    """A criterion's first argument, and the tensors in it that get gradients."""
    if hasattr(criterion, "one2many"):
        many, many_inputs = predictions(s, criterion.one2many)
        one, one_inputs = predictions(s, criterion.one2one)
        return {"one2many": many, "one2one": one}, many_inputs + one_inputs
    shapes = s.level_shapes(STRIDES)
    locations = sum(height * width for height, width in shapes)
    scores = s.randn(s.images, criterion.nc, locations, mean=-4)
    boxes = s.randn(s.images, 4 * criterion.reg_max, locations, std=0.5)
    with torch.no_grad():  # sides of about two strides
        boxes += 2 if criterion.reg_max == 1 else -0.4 * torch.arange(criterion.reg_max).repeat(4)[:, None].to(boxes)
    maps = [scores.new_zeros(s.images, 1, *shape) for shape in shapes]
    outputs = {"scores": scores, "boxes": boxes}
    if hasattr(criterion, "overlap"):
        outputs |= {"mask_coefficient": s.randn(s.images, 32, locations, std=0.3), "proto": s.maps(32, [4])[0]}
    if hasattr(criterion, "kpt_shape"):
        outputs["kpts"] = s.randn(s.images, math.prod(criterion.kpt_shape), locations, std=0.3)
    return outputs | {"feats": maps}, list(outputs.values())


def labelled_batch(s, classes, criterion=None, mask_stride=4):
    """A criterion's second argument, with the masks or keypoints that `criterion` needs."""
    corners = s.random_boxes(s.images * s.boxes) / torch.tensor(s.image_size[::-1] * 2, device=s.device)
    batch = {
        "batch_idx": torch.arange(s.images, device=s.device).repeat_interleave(s.boxes).float(),
        "cls": torch.randint(classes, (len(corners), 1), generator=s.generator).float().to(s.device),
        "bboxes": torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1),
    }
    if hasattr(criterion, "overlap"):
        count, values = (s.images, s.boxes + 1) if criterion.overlap else (len(corners), 2)
        [shape] = s.level_shapes([mask_stride])
        batch["masks"] = torch.randint(values, (count, *shape), generator=s.generator).float().to(s.device)
    if hasattr(criterion, "kpt_shape"):
        shares = torch.rand(len(corners), criterion.kpt_shape[0], 3, generator=s.generator).to(s.device)
        points = corners[:, None, :2] + shares[..., :2] * batch["bboxes"][:, None, 2:]
        batch["keypoints"] = torch.cat([points, (3 * shares[..., 2:]).floor()], 2)
    return batch
