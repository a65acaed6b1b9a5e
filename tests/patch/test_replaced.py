"""Whatever the user replaced in torchvision is still called, and a trace is right or refused."""

import copy
import functools
import importlib
import inspect
import types
import warnings

import pytest
import torch
import torchvision.ops
from torchvision.models.detection import FasterRCNN, _utils, fcos, retinanet, roi_heads, rpn, transform
from torchvision.ops import boxes, feature_pyramid_network, poolers

import tridet
from tests.support import stock
from tests.support.compare import assert_same_detections, assert_same_training, losses_and_gradients
from tridet.fusion.replaced import CALLED_BY, replaced_function

pytestmark = pytest.mark.filterwarnings("ignore:tridet leaves")


def agnostic(original):
    return functools.wraps(original)(lambda boxes, scores, _, threshold: torchvision.ops.nms(boxes, scores, threshold))


def halved(original):
    return lambda *arguments, **keywords: original(*arguments, **keywords) / 2


def first_halved(original):
    def call(*arguments, **keywords):
        first, *rest = original(*arguments, **keywords)
        return first / 2, *rest

    return call


def doubled_losses(original):
    def forward(self, *inputs):
        result = original(self, *inputs)
        return {name: 2 * loss for name, loss in result.items()} if self.training else result

    return forward


@pytest.mark.parametrize(
    ("family", "owner", "name", "replace"),
    [
        ("fcos", boxes, "batched_nms", agnostic),
        ("retinanet", boxes, "batched_nms", agnostic),
        ("faster_rcnn", boxes, "batched_nms", agnostic),
        ("faster_rcnn", boxes, "nms", lambda original: lambda *arguments: original(*arguments)[:2]),
        ("fcos", boxes, "clip_boxes_to_image", halved),
        ("retinanet", boxes, "box_area", halved),
        ("fcos", fcos, "generalized_box_iou_loss", lambda _: torchvision.ops.distance_box_iou_loss),
        ("retinanet", retinanet, "sigmoid_focal_loss", lambda original: functools.partial(original, gamma=0)),
        ("retinanet", _utils, "encode_boxes", halved),
        ("faster_rcnn", _utils.BoxCoder, "encode_single", halved),
        ("faster_rcnn", roi_heads, "fastrcnn_loss", first_halved),
        ("faster_rcnn", rpn, "concat_box_prediction_layers", first_halved),
        ("faster_rcnn", poolers, "roi_align", halved),
        ("faster_rcnn", poolers.LevelMapper, "__call__", lambda original: lambda *call: original(*call) * 0),
        ("faster_rcnn", FasterRCNN, "forward", doubled_losses),
        ("fcos", transform, "_resize_image_and_masks", first_halved),
        ("fcos", feature_pyramid_network.FeaturePyramidNetwork, "get_result_from_layer_blocks", halved),
    ],
)
def test_a_function_replaced_after_the_first_step_is_called(family, owner, name, replace, monkeypatch):
    model = stock.FAMILIES[family](**{"box_nms_thresh" if "rcnn" in family else "nms_thresh": 0.2})
    fast = tridet.accelerate(copy.deepcopy(model))
    images, targets = stock.batch("cpu")

    def results(detector):
        with torch.no_grad():
            found = detector.eval()(images)
        return losses_and_gradients(detector.train(), images, targets), found

    before = results(fast)
    monkeypatch.setattr(owner, name, replace(getattr(owner, name)))
    expected = results(model)
    found = results(fast)
    assert_same_training(found[0], expected[0])
    assert_same_detections(found[1], expected[1])
    with pytest.raises(AssertionError):  # or the case would show nothing
        torch.testing.assert_close((before[0][0], before[1]), (expected[0][0], expected[1]), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", stock.FAMILIES)
def test_nothing_of_a_stock_model_counts_as_replaced(family):
    assert not any(replaced_function(type(module)) for module in stock.FAMILIES[family]().modules())


# tridet calls these itself, where torchvision would.
STILL_CALLED = {"maskrcnn_loss", "maskrcnn_inference", "keypointrcnn_loss", "keypointrcnn_inference"}
STILL_CALLED |= {"paste_masks_in_image", "_is_tracing"}
# These only log, check or serve ONNX export, or are on a branch that a detector never takes.
NO_EFFECT = {"_log_api_usage_once", "_assert_has_ops", "_has_ops", "is_compile_supported", "check_roi_boxes_shape"}
NO_EFFECT |= {"_fake_cast_onnx", "_get_shape_onnx", "_onnx_merge_levels", "box_convert", "convert_boxes_to_roi_format"}


def names_in(code):
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*map(names_in, nested))


def find_calls(caller, calls):
    """Add the (module, name) of each torchvision function or class that the code of `caller` names, at any depth."""
    if isinstance(caller, type):
        for name, method in vars(caller).items():
            if inspect.isfunction(method) and name not in ("__init__", "__repr__", "_load_from_state_dict", "to"):
                find_calls(method, calls)
        return
    function = inspect.unwrap(caller)
    names = names_in(function.__code__) - STILL_CALLED - NO_EFFECT - {function.__name__}  # it logs its own name
    modules = [value for name in names if inspect.ismodule(value := function.__globals__.get(name))]
    for namespace in [function.__globals__, *map(vars, modules)]:
        for name in names & namespace.keys():
            value, call = namespace[name], (namespace["__name__"], name)
            ours = callable(value) and getattr(value, "__module__", "").startswith("torchvision")
            if ours and call not in calls:
                calls.add(call)
                find_calls(value, calls)


def test_the_list_has_all_that_torchvisions_methods_call():
    kinds = {type(module) for family in stock.FAMILIES.values() for module in family().modules()}
    kinds |= {_utils.BoxCoder, _utils.BoxLinearCoder, _utils.Matcher, _utils.BalancedPositiveNegativeSampler}
    bases = {base for kind in kinds for base in kind.__mro__ if base.__module__.startswith("torchvision")}
    assert CALLED_BY.keys() <= {base.__name__ for base in bases}
    for base in bases:
        calls = set()
        find_calls(base, calls)
        entries = [entry.split(":") for entry in CALLED_BY.get(base.__name__, ())]
        listed = {(f"torchvision.{module}", name) for module, names in entries for name in names.split()}
        assert calls <= listed, base
        assert all(hasattr(importlib.import_module(module), name) for module, name in listed)


def test_a_function_that_the_rpns_box_similarity_calls_counts(monkeypatch):
    fast = tridet.accelerate(stock.rcnn())
    monkeypatch.setattr(boxes, "box_area", halved(boxes.box_area))
    assert tridet.patch.report(fast).left_alone["model.rpn"] == "torchvision's box_area was replaced"


def test_a_method_that_only_loads_weights_does_not_count():
    fcos.FCOS.load_state_dict = lambda *_: None
    try:
        assert not tridet.patch.report(tridet.accelerate(stock.fcos())).left_alone
    finally:
        del fcos.FCOS.load_state_dict


def test_tridets_own_drop_ins_do_not_switch_it_off(monkeypatch):
    for name in ("batched_nms", "box_iou"):
        monkeypatch.setattr(boxes, name, getattr(tridet.ops, name))
    with warnings.catch_warnings(action="error"):
        assert not tridet.patch.report(tridet.accelerate(stock.rcnn())).left_alone


def test_a_negative_label_means_what_it_does_in_torchvision():
    model = stock.rcnn()
    images, targets = stock.batch("cpu")
    targets[0]["labels"][0] = -2
    fast = tridet.accelerate(copy.deepcopy(model))
    assert_same_training(losses_and_gradients(fast, images, targets), losses_and_gradients(model, images, targets))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("family", ["fcos", "retinanet", "faster_rcnn"])
def test_a_trace_is_refused(family):
    fast = tridet.accelerate(stock.FAMILIES[family]()).eval().requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"tridet\.restore"):
        torch.jit.trace(lambda image: fast([image])[0]["boxes"], torch.rand(3, 50, 60))


@pytest.mark.slow
def test_twenty_sizes_stay_within_the_recompile_limit():
    model = stock.fcos()
    torch.compiler.reset()
    compiled = torch.compile(tridet.accelerate(copy.deepcopy(model)), backend="eager")
    _, targets = stock.batch("cpu")
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for step in range(20):
            images = [torch.rand(3, 50 + 3 * step, 120 - 2 * step), torch.rand(3, 60 + step, 45 + 2 * step)]
            torch.testing.assert_close(compiled(images, targets), model(images, targets))
