"""What a job reads, asks and writes. It is checked before the model loads."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from la_jax import demo, prompts
from la_jax.errors import ImageError
from la_jax.files import is_stream
from la_jax.filters import Filters
from la_jax.processing.folders import find_images
from la_jax.processing.frames import frames_of, is_video
from la_jax.processing.images import Frame, read_image
from la_jax.processing.visual_prompts import VisualPrompt
from la_jax.prompts import Prompt
from la_jax.result import Result, merge_results


class InputFile(NamedTuple):
    path: Path
    name: str  # relative to the folder that holds all the inputs
    is_named: bool  # given outright, and not found in a folder


class InputFiles(list[InputFile]):
    """The input files. While `arriving` is set, more may come.

    A file that is given twice counts once. One that arrives again later is answered again.
    """

    def __init__(self, given: Iterable[str | Path]) -> None:
        self.arriving: Iterator[str | None] | None = None  # None while the next has not come
        self._root, self._known = "", dict[str, int]()  # the indices, by name
        inputs = [demo.resolve(path, demo.SAMPLE) for path in given]
        self._add(inputs, find_images(inputs))

    def indices(self) -> Iterator[int | None]:
        """Of every source, also of those to come. None while the next has not come."""
        yield from range(len(self))
        for given in self.arriving or ():
            if given is None:
                yield None
                continue
            inputs = [demo.resolve(given, demo.SAMPLE)]
            try:
                paths = find_images(inputs)
            except ImageError:  # a folder without images then fails in its turn
                paths = inputs
            yield from self._add(inputs, paths)
        self.arriving = None

    def _add(self, inputs: list[Path], paths: list[Path]) -> list[int]:
        folders = {path if os.path.isdir(path) else path.parent for path in inputs}  # noqa: PTH112
        root = os.path.commonpath([*map(os.path.abspath, folders), *filter(None, [self._root])])
        if root != self._root:
            names = relative_to(root, [source.path for source in self])
            self[:] = (old._replace(name=name) for old, name in zip(self, names, strict=True))
            self._root, self._known = root, {name: at for at, name in enumerate(names)}
        named, names = set(inputs), relative_to(root, paths)
        for name, path in zip(names, paths, strict=True):
            if self._known.setdefault(name, len(self)) == len(self):
                self.append(InputFile(path, name, path in named))
        return [self._known[name] for name in names]


@dataclass(frozen=True)
class Reading:
    all_frames: bool = False
    every: int = 1
    allow_truncated: bool = False

    def has_frames(self, source: InputFile) -> bool:
        return self.all_frames or is_video(source.path)

    def frames(
        self, source: InputFile, wanted: Callable[[int], bool] = lambda _: True
    ) -> Iterator[Frame]:
        """`wanted` chooses among the frames' numbers. An ordinary image counts as frame 0."""
        path = source.path
        if not source.is_named and path.exists() and not path.is_file():  # a pipe would block
            raise ImageError(f"{path} is a pipe or a device, not an image: remove it.")
        if self.has_frames(source):
            yield from frames_of(
                path, lambda n: n % self.every == 0 and wanted(n), self.allow_truncated
            )
        elif wanted(0):
            yield Frame(read_image(path, self.allow_truncated), str(path))


def relative_to(folder: str | Path, paths: Sequence[Path]) -> list[str]:
    """Not resolved: a dataset of links is known by the names of the links."""

    @cache
    def prefix(parent: str) -> str:
        relative = Path(os.path.relpath(parent or ".", folder)).as_posix()
        return "" if relative == "." else f"{relative}/"

    return [prefix(parent) + name for parent, name in map(os.path.split, paths)]


Record = dict[str, Any]  # a line of the output


@dataclass(frozen=True)
class Questions:
    """Prompts for one image: each a question of its own, or the groups of one class list."""

    prompts: tuple[Prompt, ...]
    split_classes: tuple[str, ...] = ()
    visual: VisualPrompt | None = None  # that goes with each prompt; its examples have been read
    classes_per_query: int | None = None  # None leaves it to the model

    def in_groups(self, usual: int) -> "Questions":
        """With its class list split, once the model is known."""
        if not self.split_classes:
            return self
        groups = prompts.detect_in_groups(self._named, self.classes_per_query or usual)
        return replace(self, prompts=groups)

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty with a visual prompt, whose class only the answer names."""
        return () if self.visual else self._named

    @property
    def _named(self) -> tuple[str, ...]:
        names = (name for prompt in self.prompts for name in prompts.classes_of(prompt))
        return tuple(dict.fromkeys(names))

    def visual_identity(self) -> dict[str, Any]:
        """For a job's settings. The examples count by their pixels, so they may be moved."""
        if self.visual is None:
            return {}
        examples = [(e.size, hashlib.sha256(e.tobytes()).hexdigest()) for e in self.visual.examples]
        return self.visual.keywords() | {"visual_prompt": examples}

    def combine(self, answers: Sequence[Result]) -> Record:
        """The answer to each prompt, as one record."""
        record = merge_results(answers, self.classes).to_dict()
        if len(answers) > 1 and not self.split_classes:
            parts = [answer.to_dict() for answer in answers]
            for kind in "detections", "points":
                record[kind] = [
                    entry | {"query": index}
                    for index, part in enumerate(parts)
                    for entry in part[kind]
                ]
            record["queries"] = [
                {"prompt": str(prompt), "answer": answer.answer, "stop_reason": answer.stop_reason}
                for prompt, answer in zip(self.prompts, answers, strict=True)
            ]
        return record


def filtered(record: Record, filters: Filters) -> Record:
    if filters == Filters() or "error" in record:
        return record
    record = dict(record)
    for kind, place in ("detections", "box"), ("points", "point"):
        found = record[kind]
        columns = (
            [each.get(key) for each in found] for key in (place, "label", "score", "unasked")
        )
        record[kind] = [
            each for each, kept in zip(found, filters.keep(*columns), strict=True) if kept
        ]
    return record


@dataclass(frozen=True)
class Plan:
    sources: InputFiles
    reading: Reading
    questions: Questions
    options: dict[str, Any]  # for `Locator.ask_many`
    batch_size: int | None
    filters: Filters
    model: str  # its name, for files that may be shared
    restart: bool

    output: Path | None
    coco: Path | None
    yolo: Path | None
    attention: Path | None
    annotated: list[Path]  # one for each source, or none
    annotated_folder: Path | None

    @property
    def is_one_image(self) -> bool:
        first, *others = self.sources[:2]
        is_alone = not (others or self.sources.arriving)
        return is_alone and first.is_named and not self.reading.has_frames(first)

    @property
    def resumable(self) -> list[Path]:
        """The outputs that a journal is kept beside."""
        video = itertools.islice(filter(is_video, self.annotated), 1)
        dataset = [self.yolo / "data.yaml"] if self.yolo else []
        paths = filter(None, (self.output, self.coco, *video, *dataset))
        return [path for path in paths if not is_stream(path)]
