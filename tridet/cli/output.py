"""Results on standard output. No text is ever read as markup."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from tridet.data import printable
from tridet.evaluation import Scores


def print_line(text: str = "") -> None:
    print(printable(text))


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is text; the others are figures."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, title in enumerate(header):
        table.add_column(Text(title), justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    Console().print(table)
    print()


def print_scores(scores: Scores, proposal_recall: dict[str, float] | None = None) -> None:
    print_table(("COCO figure", "Value"), scores.figures.items())
    print_table(
        ("Class", "AP", "AP50"), ((name, ap, scores.per_class_50[name]) for name, ap in scores.per_class.items())
    )
    if proposal_recall:
        print_table(("Proposals", "Value"), proposal_recall.items())


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
