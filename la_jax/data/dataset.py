"""A labelled dataset in memory, whichever layout its file had.

Boxes are (x1, y1, x2, y2) in pixels of the annotated frame.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from la_jax.config import check_count
from la_jax.prompts import label_key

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

_MOST_DIGITS = 8  # of five bits each: more than any image has pixels


@dataclass(frozen=True, slots=True)
class Target:
    """One annotated object."""

    box: Box
    crowd: bool = False  # it need not be found, and predictions inside it are ignored
    area: float | None = None  # as annotated: in COCO it is the mask's, not the box's
    mask: "Mask | None" = None
    id: Id | None = None
    as_written: Box | None = None  # the file's box, if `box` is from a rotation or an outline
    difficult: bool = False  # a crowd of one: only predictions that fit it are ignored
    score: float | None = None  # of a box that a model made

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


class Exchange(NamedTuple):
    """A question of a chat, and its answer in the model's markup."""

    prompt: str
    answer: str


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
    model_labelled: bool | None = None  # and unchanged since; None if the dataset does not say
    confidence: float | None = None  # of that model, where the boxes have no scores
    origin: str = ""  # of a copy or a frame: its input's key in the dataset's history
    path: Path | None = None  # of an image that its dataset keeps outside the images' folder
    # Only in a chat that is read for training:
    exchange: Exchange | None = None
    further_images: tuple[str, ...] = ()  # the names of image 2 and on
    visual_prompt: bool = False  # a mixture chooses this and the next for each of its files
    data_augment: bool = False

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

    def each_image(self) -> list["Sample"]:
        """Itself, and a copy for each further image, by which to find and load that."""
        return [self, *(replace(self, file_name=name) for name in self.further_images)]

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
    splits: tuple[str, ...] = field(default=(), compare=False)  # all that its source has

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"<Dataset: {len(self)} {self.layout} samples, {len(self.classes)} classes>"

    @cached_property
    def by_image(self) -> dict[str, list[int]]:
        """Each image's file name, with the positions of its samples."""
        positions: dict[str, list[int]] = {}
        for position, sample in enumerate(self.samples):
            positions.setdefault(sample.file_name, []).append(position)
        return positions

    @cached_property
    def positions(self) -> dict[Id, int]:
        """Each sample's position, by the key of its id."""
        return {id_key(sample.id): position for position, sample in enumerate(self.samples)}

    @property
    def is_chat(self) -> bool:
        """Whether the samples are exchanges, to be trained on as they are written."""
        return any(sample.exchange for sample in self.samples[:1])

    def in_words(self, label: str) -> str:
        """As the model is asked for it. LVIS's names are identifiers, such as alarm_clock."""
        words = label.replace("_", " ")
        return words if self.layout == "lvis" and words.strip() else label

    def with_further_images(self) -> Self:
        """A dataset with a sample for every image that this one shows."""
        return replace(self, samples=tuple(each for s in self.samples for each in s.each_image()))

    def where(self, holds: Callable[[Sample], object]) -> Self:
        return replace(self, samples=tuple(filter(holds, self.samples)))

    def first(self, images: int | None) -> "Dataset":
        """The samples of the first few images."""
        if images is None:
            return self
        check_count("limit", images)
        kept = set(list(self.by_image)[:images])
        return self.where(lambda sample: sample.file_name in kept)

    @cached_property
    def digest(self) -> str:
        """Equal for the same content, wherever and however its file was saved."""
        if self.is_chat:
            chat: list[Any] = [(s.file_name, s.exchange) for s in self.samples]
            shown = [(s.further_images, s.visual_prompt, s.data_augment) for s in self.samples]
            if any(map(any, shown)):
                chat.append(shown)  # only then, so that stored runs keep their digests
            return _sha256(chat)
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
        return _sha256(mended) if mended else None


def id_key(id: Id) -> Id:
    """What ids are joined on: 7 and "7" are one."""
    return int(id) if isinstance(id, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", id) else id


def boxes_digest(boxes: Iterable[tuple[str, Box]], size: Size) -> str:
    """The same after a tool has reordered or rounded them. The model's unit is a thousandth."""
    across, down = 1000 / size[0], 1000 / size[1]
    rounded = {
        # Not 0.5, on which a value may well lie.
        (label_key(label), *(int(v + 0.513) for v in (a * across, b * down, c * across, d * down)))
        for label, (a, b, c, d) in boxes
    }
    return _sha256(sorted(rounded))[:12]


def _sha256(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class Mask:
    """COCO's run-length mask. Runs go down the columns, and are unset and set in turn.

    pycocotools would paint a whole bitmap to test one pixel, and trusts the stated lengths.
    """

    height: int
    run_ends: Int[np.ndarray, " runs"]

    @classmethod
    def decode(cls, height: int, width: int, counts: str | list[int]) -> "Mask":
        """Raises ValueError unless the runs cover the image, and some pixel is set."""
        runs = _decompress(counts) if isinstance(counts, str) else np.array(counts, np.int64)
        pixels = height * width
        if runs.ndim != 1 or ((runs < 0) | (runs > pixels)).any() or runs.sum() != pixels:
            raise ValueError("the runs do not cover the image")
        if not runs[1::2].any():
            raise ValueError("the mask is empty")
        return cls(height, runs.cumsum())

    def contains(self, x: float, y: float) -> bool:
        column, row = int(x), int(y)
        pixel = column * self.height + row
        if not (0 <= row < self.height and 0 <= pixel < self.run_ends[-1]):
            return False
        return bool(np.searchsorted(self.run_ends, pixel, side="right") % 2)

    def box(self) -> Box:
        first, last = self._set_runs()
        (left, top), (right, bottom) = np.divmod(first, self.height), np.divmod(last, self.height)
        wraps = (left != right).any()
        y1, y2 = (0, self.height) if wraps else (top.min(), bottom.max() + 1)
        return float(left.min()), float(y1), float(right.max() + 1), float(y2)

    def inner_point(self) -> tuple[float, float]:
        """The middle of the longest run. The box's centre would miss a ring."""
        first, last = self._set_runs()
        longest = np.flatnonzero(last - first == (last - first).max())
        run = longest[len(longest) // 2]
        column, row = divmod(int(first[run] + last[run]) // 2, self.height)
        return column + 0.5, row + 0.5

    def _set_runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last pixel of each."""
        ends = self.run_ends[1::2]
        starts = self.run_ends[::2][: len(ends)]
        return starts[ends > starts], ends[ends > starts] - 1


def _decompress(counts: str) -> Int[np.ndarray, " runs"]:
    """Each character holds five bits of a signed number, and a sixth that says "more follow"."""
    codes = np.frombuffer(counts.encode("ascii"), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or ((codes < 0) | (codes >= 64)).any() or codes[-1] & 32:
        raise ValueError("not a compressed mask")
    last = np.flatnonzero(codes < 32)
    digits = np.diff(last, prepend=-1)
    if digits.max() > _MOST_DIGITS:
        raise ValueError("a run is too long")
    first = last - digits + 1
    place = np.arange(len(codes)) - np.repeat(first, digits)
    runs = np.add.reduceat((codes & 31) << (5 * place), first)
    runs -= (codes[last] >> 4) << (5 * digits)
    # From the fourth on, a run is stored as its difference from the last of its colour.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
