"""A job's output as it grows: by whole lines, and from one command at a time.

An interruption loses at most the line that was being written.
"""

import contextlib
import json
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from la_jax.errors import OutputError
from la_jax.files.writing import is_stream, name_beside, writing_to

_SYNC_SECONDS = 2  # at most this much is lost when the power fails


class Journal:
    """Appends lines unbuffered, after dropping a last one that was cut short."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_file, self._synced = path, not is_stream(path), time.monotonic()
        with writing_to(self.path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b" if self._is_file else "ab", buffering=0)
            if size := self._size():
                with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    whole = content.rfind(b"\n") + 1
                if whole < size:
                    self._file.truncate(whole)

    def append(self, line: str) -> int:
        """Give the offset at which the line starts. A full disk leaves none of it."""
        data, start = line.encode(), self._size()
        with writing_to(self.path):
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                with contextlib.suppress(OSError):  # a pipe or a device cannot be cut
                    self._file.truncate(start)
                raise
            if self._is_file and time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        return start

    def close(self) -> None:
        self._file.close()

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size if self._is_file else 0


def read_journal(path: Path, start: int = 0) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """The offset and the JSON object of each whole line. A damaged line gives None."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        offset = file.seek(start)
        for line in file:
            if not line.endswith(b"\n"):
                return
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            yield offset, record if isinstance(record, dict) else None
            offset += len(line)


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
