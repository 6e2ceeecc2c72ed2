"""Ctrl-C and SIGTERM: never swallowed, never a traceback, and never in the middle of saving.

This file imports next to nothing, so that a command can call `exit_when_interrupted` first of all.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_RETRY = 0.05  # seconds
_PATIENCE = 10  # seconds after the first signal, from when another one ends the process at once

_saving = threading.Event()


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.status = 128 + number  # as a shell reports it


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
            if time.monotonic() - raised[0] > _PATIENCE and not _saving.is_set():
                _exit(number)
        elif _saving.is_set() or _is_importing(frame):  # an import would hide it, or break on it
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

    is_main = threading.current_thread() is threading.main_thread()
    wanted = [n for n in numbers if is_main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    hook, sys.unraisablehook = sys.unraisablehook, on_unraisable
    before = [signal.signal(number, handle) for number in wanted]
    try:
        yield
    finally:
        is_over.set()
        sys.unraisablehook = hook
        for number, handler in zip(wanted, before, strict=True):
            signal.signal(number, handler)


@contextmanager
def saving() -> Iterator[None]:
    """Signals wait until the block ends."""
    _saving.set()
    try:
        yield
    finally:
        _saving.clear()


def _is_importing(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


def _exit(number: int) -> None:
    try:
        os.write(2, b"Interrupted.\n")
    finally:
        os._exit(128 + number)
