"""`tridet train`. Its flags are the fields of `TrainConfig`."""

from __future__ import annotations

import argparse
import dataclasses
import os
from typing import Any, Literal, get_args, get_origin

from tridet import models
from tridet.cli.config_file import read_config
from tridet.cli.output import print_line, print_scores
from tridet.training import TrainConfig, train
from tridet.training.config import setting_types
from tridet.training.fields import merged

_METAVARS = {"data": "PATH", "model": "NAME", "out": "DIR", "init": "FILE", "model_options": "KEY=VALUE"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --data PATH [--model NAME] [--epochs N] [--out DIR] [--resume] [--config FILE] [options]"
    parser.epilog = f"Models: {', '.join(models.NAMES)}. The defaults shown are the small recipe's."
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, with its own settings")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    parser.add_argument("--config", metavar="FILE", help="settings in YAML, JSON or TOML; flags take precedence")
    group = parser.add_argument_group("settings")
    for setting in dataclasses.fields(TrainConfig):
        hint, about = setting_types()[setting.name], setting.metadata["help"]
        options: dict[str, Any] = {"metavar": _METAVARS.get(setting.name, "VALUE")}
        if hint is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(hint) is Literal:
            options = {"choices": get_args(hint)}
        elif get_origin(hint) in (tuple, dict):
            options |= {"nargs": "+", "action": "extend"}
        if isinstance(setting.default, str | int | float):
            about += f" (default: {setting.default})"
        group.add_argument(f"--{setting.name.replace('_', '-')}", default=argparse.SUPPRESS, help=about, **options)


def settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given: the config file's, and over them the flags."""
    flags = {name: value for name, value in vars(arguments).items() if name in setting_types()}
    for name, value in flags.items():
        if isinstance(value, list):
            flags[name] = _nested(value) if name == "model_options" else " ".join(value)
    from_file = {} if arguments.config is None else read_config(arguments.config)
    if "epochs" in flags or "steps" in flags:
        from_file = {name: value for name, value in from_file.items() if name not in ("epochs", "steps")}
    return merged(from_file, flags)


def run(arguments: argparse.Namespace) -> None:
    result = train(resume=arguments.resume, overwrite=arguments.overwrite, **settings_of(arguments))
    if int(os.environ.get("RANK", 0)) > 0:
        return
    if result.step < result.steps:
        print_line(f"Paused at step {result.step} of {result.steps} in {result.checkpoint}; continue with --resume")
        return
    if result.evaluation is not None:
        print_scores(result.evaluation.scores, result.evaluation.proposal_recall)
    print_line(f"The model is {result.checkpoint}; its log and curves are beside it")


def _nested(assignments: list[str]) -> dict[str, Any]:
    """["a.b=1"] as {"a": {"b": "1"}}."""
    options: dict[str, Any] = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(f"--model-options takes KEY=VALUE, as in fcos.center_radius=2.5, got {assignment!r}")
        value: Any = text
        for key in reversed(path.split(".")):
            value = {key: value}
        options = merged(options, value)
    return options
