"""The input files, and how their images are read."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from la_jax.errors import ImageError
from la_jax.processing.frames import frames_of
from la_jax.processing.images import Frame, read_image
from la_jax.processing.video import is_video


class Source(NamedTuple):
    path: Path
    name: str  # relative to the folder that holds all the inputs
    is_named: bool  # given outright, and not found in a folder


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
