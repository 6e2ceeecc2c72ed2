"""A history for a COCO or YOLO dataset of la_jax 0.1, from the hidden files that it left.

Without those files, its labels count as the owner's, so they are never redone.
"""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from la_jax.data.formats.coco import CocoWriter
from la_jax.data.formats.yolo import OLD_MARK, YoloWriter, labels_file
from la_jax.data.text_files import read_text
from la_jax.data.writer import Writer, digest_of, image_key
from la_jax.files.paths import seen_from
from la_jax.files.writing import name_beside
from la_jax.labelling.questions import Record, labels_of
from la_jax.labelling.store import entries_of
from la_jax.processing.frames import frame_name
from la_jax.runs.history import Row
from la_jax.runs.ledger import Ledger


class _Answered(NamedTuple):
    path: Path  # of the file, or with the frame's number in its name
    row: Row  # without its name
    record: Record


def add_history(writer: Writer) -> None:
    if writer.history.rows or writer.history.facts.get("classes") is not None:
        return
    if isinstance(writer, CocoWriter) and writer.entries:
        is_ours = writer.info.get("model_labelled") is True
        _upgrade_coco(writer, is_ours)
    elif isinstance(writer, YoloWriter) and writer.declared and writer.config.exists():
        is_ours = read_text(writer.config).startswith(OLD_MARK)
        _upgrade_yolo(writer)
    else:
        return
    for name in writer.entries.keys() - writer.history.rows.keys() if is_ours else ():
        writer.history.add(Row(name, boxes=writer.boxes_now(name)))


def _upgrade_coco(writer: CocoWriter, is_marked: bool) -> None:
    journals = list(_journals(writer.path))
    if not (folder := _folder_of_names(writer, journals)):
        return
    writer.history.facts |= {"images": seen_from(writer.folder, folder), "copies": False}
    is_untouched = bool(Ledger(writer.folder).entry_of(writer.path))
    for answers in journals:
        named = {
            a.path.relative_to(folder).as_posix(): a for a in answers if folder in a.path.parents
        }
        # An unfinished file may lack the last answers, though nobody removed them.
        places = [at for at, name in enumerate(named) if name in writer.entries]
        written = len(named) if writer.info.get("complete") is not False else max(places, default=0)
        for at, (name, answer) in enumerate(named.items()):
            labels, earlier = labels_of(answer.record), writer.history.rows.get(name)
            row = answer.row._replace(name=name, confidence=labels.confidence)
            row = row._replace(boxes=writer.boxes_digest(labels, None))
            row = row._replace(copy=name) if "frame" in answer.record else row
            if name in writer.entries and not (earlier and earlier.exact):
                exact = digest_of(writer.content(name))
                if is_untouched or exact == digest_of(writer.render(labels)):
                    row = row._replace(exact=exact, boxes=writer.boxes_now(name))
                writer.history.add(row if is_marked else row._replace(exact="", boxes=""))
            elif name not in writer.entries and places and at < written and not is_untouched:
                writer.history.add(row)


def _folder_of_names(writer: CocoWriter, journals: list[list[_Answered]]) -> Path | None:
    """The one under which most of the file's names are answered images of the same size."""
    by_last_part = defaultdict(list)
    for name in writer.entries:
        by_last_part[name.rpartition("/")[2]].append(name)
    votes: Counter[Path] = Counter()
    for answer in {a.path: a for answers in journals for a in answers}.values():
        for name in by_last_part.get(answer.path.name, [])[:20]:
            is_alike = writer.entries[name].get("width") == answer.record["image"]["width"]
            if is_alike and answer.path.as_posix().endswith(f"/{name}"):
                boxes = writer.boxes_digest(labels_of(answer.record), None)
                votes[answer.path.parents[name.count("/")]] += 1 + (boxes == writer.boxes_now(name))
    return max(reversed(votes), key=votes.__getitem__, default=None)


def _upgrade_yolo(writer: YoloWriter) -> None:
    """Its ledger names every file that was written, and the journals tell what from."""
    answers = [answer for answers in _journals(writer.config) for answer in answers]
    by_digest = {answer.row.image: answer for answer in answers}
    by_stem = {
        "_".join([*a.path.parent.parts[len(a.path.parts) - count :], a.path.stem]): a
        for count in (4, 3, 2, 1)
        for a in answers
    }
    ledger = Ledger(writer.folder)
    for copy in filter(lambda name: name.startswith("images/"), ledger.names()):
        name, stem = Path(copy).name, Path(copy).stem
        if name not in writer.entries and (writer.folder / f"{copy}.bak").exists():
            continue  # set aside by a later run, and not by the owner
        answer = by_digest.get(image_key(ledger.digest(copy), None)) or by_stem.get(stem)
        row = (answer.row if answer else Row(""))._replace(name=name, split="train", copy=copy)
        labels = labels_file(writer.file_of(name)) if name in writer.entries else None
        if labels and ledger.is_as_written(f"labels/train/{stem}.txt", labels):
            exact = digest_of(writer.content(name)) if answer else ""
            row = row._replace(exact=exact, boxes=writer.boxes_now(name))
        writer.history.add(row)


def _journals(beside: Path) -> Iterator[list[_Answered]]:
    """Oldest first."""
    start = name_beside(beside.resolve(), ".")
    found = start.parent.glob(f"{glob.escape(start.name)}{'?' * 12}.journal")
    for journal in sorted(found, key=os.path.getmtime):
        answers = []
        for base, _, entry in entries_of(journal):
            if entry and (record := entry["record"]):
                path, frame = Path(os.path.normpath(base / entry["file"])), record.get("frame")
                row = Row("", image_key(entry["sha256"], frame), path.name)
                answers.append(_Answered(Path(frame_name(str(path), frame)), row, record))
        yield answers
