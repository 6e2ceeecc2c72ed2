"""A job's input files, which may still be arriving on stdin, and the frames in them."""

import codecs
import io
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from la_jax import demo
from la_jax.errors import ImageError, OptionError
from la_jax.feeds import polled
from la_jax.processing.folders import find_images
from la_jax.processing.frames import frames_of
from la_jax.processing.images import Frame, read_image
from la_jax.processing.video import is_video

_PATHS_AHEAD = 4096
_LIST_SECONDS = 1  # a list that ends sooner is checked as a whole, before the model loads


class InputFile(NamedTuple):
    path: Path
    name: str  # relative to the folder that holds all the inputs
    is_named: bool  # given outright, and not found in a folder
    is_video: bool


class InputFiles(list[InputFile]):
    """The input files. While `arriving` is set, more may come.

    A file that is given twice counts once. One that arrives again later is answered again.
    """

    def __init__(self, given: Iterable[str | Path]) -> None:
        self.arriving: Iterator[str | None] | None = None  # None while the next has not come
        self.root = ""  # the folder that holds them all
        self._known: dict[str, int] = {}  # the indices, by name
        inputs = [demo.resolve(path, demo.SAMPLE) for path in given]
        self._add(inputs, find_images(inputs))

    def indices(self) -> Iterator[int | None]:
        """Of every source, also of those to come. None while the next has not come."""
        yield from range(len(self))
        for given in self.arriving or ():
            if given is None:
                yield None
                continue
            inputs = [demo.resolve(given, demo.SAMPLE)]
            try:
                paths = find_images(inputs)
            except ImageError:  # a folder without images then fails in its turn
                paths = inputs
            yield from self._add(inputs, paths)
        self.arriving = None

    def _add(self, inputs: list[Path], paths: list[Path]) -> list[int]:
        folders = {path if os.path.isdir(path) else path.parent for path in inputs}  # noqa: PTH112
        root = os.path.commonpath([*map(os.path.abspath, folders), *filter(None, [self.root])])
        if root != self.root:
            names = relative_to(root, [source.path for source in self])
            self[:] = (old._replace(name=name) for old, name in zip(self, names, strict=True))
            self.root, self._known = root, {name: at for at, name in enumerate(names)}
        named, names = set(inputs), relative_to(root, paths)
        for name, path in zip(names, paths, strict=True):
            if self._known.setdefault(name, len(self)) == len(self):
                self.append(
                    InputFile(path, name, is_named := path in named, is_named and is_video(path))
                )
        return [self._known[name] for name in names]


@dataclass(frozen=True)
class Reading:
    all_frames: bool = False
    every: int = 1
    allow_truncated: bool = False

    def has_frames(self, source: InputFile) -> bool:
        return self.all_frames or source.is_video

    def frames(
        self, source: InputFile, wanted: Callable[[int], bool] = lambda _: True
    ) -> Iterator[Frame]:
        """`wanted` chooses among the frames' numbers. An ordinary image counts as frame 0."""
        path = source.path
        if not source.is_named and os.path.isdir(path):  # noqa: PTH112
            raise ImageError(f"Cannot look into the folder {path}: make it readable.")
        if not source.is_named and path.exists() and not path.is_file():  # a pipe would block
            raise ImageError(f"{path} is a pipe or a device, not an image: remove it.")
        if self.has_frames(source):
            yield from frames_of(
                path, lambda n: n % self.every == 0 and wanted(n), self.allow_truncated
            )
        elif wanted(0):
            yield Frame(read_image(path, self.allow_truncated), str(path))


def relative_to(folder: str | Path, paths: Sequence[Path]) -> list[str]:
    """Not resolved: a dataset of links is known by the names of the links."""

    @cache
    def prefix(parent: str) -> str:
        relative = Path(os.path.relpath(parent or ".", folder)).as_posix()
        return "" if relative == "." else f"{relative}/"

    return [prefix(parent) + name for parent, name in map(os.path.split, paths)]


def find_inputs(given: list[str], needs_all: bool) -> InputFiles:
    """The paths on stdin are taken as they come, unless the job `needs_all` before it starts."""
    if "-" not in given or Path("-").exists():
        return InputFiles(given)
    place, listed = given.index("-"), []
    before, after = given[:place], [path for path in given[place:] if path != "-"]
    arriving = polled(_from_stdin(), ahead=_PATHS_AHEAD)
    deadline = time.monotonic() + _LIST_SECONDS
    for path in arriving:
        listed += [path] if path else []
        if listed and not needs_all and (path is None or time.monotonic() > deadline):
            sources = InputFiles([*before, *listed])
            sources.arriving = itertools.chain(arriving, after)
            return sources
    if not listed:
        raise OptionError("--input - found no paths on stdin: give one on each line.")
    return InputFiles([*before, *listed, *after])


def _from_stdin() -> Iterator[str]:
    """One on each line, or separated by zero bytes as `find -print0` gives them."""
    # Unbuffered, since Python cannot end while a thread waits on a buffer.
    stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if sys.stdin else io.BytesIO()
    rest, has_zeros = b"", False
    for data in itertools.chain(iter(lambda: stream.read(2**16), b""), [None]):
        has_zeros |= b"\0" in (data or b"")
        *lines, rest = re.split(b"\0" if has_zeros else b"[\r\n]", rest + (data or b""))
        for line in filter(bytes.strip, lines if data else [rest]):
            yield os.fsdecode(line.removeprefix(codecs.BOM_UTF8))
