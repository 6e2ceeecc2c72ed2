"""The detect command's outputs. Each keeps the results so far if the run ends early."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image
from tqdm import tqdm

from la_jax.errors import OutputError
from la_jax.files import atomic, cannot_write, write_text


class JsonLines:
    """Records, one a line and flushed at once, to a file or to stdout."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.file: BinaryIO | None = None

    def write(self, record: dict[str, Any]) -> None:
        line = json.dumps(record) + "\n"
        try:
            if self.path:
                self._append(self.path, line)
            else:
                tqdm.write(line, sys.stdout, end="")
                sys.stdout.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(self.path or Path("stdout"), error) from error

    def close(self) -> None:
        if self.file:
            self.file.close()

    def _append(self, path: Path, line: str) -> None:
        if self.file is None:
            if path.is_file():
                # An earlier run's results give way only to a line that is safely written.
                write_text(path, line)
                line = ""
            self.file = path.open("ab", buffering=0)
        with _all_or_nothing(self.file):
            data = line.encode()
            while data:
                data = data[self.file.write(data) :]


def save_image(image: Image.Image, path: Path) -> None:
    """Write an image in the format that its suffix names, or else as PNG."""
    kind = Image.registered_extensions().get(path.suffix.lower())
    with atomic(path) as draft:
        try:
            # Full colour resolution, or JPEG would smear the thin coloured lines.
            details: dict[str, Any] = {"quality": 92, "subsampling": 0} if kind == "JPEG" else {}
            image.save(draft, kind if kind in Image.SAVE else "PNG", **details)
        except ValueError as error:
            raise OutputError(f"Cannot write {path} ({error}): use .png or .jpg.") from error


@contextlib.contextmanager
def _all_or_nothing(file: BinaryIO) -> Iterator[None]:
    """Take back half a line, so that a full disk leaves a file that still parses."""
    length = os.fstat(file.fileno()).st_size
    try:
        yield
    except OSError:
        with contextlib.suppress(OSError):  # a pipe or a device cannot be cut
            file.truncate(length)
        raise
