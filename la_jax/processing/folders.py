"""Finding the images in folders."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from la_jax import demo
from la_jax.errors import ImageError
from la_jax.processing.video import has_video_suffix
from la_jax.runs import history, ledger

log = logging.getLogger(__name__)

# What counts as an image inside a folder. A file named outright is judged by its content.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


def find_images(paths: Iterable[str | os.PathLike[str]], with_ours: bool = False) -> list[Path]:
    """`paths`, with each folder replaced by the images in and below it, in order of name.

    A folder that cannot be looked into stays in the list, and so fails where it is read.
    """
    found = []
    for given in paths:
        path = demo.resolve(given, demo.SAMPLE)
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
            found.append(path)
            continue
        walk = _Walk(with_ours)
        files = list(walk.files_below(path, ()))
        images = [f for f in files if f[f.rfind(".") :].lower() in SUFFIXES or f in walk.closed]
        originals = [image for image in images if not walk.is_ours(image)]
        if 0 < len(originals) < len(images):  # a folder of nothing else was named for them
            log.info("Leaving out %d images that la-jax wrote.", len(images) - len(originals))
            images = originals
        if videos := sum(has_video_suffix(file) and not walk.is_ours(file) for file in files):
            log.warning(
                "%s also holds %d videos, which are read only if you name them.", path, videos
            )
        if not images:
            raise ImageError(f"{path} holds no images: give a folder of JPEGs, PNGs or such.")
        found += map(Path, images)
    return found


class _Walk:
    def __init__(self, with_ours: bool) -> None:
        self.closed: set[str] = set()  # the folders that cannot be looked into
        self._with_ours, self._drawings, self._copies = with_ours, set[str](), set[str]()

    def is_ours(self, file: str) -> bool:
        file = file.removeprefix(f".{os.sep}")
        is_copy = bool(self._copies) and history.without_split(file) in self._copies
        return is_copy or file in self._drawings

    def files_below(self, folder: Path, ancestors: tuple[Path, ...]) -> Iterator[str]:
        """Links are followed, unless they lead back up."""
        real = folder.resolve()
        if any(real == above or real in above.parents for above in ancestors):
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            self.closed.add(str(folder))
            yield str(folder)
            return
        if not self._with_ours:
            self._drawings.update(map(str, ledger.Ledger(folder).untouched()))
        for entry in entries:
            # Hidden names include the "._photo.jpg" companions that macOS leaves in archives.
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and os.path.isdir(entry)):  # noqa: PTH112
                yield from self.files_below(folder / entry.name, (*ancestors, real))
            elif entry.name.endswith(history.SUFFIX) and not self._with_ours and entry.is_file():
                self._copies |= history.copies_in(folder / entry.name)
            else:
                yield entry.path
