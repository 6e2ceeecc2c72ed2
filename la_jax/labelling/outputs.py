"""Everything that a job writes, kept in step with its journal: lines, drawings and datasets."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from la_jax.data.fields import listed
from la_jax.data.formats.coco import write_coco
from la_jax.data.formats.yolo import YoloExport
from la_jax.drawing import Mark, annotate
from la_jax.errors import ImageError, OutputError
from la_jax.files import cannot_write, clear_leftovers, is_stream
from la_jax.labelling.plan import InputFile, Plan, Record, filtered
from la_jax.labelling.store import Store
from la_jax.processing.frames import frame_name, is_video, write_video
from la_jax.processing.images import Frame
from la_jax.runs.journal import Journal, read_journal
from la_jax.runs.ledger import Ledger, same_origin

log = logging.getLogger("la_jax")


_LEAST_PAUSE = 30  # seconds between two rewritings of the whole files
_MOST_SHARE = 0.05  # of the time that is spent on those


class Outputs:
    def __init__(self, plan: Plan, store: Store, settings: str) -> None:
        self._plan, self._store = plan, store
        self.failures: dict[int, list[Record]] = {}  # by source; they are tried again in every run
        self._asked, self._settings = settings, _digest([settings, repr(plan.filters)])
        self._notes: list[str] = []  # of the whole files, at each time that they were written
        self._due = 0.0
        is_file = plan.output is not None and not is_stream(plan.output)
        self._file = LinesFile(plan.output) if plan.output and is_file else None
        self._stream = None if is_file else Stream(plan.output)
        classes = plan.questions.classes
        folder = plan.annotated_folder
        self._drawings = Drawings(folder, plan.annotated, classes) if folder else None
        self._yolo = YoloExport(plan.yolo, classes, settings) if plan.yolo else None
        for path in filter(None, (plan.output, plan.coco, plan.attention)):
            clear_leftovers(path.resolve().parent, [path.resolve().name])

    @property
    def needs_every_record(self) -> bool:
        """Whether `add` must be told of those from earlier runs too."""
        return bool(self._stream or self._drawings or self._yolo)

    def lacks_image(self, source: int, record: Record) -> bool:
        """Whether an earlier run's record still has to be drawn, or its image exported."""
        drawings, yolo = self._drawings, self._yolo
        if yolo and yolo.lacks_image(
            self._name(source, record), record, self._note_of(source, yolo.folder)
        ):
            return True
        if drawings is None or is_video(self._plan.sources[source].path):
            return False
        return drawings.lacks(source, record.get("frame"), self._note_of(source, drawings.folder))

    def add(self, source: int, record: Record, frame: Frame | None, is_new: bool) -> None:
        record = filtered(record, self._plan.filters)
        if "error" in record:
            self.failures.setdefault(source, []).append(record)
        if self._stream:
            self._stream.write(record)
        if self._file and is_new:
            self._file.append(record)
        if "error" not in record:
            path = self._plan.sources[source].path
            if frame and self._drawings and not is_video(path):
                note = self._note_of(source, self._drawings.folder)
                self._drawings.write_image(source, frame, record, note)
            if self._yolo:
                note = self._note_of(source, self._yolo.folder)
                self._yolo.add(self._name(source, record), record, frame, note)
        if is_new and time.monotonic() > self._due:
            self.rewrite(is_last=False)

    def end_video(self, source: int) -> None:
        """A video cannot be appended to, so it is drawn from the records in a second pass."""
        plan, done = self._plan, set(self._store.frames(source))
        if not (self._drawings and done):
            return
        note = self._note_of(source, self._drawings.folder, len(done))
        if not self._drawings.lacks(source, None, note):
            return

        def frames() -> Iterator[tuple[Frame, Record]]:
            with contextlib.suppress(ImageError):  # where it breaks off has been reported
                for frame in plan.reading.frames(plan.sources[source], done.__contains__):
                    yield (
                        frame,
                        filtered(self._store.record(source, frame.number or 0), plan.filters),
                    )

        self._drawings.write_video(
            source, plan.sources[source].path, frames(), plan.reading.every, note
        )

    def rewrite(self, is_last: bool) -> None:
        """Write the files that hold all the records."""
        began, plan = time.monotonic(), self._plan
        inputs = _digest(self._store.keys()), _digest(self._store.left_out or [])
        self._notes.append(note := " ".join([self._settings, *inputs]))
        if self._file:
            self._file.rewrite(lambda: (r for _, r in self.records()), note, self._supersedes)
        sources = range(len(plan.sources))
        if (
            plan.coco
            and any(map(self._store.frames, sources))
            and (is_last or not is_stream(plan.coco))
        ):
            found = ((self._name(at, r), r) for at, r in self.records() if "error" not in r)
            complete = not plan.sources.arriving and all(map(self._store.is_finished, sources))
            with Ledger(plan.coco.parent).replacing(plan.coco, note, self._supersedes) as draft:
                counts = write_coco(draft, found, plan.questions.classes, plan.model, complete)
            if is_last:
                _report_coco(plan.coco, *counts)
        self._due = time.monotonic() + max(_LEAST_PAUSE, (time.monotonic() - began) / _MOST_SHARE)

    def finish(self) -> None:
        """After every source has had its turn."""
        if self._yolo:
            self._yolo.set_aside_others()
            if names := self._yolo.left_out:
                log.warning(
                    "%s leaves out %s whose answer was cut short or missed a class (%s): raise "
                    "--max-new-tokens, or lower --classes-per-query.",
                    self._yolo.folder,
                    counted(len(names), "image", "images"),
                    listed(names),
                )

    def records(self) -> Iterator[tuple[int, Record]]:
        for source in range(len(self._plan.sources)):
            for record in self._store.records(source):
                yield source, filtered(record, self._plan.filters)
            for record in self.failures.get(source, ()):
                yield source, record

    def close(self) -> None:
        for lines in self._file, self._stream:
            if lines:
                lines.close()

    def _supersedes(self, note: str) -> bool:
        """Whether what is written now holds all that a file with this note did."""
        settings, sources, left_out = self._notes[-1].split()
        if note in self._notes or note.startswith(f"{settings} {sources}"):
            return True
        has_only_grown = self._store.left_out == [] or (
            self._store.left_out and note.endswith(left_out)
        )
        return note.startswith(settings) and bool(has_only_grown)

    def _name(self, source: int, record: Record) -> str:
        return frame_name(self._plan.sources[source].name, record.get("frame"))

    def _note_of(self, source: int, folder: Path, *details: object) -> str:
        """For a file made from one source. It replaces one whose note has the same first word."""
        origin = _digest([self._asked, os.path.relpath(self._plan.sources[source].path, folder)])
        return f"{origin} {_digest([self._settings, self._store.content(source), *details])}"


def _report_coco(path: Path, images: int, points: int) -> None:
    log.info("Wrote %s, with %s.", path, counted(images, "image", "images"))
    if points:
        log.warning("COCO annotations hold boxes only: %d points are left out.", points)


def _digest(values: list[object] | list[str]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]


class Stream:
    """Stdout, a pipe or a device. It gets every line once and in order."""

    def __init__(self, path: Path | None) -> None:
        self._journal = path and Journal(path)

    def write(self, record: Record) -> None:
        if self._journal:
            self._journal.append(_line(record))
            return
        try:
            tqdm.write(_line(record), sys.stdout, end="")
            sys.stdout.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(Path("stdout"), error) from error

    def close(self) -> None:
        if self._journal:
            self._journal.close()


class LinesFile:
    """New lines are appended as they come, and `rewrite` puts all in the order of the inputs."""

    def __init__(self, path: Path) -> None:
        self.path, self._ledger = path, Ledger(path.parent)
        self._journal: Journal | None = None

    def append(self, record: Record) -> None:
        """An earlier file is left alone until the first `rewrite`."""
        if self._journal:
            self._journal.append(_line(record))

    def rewrite(
        self, records: Callable[[], Iterable[Record]], note: str, supersedes: Callable[[str], bool]
    ) -> None:
        def were_appended(offset: int) -> bool:
            # A line about an image that has changed since fails this, which only costs a backup.
            unknown = {
                _line(r or {})
                for _, r in read_journal(self.path, offset)
                if "error" not in (r or {})
            }
            return not unknown or not unknown.difference(map(_line, records()))

        with (
            self._ledger.replacing(self.path, note, supersedes, were_appended) as draft,
            draft.open("w", encoding="utf-8", newline="") as file,
        ):
            file.writelines(map(_line, records()))
        self.close()
        self._journal = Journal(self.path)

    def close(self) -> None:
        if self._journal:
            self._journal.close()


def _line(record: Record) -> str:
    return json.dumps(record) + "\n"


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


def drawing_paths(folder: Path, sources: Sequence[InputFile]) -> list[Path]:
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


_CLASSES_SHOWN = 8


def summary(records: Iterable[Record], seconds: float) -> str:
    images = failed = cut_short = unanswered = 0
    found: dict[str, Counter[str]] = {"detections": Counter(), "points": Counter()}
    for record in records:
        images, failed = images + 1, failed + ("error" in record)
        cut_short += record.get("stop_reason") == "length"
        unanswered += "unanswered" in record
        for kind, counts in found.items():
            counts.update(each["label"] for each in record.get(kind, ()))
    parts = [counted(images, "image", "images"), _by_class(found["detections"], "box", "boxes")]
    parts += [_by_class(found["points"], "point", "points")] if found["points"] else []
    parts += [f"{cut_short:,} cut short"] if cut_short else []
    parts += [f"{unanswered:,} with an unanswered class"] if unanswered else []
    return f"Done: {', '.join(parts)}, {failed:,} failed, in {seconds:,.1f} s."


def _by_class(counts: Counter[str], one: str, several: str) -> str:
    shown = [f"{count:,} {label[:30]!r}" for label, count in counts.most_common(_CLASSES_SHOWN)]
    listed = f" ({', '.join(shown + ['...'] * (len(counts) > len(shown)))})" if counts else ""
    return counted(counts.total(), one, several) + listed


def counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"
