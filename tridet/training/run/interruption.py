"""Putting off Ctrl-C and SIGTERM until the run has saved."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Self

from tridet.runtime.distributed import Ranks

_SIGNAL_STEPS = 10  # between the times that several ranks wait to ask each other about signals


class Interruption:
    """Inside its `with` block, a signal waits for `deliver()`. A second Ctrl-C acts at once."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._pending = 0  # the signal's number
        self._deferring = True
        self._handlers: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if error_type is None:
            self.deliver()

    def is_pending(self, step: int) -> bool:
        """Ranks must stop at the same step, even those that got no signal."""
        if self._ranks.size > 1 and step % _SIGNAL_STEPS:
            return False
        if number := max(self._ranks.gather(self._pending)):
            self._pending = number
        return bool(number)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """For work that has nothing to save."""
        self._deferring = False
        self.deliver()
        yield
        self._deferring = True

    def deliver(self) -> None:
        """Do what the pending signal would have done, if there is one. The program's own handler may return."""
        number = self._pending
        self._pending = 0
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        elif number:
            raise SystemExit(128 + number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        repeated = number == self._pending == signal.SIGINT
        self._pending = number
        if repeated or not self._deferring:
            self.deliver()
