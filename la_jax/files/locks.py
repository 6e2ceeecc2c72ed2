"""One command at a time on an output."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from la_jax.errors import OutputError
from la_jax.files.writing import name_beside


@contextlib.contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Keep other commands from writing a file or a folder. Raises `OutputError(busy)` if one is.

    The system drops the lock when its process ends, however it ends.
    """
    import filelock

    # Never `path` itself, which `atomic` may replace. A soft lock would outlive a killed process.
    file = name_beside(Path(os.path.realpath(path)), ".lock")
    lock = filelock.FileLock(file, timeout=0, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
            stack.callback(_remove, file)  # while it is held; filelock then takes a new one
        except filelock.Timeout as error:
            raise OutputError(busy) from error
        except OSError:
            pass  # some cluster file systems have no locks: go on without one
        yield


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
