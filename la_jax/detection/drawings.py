"""The annotated copies of images and videos."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from la_jax.detection.questions import Record
from la_jax.detection.sources import Source
from la_jax.drawing.annotate import Mark, annotate
from la_jax.errors import OutputError
from la_jax.files import clear_leftovers
from la_jax.processing.images import Frame
from la_jax.processing.video import is_video, write_video
from la_jax.runs.ledger import Ledger, same_origin

log = logging.getLogger("la_jax")


class Drawings:
    """`paths` has one for each source, all in or below `folder`."""

    def __init__(self, folder: Path, paths: Sequence[Path], classes: Sequence[str]) -> None:
        self.folder = folder
        self._ledger, self._paths, self._classes = Ledger(folder), paths, classes
        for parent, inside in itertools.groupby(
            sorted(paths, key=lambda p: p.parts[:-1]), lambda p: p.parent
        ):
            clear_leftovers(parent, [path.name for path in inside])

    def path(self, source: int, frame: int | None = None) -> Path:
        """A page gets its number. All of a video's frames are in one file."""
        path = self._paths[source]
        return (
            path if frame is None or is_video(path) else path.with_stem(f"{path.stem}-{frame:06}")
        )

    def lacks(self, source: int, frame: int | None, note: str) -> bool:
        path = self.path(source, frame)
        return self._ledger.note(path) != note or not path.exists()

    def write_image(self, source: int, frame: Frame, record: Record, note: str) -> None:
        """In the format that its suffix names, or else as PNG."""
        path, image = self.path(source, frame.number), self._drawn(frame, record).image
        kind = Image.registered_extensions().get(path.suffix.lower())
        # Full colour resolution, or JPEG would smear the thin coloured lines.
        details: dict[str, Any] = {"quality": 92, "subsampling": 0} if kind == "JPEG" else {}
        with self._ledger.replacing(path, note, same_origin(note)) as draft:
            try:
                image.save(draft, kind if kind in Image.SAVE else "PNG", **details)
            except ValueError as error:
                raise OutputError(f"Cannot write {path} ({error}): use .png or .jpg.") from error

    def write_video(
        self,
        source: int,
        original: Path,
        frames: Iterable[tuple[Frame, Record]],
        every: int,
        note: str,
    ) -> None:
        with self._ledger.replacing(self.path(source), note, same_origin(note)) as draft:
            write_video(draft, itertools.starmap(self._drawn, frames), original, every)
        log.info("Wrote %s", self.path(source))

    def _drawn(self, frame: Frame, record: Record) -> Frame:
        marks = [
            Mark(np.array(each.get("box") or each["point"]), each["label"], each["score"])
            for each in (*record["detections"], *record["points"])
        ]
        return replace(frame, image=annotate(frame.image, marks, self._classes))


def drawing_paths(folder: Path, sources: Sequence[Source]) -> list[Path]:
    """A folder that mirrors that of the inputs."""
    paths, used = [], set()
    for source in sources:
        # Folded, because many file systems take a.png and A.png for the same file.
        free = next(option for option in _names(source.name) if option.casefold() not in used)
        used.add(free.casefold())
        paths.append(folder / free)
    return paths


def _names(name: str) -> Iterator[str]:
    """Best first. Videos become MP4s, and all images but JPEGs become PNGs."""
    suffix = Path(name).suffix
    if suffix.lower() in (".jpg", ".jpeg", ".png", ".mp4"):
        name = name.removesuffix(suffix)
    else:
        suffix = ".mp4" if is_video(name) else ".png"
    yield name + suffix
    yield from (f"{name}-{number}{suffix}" for number in itertools.count(2))
