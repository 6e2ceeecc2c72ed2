"""The input files, and how their images are read."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from la_jax import demo
from la_jax.errors import ImageError
from la_jax.processing.folders import find_images
from la_jax.processing.frames import frames_of
from la_jax.processing.images import Frame, read_image
from la_jax.processing.video import is_video


class Source(NamedTuple):
    path: Path
    name: str  # relative to the folder that holds all the inputs
    is_named: bool  # given outright, and not found in a folder


class Sources(list[Source]):
    """The input files. While `arriving` is set, more may come. A file given twice counts once."""

    def __init__(self, given: Iterable[str | Path]) -> None:
        self.arriving: Iterator[str | None] | None = None  # None while the next has not come
        self._root, self._known = "", set[str]()
        inputs = [demo.resolve(path, demo.SAMPLE) for path in given]
        self._add(inputs, find_images(inputs))

    def indices(self) -> Iterator[int | None]:
        """Of every source, also of those to come. None while the next has not come."""
        yield from range(len(self))
        for given in self.arriving or ():
            before, inputs = len(self), [demo.resolve(given, demo.SAMPLE)] if given else []
            try:
                self._add(inputs, find_images(inputs))
            except ImageError:  # a folder without images then fails in its turn
                self._add(inputs, inputs)
            yield from range(before, len(self)) or [None]
        self.arriving = None

    def _add(self, inputs: list[Path], paths: list[Path]) -> None:
        folders = {path if os.path.isdir(path) else path.parent for path in inputs}  # noqa: PTH112
        root = os.path.commonpath([*map(os.path.abspath, folders), *filter(None, [self._root])])
        if root != self._root:
            names = relative_to(root, [source.path for source in self])
            self[:] = (old._replace(name=name) for old, name in zip(self, names, strict=True))
            self._root, self._known = root, set(names)
        named = set(inputs)
        for name, path in zip(relative_to(root, paths), paths, strict=True):
            if name not in self._known:
                self._known.add(name)
                self.append(Source(path, name, path in named))


@dataclass(frozen=True)
class Reading:
    all_frames: bool = False
    every: int = 1
    allow_truncated: bool = False

    def has_frames(self, source: Source) -> bool:
        return self.all_frames or is_video(source.path)

    def frames(
        self, source: Source, wanted: Callable[[int], bool] = lambda _: True
    ) -> Iterator[Frame]:
        """`wanted` chooses among the frames' numbers. An ordinary image counts as frame 0."""
        path = source.path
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
