"""Ending a run in good order on Ctrl-C, SIGTERM or SIGHUP."""

import asyncio
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from pipeline.core.errors import UsageError


class _TooEarly(BaseException):
    """No Exception, which a library would catch in order to try its request again."""


class Interruption:
    """Has the signals from a run's start to its notification, and then gives them back to the program.

    The first signal cancels the work. One that comes after the work is put off until the run is recorded.
    A second goes to the program's own handler at once, unless it is SIGHUP, which often comes twice.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._work: asyncio.Task[None] | None = None
        self._first: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not is_nohup:
                    self._handlers[number] = signal.signal(number, self._receive) or signal.SIG_DFL
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._give_back()
        if kind is _TooEarly:
            raise UsageError("The run was stopped before it had begun", "Run it again.") from None
        if self._first and not kind and self._work and not self._work.cancelled():
            signal.raise_signal(self._first)

    async def cuts_short(self, work: asyncio.Task[None]) -> bool:
        """Wait for the work, and say whether a signal ended it."""
        self._work = work
        if self._first:
            work.cancel()
        with suppress(asyncio.CancelledError):
            await work
        return work.cancelled()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        is_first, self._first = not self._first, self._first or number
        if self._work is None:  # the first request to the store may be waiting for an answer
            raise KeyboardInterrupt if number == signal.SIGINT else _TooEarly
        if not self._work.done():
            self._work.get_loop().call_soon_threadsafe(self._work.cancel)
        elif not is_first and number != signal.SIGHUP:
            self._give_back()
            signal.raise_signal(number)

    def _give_back(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
