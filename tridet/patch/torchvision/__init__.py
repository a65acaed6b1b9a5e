"""torchvision's detectors. Each part becomes its `Fast` subclass, and `fuse` swaps the backbone's and head's layers."""

from __future__ import annotations

import contextlib

from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from tridet import ops
from tridet.fusion import fuse, fuse_norms
from tridet.fusion.coverage import coverage, fused_weights
from tridet.fusion.swap import Swapped, has_replaced_methods, is_custom, swap, unswap_all
from tridet.patch.reporting import NOT_ACCELERATED, Replays, Report
from tridet.patch.torchvision.anchors import FastAnchorGenerator
from tridet.patch.torchvision.dense import FastFCOS, FastRetinaNet
from tridet.patch.torchvision.rcnn import RCNNS
from tridet.patch.torchvision.roi_heads import FastMultiScaleRoIAlign, FastRoIHeads
from tridet.patch.torchvision.rpn import FastRegionProposalNetwork
from tridet.patch.torchvision.stages import graphs_of, set_capture
from tridet.patch.torchvision.transform import FastTransform
from tridet.runtime.replay import replayed

_PARTS = (FastTransform, FastAnchorGenerator, FastRegionProposalNetwork, FastRoIHeads, FastMultiScaleRoIAlign)
_FAST = (*RCNNS, FastFCOS, FastRetinaNet, *_PARTS)
_STOCK = tuple(fast.__bases__[-1] for fast in _FAST)
_PART_NAMES = ("transform", "anchor_generator", "rpn", "roi_heads", "box_roi_pool")


def _detectors(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules(prefix="model")
    return {path: module for path, module in modules if isinstance(module, FCOS | RetinaNet | GeneralizedRCNN)}


def recognises(model: nn.Module) -> bool:
    return bool(_detectors(model))


def accelerate(model: nn.Module, capture: bool = False) -> Report:
    for detector in _detectors(model).values():
        for module in detector.modules():
            swap(module, *_FAST)
            if isinstance(module, FastAnchorGenerator):
                module.cells()  # read now, so that no step has to
        for name in ("backbone", "head"):
            if isinstance(part := getattr(detector, name, None), nn.Module):
                fuse(part)
        if isinstance(heads := getattr(detector, "roi_heads", None), nn.Module):
            fuse_norms(heads)
        set_capture(detector, capture)
    outcome = report(model)
    if not outcome.accelerated and not any(counts.fused for counts in outcome.convolutions.values()):
        restore(model)
        raise ValueError(f"{type(model).__name__} has nothing to accelerate. {outcome}")
    return outcome


def restore(model: nn.Module) -> None:
    for detector in _detectors(model).values():
        set_capture(detector, False)
        unswap_all(detector)


def report(model: nn.Module) -> Report:
    replays: dict[str, Replays] = {}
    outcome = Report([], {}, {}, replays)
    for root, detector in _detectors(model).items():
        graphs = graphs_of(detector)
        replays.update(graphs.status(root) if graphs else {})
        with replayed() if graphs else contextlib.nullcontext():
            _add_parts(outcome, root, detector)
    return outcome


def _add_parts(outcome: Report, root: str, detector: nn.Module) -> None:
    fused = fused_weights(detector)
    for path, module in detector.named_modules(prefix=root):
        parent, _, name = path.rpartition(".")
        if isinstance(module, (*_STOCK, ops.MultiScaleRoIAlign)) or name in _PART_NAMES:
            outcome.add(path, _why_left_alone(module))
        elif path in (f"{root}.backbone", f"{root}.head", f"{root}.rpn.head") or parent == f"{root}.roi_heads":
            counts = coverage(module, fused, _common_obstacle(path, detector, outcome))
            if name == "backbone" and is_custom(module) and not counts.fused:
                outcome.add(path, "it is custom")
            elif counts.total:
                outcome.add_convolutions(path, counts)


def _why_left_alone(part: nn.Module) -> str | None:
    if isinstance(part, ops.MultiScaleRoIAlign):
        return None
    if isinstance(part, _FAST):
        return part.why_left_alone()
    untouched = type(part) in _STOCK and not has_replaced_methods(part)
    return NOT_ACCELERATED if untouched else "it is custom, or has a replaced method"


def _common_obstacle(path: str, detector: nn.Module, outcome: Report) -> str | None:
    """What keeps all the unfused convolutions at `path` from being fused, if it lies outside them."""
    parent, _, name = path.rpartition(".")
    if not any(isinstance(module, Swapped) for module in detector.modules()):
        return "a model that has not been accelerated"
    if parent.endswith(".roi_heads"):
        return "RoI heads, in which only live batch norm is fused, under CUDA graphs and on large maps"
    return f"{parent}, which is left alone" if name == "head" and parent in outcome.left_alone else None
