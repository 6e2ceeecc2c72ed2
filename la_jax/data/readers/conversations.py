"""The official trainer's JSONL, in which the questions and their answers are written out."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from la_jax import demo
from la_jax.data.dataset import Dataset, Id, Sample, Target
from la_jax.data.readers import fields, read_dataset
from la_jax.data.readers.fields import Findings, Invalid
from la_jax.data.readers.json_file import Records, read_records
from la_jax.prompts import COORDINATE_SCALE

_POINT_REACH = 25  # thousandths; validation counts a point this close to the true one as a hit

_PLACEHOLDER = re.compile(r"\s*<image(?:-\d+)?>\s*")
_PART = re.compile(
    r"<ref>(?P<label>.*?)</ref>|<box>(?P<place>.*?)</box>|</?(?:ref|box)>", re.DOTALL
)
_COORDINATE = r"<(?:1000|0|[1-9][0-9]{0,2})>"
_PLACE = re.compile(rf"None|(?:{_COORDINATE}{_COORDINATE}){{1,2}}")


class Exchange(NamedTuple):
    prompt: str
    answer: str


@dataclass(frozen=True, repr=False)
class Conversations(Dataset):
    """One sample for each exchange. Its truth is the answer's, in thousandths of the sides."""

    exchanges: Mapping[Id, Exchange] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Conversations: {len(self)} exchanges>"

    @cached_property
    def digest(self) -> str:
        content = [(sample.file_name, self.exchanges[sample.id]) for sample in self.samples]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def read_training_set(
    annotations: str | PathLike[str], images: str | PathLike[str] | None = None
) -> Dataset:
    """Read the official conversation JSONL, or anything that `read_dataset` reads."""
    path = Path(annotations)
    if _mentions_conversations(path):
        records = read_records(path)
        if any(isinstance(record, dict) and "conversations" in record for _, record in records):
            folder = path.parent if images is None else demo.resolve(images, demo.SCENES)
            return _read(records, path, folder)
    return read_dataset(annotations, images)


def _mentions_conversations(path: Path) -> bool:
    """A glance at the start, so that a large COCO file is not parsed twice."""
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return b'"conversations"' in file.read(2**20).replace(b"\0", b"")  # UTF-16 too
    except OSError:
        return False  # `read_dataset` says what is wrong


def _read(records: Records, path: Path, images: Path) -> Conversations:
    problems = Findings()
    samples: list[Sample] = []
    exchanges: dict[Id, Exchange] = {}
    for place, record in records:
        with problems.at(place):
            file_name = _file_name(fields.mapping(record, "the record"))
            for exchange in _exchanges(record):
                samples.append(_sample(len(samples) + 1, file_name, exchange.answer))
                exchanges[len(samples)] = exchange
    problems.refuse_any(path)
    return Conversations(tuple(samples), "paper", path=path, images=images, exchanges=exchanges)


def _file_name(record: dict[str, Any]) -> str:
    image = record.get("image")
    if isinstance(image, list):
        if len(image) != 1:
            raise Invalid("image does not name exactly one image")
        image = image[0]
    return fields.file_name(image, "image")


def _exchanges(record: dict[str, Any]) -> Iterator[Exchange]:
    listed = fields.sequence(record.get("conversations"), "conversations")
    turns = [fields.mapping(turn, "a turn") for turn in listed]
    if not turns or [turn.get("from") for turn in turns] != ["human", "gpt"] * (len(turns) // 2):
        raise Invalid("the turns are not pairs from human and then gpt")
    for asked, answered in zip(turns[::2], turns[1::2], strict=True):
        prompt = _PLACEHOLDER.sub(" ", fields.verbatim(asked.get("value"), "a question"))
        answer = fields.text(answered.get("value"), "an answer").removesuffix("<|im_end|>")
        yield Exchange(fields.text(prompt, "a question"), fields.text(answer, "an answer"))


def _sample(number: int, file_name: str, answer: str) -> Sample:
    truth: dict[str, tuple[Target, ...]] = {}
    label, pointing = "", False
    for part in _PART.finditer(answer):
        if part["label"] is not None:
            label = part["label"].strip()
            continue
        if part["place"] is None:
            raise Invalid("an answer has a <ref> or a <box> without its other end")
        if not _PLACE.fullmatch(part["place"]):
            raise Invalid(f"a box holds neither None nor 2 or 4 of <0> to <{COORDINATE_SCALE}>")
        truth.setdefault(label, ())
        match [int(digits) for digits in re.findall(r"\d+", part["place"])]:
            case [x, y]:
                box = x - _POINT_REACH, y - _POINT_REACH, x + _POINT_REACH, y + _POINT_REACH
                truth[label] += (Target(box),)
                pointing = True
            case [x1, y1, x2, y2]:
                truth[label] += (Target((min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))),)
    return Sample(number, file_name, "point_refer" if pointing else "phrases", tuple(truth), truth)
