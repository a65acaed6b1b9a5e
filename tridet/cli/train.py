"""`tridet train`. Its flags are the fields of `TrainConfig`."""

from __future__ import annotations

import argparse
import os
from typing import Any

from tridet import models
from tridet.cli.config_file import read_config
from tridet.cli.options import add_fields, given_fields
from tridet.cli.output import print_line, print_scores
from tridet.runtime.settings import merged
from tridet.training import TrainConfig, train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --data PATH [--model NAME] [--epochs N] [--out DIR] [--resume] [--config FILE] [options]"
    parser.epilog = (
        f"Models: {', '.join(models.NAMES)}. The defaults shown are the small recipe's for convolutional backbones."
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, with its own settings")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out, once this one has ended")
    parser.add_argument("--config", metavar="FILE", help="settings in YAML, JSON or TOML; flags take precedence")
    add_fields(parser, "settings", TrainConfig)


def settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given: the config file's, and over them the flags."""
    flags = given_fields(arguments, TrainConfig)
    if "model_options" in flags:
        flags["model_options"] = _nested(flags["model_options"])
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
