"""Files that grow by whole lines, so that an interruption loses at most the line being written."""

import contextlib
import json
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from la_jax.files.writing import cannot_write, is_stream

_SYNC_SECONDS = 2  # at most this much is lost when the power fails


class Journal:
    """Appends lines unbuffered, after dropping a last one that was cut short."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_file, self._synced = path, not is_stream(path), time.monotonic()
        with self._reporting():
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
        with self._reporting():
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

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(self.path, error) from error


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
