"""What the writers of all formats share: a dataset is its owner's, and is only added to.

A `Writer` decides which images get in, and which labels may be redone. Each format's subclass
knows where things are in its files.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import math
import os
import shutil
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TextIO

from PIL import Image

from la_jax.data.dataset import Size, Target, boxes_digest
from la_jax.data.fields import Record
from la_jax.data.images import read_header
from la_jax.errors import ImageError, OutputError
from la_jax.files import atomic, clear_leftovers, free_name
from la_jax.files.digests import file_digest, file_status
from la_jax.files.writing import writing_to
from la_jax.processing.images import read_image
from la_jax.prompts import label_key
from la_jax.runs.history import History, Row

log = logging.getLogger("la_jax.data")

Outcome = Literal["added", "redone", "kept", "removed", "unfinished"]

_COPIED = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}
_NOTHING_FOUND = 0.5  # the confidence in an image without boxes, which has no score


@dataclass(frozen=True)
class NewImage:
    """An image that is offered to a dataset."""

    path: Path
    name: str  # that a copy is named after
    digest: str  # of the file
    frame: int | None = None
    pixels: Image.Image | None = None  # needed only if they are not the file's upright image
    split: str = ""
    is_altered: bool = False  # the pixels are not the file's
    origin: str = ""  # the key of the input that this file is a copy of

    @cached_property
    def key(self) -> str:
        return self.origin or image_key(self.digest, self.frame)

    @cached_property
    def can_be_copied(self) -> bool:
        """Whether every tool sees in the file what the labels were made on."""
        if self.frame is None and not self.is_altered and self.path.is_file():
            with (
                contextlib.suppress(Exception),
                Image.open(self.path) as opened,
            ):  # or it is redrawn
                return (
                    self.path.suffix.lower() in _COPIED.get(opened.format or "", ())
                    and (opened.mode in ("RGB", "L") and "transparency" not in opened.info)
                    and not str(opened.tile[0].args).endswith("16B")  # type: ignore[attr-defined]
                    and getattr(read_header(self.path), "exif", None) == 1
                )
        return False

    @staticmethod
    def digest_of(pixels: Image.Image | None) -> str:
        """For a pipe, which has no file to digest."""
        return hashlib.sha256(pixels.tobytes()).hexdigest() if pixels else ""

    def read(self) -> Image.Image:
        return self.pixels or read_image(self.path)


@dataclass(frozen=True)
class Labels:
    size: Size
    objects: Sequence[tuple[str, Target]]
    by_model: bool = True
    marks: Record = field(default_factory=dict)  # `cut_short`, `unanswered`, `frame` and `time`
    unasked: frozenset[str] = frozenset()
    stated_confidence: float | None = None  # for boxes that have lost their scores

    @property
    def is_whole(self) -> bool:
        return not (self.marks.get("cut_short") or self.marks.get("unanswered"))

    @property
    def confidence(self) -> float:
        """That all of them are right. It serves to rank images, and is no probability."""
        if self.stated_confidence is not None:
            return self.stated_confidence
        scores = [1 if target.score is None else target.score for _, target in self.objects]
        return float(f"{math.prod(scores or [_NOTHING_FOUND]) * self.is_whole:.4g}")


class Writer(ABC):
    """Making one only reads. Nothing is written before the first `put`."""

    path: Path  # as the user named the dataset
    entries: dict[str, Any]  # what the format needs to know of each image, by its name
    declared: list[str]  # the dataset's classes

    def __init__(
        self, path: Path, folder: Path, history: Path | None, classes: Sequence[str], restart: bool
    ) -> None:
        """`classes` is empty if labels are free text."""
        self.path, self.folder, self.classes = path, folder, list(classes)
        self.settings, self.model = "", ""
        # Whether some input has this name and digest. A row waits for its own file.
        self.is_offered: Callable[[str, str], bool] = lambda name, digest: False
        self.offers: Callable[[], Iterable[NewImage]] = tuple  # every input that is a whole file
        self.inputs: Collection[Path] = ()  # which a backup leaves in place
        self.outcomes: dict[tuple[Path, str], Outcome] = {}
        self.changed_files: list[str] = []  # whose labels are the owner's
        self._found: dict[tuple[Path, str], str] = {}
        self._claimed: set[str] = set()
        self._elsewhere: set[str] = set()  # the keys of the images in the dataset's other files
        self._file_digests: dict[str, str] = {}
        self._next_number: dict[str, int] = {}  # by stem, to tell namesakes apart
        self._spellings: dict[str, str] = {}
        self._cleared: set[Path] = set()
        self._has_begun, self._backup_reason = False, ""
        self.history = History(history)
        self._clear()
        if restart:
            self._backup_reason = "is begun again"
        else:
            self._load()
            for row in self.history.unconfirmed:
                is_new = row.name not in self.history.rows
                if row.name in self.entries and (is_new or self.is_untouched(row)):
                    self.history.add(row)

    # What each format has to say.

    @abstractmethod
    def _clear(self) -> None:
        """Become a new dataset, in memory."""

    @abstractmethod
    def _load(self) -> None:
        """Read the dataset and its history, if there is one."""

    @abstractmethod
    def content(self, name: str) -> Any:
        """All that the dataset says of an image now, in the form that `render` gives."""

    @abstractmethod
    def render(self, labels: Labels) -> Any: ...

    @abstractmethod
    def _write(self, name: str, content: Any, image: NewImage) -> None:
        """Add an entry, or replace its labels."""

    @abstractmethod
    def _parts(self) -> Iterable[Path]:
        """The files and folders that starting again moves to a backup."""

    def file_of(self, name: str) -> Path:
        return self.folder / name

    def _name_in_place(self, image: NewImage) -> str | None:
        """If the dataset refers to this very file, and needs no copy."""
        return None

    def _name_of_copy(self, image: NewImage, file_name: str, content: Any) -> str | None:
        """None if the format has another use for that name."""
        return file_name

    def _can_hold(self, labels: Labels) -> bool:
        return True

    def _split_of(self, name: str) -> str:
        return ""

    def remark(self) -> str:
        """What the owner should know at the end of a job."""
        return ""

    def boxes_digest(self, labels: Labels, content: Any) -> str:
        return boxes_digest(((name, each.box) for name, each in labels.objects), labels.size)

    def _follow_moves(self, image: NewImage) -> None:  # noqa: B027
        """Called before an input is matched, for a format that refers to the inputs."""

    def _place_in_backup(self, part: Path, backup: Path) -> Path:
        return backup / part.relative_to(self.folder)

    def _begin(self) -> None:  # noqa: B027
        """Write what describes the dataset as a whole."""

    # The rule.

    def check_classes(self) -> None:
        """Under other classes, new labels would contradict those that are there."""
        facts = self.history.facts
        made_up = {label_key(name) for name in facts.get("made_up", ())}
        asked = {label_key(name) for name in self.classes}
        theirs = [name for name in self.declared if label_key(name) not in made_up - asked]
        is_free = not asked and self.history.rows and not facts.get("classes")
        if is_free or self._has_classes(set(map(label_key, theirs)), asked):
            return
        began_with = {label_key(name) for name in facts.get("classes", theirs)}
        if set(map(label_key, theirs)) != began_with or self._holds_owners_work():
            raise OutputError(
                f"{self.path} has the classes {_listed(theirs)}, but you asked for "
                f"{_listed(self.classes)}: ask for its own, name another dataset, or give "
                "--restart, which keeps this one as a backup."
            )
        self._backup_reason, self.history = "has other classes", History(self.history.path)
        self._spellings = {}
        self._clear()

    def wants(self, image: NewImage) -> bool:
        """Whether the dataset lacks the image, or has labels for it that are to be redone."""
        if (name := self._find(image)) is None:
            if image.key in self._elsewhere:
                self.outcomes[image.path, image.key] = "kept"
            return image.key not in self._elsewhere
        row = self.history.rows[name]
        has_changed = row.image != image.key and not row.copy
        is_stale = row.settings != self.settings or has_changed
        if name in self.entries and is_stale and self.is_untouched(row):
            return True
        if (image.path, image.key) not in self.outcomes:
            self.outcomes[image.path, image.key] = "kept" if name in self.entries else "removed"
            self.changed_files += [name] * has_changed
        return False

    def put(self, image: NewImage, labels: Labels) -> None:
        """Add an image or redo its labels, if the dataset `wants` that."""
        if self.wants(image):
            self.add(image, labels, instead_of=self._find(image))

    def add(self, image: NewImage, labels: Labels, instead_of: str | None = None) -> None:
        offer, name = (image.path, image.key), instead_of
        if not self._can_hold(labels):
            self.outcomes[offer] = "kept" if name else "unfinished"
            return
        self._prepare()
        if new := self._declare(name for name, _ in labels.objects):
            self.history.facts["made_up"] = [*self.history.facts.get("made_up", ()), *new]
        content = self.render(labels)
        row = Row(
            name or "",
            image.key,
            image.path.name,
            exact=digest_of(content) if self.settings else "",
            boxes=self.boxes_digest(labels, content) if labels.by_model else "",
            settings=self.settings,
            confidence=labels.confidence if labels.by_model else None,
        )
        if name:
            old = self.history.rows[name]
            row = row._replace(split=old.split, copy=old.copy)
            row = row._replace(image=old.image, source=old.source) if old.copy else row
            self.outcomes[offer] = "kept" if row.exact == old.exact else "redone"
        else:
            row, self.outcomes[offer] = self._placed(row, image, content), "added"
        self._found[offer] = row.name
        self._claimed.add(row.name)
        self._commit(row, content, image)

    def lacks_file(self, image: NewImage) -> bool:
        name = self._find(image)
        return name is None or (name in self.entries and not self.file_of(name).exists())

    def restore(self, image: NewImage) -> None:
        """Write an entry's frame, if that is not there."""
        if (name := self._find(image)) in self.entries:
            self._copy(name, image)

    def is_untouched(self, row: Row) -> bool:
        return bool(row.exact) and digest_of(self.content(row.name)) == row.exact

    def save(self, complete: bool = True) -> None:
        """`complete` says that every input has had its turn."""
        if path := self.history.path:
            clear_leftovers(path.parent, [path.name])
        if self._has_begun or self.history.was_read:
            with self.history.saving():
                pass

    def counts(self) -> Counter[Outcome]:
        return Counter(self.outcomes.values())

    def close(self) -> None:
        self.history.close()

    def spelling(self, label: str) -> str:
        """The dataset's own, of a label that it has."""
        if not self._spellings:
            self._spellings = {label_key(name): name for name in reversed(self.declared)}
        return self._spellings.get(label_key(label), label)

    def _commit(self, row: Row, content: Any, image: NewImage) -> None:
        self.history.add(row)
        try:
            with self.history.saving():
                self._write(row.name, content, image)
        except BaseException:
            self.history.path = None  # so nothing confirms the row: the next run looks for itself
            raise

    def _has_classes(self, theirs: set[str], asked: set[str]) -> bool:
        return theirs == asked or not (theirs or self.entries)

    def _holds_owners_work(self) -> bool:
        rows = self.history.rows
        return rows.keys() != self.entries.keys() or not all(
            row.split == self._split_of(name) and self.is_untouched(row)
            for name, row in rows.items()
        )

    def _prepare(self) -> None:
        if self._has_begun:
            return
        if self._backup_reason:
            self._back_up()
        if self.history.path and not self.history.was_read:
            self.history.path.unlink(missing_ok=True)  # that of a dataset which is gone
        self._has_begun, self.history.facts["classes"] = True, self.classes
        self._declare(self.classes)
        self._begin()

    def _declare(self, labels: Iterable[str]) -> list[str]:
        """Give those that are new."""
        count = len(self.declared)
        for name in map(self.spelling, labels):
            if label_key(name) not in self._spellings:
                self.declared.append(self._spellings.setdefault(label_key(name), name))
        return self.declared[count:]

    def _back_up(self) -> None:
        parts = [part for part in self._parts() if part.exists()]
        if not parts:
            return
        backup = free_name(self.path.resolve(), ".bak")
        with writing_to(backup):
            for part in parts:
                target = self._place_in_backup(part, backup)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(part.resolve() if part == self.path else part, target)
        log.warning("%s %s, so it was kept as %s.", self.path, self._backup_reason, backup.name)

    def _earlier_copies(self) -> list[Path]:
        rows = History(self.history.path).read().rows.values()
        inputs = set(map(os.path.realpath, self.inputs))
        copies = (self.folder / row.copy for row in rows if row.copy)
        return [file for file in copies if os.path.realpath(file) not in inputs]

    # Which entry an input is. Each is matched with one input, so two copies among them both count.

    def _find(self, image: NewImage) -> str | None:
        """The name of its entry, also if the owner has removed that."""
        if not image.digest:
            return None
        if (offer := (image.path, image.key)) not in self._found:
            self._follow_moves(image)
            name = self._by_name(image) or self._by_row(image) or self._by_content(image)
            if name is None:
                return None
            row = self.history.rows.get(name) or Row(name)
            if not row.image or not (row.exact or name == self._name_in_place(image)):
                self.history.add(row._replace(image=image.key, source=image.path.name))
            self._claimed.add(name)
            self._found[offer] = name
        return self._found[offer]

    def _by_name(self, image: NewImage) -> str | None:
        name = self._name_in_place(image)
        row = self.history.rows.get(name or "")
        return name if name in self.entries or (row and row.image == image.key) else None

    def _by_row(self, image: NewImage) -> str | None:
        by_source, by_image = self._rows_by_image
        namesakes = by_source.get((image.key, image.path.name), deque())
        while namesakes:
            if (name := namesakes.popleft()) not in self._claimed:
                return name
        others = by_image.get(image.key, deque())
        while others:
            row = others.popleft()
            if row.name not in self._claimed and not self.is_offered(row.source, image.digest):
                return row.name
        return None

    @cached_property
    def _rows_by_image(self) -> tuple[dict[Any, deque[str]], dict[str, deque[Row]]]:
        by_source: dict[Any, deque[str]] = defaultdict(deque)
        by_image: dict[str, deque[Row]] = defaultdict(deque)
        for row in self.history.rows.values():
            by_source[row.image, row.source].append(row.name)
            by_image[row.image].append(row)
        return by_source, by_image

    def _by_content(self, image: NewImage) -> str | None:
        """Among the owner's own images: the same bytes, or the same stem and the same pixels."""
        by_size, by_stem = self._owners_files
        if not by_size:
            return None
        with contextlib.suppress(OSError):
            for name in by_size.get(image.path.stat().st_size, ()) if not image.frame else ():
                if name not in self._claimed and self._digest_of_file(name) == image.digest:
                    return name
        if image.frame is None or image.pixels:
            stems = {_stem(image.name), _stem(image.name.rpartition("/")[2])}
            for name in (name for stem in stems for name in by_stem.get(stem.casefold(), ())):
                if name not in self._claimed and _shows(self.file_of(name), image):
                    return name
        return None

    @cached_property
    def _owners_files(self) -> tuple[dict[int, list[str]], dict[str, list[str]]]:
        by_size, by_stem = defaultdict(list), defaultdict(list)
        for name in self.entries:
            if not (name in self.history.rows and self.history.rows[name].exact):
                with contextlib.suppress(OSError, ValueError):
                    file = self.file_of(name)
                    by_size[file.stat().st_size].append(name)
                    by_stem[file.stem.casefold()].append(name)
        return by_size, by_stem

    def _digest_of_file(self, name: str) -> str:
        if name not in self._file_digests:
            self._file_digests[name] = file_digest(self.file_of(name))
        return self._file_digests[name]

    # Where a new image goes.

    def _placed(self, row: Row, image: NewImage, content: Any) -> Row:
        if name := self._name_in_place(image):
            self._keep_out(name)
            return row._replace(name=name)
        suffix = image.path.suffix.lower() if image.can_be_copied else ".png"
        first = _stem(image.name)
        for number in itertools.count(self._next_number.get(first, 1)):
            stem = first if number == 1 else f"{first}-{number}"
            if stem.casefold() in self._stems:
                continue
            name = self._name_of_copy(image, stem + suffix, content)
            # A file that is there already may be from a run that was killed.
            if name and (not os.path.lexists(file := self.file_of(name)) or _shows(file, image)):
                break
        assert name
        self._stems.add(stem.casefold())
        self._next_number[first] = number
        copy = Path(os.path.relpath(file, self.folder)).as_posix()
        if file.parent == self.folder and file.exists():  # it may be the owner's
            copy *= any(each.name == name for each in self.history.unconfirmed)
        return row._replace(name=name, copy=copy, split=self._split_of(name))

    def _keep_out(self, name: str) -> None:
        """Another image gets the name of one that was removed."""
        if removed := self.history.rows.get(name):
            self.history.add(removed._replace(name=f"{name}#{removed.image}"))

    @cached_property
    def _stems(self) -> set[str]:
        """Tools pair an image with its labels by stem, often without regard to case."""
        names = (name.rpartition("/")[2] for name in (*self.entries, *self.history.rows))
        return {(name.rpartition(".")[0] or name).casefold() for name in names}

    def _copy(self, name: str, image: NewImage) -> None:
        """Never a link, because ultralytics rewrites images that it finds fault with."""
        if (file := self.file_of(name)).exists():
            return
        with self._replacing(file) as draft:
            if image.can_be_copied:
                shutil.copyfile(image.path, draft)
            else:
                image.read().save(draft, "PNG", compress_level=1)

    def _write_text(self, file: Path, text: str) -> None:
        with self._replacing(file) as draft:
            draft.write_text(text, encoding="utf-8")

    def _replacing(self, file: Path) -> contextlib.AbstractContextManager[Path]:
        if file.parent not in self._cleared:  # of what a killed run left
            self._cleared.add(file.parent)
            clear_leftovers(file.parent, None if file.parent != self.folder else [file.name])
        return atomic(file)


class DocumentWriter(Writer):
    """For a format with all its labels in one file, which its owner may edit while a job runs."""

    document: Path

    def __init__(self, *arguments: Any) -> None:
        self._unsaved: list[tuple[Row, Row | None, Any, NewImage]] = []
        self._status, self._is_outdated = self._present_status(), False
        super().__init__(*arguments)

    @abstractmethod
    def _parse(self) -> None:
        """Read the document."""

    @abstractmethod
    def _dump(self, file: TextIO, complete: bool) -> None: ...

    @property
    def _exists(self) -> bool:
        """An empty file, as mktemp makes, is no dataset yet."""
        return self.document.is_file() and self.document.stat().st_size > 0

    def save(self, complete: bool = True) -> None:
        if self._unsaved or self._is_outdated:
            self._save_document(complete)
        super().save(complete)

    def _save_document(self, complete: bool) -> None:
        def commit(draft: Path, target: Path) -> None:
            if self._present_status() != self._status:
                raise _Edited
            with self.history.saving():
                draft.replace(target)

        clear_leftovers(self.document.resolve().parent, [self.document.resolve().name])
        while True:
            self._take_in_edits()
            with contextlib.suppress(_Edited):
                with atomic(self.document, commit) as draft, draft.open("w") as file:
                    self._dump(file, complete)
                break
        self._unsaved, self._is_outdated, self._status = [], False, self._present_status()

    def _commit(self, row: Row, content: Any, image: NewImage) -> None:
        earlier = self.history.rows[row.name] if row.name in self.entries else None
        if row.copy:
            self._copy(row.name, image)
        self.history.add(row)
        bare = NewImage(image.path, image.name, image.digest, image.frame, split=image.split)
        if earlier is None or earlier.exact != row.exact:
            self._write(row.name, content, bare)
        self._unsaved.append((row, earlier, content, bare))

    def _take_in_edits(self) -> None:
        if (status := self._present_status()) == self._status or not self._exists:
            self._status = status
            return
        declared = self.declared
        self._parse()
        self._status, self._spellings = status, {}
        used = {label_key(name) for name in (*self.classes, *self.history.facts.get("made_up", ()))}
        self._declare(name for name in declared if label_key(name) in used)
        unsaved, self._unsaved = self._unsaved, []
        for row, earlier, content, image in unsaved:
            is_there = row.name in self.entries
            if (is_there and self.is_untouched(earlier)) if earlier else not is_there:
                self._write(row.name, content, image)
                self._unsaved.append((row, earlier, content, image))
            else:
                self.history.add(earlier or Row(row.name, row.image, row.source))
                self.outcomes[image.path, image.key] = "kept" if is_there else "removed"

    def _present_status(self) -> list[int] | None:
        return file_status(self.document) if self.document.is_file() else None


class _Edited(Exception):
    """The owner has saved the document while its next version was being written."""


def image_key(digest: str, frame: int | None) -> str:
    return digest[:16] + (f"#{frame}" if frame else "")


def digest_of(content: Any) -> str:
    """The same however the JSON is laid out, and whether a tool writes 7 or 7.0."""
    text = json.dumps(content, sort_keys=True)
    for end in ",]}":
        text = text.replace(f".0{end}", end)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def dump_list(file: TextIO, items: Iterable[Any]) -> None:
    """An item on each line, which suits editors and version control."""
    file.write("[")
    file.writelines(f"{',' * bool(at)}\n{json.dumps(item)}" for at, item in enumerate(items))
    file.write("\n]")


def _stem(name: str) -> str:
    """For a copy in a flat folder."""
    flat = os.fsencode(name.rpartition(".")[0] or name).replace(b"/", b"_").replace(b"\\", b"_")
    printable = "".join(filter(str.isprintable, flat[-200:].decode(errors="ignore")))
    return printable.strip().lstrip(".") or "image"


def _shows(file: Path, image: NewImage) -> bool:
    with contextlib.suppress(ImageError):
        return file.is_file() and read_image(file) == read_image(image.read())
    return False


def _listed(classes: Iterable[str]) -> str:
    return ", ".join(map(repr, classes)) or "free labels"


def files_below(folder: Path, suffix: str | tuple[str, ...]) -> Iterator[str]:
    """Their paths from `folder`, in order and without hidden ones."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        below = Path(parent).relative_to(folder).as_posix()
        prefix = "" if below == "." else f"{below}/"
        for name in sorted(files):
            if name.lower().endswith(suffix) and not name.startswith("."):
                yield prefix + name
