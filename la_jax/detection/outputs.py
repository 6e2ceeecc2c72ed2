"""Everything that a job writes, kept in step with its store."""

import contextlib
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from la_jax.data.coco_writer import write_coco
from la_jax.data.readers.fields import listed
from la_jax.data.yolo_writer import YoloExport
from la_jax.detection.drawings import Drawings
from la_jax.detection.lines import LinesFile, Stream
from la_jax.detection.plan import Plan
from la_jax.detection.questions import Record, filtered
from la_jax.detection.store import Store
from la_jax.detection.summary import counted
from la_jax.errors import ImageError
from la_jax.files import clear_leftovers, is_stream
from la_jax.processing.frames import frame_name
from la_jax.processing.images import Frame
from la_jax.processing.video import is_video
from la_jax.runs.ledger import Ledger

log = logging.getLogger("la_jax")

_LEAST_PAUSE = 30  # seconds between two rewritings of the whole files
_MOST_SHARE = 0.05  # of the time that is spent on those


class Outputs:
    def __init__(self, plan: Plan, store: Store, settings: str) -> None:
        self._plan, self._store = plan, store
        self.failures: dict[int, list[Record]] = {}  # by source; they are tried again in every run
        self._asked, self._settings = settings, _digest([settings, repr(plan.filters)])
        self._note = " ".join(
            [self._settings, _digest(store.keys()), _digest(store.left_out or [])]
        )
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
        if self._file:
            self._file.rewrite(lambda: (r for _, r in self.records()), self._note, self._supersedes)
        sources = range(len(plan.sources))
        if (
            plan.coco
            and any(map(self._store.frames, sources))
            and (is_last or not is_stream(plan.coco))
        ):
            found = ((self._name(at, r), r) for at, r in self.records() if "error" not in r)
            complete = all(map(self._store.is_finished, sources))
            with Ledger(plan.coco.parent).replacing(
                plan.coco, self._note, self._supersedes
            ) as draft:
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
        settings, sources, left_out = self._note.split()
        if note.startswith(f"{settings} {sources}"):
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
