"""How every command talks and ends: results on stdout, all else on stderr, no tracebacks."""

import contextlib
import gc
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

from tqdm import tqdm

from la_jax.errors import LaJaxError, is_out_of_memory
from la_jax.runs import signals

log = logging.getLogger("la_jax")


# What a shell reports for a process ended by SIGINT, SIGPIPE and SIGTERM.
INTERRUPTED = 130
PIPE_CLOSED = 141
TERMINATED = 143

_LOG_PAUSE = 30  # seconds between two lines of progress, where stderr is no terminal

Item = TypeVar("Item")


def run(command: Callable[[], int | None], quiet: bool = False, also_on: Iterable[int] = ()) -> int:
    """Call `command` and give its exit status, with any failure but a bug told in one line.

    The signals in `also_on` interrupt it as Ctrl-C does.
    """
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:  # the caller closed it
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    with (
        _messages_on_stderr(quiet),
        collecting_garbage_after(100_000),  # importing, tracing and datasets make little of it
        signals.interruptible(signal.SIGINT, *also_on),
    ):
        try:
            status = command() or 0
            sys.stdout.flush()
            return status
        except LaJaxError as error:
            log.error("%s", error)
        except KeyboardInterrupt as interruption:
            log.info("Interrupted.")
            return getattr(interruption, "status", INTERRUPTED)
        except BrokenPipeError:
            return PIPE_CLOSED
        except (MemoryError, RuntimeError, ValueError) as error:
            if not is_out_of_memory(error):
                raise
            log.error("Out of memory: lower --max-patches or --batch-size, or use a smaller model.")
        except OSError as error:
            log.error("%s: check the path, its permissions and the free space.", error)
        finally:
            _drop_unwritable_output()
        return 1


def leave(status: int) -> NoReturn:
    """End the process. A plain exit waits for what JAX is computing, which can take minutes."""
    if status in (INTERRUPTED, TERMINATED):
        os._exit(status)  # `run` has flushed the output
    gc.freeze()  # or Python would search all of JAX's objects for garbage, several times
    sys.exit(status)


def show(result: object) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # names from a dataset may not fit a plain terminal
    print(str(result).encode(encoding, "backslashreplace").decode(encoding))


def progress(iterable: Iterable[Item], total: int | None, unit: str) -> Iterator[Item]:
    """`iterable`, with a bar on stderr if it has several items. A log file gets a few lines."""
    several = (total is None or total > 1) and log.isEnabledFor(logging.INFO)
    began = told = time.monotonic()
    with tqdm(total=total, unit=unit, disable=not (several and sys.stderr.isatty())) as bar:
        for done, item in enumerate(iterable, 1):
            yield item
            bar.update()
            now = time.monotonic()
            if several and bar.disable and (done == total or now - told >= _LOG_PAUSE):
                log.info("%s", tqdm.format_meter(done, total or 0, now - began, 0, unit=unit))
                told = now


@contextlib.contextmanager
def collecting_garbage_after(objects: int) -> Iterator[None]:
    """A search for cycles is slow when there are many objects. With 0 there is no search."""
    before = gc.get_threshold()
    gc.set_threshold(objects)
    try:
        yield
    finally:
        gc.set_threshold(*before)


class _Messages(logging.Handler):
    """One line a message, written above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # with stderr gone there is nobody left to tell
            tqdm.write(prefix + " ".join(record.getMessage().splitlines()), file=sys.stderr)


@contextlib.contextmanager
def _messages_on_stderr(quiet: bool) -> Iterator[None]:
    handler, level = _Messages(), log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        with warnings.catch_warnings():
            # Pillow remarks on odd metadata and large images, and then reads them well.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _drop_unwritable_output() -> None:
    """Python flushes both streams once more as it exits, and would fail the same way again."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError), Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
