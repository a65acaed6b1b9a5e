"""Writes docs/api.md from the docstrings of everything that tridet exports: `./dev python docs/make_api.py`."""

import ast
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ("", ".ops", ".patch", ".models", ".training", ".data", ".evaluation")
Definition = ast.FunctionDef | ast.ClassDef


def signature(function: ast.FunctionDef) -> str:
    returns = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    return f"{function.name}({ast.unparse(function.args)}){returns}"


def describe(definition: Definition, lines: list[str], indent: str = "") -> Iterator[str]:
    """Its signature and docstring and, for a class, its fields as the source has them and its public methods."""
    header = signature(definition) if isinstance(definition, ast.FunctionDef) else f"class {definition.name}"
    yield textwrap.fill(header, 120, initial_indent=indent, subsequent_indent=indent + 8 * " ")
    if docstring := ast.get_docstring(definition):
        yield textwrap.indent(docstring, indent + 4 * " ")
    for member in definition.body if isinstance(definition, ast.ClassDef) else ():
        if isinstance(member, ast.AnnAssign) and not ast.unparse(member.target).startswith("_"):
            yield from lines[member.lineno - 1 : member.end_lineno]
        elif isinstance(member, ast.FunctionDef) and (member.name in ("__init__", "__call__") or member.name[0] != "_"):
            yield from describe(member, lines, indent + 4 * " ")


def page() -> str:
    parts = ["# API reference\n\nEvery exported name, with its docstring. `docs/make_api.py` writes this page."]
    homes: dict[int, str] = {}
    for package in (importlib.import_module(f"tridet{suffix}") for suffix in PACKAGES):
        parts.append(f"## {package.__name__}\n\n{(package.__doc__ or '').splitlines()[0]}")
        for name in package.__all__:
            value = inspect.unwrap(getattr(package, name))
            if inspect.ismodule(value) or getattr(value, "__module__", "").startswith("torchvision."):
                continue
            if not (inspect.isfunction(value) or inspect.isclass(value)):
                text = f"A constant, of type `{type(value).__name__}`."
            elif id(value) in homes:
                text = f"The same as `{homes[id(value)]}`."
            else:
                homes[id(value)] = f"{package.__name__}.{name}"
                source = inspect.getsource(value)
                [definition] = ast.parse(source).body
                assert isinstance(definition, Definition)
                text = "\n".join(["```text", *describe(definition, source.splitlines()), "```"])
            parts.append(f"### {package.__name__}.{name}\n\n{text}")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
