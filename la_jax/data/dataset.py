"""A labelled dataset in memory, whichever layout its file had.

Boxes are (x1, y1, x2, y2) in pixels of the annotated frame.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from la_jax.config import check_count
from la_jax.data.masks import Mask

Box = tuple[float, float, float, float]
Id = int | str
Size = tuple[int, int]  # width, height

# Whose rules a dataset is asked and scored by. YOLO, Pascal VOC and Hugging Face take COCO's.
Layout = Literal["coco", "lvis", "mdetr", "odvg", "paper"]
# Whether boxes were drawn on an image after its EXIF rotation, or on its pixels as stored.
Orientation = Literal["auto", "upright", "stored"]

# What a sample asks for. Boxes: of classes, of a caption's phrases, of written words, or of one
# referring expression. Points: on classes, on one expression, or on one element of a screen.
Task = Literal["detect", "phrases", "text", "refer", "point", "point_refer", "gui"]
BOX_TASKS: tuple[Task, ...] = ("detect", "phrases", "text", "refer")
POINT_TASKS: tuple[Task, ...] = ("point", "point_refer")
CLASS_TASKS = ("detect", "point")  # the others' labels are free text
EXPRESSION_TASKS = ("refer", "point_refer", "gui")


def id_key(id: Id) -> Id:
    """What ids are joined on: 7 and "7" are one."""
    return int(id) if isinstance(id, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", id) else id


@dataclass(frozen=True, slots=True)
class Target:
    """One annotated object."""

    box: Box
    crowd: bool = False  # it need not be found, and predictions inside it are ignored
    area: float | None = None  # as annotated: in COCO it is the mask's, not the box's
    mask: Mask | None = None
    id: Id | None = None
    as_written: Box | None = None  # the file's box, if `box` is from a rotation or an outline
    difficult: bool = False  # a crowd of one: only predictions that fit it are ignored

    def contains(self, x: float, y: float) -> bool:
        if self.mask:
            return self.mask.contains(x, y)
        x1, y1, x2, y2 = self.box
        return x1 <= x <= x2 and y1 <= y <= y2

    @property
    def point(self) -> tuple[float, float]:
        """A point that lies on the object."""
        x1, y1, x2, y2 = self.box
        return self.mask.inner_point() if self.mask else ((x1 + x2) / 2, (y1 + y2) / 2)


@dataclass(frozen=True, slots=True)
class Sample:
    """One image, what to ask about it, and the right answer. Samples may share an image."""

    id: Id
    file_name: str  # with forward slashes
    task: Task
    labels: tuple[str, ...]  # what to ask for: the classes present, the phrases, the expression
    truth: Mapping[str, tuple[Target, ...]]
    size: Size | None = None  # of the annotated frame
    url_name: str = ""  # a second guess at the file, from `coco_url`
    task_name: str = ""  # the paper's names, which choose its prompt and its scoring rules
    dataset_name: str = ""
    absent: frozenset[str] = frozenset()  # LVIS: classes checked and not there
    incomplete: frozenset[str] = frozenset()  # LVIS: classes with objects left unannotated
    doubtful: frozenset[str] = frozenset()  # classes with an unreadable annotation, or no answer
    orientation: Orientation = "auto"
    in_thousandths: bool = False  # of the sides, as a conversation's boxes are, and not in pixels
    as_written: tuple[str, Size | None] | None = None  # the group and size, if either was mended
    cut_short: bool = False  # the model that labelled it ran out of tokens

    @property
    def targets(self) -> list[Target]:
        return [target for targets in self.truth.values() for target in targets]

    @property
    def from_coco(self) -> bool:
        """Whether it is the paper's record of a COCO or LVIS image, which has its own rules."""
        return self.task == "detect" and self.dataset_name.lower() in ("coco", "lvis")

    @property
    def group(self) -> str:
        return "_".join(filter(None, (self.task_name, self.dataset_name)))

    def mended(self, **changes: Any) -> "Sample":
        """With another group or size, but the same digest, so that stored runs still resume."""
        return replace(self, as_written=self.as_written or (self.group, self.size), **changes)


@dataclass(frozen=True)
class Dataset:
    samples: tuple[Sample, ...]
    layout: Layout
    classes: tuple[str, ...] = ()  # all that can be asked for; none if the labels are free text
    categories: Mapping[Id, str] = field(default_factory=dict)  # in the file's order, dummies too
    path: Path | None = None
    images: Path = Path()
    notes: tuple[str, ...] = ()  # what was assumed while reading
    repaired: int = 0  # annotations that were wrong, but had one meaning
    left_out: int = 0  # annotations and records that had none
    frequencies: Mapping[str, str] = field(default_factory=dict)  # LVIS: r, c or f for each class
    options: Mapping[str, Any] = field(default_factory=dict)  # to read it again; fit for JSON
    # The file's samples, of which `samples` may be a part. No image of theirs is ever guessed at.
    whole: tuple[Sample, ...] = field(default=(), compare=False)
    unasked: frozenset[str] = frozenset()  # classes that the model which labelled it made up

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"<Dataset: {len(self)} {self.layout} samples, {len(self.classes)} classes>"

    @cached_property
    def pictures(self) -> dict[str, list[int]]:
        """Each image's file name, with the positions of its samples."""
        positions: dict[str, list[int]] = {}
        for position, sample in enumerate(self.samples):
            positions.setdefault(sample.file_name, []).append(position)
        return positions

    @cached_property
    def positions(self) -> dict[Id, int]:
        """Each sample's position, by the key of its id."""
        return {id_key(sample.id): position for position, sample in enumerate(self.samples)}

    def where(self, holds: Callable[[Sample], object]) -> Self:
        return replace(self, samples=tuple(filter(holds, self.samples)))

    def first(self, pictures: int | None) -> "Dataset":
        """The samples of the first few images."""
        if pictures is None:
            return self
        check_count("limit", pictures)
        kept = set(list(self.pictures)[:pictures])
        return self.where(lambda sample: sample.file_name in kept)

    @cached_property
    def digest(self) -> str:
        """Equal for the same content, wherever and however its file was saved."""
        digest = hashlib.sha256(json.dumps([self.layout, self.classes]).encode())
        for s in self.samples:
            truth = {
                label: [(t.as_written or t.box, t.crowd) for t in found]
                for label, found in s.truth.items()
            }
            group, size = s.as_written or (s.group, s.size)
            content = [s.id, s.file_name, s.task, group, size, s.labels, truth]
            digest.update(json.dumps(content).encode())
        return digest.hexdigest()

    @cached_property
    def _mends_digest(self) -> str | None:
        """Of what `digest` leaves out: the rotated boxes and swapped sizes. None without any."""
        mended = [
            (s.id, s.size, [target.box for target in s.targets])
            for s in self.samples
            if (s.as_written and s.as_written[1] != s.size) or any(t.as_written for t in s.targets)
        ]
        return hashlib.sha256(json.dumps(mended).encode()).hexdigest() if mended else None
