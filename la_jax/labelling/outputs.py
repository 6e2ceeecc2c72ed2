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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from la_jax.data.writer import Outcome
from la_jax.drawing import Mark, annotate
from la_jax.errors import ImageError, OutputError
from la_jax.files import cannot_write, clear_leftovers, is_stream
from la_jax.labelling.datasets import Datasets
from la_jax.labelling.plan import Plan
from la_jax.labelling.questions import Record, filtered
from la_jax.labelling.store import Store
from la_jax.processing.images import Frame
from la_jax.processing.video import has_video_suffix, write_video
from la_jax.runs.journal import Journal, read_journal
from la_jax.runs.ledger import Ledger, same_origin

log = logging.getLogger("la_jax")


_LEAST_PAUSE = 30  # seconds between two rewritings of the whole files
_MOST_SHARE = 0.05  # of the time that is spent on those
_CLASSES_SHOWN = 8


@dataclass
class Summary:
    """What a job did. Boxes and points are the model's, counted by label."""

    images: int = 0
    boxes: Counter[str] = field(default_factory=Counter)
    points: Counter[str] = field(default_factory=Counter)
    cut_short: int = 0
    unanswered: int = 0  # images with such a class
    failed: list[str] = field(default_factory=list)  # the errors
    datasets: Mapping[Path, Counter[Outcome]] = field(default_factory=dict)
    seconds: float = 0

    def count(self, record: Record) -> None:
        self.images += 1
        self.failed += [record["error"]] if "error" in record else []
        self.cut_short += record.get("stop_reason") == "length"
        self.unanswered += "unanswered" in record
        for kind, counts in ("detections", self.boxes), ("points", self.points):
            for each in record.get(kind, ()):
                counts[each["label"]] += 1

    def __str__(self) -> str:
        parts = [_counted(self.images, "image", "images"), _by_class(self.boxes, "box", "boxes")]
        parts += [_by_class(self.points, "point", "points")] if self.points else []
        parts += [f"{self.cut_short:,} cut short"] if self.cut_short else []
        parts += [f"{self.unanswered:,} with an unanswered class"] if self.unanswered else []
        line = f"Done: {', '.join(parts)}, {len(self.failed):,} failed, in {self.seconds:,.1f} s."
        for path, counts in self.datasets.items():
            line += f" {path}: {counts['added']:,} added, {counts['redone']:,} redone, "
            line += f"{counts['kept']:,} kept"
            line += f", {counts['removed']:,} removed earlier." if counts["removed"] else "."
        return line


def _by_class(counts: Counter[str], one: str, several: str) -> str:
    shown = [f"{count:,} {label[:30]!r}" for label, count in counts.most_common(_CLASSES_SHOWN)]
    listed = f" ({', '.join(shown + ['...'] * (len(counts) > len(shown)))})" if counts else ""
    return _counted(counts.total(), one, several) + listed


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


class Outputs:
    def __init__(self, plan: Plan, store: Store, datasets: Datasets, settings: str) -> None:
        """Making it writes nothing."""
        self._plan, self._store, self._datasets = plan, store, datasets
        self.failures: dict[int, list[Record]] = {}  # by source; they are tried again in every run
        self.needless: set[int] = set()  # sources with an image that nothing needed an answer for
        self.ended: set[int] = set()
        self._asked, self._settings = settings, _digest([settings, repr(plan.filters)])
        self._notes: list[str] = []  # of the whole files, at each time that they were written
        self._due, self._summary = 0.0, Summary()
        self._file: LinesFile | None = None
        self._stream: Stream | None = None
        folder, classes = plan.annotated_folder, plan.questions.classes
        self._drawings = Drawings(folder, plan.annotated, classes) if folder else None
        datasets.attach(store, self._settings)

    def begin(self) -> None:
        plan = self._plan
        if plan.output and not is_stream(plan.output):
            self._file = LinesFile(plan.output)
        elif plan.output or plan.prints:
            self._stream = Stream(plan.output)
        for path in filter(None, (plan.output, plan.attention)):
            clear_leftovers(path.resolve().parent, [path.resolve().name])
        if self._drawings:
            self._drawings.clear_leftovers()

    def needs_answer(self, source: int, number: int, frame: Frame | None) -> bool:
        """Stdout alone is no reason to ask about an image that the datasets have."""
        plan, drawings = self._plan, self._drawings
        if self._datasets.want(source, number, frame) or plan.output or plan.attention:
            return True
        page = frame.number if frame else None
        return not plan.datasets or bool(drawings and not drawings.path(source, page).exists())

    def lacks_image(self, source: int, number: int) -> bool:
        """Whether an earlier run's record still has to be drawn, or its frame written."""
        if self._datasets.lack_pixels(source, number):
            return True
        drawings = self._drawings
        if drawings is None or self._plan.sources[source].is_video:
            return False
        has_pages = self._plan.reading.has_frames(self._plan.sources[source])
        page = self._store.record(source, number).get("frame") if has_pages else None
        return drawings.lacks(source, page, self._note_of(source, drawings.folder))

    def pass_over(self, source: int, number: int, frame: Frame | None) -> None:
        if source not in self.needless:
            self._store.remember_digest(source)
        self.needless.add(source)
        self._datasets.restore_frame(source, number, frame)
        self._summary.images += 1

    def add_stored(self, source: int, number: int, frame: Frame | None) -> None:
        self._write(source, filtered(self._store.record(source, number), self._plan.filters), frame)

    def add(self, source: int, record: Record, frame: Frame | None) -> None:
        record = filtered(record, self._plan.filters)
        if "error" in record:
            self.failures.setdefault(source, []).append(record)
        if self._file:
            self._file.append(record)
        self._write(source, record, frame)
        if time.monotonic() > self._due:
            self.rewrite(is_last=False)

    def _write(self, source: int, record: Record, frame: Frame | None) -> None:
        self._summary.count(record)
        if self._stream:
            self._stream.write(record)
        if "error" not in record:
            if frame and self._drawings and not self._plan.sources[source].is_video:
                note = self._note_of(source, self._drawings.folder)
                self._drawings.write_image(source, frame, record, note)
            self._datasets.put(source, record, frame)

    def end_video(self, source: int) -> None:
        """A video cannot be appended to, so it is drawn from the records in a second pass."""
        plan, done = self._plan, set(self._store.frames(source))
        if not (self._drawings and done) or source in self.needless:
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
            inputs = _digest(self._store.keys()), _digest(self._store.left_out or [])
            self._notes.append(note := " ".join([self._settings, *inputs]))
            self._file.rewrite(self._records, note, self._supersedes)
        has_all = len(self.ended) == len(plan.sources) and not plan.sources.arriving
        self._datasets.save(has_all and not self.failures, is_last)
        self._due = time.monotonic() + max(_LEAST_PAUSE, (time.monotonic() - began) / _MOST_SHARE)

    def summary(self) -> Summary:
        if self._plan.datasets and (points := self._summary.points.total()):
            log.warning("A dataset holds boxes only: %d points are left out.", points)
        return replace(self._summary, datasets=self._datasets.report())

    def _records(self) -> Iterator[Record]:
        for source in range(len(self._plan.sources)):
            for record in self._store.records(source):
                yield filtered(record, self._plan.filters)
            yield from self.failures.get(source, ())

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

    def _note_of(self, source: int, folder: Path, *details: object) -> str:
        """For a file made from one source. It replaces one whose note has the same first word."""
        origin = _digest([self._asked, os.path.relpath(self._plan.sources[source].path, folder)])
        return f"{origin} {_digest([self._settings, self._store.content(source), *details])}"


def _digest(values: list[object] | list[str]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]


class Stream:
    """Stdout, a pipe or a device. It gets every line once and in order."""

    def __init__(self, path: Path | None) -> None:
        self._journal, self._is_terminal = path and Journal(path), sys.stdout.isatty()

    def write(self, record: Record) -> None:
        if self._journal:
            self._journal.append(_line(record))
            return
        try:
            if self._is_terminal:  # where a bar may be
                tqdm.write(_line(record), sys.stdout, end="")
            else:
                sys.stdout.write(_line(record))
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

    def clear_leftovers(self) -> None:
        for parent, inside in itertools.groupby(
            sorted(self._paths, key=lambda p: p.parts[:-1]), lambda p: p.parent
        ):
            clear_leftovers(parent, [path.name for path in inside])

    def path(self, source: int, frame: int | None = None) -> Path:
        """A page gets its number. All of a video's frames are in one file."""
        path = self._paths[source]
        return (
            path
            if frame is None or has_video_suffix(path)
            else path.with_stem(f"{path.stem}-{frame:06}")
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
