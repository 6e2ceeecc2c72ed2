"""Finding the images in folders."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from la_jax import demo
from la_jax.errors import ImageError
from la_jax.processing.frames import is_video
from la_jax.runs import ledger

log = logging.getLogger(__name__)

# What counts as an image inside a folder. A file named outright is judged by its content.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """`paths`, with each folder replaced by the images in and below it, in order of name."""
    found = []
    for given in paths:
        path = demo.resolve(given, demo.SAMPLE)
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
            found.append(path)
            continue
        written: set[str] = set()
        files = list(_files_below(path, (), written))
        images = [Path(file) for file in files if file[file.rfind(".") :].lower() in SUFFIXES]
        originals = [image for image in images if str(image) not in written]
        if 0 < len(originals) < len(images):  # a folder of nothing else was named for them
            log.info("Leaving out %d images that la-jax wrote.", len(images) - len(originals))
            images = originals
        if videos := sum(is_video(file) and str(Path(file)) not in written for file in files):
            log.warning(
                "%s also holds %d videos, which are read only if you name them.", path, videos
            )
        if not images:
            raise ImageError(f"{path} holds no images: give a folder of JPEGs, PNGs or such.")
        found += images
    return found


def _files_below(folder: Path, ancestors: tuple[Path, ...], written: set[str]) -> Iterator[str]:
    """Links are followed, unless they lead back up. Our own files are also added to `written`."""
    real = folder.resolve()
    if any(real == above or real in above.parents for above in ancestors):
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        log.warning("Cannot look into %s (%s), so its images are left out.", folder, error.strerror)
        return
    written.update(map(str, ledger.Ledger(folder).untouched()))
    for entry in entries:
        # Hidden names include the "._photo.jpg" companions that macOS leaves in archives.
        if entry.name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and os.path.isdir(entry)):  # noqa: PTH112
            yield from _files_below(folder / entry.name, (*ancestors, real), written)
        else:
            yield entry.path
