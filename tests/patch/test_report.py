"""`report` against what a call really does."""

import sys
import warnings

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation

import tridet
from tests.support import stock
from tridet.ops.layers.batch_norm import batch_norm_act
from tridet.patch import report
from tridet.runtime.replay import replayed

pytestmark = pytest.mark.filterwarnings("ignore:tridet")


class Custom(nn.Sequential):
    pass


def called_convolutions(model):
    """Those whose own `forward` runs, with no `batch_norm_act` after it.

    A profiler sees them, where a hook would itself keep them from being fused.
    """
    called = []

    def note(frame, event, _):
        if event == "call" and frame.f_code in (nn.Conv2d.forward.__code__, nn.ConvTranspose2d.forward.__code__):
            called.append(frame.f_locals["self"])
        elif event == "call" and frame.f_code is batch_norm_act.__code__:
            called.pop()

    inputs = stock.batch("cpu")
    sys.setprofile(note)
    try:
        with torch.no_grad():
            model(*inputs)
    finally:
        sys.setprofile(None)
    return set(called)


def assert_report_is_true(model):
    outcome = report(model)
    called = called_convolutions(model)
    for path, counts in outcome.convolutions.items():
        part = model.get_submodule(path.removeprefix("model."))
        assert counts.total - counts.fused == len(called & set(part.modules())) == sum(counts.reasons.values()), path
        assert (path in outcome.accelerated) == (counts.fused == counts.total) == (path not in outcome.left_alone)
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]
    assert sum(counts.total for counts in outcome.convolutions.values()) == len(convolutions)
    return outcome


@pytest.mark.parametrize("family", stock.FAMILIES)
def test_a_standard_model_is_counted_truly_and_gets_no_warning(family):
    model = stock.FAMILIES[family]()
    assert not any(counts.fused for counts in report(model).convolutions.values())
    with warnings.catch_warnings(action="error"):
        tridet.accelerate(model)
    assert_report_is_true(model)


@pytest.mark.parametrize("family", [family for family in stock.FAMILIES if family.endswith("v2")])
def test_live_norms_are_counted_truly_under_graphs_and_in_evaluation(family):
    model = tridet.accelerate(stock.FAMILIES[family]())
    with tridet.backend("reference"), replayed():
        assert not assert_report_is_true(model).convolutions["model.backbone"].reasons
    assert not assert_report_is_true(model.eval()).convolutions["model.backbone"].reasons


def hook(path):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda *_: None)


def wrap(path):
    return lambda model: model.set_submodule(path, Custom(model.get_submodule(path)))


@pytest.mark.parametrize(
    ("family", "change", "part", "reasons"),
    [
        ("fcos", hook("backbone.body.layer1.1.bn2"), "backbone", {"a hook or a replaced method": 3}),
        ("fcos", hook("backbone.body.layer1.1"), "backbone", {}),
        ("fcos", hook("backbone.fpn.inner_blocks.0"), "backbone", {"a hook or a replaced method": 6}),
        ("fcos", wrap("backbone.body.layer2.0.bn1"), "backbone", {"a custom module": 3}),
        ("fcos", hook("head.regression_head.bbox_reg"), "head", {"a hook or a replaced method": 1}),
        ("fcos", hook("head"), "head", {"model, which is left alone": 3}),
        ("faster_rcnn", hook("rpn.head.cls_logits"), "rpn.head", {"a hook or a replaced method": 3}),
        (
            "retinanet",
            lambda model: model.backbone.body.layer1.append(SqueezeExcitation(16, 4)),
            "backbone",
            {"a SqueezeExcitation that has no fused form": 2},
        ),
    ],
)
def test_a_change_is_counted_and_explained(family, change, part, reasons):
    model = tridet.accelerate(stock.FAMILIES[family]())
    change(model)
    assert assert_report_is_true(model).convolutions[f"model.{part}"].reasons == reasons


def test_resnet_50_with_live_norms_is_fused_under_graphs_and_in_evaluation():
    with torch.device("meta"):
        live = detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet50", weights=None, norm_layer=nn.BatchNorm2d
        )
        frozen = detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet50", weights=None, norm_layer=FrozenBatchNorm2d
        )
    model = stock.rcnn()
    model.backbone = live
    outcome = report(tridet.accelerate(model))
    reason = "live batch norm, which is fused only under CUDA graphs and on large maps"
    assert outcome.convolutions["model.backbone"] == (8, 53 + 8, {reason: 53})
    assert "model.backbone: 8 of 61 convolutions are fused" in str(outcome)
    with replayed():
        assert report(model).convolutions["model.backbone"] == (61, 61, {})
    assert report(model.eval()).convolutions["model.backbone"] == (61, 61, {})
    model.backbone = frozen
    assert "model.backbone (all 61 convolutions)" in str(report(tridet.accelerate(model)))


def test_stages_in_different_modes_are_reported():
    model = tridet.accelerate(stock.rcnn())
    model.rpn.eval()
    assert "training mode" in report(model).left_alone["model"]
