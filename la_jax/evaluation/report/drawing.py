"""A sample's image, objects and predictions, ready for the templates to draw."""

import base64
import io
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from la_jax.data.dataset import Dataset, Sample
from la_jax.data.images import find_files, load_image
from la_jax.errors import ImageError
from la_jax.evaluation.diagnosis.verdicts import Judgement
from la_jax.evaluation.outcomes import Outcome
from la_jax.evaluation.scorers.strict import ClassName
from la_jax.files.paths import without_folders

SIDE = 400  # units of a drawing's longer side
PIXELS = 640  # of its image's
ANSWER_LETTERS = 4000
_LABEL_LETTERS = 40
_LETTER, _LINE = 6.3, 14  # the width and height that a label's text is fitted to
_UNREMARKABLE = ("found", "nearly", "right")


class Mark(NamedTuple):
    place: Sequence[float]  # a box or a point, in the annotated frame
    text: str
    verdict: str
    # The classes and verdicts that it takes part in. An object shares those of the boxes on it.
    subjects: set[tuple[ClassName, str]]


class Panels(NamedTuple):
    """What one run made of one sample."""

    annotated: list[Mark]
    predicted: list[Mark]
    outcome: Outcome

    @classmethod
    def of(cls, judgement: Judgement, outcome: Outcome) -> "Panels":
        predictions, objects = judgement
        annotated = [
            Mark(o.target.box, o.label, o.verdict, {(o.class_name, o.verdict)}) for o in objects
        ]
        predicted = []
        for prediction, name, verdict, target in predictions:
            subjects = {(name, verdict)}
            if target >= 0:
                subjects.add((objects[target].class_name, verdict))
                annotated[target].subjects.update(subjects)
            text = f"{prediction.label} {prediction.confidence:.2f}"
            predicted.append(Mark(prediction.place, text, verdict, subjects))
        return cls(annotated, predicted, outcome)

    @property
    def marks(self) -> list[Mark]:
        return [*self.annotated, *self.predicted]

    @property
    def raw_answer(self) -> str:
        lines = [text for each in self.outcome.answers for text in (each.question, each.answer)]
        text = "\n".join(filter(None, [*lines, without_folders(self.outcome.error)]))
        return text if len(text) <= ANSWER_LETTERS else f"{text[:ANSWER_LETTERS]}…"


class Backdrop(NamedTuple):
    """An image in units that make its longer side `SIDE`."""

    sample: Sample
    width: float
    height: float
    scale: float  # from the annotated frame to those units
    jpeg: str | None  # in base64


class Label(NamedTuple):
    text: str
    x: float  # of its left end
    y: float  # of its baseline
    width: float

    def overlaps(self, other: "Label") -> bool:
        beside = self.x + self.width < other.x or other.x + other.width < self.x
        return abs(self.y - other.y) < _LINE and not beside


def labelled(marks: Sequence[Mark], image: Backdrop) -> list[tuple[Mark, Label | None]]:
    """Each label in a free place near its mark, mistakes first. One with none is only a tooltip."""
    labels: dict[int, Label] = {}
    for at in sorted(range(len(marks)), key=lambda at: marks[at].verdict in _UNREMARKABLE):
        for label in _places(marks[at], image):
            if not any(map(label.overlaps, labels.values())):
                labels[at] = label
                break
    return [(mark, labels.get(at)) for at, mark in enumerate(marks)]


def _places(mark: Mark, image: Backdrop) -> Iterator[Label]:
    text = mark.text if len(mark.text) <= _LABEL_LETTERS else f"{mark.text[: _LABEL_LETTERS - 1]}…"
    text += "" if mark.verdict in _UNREMARKABLE else f" ({mark.verdict})"
    letters = sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
    width = min(letters * _LETTER, image.width)
    x1, y1, x2, y2 = np.multiply([*mark.place[:2], *mark.place[-2:]], image.scale).tolist()
    for further in range(0, 3 * _LINE, _LINE):
        for y in y1 - 4 - further, y2 - 4 - further, y2 + _LINE + further, y1 + _LINE + further:
            for x in x1 + 2, x2 - 2 - width:
                x = max(min(x, image.width - width), 0)
                yield Label(text, x, max(min(y, image.height - 3), _LINE - 3), width)


def backdrops(
    dataset: Dataset, positions: Sequence[int], marks: Sequence[Sequence[Mark]]
) -> list[Backdrop]:
    samples = tuple(dataset.samples[position] for position in positions)
    files = find_files(replace(dataset, samples=samples))
    return [
        _backdrop(sample, files.get(sample.file_name), own)
        for sample, own in zip(samples, marks, strict=True)
    ]


def _backdrop(sample: Sample, path: Path | None, marks: Sequence[Mark]) -> Backdrop:
    try:
        image, size, _ = load_image(sample, path)
    except ImageError:  # the boxes alone still show what went wrong
        extent = np.max([(1, 1), *(mark.place[-2:] for mark in marks)], axis=0) * 1.05
        jpeg, size = None, sample.size or tuple(extent)
    else:
        image.thumbnail((PIXELS, PIXELS))
        image.save(file := io.BytesIO(), "JPEG", quality=80)
        jpeg = base64.b64encode(file.getvalue()).decode()
    scale = SIDE / max(size)
    return Backdrop(sample, size[0] * scale, size[1] * scale, scale, jpeg)
