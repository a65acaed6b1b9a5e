"""Flags: those that are the fields of a dataclass, and those that several commands share."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tridet.inference.step import Adjustments
from tridet.models.weights.starting_points import TORCHVISION
from tridet.runtime.devices import Precision
from tridet.runtime.settings import checked

CHECKPOINT_HELP = "a model.safetensors or its folder; or, for COCO's classes, " + " or ".join(TORCHVISION)
_METAVARS = {"data": "PATH", "out": "DIR", "init": "FILE_OR_NAME", "model_options": "KEY=VALUE"}
_METAVARS |= dict.fromkeys(("model", "train_split", "val_split"), "NAME")


def add_fields(parser: argparse.ArgumentParser, title: str, config: type) -> None:
    """A flag for each field. Their values stay text, for `settings.checked` to convert."""
    group = parser.add_argument_group(title)
    hints = get_type_hints(config)
    for setting in dataclasses.fields(config):
        hint = hints[setting.name]
        options: dict[str, Any] = {"metavar": _METAVARS.get(setting.name, "VALUE")}
        if hint in (bool, bool | None):
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(hint) is Literal:
            options = {"choices": get_args(hint)}
        elif get_origin(hint) in (tuple, dict):
            options |= {"nargs": "+", "action": "extend"}
        elif hint == tuple[int, int] | None:
            options = {"nargs": 2, "metavar": ("LOW", "HIGH")}
        about = setting.metadata["help"]
        if isinstance(setting.default, str | int | float) and "(default" not in about:
            about += f" (default: {setting.default})"
        group.add_argument(f"--{setting.name.replace('_', '-')}", default=argparse.SUPPRESS, help=about, **options)


def given_fields(arguments: argparse.Namespace, config: type) -> dict[str, Any]:
    """Those flags of `add_fields` that were given."""
    names = [setting.name for setting in dataclasses.fields(config)]
    return {name: value for name, value in vars(arguments).items() if name in names}


def add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, "changing the model's own settings", Adjustments)
    group = parser.add_argument_group("running the model")
    group.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: a CUDA GPU, if any)")
    group.add_argument("--precision", default="auto", choices=get_args(Precision), help="auto is fp32 on a CPU")
    group.add_argument("--batch-size", type=int, default=4, metavar="N", help="images or tiles at once (default: 4)")
    group.add_argument("--workers", type=int, metavar="N", help="threads that decode images")
    group.add_argument("--compile", action="store_true", help="compile the model with torch.compile")
    group.add_argument("--capture", action="store_true", help="replay the model as one CUDA graph per batch shape")


def inference_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those flags as the keywords of `run_model`."""
    running = {name: getattr(arguments, name) for name in ("precision", "batch_size", "workers", "compile", "capture")}
    return running | checked(given_fields(arguments, Adjustments), Adjustments)


def check_min_score(min_score: float | None) -> None:
    if min_score is not None and not 0 <= min_score <= 1:
        raise ValueError(f"--min-score must be from 0 to 1, got {min_score}")
