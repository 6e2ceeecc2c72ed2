"""Writing files so that a failure loses nothing."""

import contextlib
import itertools
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from la_jax.errors import OutputError

_PARTIAL = ".partial-"


def check_writable(path: Path) -> None:
    """Fail now, not after minutes of work, if the file `path` cannot be written."""
    with writing_to(path):
        if path.is_dir():
            raise OutputError(f"{path} is a folder: give the name of a file.")
        if not is_stream(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.resolve().parent).close()


@contextlib.contextmanager
def atomic(path: Path, commit: Callable[[Path, Path], object] = Path.replace) -> Iterator[Path]:
    """Give a scratch path, for a file or a folder, that becomes `path` if the block succeeds.

    It gets the permissions of what it replaces. `commit(draft, target)` makes the move.
    """
    with writing_to(path), contextlib.ExitStack() as cleanup:
        if is_stream(path):
            yield path
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=_scratch_prefix(target.name), dir=target.parent))
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        draft = scratch / target.name
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        with contextlib.suppress(OSError):  # there may be nothing yet, or no permissions on FAT
            if target.is_dir() == draft.is_dir():
                shutil.copymode(target, draft)
        commit(draft, target)


def clear_leftovers(folder: Path, names: Collection[str] | None = None) -> None:
    """Remove the drafts that a killed process left of these files, or of any, in `folder`."""
    found = list(folder.glob(f"{_PARTIAL}*"))
    prefixes = tuple(map(_scratch_prefix, names or ())) if found else ()
    for scratch in found:
        if names is None or scratch.name.startswith(prefixes):
            shutil.rmtree(scratch, ignore_errors=True)


def free_name(path: Path, suffix: str) -> Path:
    """`path` with `suffix` added and, if that exists, a number."""
    stem = _shortened(path.name)
    options = (path.with_name(f"{stem}{suffix}{n if n > 1 else ''}") for n in itertools.count(1))
    return next(option for option in options if not os.path.lexists(option))


def name_beside(path: Path, suffix: str) -> Path:
    """A hidden file that belongs to `path`."""
    return path.with_name(f".{_shortened(path.name)}{suffix}")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """The system's refusal becomes one line. A reader that has left a pipe is no failure."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: OSError) -> OutputError:
    cause = error.strerror or error
    return OutputError(f"Cannot write {path} ({cause}): choose a writable place with free space.")


def is_stream(path: Path) -> bool:
    """Devices and pipes, such as /dev/stdout, must be written in place and never replaced."""
    return path.is_char_device() or path.is_fifo()


def in_bytes(count: int) -> str:
    if count >= 10**9:
        return f"{count / 10**9:.2f} GB"
    return f"{count / 10**6:.1f} MB" if count >= 10**6 else f"{count / 10**3:.1f} kB"


def _scratch_prefix(name: str) -> str:
    return f"{_PARTIAL}{zlib.crc32(os.fsencode(name)):08x}-"


def _shortened(name: str) -> str:
    """File names end at 255 bytes, so leave room for a suffix."""
    encoded = os.fsencode(name)
    return name if len(encoded) < 200 else f"{name[:40]}-{zlib.crc32(encoded):08x}"
