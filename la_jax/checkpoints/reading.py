"""Getting at a checkpoint's bytes, and saying what is wrong with them."""

import json
import math
import mmap
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from la_jax.errors import CheckpointError
from la_jax.formats import Format, Tensor

MAX_TEXT_BYTES = 100_000_000  # of a header or a JSON file; safetensors' own limit
MAX_TENSORS = 2**16

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 100


def quoted(value: object) -> str:
    """Something that a file said, made short and safe for one line of a terminal."""
    return _SHORT.repr(value)


def damaged(source: object, problem: str) -> CheckpointError:
    return CheckpointError(f"{source} {problem}: download or convert the checkpoint again.")


def map_file(path: Path) -> mmap.mmap:
    """The whole file, read-only. No page is read until it is used."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise damaged(path, "is missing" if not path.exists() else "is not an ordinary file")
        if not path.stat().st_size:
            raise damaged(path, "is empty")
        with path.open("rb") as file:
            start = file.read(64)
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise cannot_read(path, error) from error
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise CheckpointError(
            f"{path} is a web page: download the file itself (/resolve/ in a Hub link, not /blob/)."
        )
    return mapped


def cannot_read(path: object, error: OSError) -> CheckpointError:
    cause = error.strerror or error
    return CheckpointError(f"Cannot read {path} ({cause}): check the path and its permissions.")


def read_text(path: Path) -> str:
    with map_file(path) as mapped:
        if len(mapped) > MAX_TEXT_BYTES:
            raise damaged(path, f"is over {MAX_TEXT_BYTES // 10**6} MB long")
        try:
            return mapped[:].decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise damaged(path, "is not UTF-8 text") from error


def parse_object(source: object, text: str | bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(source, f"holds broken JSON ({str(error)[:100]})") from error
    if not isinstance(parsed, dict):
        raise damaged(source, "holds no JSON object")
    return parsed


def release(view: NDArray[Any]) -> None:
    """Let go of the pages of the mapped file under `view`. They are read again when used.

    All of them, because touching one page also maps its neighbours.
    """
    owner: Any = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and not view.flags.writeable:
        owner.madvise(mmap.MADV_DONTNEED)


class Extent(NamedTuple):
    """Where a header says that a tensor lies in its file."""

    name: str
    format: Format
    shape: tuple[int, ...]
    start: int

    @property
    def size(self) -> int:
        return self.format.byte_count(math.prod(self.shape))


def cut_tensors(path: Path, mapped: mmap.mmap, extents: Iterable[Extent]) -> dict[str, Tensor]:
    """Views of the mapped file, once each is known to lie inside it and clear of the others."""
    whole = np.ndarray(len(mapped), np.uint8, buffer=mapped)
    tensors: dict[str, Tensor] = {}
    end = 0
    for extent in sorted(extents, key=lambda extent: extent.start):
        name, kind, shape, start = extent
        if name in tensors:
            raise damaged(path, f"lists the tensor {quoted(name)} twice")
        if not shape or min(shape) < 1 or shape[-1] % kind.block_weights:
            raise damaged(path, f"gives {quoted(name)} the impossible {kind.name} shape {shape}")
        if start < end:
            raise damaged(path, f"lays {quoted(name)} over another tensor")
        end = start + extent.size
        if end > len(whole):
            raise damaged(path, f"is cut short ({len(whole):,} bytes; {quoted(name)} ends later)")
        tensors[name] = Tensor(kind, shape, whole[start:end])
    return tensors
