"""The `tridet` command. Each subcommand is a module with `add_arguments` and `run`, imported only when chosen."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from tridet.version import __version__

COMMANDS = {
    "demo": "train a small detector on generated shapes, with no download",
    "train": "train a detector on a COCO, Pascal VOC or YOLO data set",
    "eval": "score a checkpoint or a file of detections",
    "predict": "detect objects in images, folders of them, and videos",
    "export": "write a model as ONNX or a PyTorch program, which runs without tridet",
    "analyze": "count a data set's labels, and find the objects that a model would never learn from",
    "check": "print versions, and compare every kernel with its reference on this device",
    "tune": "compile and tune the kernels for this GPU ahead of time",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, _one_line(f"tridet: error: {message} (see {self.prog} --help)") + "\n")

    def refuse_repeated_flags(self, argv: Sequence[str]) -> None:
        """argparse keeps only a flag's last value, in silence. Flags that collect their values may repeat."""
        flags = [word.partition("=")[0] for word in takewhile(lambda word: word != "--", argv)]
        for action in self._actions:
            repeats = sum(flag in action.option_strings for flag in flags) > 1
            if repeats and not isinstance(action, argparse._AppendAction):
                self.error(f"{'/'.join(action.option_strings)} is given more than once")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names come in every script
    parser = _Parser(prog="tridet", description="Fast FCOS and Faster R-CNN, on Triton kernels.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tridet {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    parsers = {
        name: subparsers.add_parser(
            name, help=about, description=about[0].upper() + about[1:] + ".", allow_abbrev=False
        )
        for name, about in COMMANDS.items()
    }
    try:
        if not argv or argv[0] not in COMMANDS:
            parser.parse_args(argv or ["--help"])
            parser.error("the command must come first")
        command = importlib.import_module(f"{__name__}.{argv[0]}")
        command.add_arguments(parsers[argv[0]])
        parsers[argv[0]].refuse_repeated_flags(argv[1:])
        with _warnings_as_notes():
            status = command.run(parsers[argv[0]].parse_args(argv[1:])) or 0
        sys.stdout.flush()
        return status
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        return _fail(f"error: this command needs the package {error.name}, which is not installed")
    except (ImportError, ValueError, OSError, FloatingPointError) as error:
        return _fail(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(w in str(error) for w in ("out of memory", "allocate memory")):
            raise
        return _fail(
            "error: out of memory: lower --batch-size or --min-size, or train with --accumulate or --no-capture"
        )


@contextlib.contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """tridet's own warnings are printed without Python's file names and source lines."""
    package = Path(__file__).parents[1]
    show_raw = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], filename: str, *place: Any, **more: Any) -> None:
        if package in Path(filename).parents:
            print(_one_line(f"note: {message}"), file=sys.stderr)
        else:
            show_raw(message, category, filename, *place, **more)

    with warnings.catch_warnings():  # which puts `showwarning` back
        warnings.showwarning = show
        yield


def _fail(message: str, status: int = 1) -> int:
    print(_one_line(f"tridet: {message}"), file=sys.stderr)
    return status


def _one_line(message: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in " ".join(message.split()))
