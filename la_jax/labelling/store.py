"""The answers so far, in a hidden journal beside each output. The outputs are made from it.

A journal belongs to one model and one set of settings, which its name tells by a digest. Its lines
are JSON objects with a `version`. Most have the input `file`, its `status` and `sha256`, the
`record` of one image or frame if there is one, and whether that `ends` the file. The others give
the `bases`: the folder that `file` is relative to, as seen from each journal; and the `code`.

Each of several processes writes a part of its own beside the first journal. A later `Store` takes
the parts in.
"""

import contextlib
import glob
import json
import os
import re
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from la_jax.errors import OutputError
from la_jax.files import atomic
from la_jax.files.digests import file_digest, file_status
from la_jax.labelling.inputs import InputFile, relative_to
from la_jax.labelling.questions import Record
from la_jax.prompts import label_key
from la_jax.runs.journal import Journal, read_journal
from la_jax.source import code_stamp, was_edited_since

VERSION = 2


@dataclass(slots=True)
class _File:
    status: list[int]
    sha256: str
    offsets: dict[int, int] = field(default_factory=dict)  # in the journal, by frame number
    ended: bool = False


class Store:
    """Sources are known by their index. Only what still holds for their present content counts."""

    def __init__(
        self,
        journals: Sequence[Path],
        sources: Sequence[InputFile],
        classes: Sequence[str],
        part: int | None,
        restart: bool,
    ) -> None:
        """Without any journals, it keeps a temporary one. A `part` gives back no record."""
        self._stack, self._code = contextlib.ExitStack(), code_stamp() if journals else ""
        journals = journals or [Path(self._stack.enter_context(TemporaryDirectory()), "journal")]
        self._paths, self._sources, self._classes = journals, sources, classes
        self._files: dict[str, _File] = {}
        self._fullest = max(journals, key=lambda path: path.stat().st_size if path.exists() else 0)
        self._journals: list[Journal] = []
        self._base, parts = self._fullest.parent, list(parts_of(journals[0]).values())
        if part is not None:
            self._paths = [journals[0].with_name(f"{journals[0].name}.part{part}")]
        if part is not None and restart:
            self._paths[0].unlink(missing_ok=True)
            self._base, parts = journals[0].parent, []
        else:
            self._base = self._read(self._fullest)
        self._take_parts(parts, is_part=part is not None)
        self._keys: list[str] = []
        self._earlier = set(self._files)
        self.take_in()

    def take_in(self) -> None:
        """The files that have been added to the list since the last call."""
        paths = [source.path for source in self._sources[len(self._keys) :]]
        for key in relative_to(self._base, paths):
            self._keys.append(key)
            self.forget_if_changed(len(self._keys) - 1)

    def forget_if_changed(self, source: int) -> None:
        key = self._keys[source]
        if key in self._files and not self._is_unchanged(key, self._sources[source].path):
            del self._files[key]

    @property
    def left_out(self) -> list[str] | None:
        """The files that earlier runs did and this one leaves out. None without such a run."""
        return sorted(self._earlier - set(self._keys)) if self._earlier else None

    def close(self) -> None:
        self._stack.close()

    def keys(self) -> list[str]:
        """A name for each source that does not depend on how its path is spelled."""
        return self._keys

    def is_finished(self, source: int) -> bool:
        return (file := self._files.get(self._keys[source])) is not None and file.ended

    def content(self, source: int) -> str:
        """A digest of the file. Empty for a pipe, or one that cannot be read."""
        self.begin(source)
        return self._files[self._keys[source]].sha256

    def frames(self, source: int) -> list[int]:
        """The numbers of those that are done. An ordinary image counts as frame 0."""
        file = self._files.get(self._keys[source])
        return sorted(file.offsets) if file else []

    def records(self, source: int) -> Iterator[Record]:
        return (self.record(source, frame) for frame in self.frames(source))

    def record(self, source: int, frame: int) -> Record:
        self._open()
        self._reader.seek(self._files[self._keys[source]].offsets[frame])
        record = upgrade(json.loads(self._reader.readline()), self._classes)
        record["image"]["path"] = str(self._sources[source].path)  # as it is spelled this time
        return record

    def begin(self, source: int) -> None:
        """Note what the file holds before it is read, so that a change meanwhile is noticed."""
        path, key = self._sources[source].path, self._keys[source]
        if key not in self._files:
            self._files[key] = _File([], "")  # a pipe or a missing file is never taken as done
            with contextlib.suppress(OSError):
                if path.is_file():
                    self._files[key] = _File(file_status(path), file_digest(path))

    def remember_digest(self, source: int) -> None:
        """Of a file that needs no answer, so that a later run need not read it."""
        if self._code and self._keys[source] not in self._earlier:
            self.add(source, None, ends=False)

    def add(self, source: int, record: Record | None, ends: bool) -> None:
        self._append(self._keys[source], record, ends)

    def _append(self, key: str, record: Record | None, ends: bool) -> None:
        file = self._files[key]
        entry = {"version": VERSION, "file": key, "status": file.status, "sha256": file.sha256}
        line = json.dumps(entry | {"record": record, "ends": ends}) + "\n"
        self._open()
        offset, *_ = [journal.append(line) for journal in self._journals]
        _take(file, offset, record, ends)

    def _open(self) -> None:
        """Every output has the same journal, so that a later command may name any one of them."""
        if self._journals:
            return
        for path in self._paths:
            if path != self._fullest and path.suffix == ".journal" and self._fullest.exists():
                with atomic(path) as draft:
                    shutil.copyfile(self._fullest, draft)
        self._journals = [
            self._stack.enter_context(contextlib.closing(Journal(p))) for p in self._paths
        ]
        self._reader = self._stack.enter_context(self._paths[0].open("rb"))
        places = {
            "version": VERSION,
            "code": self._code,
            "bases": {p.name: os.path.relpath(self._base, p.parent) for p in self._paths},
        }
        for journal in self._journals:
            journal.append(json.dumps(places) + "\n")

    def _read(self, journal: Path) -> Path:
        """Give the folder that the files' names are relative to."""
        base = journal.parent
        for base, offset, entry in entries_of(journal):  # noqa: B007
            if entry:
                _take(self._file_of(entry["file"], entry), offset, entry["record"], entry["ends"])
        return base

    def _file_of(self, key: str, entry: dict[str, Any]) -> _File:
        if key not in self._files or self._files[key].sha256 != entry["sha256"]:
            self._files[key] = _File([], entry["sha256"])
        self._files[key].status = entry["status"]
        return self._files[key]

    def _take_parts(self, parts: list[Path], is_part: bool) -> None:
        for part in parts:
            for base, offset, entry in entries_of(part):
                if entry:
                    (key,) = relative_to(self._base, [base / entry["file"]])
                    file = self._file_of(key, entry)
                    if is_part:
                        _take(file, offset, entry["record"], entry["ends"])
                    else:
                        self._append(key, entry["record"], entry["ends"])
            if not is_part:
                part.unlink()

    def _is_unchanged(self, key: str, path: Path) -> bool:
        file = self._files[key]
        try:
            if (status := file_status(path)) == file.status:
                return True
            if not (path.is_file() and file_digest(path) == file.sha256):
                return False
        except OSError:
            return False
        file.status = status  # it was only copied or touched
        self._append(key, None, file.ended)
        return True


def entries_of(journal: Path) -> Iterator[tuple[Path, int, dict[str, Any] | None]]:
    """For each line: the base of the files' names, its offset, and its entry if it is a file's."""
    base = journal.parent
    for offset, line in read_journal(journal):
        match line:
            case {"version": int(version)} if version > VERSION:
                raise OutputError(f"{journal} is from a later la_jax: upgrade, or give --restart.")
            case {"bases": dict(bases)} if journal.name in bases:
                yield (base := journal.parent / bases[journal.name]), offset, None
            case {"file": str(), "status": _, "sha256": str(), "record": _, "ends": _}:
                yield base, offset, line


def parts_of(journal: Path) -> dict[int, Path]:
    """By their processes."""
    found = sorted(journal.parent.glob(f"{glob.escape(journal.name)}.part[0-9]*"))
    return {int(path.suffix[5:]): path for path in found if path.suffix[5:].isdecimal()}


def journal_version(path: Path) -> object:
    """That of the release which began it. None if there is no such journal."""
    return next((entry.get("version") for _, entry in read_journal(path) if entry), None)


def is_of_other_code(path: Path) -> bool:
    """Whether the source files have been edited since a run last wrote to this journal."""
    with contextlib.suppress(OSError, ValueError), path.open("rb") as lines:
        for latest in deque((line for line in lines if b', "code": "' in line[:40]), maxlen=1):
            return was_edited_since(json.loads(latest)["code"])
    return False


def upgrade(entry: dict[str, Any], classes: Sequence[str]) -> Record:
    """A record of version 1 does not name the classes that its answer left out."""
    record = entry["record"]
    if entry.get("version") == 1 and len(classes) > 1:
        answered = set(map(label_key, re.findall("<ref>([^<]*)</ref><box>", record["answer"])))
        answered |= {label_key(box["label"]) for box in record["detections"]}
        if unanswered := [name for name in classes if label_key(name) not in answered]:
            record["unanswered"] = unanswered
    return record


def _take(file: _File, offset: int, record: Any, ends: bool) -> None:
    file.ended |= ends
    if record is not None:
        file.offsets[record.get("frame", 0)] = offset
