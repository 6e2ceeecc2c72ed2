"""What came of asking about one sample, and its line in a run's predictions.jsonl."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

from la_jax.data import fields
from la_jax.data.dataset import Sample
from la_jax.errors import DatasetError
from la_jax.files.paths import public_name, without_folders
from la_jax.filters import Filters
from la_jax.prompts import label_key

VERSION = 1  # of every file in a run's folder

_SAME_PLACE_TWICE = re.compile(r"(<box>(?:<\d+>){2,4}</box>)\1")


class Prediction(NamedTuple):
    label: str
    place: tuple[float, ...]  # (x1, y1, x2, y2) or (x, y), in the annotated frame
    confidence: float = 1.0

    @property
    def is_box(self) -> bool:
        return len(self.place) == 4


class RawAnswer(NamedTuple):
    question: str
    answer: str
    stop_reason: str

    @property
    def repeats(self) -> bool:
        """Whether it gave one place twice in a row, or the guard took back a repeat."""
        return self.stop_reason == "repetition" or bool(_SAME_PLACE_TWICE.search(self.answer))


@dataclass(frozen=True, slots=True)
class Outcome:
    predictions: tuple[Prediction, ...] = ()
    answers: tuple[RawAnswer, ...] = ()
    seconds: float = 0.0
    picture_bytes: int = 0  # the size of the image's file
    notes: tuple[str, ...] = ()
    error: str = ""  # why the sample could not be answered
    image_digest: str = ""  # the SHA-256 of the image's file
    unanswered: tuple[str, ...] = ()  # classes that the model left out

    def filtered(self, filters: Filters, classes: Collection[str]) -> "Outcome":
        """`classes` are those that were asked for, if any were."""
        if not self.predictions:
            return self
        labels, places, scores = zip(*self.predictions, strict=True)
        asked = set(map(label_key, classes))
        unasked = [bool(asked) and label_key(label) not in asked for label in labels]
        kept = compress(self.predictions, filters.keep(places, labels, scores, unasked))
        return replace(self, predictions=tuple(kept))

    def to_line(self, sample: Sample, run: str) -> str:
        predictions = [
            {"label": p.label, "box" if p.is_box else "point": p.place, "score": p.confidence}
            for p in self.predictions
        ]
        record = {
            "version": VERSION,
            "run": run,
            "id": sample.id,
            "image": public_name(sample.file_name),
            "predictions": predictions,
            "answers": [answer._asdict() for answer in self.answers],
            "seconds": round(self.seconds, 6),
            "picture_bytes": self.picture_bytes,
            "image_digest": self.image_digest,
            "notes": self.notes,
            "error": without_folders(self.error),
            **({"unanswered": self.unanswered} if self.unanswered else {}),
        }
        return json.dumps(record) + "\n"

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Outcome":
        record = upgrade(record)
        return cls(
            tuple(map(prediction_of, fields.sequence(record.get("predictions"), "predictions"))),
            tuple(map(_answer, fields.optional_sequence(record, "answers"))),
            fields.number(record["seconds"], "seconds"),
            int(fields.number(record["picture_bytes"], "picture_bytes")),
            tuple(fields.text(n, "a note") for n in fields.optional_sequence(record, "notes")),
            fields.verbatim(record["error"], "error"),
            fields.verbatim(record["image_digest"], "image_digest"),
            unanswered_in(record),
        )


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """A line of any version with today's fields. `ImageCheck` makes up for an empty digest."""
    check_version(record, "A line of predictions")
    return {"seconds": 0, "picture_bytes": 0, "error": "", "image_digest": ""} | record


def unanswered_in(record: dict[str, Any]) -> tuple[str, ...]:
    names = fields.optional_sequence(record, "unanswered")
    return tuple(fields.verbatim(name, "an unanswered class") for name in names)


def check_version(record: dict[str, Any], subject: object) -> None:
    if (version := fields.number(record.get("version"), "version")) > VERSION:
        raise DatasetError(
            f"{subject} has format version {version:g}, but this la_jax reads up to {VERSION}: "
            "upgrade la_jax."
        )


def prediction_of(value: Any) -> Prediction:
    record = fields.mapping(value, "a prediction")
    return Prediction(
        fields.verbatim(record.get("label"), "label"),
        fields.numbers(record.get("box", record.get("point")), "a box or point", (2, 4)),
        fields.number(record.get("score"), "score"),
    )


def _answer(value: Any) -> RawAnswer:
    record = fields.mapping(value, "an answer")
    return RawAnswer(*(fields.verbatim(record.get(name), name) for name in RawAnswer._fields))
