"""NMS for a whole batch, in the `postprocess` of a validator or a predictor.

That method finds Ultralytics' NMS through a global name. Here its own code runs with a private copy of its globals, so
whatever it does around NMS stays as it is, and no other model is affected.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tridet.ops.checks import FLOATS
from tridet.ops.detections.flat_nms import flat_nms
from tridet.patch.agreement import Declined, agree, declining_errors
from tridet.patch.reporting import warn_left_alone
from tridet.patch.ultralytics.release import RELEASE, is_ultralytics
from tridet.patch.ultralytics.targets import constant
from tridet.runtime.backend import backend

Function = Callable[..., Any]  # Ultralytics' `non_max_suppression`
_CALLERS = ("DetectionValidator", "DetectionPredictor")  # the classes for masks and poses derive from these
# Any other argument must have its default. tridet needs no time limit, and so ignores `max_time_img`.
_KNOWN = {
    *("prediction", "conf_thres", "iou_thres", "classes", "agnostic", "multi_label"),
    *("max_det", "nc", "max_time_img", "max_nms", "max_wh", "return_idxs"),
}
_END_TO_END_VALUES = 6  # in the last dimension, these mark outputs that need no NMS
_signature = functools.cache(inspect.signature)


def _settings(function: Function, *arguments: Any, **keywords: Any) -> SimpleNamespace | None:
    """A call's arguments by name, or None if it is one for Ultralytics, as with rotated boxes or bad arguments."""
    signature = _signature(function)
    call = signature.bind(*arguments, **keywords)
    call.apply_defaults()
    if any(call.arguments[name] is not signature.parameters[name].default for name in call.arguments.keys() - _KNOWN):
        return None
    settings = SimpleNamespace(**call.arguments)
    if isinstance(settings.prediction, (list, tuple)):
        settings.prediction = settings.prediction[0]
    outputs = settings.prediction
    if not isinstance(outputs, Tensor) or outputs.dtype not in FLOATS or outputs.device.type not in ("cpu", "cuda"):
        return None
    in_range = 0 <= settings.conf_thres <= 1 and 0 <= settings.iou_thres <= 1 and settings.max_det >= 1
    return settings if in_range and outputs.shape[-1] != _END_TO_END_VALUES else None


def _suppress(settings: Any) -> Any:
    """Each image's rows, and with `return_idxs` their locations. The counts are the one read from the device."""
    outputs = settings.prediction
    classes = settings.nc or outputs.shape[1] - 4
    allowed = None
    if settings.classes is not None:
        given = settings.classes  # a list, a number, a range, an array or a tensor
        wanted = set(np.ravel(given.tolist() if isinstance(given, Tensor) else given).tolist())
        allowed = constant(tuple([label in wanted for label in range(classes)]), torch.bool, outputs.device)
    detections = flat_nms(
        outputs,
        classes,
        settings.conf_thres,
        settings.iou_thres,
        settings.max_det,
        max_candidates=settings.max_nms,
        class_offset=0 if settings.agnostic else settings.max_wh,
        multi_label=bool(settings.multi_label) and classes > 1,
        allowed=allowed,
    )
    counts = detections.counts.tolist()
    rows = [image[:count] for image, count in zip(detections.rows.unbind(), counts)]
    if not settings.return_idxs:
        return rows
    return rows, [image[:count] for image, count in zip(detections.locations.unbind(), counts)]


def _made_up_outputs() -> Tensor:
    """Two images of crowded boxes, with three classes and two extra values."""
    outputs = torch.rand(2, 9, 40, generator=torch.Generator().manual_seed(0), device="cpu")
    outputs[:, :4] = 20 + 40 * outputs[:, :4]
    return outputs


@functools.cache
def why_left_alone(function: Function) -> str | None:
    """The rules are compared on the CPU, where that compiles no kernel."""
    if not is_ultralytics(function) or hasattr(function, "__wrapped__"):
        return "its non_max_suppression was replaced"
    choices: list[dict[str, Any]] = [
        {},
        {"agnostic": True},
        {"classes": [0, 2], "return_idxs": True},
        {"max_det": 3},
        {"max_nms": 9},
    ]
    try:
        for multi_label, choice in itertools.product((False, True), choices):
            keywords = {"conf_thres": 0.5, "iou_thres": 0.3, "nc": 3, "multi_label": multi_label, **choice}
            with declining_errors(RELEASE):
                expected = function(_made_up_outputs(), **keywords)
                settings = _settings(function, _made_up_outputs(), **keywords)
            with backend("torch"):
                if settings is None or not _KNOWN <= set(vars(settings)) or not agree(_suppress(settings), expected):
                    return "its detections differ from tridet's on a made-up batch"
    except Declined as declined:
        return str(declined)
    return None


def batched(function: Function, *arguments: Any, **keywords: Any) -> Any:
    """`function(*arguments, **keywords)`, on tridet's NMS wherever that gives the same."""
    is_declined = warn_left_alone("Ultralytics' NMS", why_left_alone(function))
    settings = None if is_declined else _settings(function, *arguments, **keywords)
    return function(*arguments, **keywords) if settings is None else _suppress(settings)


def _nms_module(postprocess: object) -> Any:
    module = getattr(postprocess, "__globals__", {}).get("nms")
    return module if hasattr(module, "non_max_suppression") else None


class FastPostprocess:
    stock_class: type

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        """A copy or a pickle has the stock class."""
        return object.__new__, (self.stock_class,), self.__getstate__()

    def postprocess(self, *arguments: Any, **keywords: Any) -> Any:
        """A tracker keeps this method bound, and so may still call it after `restore`."""
        method = _caller(type(self)).postprocess
        if isinstance(self, FastPostprocess) and (module := _nms_module(method)):
            fast = functools.partial(batched, module.non_max_suppression)
            names = method.__globals__ | {"nms": SimpleNamespace(**vars(module) | {"non_max_suppression": fast})}
            stock, method = method, FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)
            method.__kwdefaults__ = stock.__kwdefaults__
        return method(self, *arguments, **keywords)


def _caller(kind: type) -> Any:
    """The base class whose `postprocess` calls NMS, if there is one."""
    return next((base for base in kind.__mro__ if base.__name__ in _CALLERS and is_ultralytics(base)), None)


@functools.cache
def _fast_class(stock: type) -> type:
    """`FastPostprocess` comes just before the caller, so that the classes above reach it through `super()`."""
    caller = _caller(stock)
    layer = type(caller.__name__, (FastPostprocess, caller), {"stock_class": stock})
    return layer if caller is stock else type(stock.__name__, (stock, layer), {})


def reason_for(kind: type) -> str | None:
    """Why a validator or a predictor of this class would keep its own NMS."""
    module = _nms_module(getattr(_caller(kind), "postprocess", None))
    return why_left_alone(module.non_max_suppression) if module else f"it is not called as in {RELEASE}"


def accelerate(runner: Any) -> None:
    """For a validator or a predictor."""
    if _caller(type(runner)) and not isinstance(runner, FastPostprocess):
        runner.__class__ = _fast_class(runner.__class__)


def restore(runner: object) -> None:
    if isinstance(runner, FastPostprocess):
        runner.__class__ = runner.stock_class
