"""Telling our own files from other people's, so that only ours are ever replaced.

It serves drawings, lines and reports. A dataset has a history instead, and is never replaced.

A folder's ledger is a hidden journal with the size and digest of each file that we wrote there.
"""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from la_jax.files.digests import file_digest
from la_jax.files.writing import atomic, free_name, is_stream
from la_jax.runs.journal import Journal, read_journal

log = logging.getLogger("la_jax.runs")


NAME, VERSION = ".la-jax-written", 1

Entry = dict[str, Any]  # `file`, `size`, `sha256`, and a `note` on what it was made from


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self._prefix = folder, os.path.join(folder, "")  # noqa: PTH118

    def names(self) -> list[str]:
        return list(self._entries)

    def untouched(self) -> list[Path]:
        """The files that still have the size that we gave them."""
        sizes = {self.folder / name: entries[-1]["size"] for name, entries in self._entries.items()}
        return [p for p, size in sizes.items() if p.is_file() and p.stat().st_size == size]

    def digest(self, name: str) -> str:
        return self._entries[name][-1]["sha256"]

    def is_as_written(self, name: str, file: Path) -> bool:
        """The file may have been moved."""
        return name in self._entries and file.is_file() and file_digest(file) == self.digest(name)

    def note(self, path: Path) -> str | None:
        """That of the last write, if there was one."""
        entries = self._entries.get(self._name(path))
        return entries[-1].get("note") if entries else None

    def entry_of(self, path: Path, may_follow: Callable[[int], bool] | None = None) -> Entry | None:
        """The write that left the file as it is. `may_follow(offset)` judges anything appended."""
        size = path.stat().st_size
        for entry in reversed(self._entries.get(self._name(path), [])):
            if entry["size"] == size and file_digest(path) == entry["sha256"]:
                return entry
            if entry["size"] < size and may_follow:
                with path.open("rb") as file:
                    start = hashlib.sha256(file.read(entry["size"])).hexdigest()
                if start == entry["sha256"] and may_follow(entry["size"]):
                    return entry
        return None

    @contextlib.contextmanager
    def replacing(
        self,
        path: Path,
        note: str = "",
        supersedes: Callable[[str], bool] = lambda _: True,
        may_follow: Callable[[int], bool] | None = None,
    ) -> Iterator[Path]:
        """Like `atomic`, but an older file is first kept under another name, unless it is just as
        we left it and `supersedes` says so of its note."""

        def commit(draft: Path, target: Path) -> None:
            digest = file_digest(draft)
            unchanged = target.exists() and file_digest(target) == digest
            is_known = self._name(path) in self._entries
            if unchanged and not is_known:
                return  # it is someone else's, even if we would write the same
            # An empty file, as mktemp makes, holds nothing, unless someone emptied one of ours.
            if target.exists() and not unchanged and (is_known or target.stat().st_size):
                entry = self.entry_of(path, may_follow)
                if entry is None or not supersedes(entry.get("note", "")):
                    why = (
                        "was made from other images or settings"
                        if entry
                        else "is not as la-jax left it"
                    )
                    set_aside(path, why)
            self._add(path, {"size": draft.stat().st_size, "sha256": digest, "note": note})
            if not unchanged:  # whoever follows the file with `tail -f` keeps it
                draft.replace(target)

        with atomic(path, commit) as draft:
            yield draft

    def write_text(self, path: Path, text: str, *details: Any) -> None:
        with self.replacing(path, *details) as draft:
            draft.write_text(text, encoding="utf-8")

    def _add(self, path: Path, entry: Entry) -> None:
        entry = {"version": VERSION, "file": self._name(path), **entry}
        earlier = self._entries.get(entry["file"], [])
        if earlier[-1:] != [entry] and not is_stream(path):
            with contextlib.closing(Journal(self.folder / NAME)) as journal:
                journal.append(json.dumps(entry) + "\n")
            self._entries[entry["file"]] = [*earlier[-1:], entry]

    def _name(self, path: Path) -> str:
        return str(path).removeprefix(self._prefix).replace(os.sep, "/")

    @cached_property
    def _entries(self) -> dict[str, list[Entry]]:
        """The last two for each file, since a write is noted before it happens."""
        found: dict[str, list[Entry]] = {}
        for _, entry in read_journal(self.folder / NAME):
            match entry := entry or {}:
                case {"version": 1, "file": str(name), "size": int(), "sha256": str()}:
                    found[name] = [*found.get(name, [])[-1:], entry]
        return found


def same_origin(note: str) -> Callable[[str], bool]:
    """A `supersedes` for notes whose first word says what a file was made from."""
    return lambda old: old.partition(" ")[0] == note.partition(" ")[0]


def set_aside(path: Path, why: str) -> None:
    target = path.resolve()
    backup = target.rename(free_name(target, ".bak"))
    log.warning(
        "%s %s, so it was kept as %s.", path, why, backup if path.is_symlink() else backup.name
    )
