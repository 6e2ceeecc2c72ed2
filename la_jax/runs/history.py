"""What la_jax has added to a dataset. The file is a visible one, so that it travels with it.

Its lines are JSON objects. One with a `version` gives the dataset's `facts`. The others are rows,
which are announced before the dataset changes, and count once a line says that this is `done`.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from la_jax.errors import DatasetError, OutputError
from la_jax.files import write_text
from la_jax.runs.journal import Journal, read_journal

SUFFIX, VERSION = ".history", 1
NAME = f"la-jax{SUFFIX}"  # in a dataset that is a folder


class Row(NamedTuple):
    """An image that is or was in the dataset."""

    name: str
    image: str = ""  # a digest of the input file, with the number of a later frame
    source: str = ""  # that file's name
    exact: str = ""  # a digest of the labels as they were written, if they may be redone
    boxes: str = ""  # a digest of the rounded boxes, if a model made them
    settings: str = ""  # a digest of that model, its questions and its filters
    confidence: float | None = None
    split: str = ""
    copy: str = ""  # the image's file, if la_jax wrote it

    def to_dict(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in zip(self._fields, self, strict=True)
            if value != "" and value is not None
        }


class History:
    def __init__(self, path: Path | None) -> None:
        """It starts empty: `read` it. Without a path nothing is stored."""
        self.path, self.facts = path, dict[str, Any]()
        self.rows: dict[str, Row] = {}
        self.was_read = False
        self.unconfirmed: list[Row] = []  # left by a kill: only the dataset can tell
        self._unsaved: dict[str, Row] = {}
        self._saved_facts = ""
        self._journal: Journal | None = None

    def read(self) -> "History":
        self.was_read = True
        for _, line in read_journal(self.path) if self.path else ():
            match line:
                case {"name": str()}:
                    self.unconfirmed += rows_of([line])
                case {"done": done}:
                    self.rows.update((row.name, row) for row in self.unconfirmed if done)
                    self.unconfirmed = []
                case {"version": _}:
                    self.facts = facts_of(line or {}, self.path)
                    self._saved_facts = json.dumps(self.facts)
        return self

    def add(self, row: Row) -> None:
        if self.rows.get(row.name) != row:
            self.rows[row.name] = self._unsaved[row.name] = row

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Around the change of the dataset that the added rows tell of."""
        lines: list[Any] = [{"done": False}] if self.unconfirmed else []
        if (facts := json.dumps(self.facts)) != self._saved_facts:
            lines += [self.header()]
        self._append([*lines, *(row.to_dict() for row in self._unsaved.values())])
        self._saved_facts, self.unconfirmed = facts, list(self._unsaved.values())
        yield
        self._append([{"done": True}] if self._unsaved else [])
        self._unsaved, self.unconfirmed = {}, []

    def header(self) -> dict[str, Any]:
        return {"version": VERSION, "facts": self.facts}

    def close(self) -> None:
        """Leave each row once, so that the file does not tell how many runs made it."""
        if self._journal:
            self._journal.close()
        if self._journal and self.path and not (self._unsaved or self.unconfirmed):
            rows = map(Row.to_dict, self.rows.values())
            with contextlib.suppress(OutputError):  # it is whole as it is
                write_text(self.path, _text([self.header(), *rows, {"done": True}]))

    def _append(self, lines: list[Any]) -> None:
        if lines and self.path:
            self._journal = self._journal or Journal(self.path)
            self._journal.append(_text(lines))


def _text(lines: list[Any]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def facts_of(header: dict[str, Any], path: Path | None) -> dict[str, Any]:
    if isinstance(version := header.get("version"), int) and version > VERSION:
        raise DatasetError(f"{path} is from a later la_jax: upgrade.")
    return facts if isinstance(facts := header.get("facts"), dict) else {}


def rows_of(lines: Iterable[Any]) -> Iterator[Row]:
    """Without any that has been damaged."""
    for line in lines:
        try:
            row = Row(**line)
            "".join([*row[:6], *row[7:]])
        except TypeError:
            continue
        if isinstance(row.confidence, int | float | None):
            yield row


def copies_in(path: Path) -> set[str]:
    """The images that la_jax wrote for this history's dataset, as `without_split` gives them."""
    with contextlib.suppress(OSError, DatasetError):
        history = History(path).read()
        copies = (row.copy for row in (*history.rows.values(), *history.unconfirmed) if row.copy)
        return {without_split(str(path.parent / copy)) for copy in copies}
    return set()


def without_split(path: str) -> str:
    """Owners move a YOLO dataset's images from one split to another."""
    return re.sub(r"(?<=images[/\\])[^/\\]+(?=[/\\][^/\\]+$)", "*", path)
