"""Ultralytics' losses, `Conv` blocks, NMS and graphs, by duck typing: Ultralytics is never imported.

A `YOLO` builds a new network for each training, and a new validator or predictor as it needs one, so it gets callbacks.
A network is changed at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tridet.patch.reporting import NOT_ACCELERATED, Report, warn_left_alone
from tridet.patch.ultralytics import graphs, network, nms, rtdetr

Model = Any  # a `YOLO`, its network, or a wrapper around that
Callback = Callable[[Any], None]
_TASKS_WITH_NMS = ("detect", "segment", "pose")


def _network(model: Model) -> Model:
    modules = model.modules() if hasattr(model, "modules") else []
    return next((module for module in modules if hasattr(type(module), "init_criterion")), None)


def _is_yolo(model: Model) -> bool:
    return hasattr(type(model), "add_callback")


def _predicting_network(predictor: Any) -> Model:
    """A predictor has a fused copy of the network, unless it runs an exported file."""
    return _network(getattr(getattr(predictor, "model", None), "model", None))


def _on_train_start(trainer: Any) -> None:
    trained = _network(trainer.model)
    network.accelerate(trained, capture=False)
    outcome = network.report(trained)
    for path, reason in outcome.left_alone.items():
        if path not in outcome.convolutions:  # without graphs, that is usual
            warn_left_alone(f"Ultralytics' {path}", reason)


def _capture_training(trainer: Any) -> None:
    """A trainer may have wrapped the network that `accelerate` saw, as for distillation."""
    trained = _network(trainer.model)
    warn_left_alone("Ultralytics' forward pass", graphs.why_left_alone(trained))
    graphs.accelerate(trained)


def _end_training(trainer: Any) -> None:
    graphs.drop(_network(trainer.model))


def _capture_prediction(predictor: Any) -> None:
    graphs.accelerate(_predicting_network(predictor))


# By event. Training also starts after resuming. A trainer hands its callbacks to its validator.
_CALLBACKS: dict[str, Callback] = {
    "on_train_start": _on_train_start,
    "on_val_start": nms.accelerate,
    "on_predict_start": nms.accelerate,
}
_CAPTURE_CALLBACKS: dict[str, Callback] = {
    "on_train_start": _capture_training,
    "on_train_end": _end_training,
    "on_predict_start": _capture_prediction,
}


def _has(model: Model, callbacks: dict[str, Callback]) -> bool:
    return _is_yolo(model) and all(callback in model.callbacks.get(event, ()) for event, callback in callbacks.items())


def _set(model: Model, callbacks: dict[str, Callback], wanted: bool) -> None:
    for event, callback in callbacks.items():
        is_there = callback in model.callbacks.get(event, ())
        if wanted and not is_there:
            model.add_callback(event, callback)
        elif is_there and not wanted:
            model.callbacks[event].remove(callback)


def _networks_in_use(model: Model) -> dict[str, Model]:
    """By path, the networks that may have graphs."""
    if not _is_yolo(model):
        return {"model": _network(model)}
    return {
        "trainer": _network(getattr(getattr(model, "trainer", None), "model", None)),
        "predictor": _predicting_network(getattr(model, "predictor", None)),
    }


def recognises(model: Model) -> bool:
    return _network(model) is not None


def accelerate(model: Model, capture: bool = False) -> Report:
    if not _is_yolo(model):
        network.accelerate(_network(model), capture)
    else:
        _set(model, _CALLBACKS, wanted=True)
        _set(model, _CAPTURE_CALLBACKS, wanted=capture)
        if not capture:
            graphs.restore(_networks_in_use(model)["predictor"])
    return _report(model, capture)


def restore(model: Model) -> None:
    if _is_yolo(model):
        _set(model, _CALLBACKS, wanted=False)
        _set(model, _CAPTURE_CALLBACKS, wanted=False)
        nms.restore(getattr(model, "predictor", None))
        nms.restore(getattr(getattr(model, "trainer", None), "validator", None))
    for part in (_network(model), *_networks_in_use(model).values()):
        if part is not None:
            network.restore(part)


def report(model: Model) -> Report:
    """Until a `YOLO` trains, this tells what its callbacks would do."""
    return _report(model, capture=_has(model, _CAPTURE_CALLBACKS))


def _report(model: Model, capture: bool) -> Report:
    has_callbacks = _has(model, _CALLBACKS)
    is_training = network.is_accelerated(_network(model))
    if _is_yolo(model) and not (has_callbacks or is_training):
        return Report([], {"criterion": NOT_ACCELERATED}, {})
    outcome = network.report(_network(model), has_callbacks and not is_training, capture)
    if has_callbacks:
        _add_nms(outcome, model)
    statuses = {path: graphs.status(part) for path, part in _networks_in_use(model).items()}
    return outcome._replace(replays={path: status for path, status in statuses.items() if status})


def _add_nms(outcome: Report, model: Model) -> None:
    runners = getattr(model, "task_map", {}).get(model.task)
    if model.task == "obb":
        outcome.add("nms", "its boxes are rotated")
    elif runners and model.task in _TASKS_WITH_NMS and not rtdetr.recognises(_network(model)):
        outcome.add("nms", nms.reason_for(runners["validator"]) or nms.reason_for(runners["predictor"]))
