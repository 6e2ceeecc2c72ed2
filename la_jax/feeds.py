"""Reading from something that may wait, such as a pipe or a queue, without waiting for it."""

import contextvars
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

Value = TypeVar("Value")

_PATIENCE = 0.02  # seconds; enough for a quick producer to fill a batch


def polled(values: Iterable[Value], ahead: int) -> Iterator[Value | None]:
    """The values, as another thread reads them, and None whenever the next has not come yet."""
    arrived: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, is_wanted = threading.Semaphore(ahead), True

    def read() -> None:
        try:
            source = iter(values)
            while room.acquire() and is_wanted:
                arrived.put((next(source), None))
        except BaseException as ending:
            arrived.put((None, ending))

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[read], name="la_jax-feed", daemon=True).start()
    try:
        while True:
            try:
                value, ending = arrived.get(timeout=_PATIENCE)
            except queue.Empty:
                yield None
                continue
            if isinstance(ending, StopIteration):
                return
            if ending:
                raise ending
            room.release()
            yield value
    finally:
        is_wanted = False
        room.release()
