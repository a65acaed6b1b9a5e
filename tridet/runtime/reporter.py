"""Messages and a progress bar on standard error, which leaves standard output to results."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator

_LINE_SECONDS = 30  # between lines of progress where there is no terminal to draw a bar on


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Reporter:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet

    def say(self, *lines: str) -> None:
        if not self.quiet:
            print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)

    def notes(self, notes: Iterable[str]) -> None:
        for note in notes:
            self.say(f"note: {note}")

    @contextlib.contextmanager
    def bar(self, title: str) -> Iterator[Callable[..., None]]:
        """Gives a function to call with how much is done, of how much, and optionally a remark."""
        if self.quiet or not sys.stderr.isatty():
            yield self._lines(title)
            return
        from rich import progress
        from rich.console import Console

        columns = [progress.TextColumn(title, markup=False), progress.BarColumn(), progress.MofNCompleteColumn()]
        columns += [progress.TimeRemainingColumn(), progress.TextColumn("{task.description}", markup=False)]
        with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=None)
            yield lambda done, total, remark="": bar.update(task, completed=done, total=total, description=remark)

    def _lines(self, title: str) -> Callable[..., None]:
        last = time.monotonic()

        def update(done: int, total: int, remark: str = "") -> None:
            nonlocal last
            if time.monotonic() - last >= _LINE_SECONDS:
                last = time.monotonic()
                self.say(f"{title} {done}/{total}  {remark}".rstrip())

        return update
