"""Putting off Ctrl-C and SIGTERM until the run has saved."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Interruption:
    """Inside `deferred()`, a signal only sets `pending`, until `deliver()`. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.pending = 0  # the signal's number
        self._deferring = False
        self._handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():  # no other thread gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._handle)
        try:
            self._deferring = True
            yield
            self.deliver()
        finally:
            for handled, handler in self._handlers.items():
                signal.signal(handled, handler)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """For work that has nothing to save."""
        self._deferring = False
        self.deliver()
        yield
        self._deferring = True

    def deliver(self) -> None:
        """Do what the pending signal would have done, if there is one. The program's own handler may return."""
        number = self.pending
        self.pending = 0
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        elif number:
            raise SystemExit(128 + number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        repeated = number == self.pending == signal.SIGINT
        self.pending = number
        if repeated or not self._deferring:
            self.deliver()
