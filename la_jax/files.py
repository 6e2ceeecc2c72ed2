"""Where la_jax keeps files, and writing them so that a failure loses nothing."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import platformdirs

from la_jax.errors import OutputError


def cache_folder() -> Path:
    """For what la_jax can make again."""
    return Path(os.environ.get("LA_JAX_CACHE") or platformdirs.user_cache_dir("la_jax"))


def content_digest(files: Iterable[Path]) -> str:
    """The same for the same contents, whatever the files' names and order."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def source_digest() -> str:
    """Of la_jax's own code for answering. An edit changes it, but so does an upgrade."""
    package = Path(__file__).parent
    patterns = (
        "model/*.py",
        "ops/*.py",
        "decoding/*.py",
        "processing/*.py",
        "modes.py",
        "prompts.py",
    )
    return content_digest(path for pattern in patterns for path in package.glob(pattern))


def check_writable(path: Path) -> None:
    """Fail now, not after minutes of work, if the file `path` cannot be written."""
    try:
        if path.is_dir():
            raise OutputError(f"{path} is a folder: give the name of a file.")
        if not _is_stream(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise cannot_write(path, error) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Give a scratch path, for a file or a folder, that becomes `path` if the block succeeds."""
    scratch = None
    try:
        if _is_stream(path):
            yield path
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=target.parent))
        draft = scratch / target.name
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        draft.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Keep other commands from writing a file or a folder. Raises `OutputError(busy)` if one is.

    The system drops the lock when its process ends, however it ends.
    """
    import filelock

    # A soft lock is a file's mere presence, which a killed process would leave behind.
    lock = filelock.FileLock(lock_file(path), timeout=0, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except filelock.Timeout as error:
            raise OutputError(busy) from error
        except OSError:
            pass  # some cluster file systems have no locks: go on without one
        yield


def lock_file(path: Path) -> Path:
    """Never `path` itself, which `atomic` may replace while it is locked."""
    return path / ".lock" if path.is_dir() else path.with_name(f".{path.name}.lock")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def cannot_write(path: Path, error: OSError) -> OutputError:
    cause = error.strerror or error
    return OutputError(f"Cannot write {path} ({cause}): choose a writable place with free space.")


def _is_stream(path: Path) -> bool:
    """Devices and pipes, such as /dev/stdout, must be written in place and never replaced."""
    return path.is_char_device() or path.is_fifo()
