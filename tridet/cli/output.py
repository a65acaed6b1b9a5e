"""Results on standard output. No text is ever read as markup."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tridet.data import printable
from tridet.evaluation import Counts, OperatingPoint, Scores, VOC07Scores

_CONFUSIONS_SHOWN = 3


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


def print_scores(
    scores: Scores, proposal_recall: dict[str, float] | None = None, min_score: float | None = None
) -> None:
    """Precision, recall, F1 and confusions are those of `scores.at(min_score)`."""
    point = scores.at(min_score)
    print_table(("COCO figure", "Value"), scores.figures.items())
    print_table(
        ("Class", "AP", "AP50", "Precision", "Recall", "F1"),
        (
            (name, scores.per_class[name], scores.per_class_50[name], counts.precision, counts.recall, counts.f1)
            for name, counts in point.per_class.items()
        ),
    )
    print_line(f"Precision, recall and F1 are at IoU 0.5, for scores from {point.min_score}")
    print_counts("All classes", point.overall)
    if scores.threshold is None:
        print_line("No detection is a true positive, so no threshold is suggested")
    else:
        print_line(f"The suggested threshold, which gives the best F1, is {scores.threshold}")
    _print_confusions(point)
    print_line()
    if proposal_recall:
        print_table(("Proposals", "Value"), proposal_recall.items())


def print_counts(subject: str, counts: Counts) -> None:
    ratios = f"precision {_cell(counts.precision)}, recall {_cell(counts.recall)}, F1 {_cell(counts.f1)}"
    mistakes = f"false positives {counts.false_alarms}, false negatives {counts.misses}"
    print_line(f"{subject}: {ratios} (true positives {counts.hits}, {mistakes})")


def print_voc07(scores: VOC07Scores) -> None:
    print_table(("Class", "VOC07 AP"), scores.per_class.items())
    print_line(f"VOC07 mAP, of 11 points at IoU 0.5: {_cell(scores.mean_ap)}")


def _print_confusions(point: OperatingPoint) -> None:
    names = list(point.per_class)
    background = len(names)
    cells = Counter({cell: n for cell, n in point.confusions.items() if cell[0] != cell[1] and background not in cell})
    commonest = cells.most_common(_CONFUSIONS_SHOWN)
    if texts := [f"{names[truth]} as {names[detected]} ({count})" for (truth, detected), count in commonest]:
        print_line(f"Detected as another class most often: {', '.join(texts)}")


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
