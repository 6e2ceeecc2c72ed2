"""What every format's reader is given: the user's options, and a place for what it finds wrong."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from la_jax.config import check_choice
from la_jax.data import fields
from la_jax.data.dataset import Box, Orientation, Size
from la_jax.data.fields import BoxFormat, Findings, Invalid, Record, listed, outline_bounds
from la_jax.errors import DatasetError
from la_jax.runs.history import History, Row

ROTATED = "Rotated boxes were replaced by their bounds"

_SPLIT_SPELLINGS = {"valid": "val", "validation": "val", "dev": "val", "training": "train"}
_SPLITS = ("train", "val", "test")


class UnknownFormat(Exception):
    """The path is in no format after all. The user gets the list of those that are known."""


@dataclass
class ReadContext:
    path: Path
    images: Path | None = None  # as given: each format has its own default
    strict: bool = False
    split: str | None = None
    orientation: Orientation = "auto"
    class_names: str | PathLike[str] | None = None
    box_format: BoxFormat | None = None
    usual_split: str = "val"
    takes_any_split: bool = False  # if it lacks the usual one
    keep_conversations: bool = False  # as written, rather than as phrases with boxes

    problems: Findings = field(default_factory=Findings, init=False)  # any one refuses the file
    notes: Findings = field(default_factory=Findings, init=False)
    used: set[str] = field(default_factory=set, init=False)  # the options that the format took
    drawn_upright: bool = field(default=False, init=False)  # its tool applies EXIF rotation
    backward_boxes: int = field(default=0, init=False)  # repaired corners
    splits: list[str] = field(default_factory=list, init=False)  # all that there are
    rows: dict[str, Row] = field(default_factory=dict, init=False)  # of the dataset's history

    def __post_init__(self) -> None:
        check_choice("orientation", self.orientation, get_args(Orientation))
        if self.box_format is not None:
            check_choice("box_format", self.box_format, get_args(BoxFormat))
        self.repaired = self.problems if self.strict else Findings()
        self.left_out = self.problems if self.strict else Findings()

    @property
    def folder(self) -> Path:
        """The images' folder, for a format that has no place of its own for them."""
        return self.images or self.path.parent

    @property
    def assumes_box_format(self) -> bool:
        return "box_format" in self.used and not self.box_format

    def options(self) -> dict[str, Any]:
        """The keywords of `read_dataset` that give the same dataset from any working folder."""
        options = {
            "images": self.images and str(self.images.absolute()),
            "strict": self.strict,
            "split": self.split,
            "orientation": self.orientation != "auto" and self.orientation,
            "class_names": self.class_names and str(Path(self.class_names).absolute()),
            "box_format": self.box_format,
        }
        return {name: value for name, value in options.items() if value}

    def read_history(self, path: Path) -> History:
        history = History(path).read()
        self.rows = {row.name: row for row in history.unconfirmed} | history.rows
        return history

    def boxes_are(self, usual: BoxFormat) -> BoxFormat:
        self.used.add("box_format")
        return self.box_format or usual

    def box(
        self, value: Any, box_format: BoxFormat, place: str, name: str = "bbox", outline: Any = None
    ) -> Box:
        """Repaired if it is wrong but has one meaning. `outline` is COCO's segmentation."""
        try:
            return fields.xywh(value, name) if box_format == "xywh" else fields.xyxy(value, name)
        except Invalid as error:
            if self.strict:
                raise
            if not (box := outline_bounds(outline) or fields.repaired_box(value, box_format)):
                raise
            self.repaired.add(str(error), place)
            if box_format == "xyxy" and isinstance(value, list) and len(value) == 4:
                self.backward_boxes += 1
            return box

    def size(self, record: Record, place: str) -> Size | None:
        """None if unknown, and then the image's own size serves."""
        with self.repaired.at(place):
            return fields.size(record)
        return None

    def choose_split(self, splits: Collection[str]) -> str:
        """The one that was asked for, or else the usual one, or else the only one."""
        self.used.add("split")
        wanted, self.splits = self.split or self.usual_split, list(splits)
        alike = [name for name in splits if split_key(name) == split_key(wanted)]
        if not alike and (self.split or (len(splits) != 1 and not self.takes_any_split)):
            raise DatasetError(
                f"{self.path} has no split {wanted!r}: give --split with one of "
                f"{listed(sorted(splits))}."
            )
        chosen = wanted if wanted in splits else next(iter(alike or splits))
        if not (self.split or self.takes_any_split) and len(splits) > 1:
            self.notes.add("One of several splits was read; --split chooses another", chosen)
        self.split = chosen
        return chosen


def is_split_name(name: str) -> bool:
    return split_key(name) in _SPLITS


def split_key(name: str) -> str:
    """One name for val, valid and val2017. Any other name stays."""
    plain = re.sub(r"20[0-9][0-9]$", "", name.lower())
    usual = _SPLIT_SPELLINGS.get(plain, plain)
    return usual if usual in _SPLITS else name.lower()
