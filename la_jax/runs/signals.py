"""Ctrl-C and SIGTERM: never swallowed, never a traceback, and never in the middle of saving.

This file imports next to nothing, so that a command can call `exit_when_interrupted` first of all.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_RETRY = 0.05  # seconds
_PATIENCE = 10  # seconds after the first signal, from when another one ends the process at once


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number  # as a shell reports it


class Dropped(BaseException):
    """Ends a block of `Pending.droppable`. No `except Exception` on its way may keep it."""


def exit_when_interrupted() -> None:
    """For the times before and after a command's work, when there is nothing to save."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, _: _exit(number))


@contextmanager
def interruptible(*numbers: int) -> Iterator[None]:
    """The first of these signals raises `Interrupted`. More are ignored while that unwinds."""
    raised: list[float] = []
    is_over = threading.Event()

    def again_soon(number: int) -> None:
        def send() -> None:
            if not is_over.is_set():
                os.kill(os.getpid(), number)

        timer = threading.Timer(_RETRY, send)
        timer.daemon = True
        timer.start()

    def handle(number: int, frame: FrameType | None) -> None:
        if raised:
            if time.monotonic() - raised[0] > _PATIENCE:
                _exit(number)
        elif _is_importing(frame):  # an import would hide it, or break on it
            again_soon(number)
        else:
            raised.append(time.monotonic())
            raise Interrupted(number)

    def on_unraisable(event: Any) -> None:
        """Python drops an exception that is raised in a finalizer or a garbage collector's hook."""
        if isinstance(event.exc_value, Interrupted):
            raised.clear()
            again_soon(event.exc_value.status - 128)
        else:
            hook(event)

    hook, sys.unraisablehook = sys.unraisablehook, on_unraisable
    with _handling(numbers, handle, {}):
        try:
            yield
        finally:
            is_over.set()
            if sys.unraisablehook is on_unraisable:  # else a later hook stands on this one
                sys.unraisablehook = hook


class Pending:
    """The signal that waits for a block of `postponed` to end."""

    number = 0  # until there is one
    may_drop = False

    @contextmanager
    def droppable(self) -> Iterator[None]:
        """For long work that changes nothing, and that a later start can do again."""
        self.may_drop = True
        try:
            if self.number:
                raise Dropped
            yield
        finally:
            self.may_drop = False


@contextmanager
def postponed(*, only_first: bool = False) -> Iterator[Pending]:
    """Signals wait until the block ends. With `only_first`, a second one does not wait."""
    pending, before = Pending(), dict[int, Any]()

    def note(number: int, _: object) -> None:
        pending.number = pending.number or number
        # The system's default is heard even inside XLA. But a notebook must outlive its Ctrl-C.
        for each, handler in before.items() if only_first else ():
            is_python = handler is signal.default_int_handler
            signal.signal(each, handler if is_python else signal.SIG_DFL)
        if pending.may_drop:
            raise Dropped

    with _handling((signal.SIGINT, signal.SIGTERM), note, before):
        yield pending
    if pending.number:
        signal.raise_signal(pending.number)


@contextmanager
def _handling(
    numbers: Iterable[int], handler: Callable[..., None], before: dict[int, Any]
) -> Iterator[None]:
    """`before` gets the handlers that it replaces. A signal that is ignored stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    try:
        for number in numbers if is_main else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before[number] = signal.signal(number, handler)
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


def _exit(number: int) -> None:
    try:
        os.write(2, b"Interrupted.\n")
    finally:
        os._exit(128 + number)
