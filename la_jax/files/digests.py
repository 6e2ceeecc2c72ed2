"""Knowing files by their content."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from la_jax.errors import OutputError
from la_jax.files.paths import cache_folder
from la_jax.files.writing import write_text

_LARGE = 2**27  # bytes; hashing a checkpoint takes seconds, so its digest is remembered


def content_digest(files: Iterable[Path]) -> str:
    """The same for the same contents, whatever the files' names and order."""
    return hashlib.sha256(bytes.fromhex("".join(sorted(map(_remembered, files))))).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_status(path: Path) -> list[int]:
    """It differs after any write, even one that keeps the size and sets the old time again."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _remembered(path: Path) -> str:
    status = file_status(path)
    if status[0] < _LARGE:
        return file_digest(path)
    note = cache_folder() / "digests" / "-".join(map(str, status))
    with contextlib.suppress(OSError):
        if len(digest := note.read_text("ascii", "ignore")) == 64:
            return digest
    digest = file_digest(path)
    with contextlib.suppress(OutputError):
        write_text(note, digest)
    return digest
