"""The HTML pages of a run and of a comparison: what `templates/` needs for charts and drawings.

Each page is one file, and has no scripts.
"""

import base64
import io
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from la_jax.data.dataset import Dataset, Sample, id_key
from la_jax.data.images import find_files, load_image
from la_jax.errors import ImageError
from la_jax.evaluation import tables
from la_jax.evaluation.diagnosis import (
    ERRORS,
    MISTAKES,
    Confusion,
    Diagnosis,
    Judgement,
    ScoreCurve,
    judge,
)
from la_jax.evaluation.outcomes import Outcome
from la_jax.evaluation.scorers import coco
from la_jax.evaluation.scorers.matching import ClassName
from la_jax.evaluation.scores import Scores
from la_jax.files.paths import public_name, without_folders

FAILURES = 200  # listed in a report

# The identity keeps its released names.
_WORDS = {"set": "dataset digest", "model": "model digest", "mends_digest": "mended boxes' digest"}

CLASS_CURVES = 24
MATRIX_CLASSES = 90
CONFUSED_PAIRS = 10

SIDE = 400  # units of a drawing's longer side
PIXELS = 640  # of its image's
ANSWER_LETTERS = 4000
_MOST_LABELS = 500  # that are tried on one image, which has room for fewer
_LABEL_LETTERS = 40
_LETTER, _LINE = 6.3, 14  # the width and height that a label's text is fitted to
_UNREMARKABLE = ("found", "nearly", "right")

WORST_IMAGES = 48
MOST_IMAGES = 200
ANY = "any"

Mistake = tuple[str | None, str]  # a class, and a kind of error


def render_report(
    diagnosis: Diagnosis, metrics: Mapping[str, Any], source: str, citation: Mapping[str, Any]
) -> str:
    dataset = diagnosis.scores.dataset
    identity = dict(metrics["settings"] or {}) | citation.get("identity", {})
    facts = {name: value for name, value in citation.items() if name != "identity" and value}
    return _render(
        "report.html",
        title=f"Evaluation on {dataset.path.name}" if dataset.path else "Evaluation",
        source=source,
        metrics=metrics,
        summary=tables.summary(metrics),
        breakdowns=tables.breakdowns(metrics),
        per_class=tables.per_class(metrics),
        meanings=ERRORS,
        score_lines=score_lines(diagnosis.score_curve),
        curves=precision_curves(diagnosis.scores),
        matrix=matrix(diagnosis.confusion, dataset.classes),
        confused_pairs=confused_pairs(diagnosis.confusion),
        gallery=Gallery(diagnosis),
        failures=metrics["failed"][:FAILURES],
        facts={
            _WORDS.get(name, name): _in_words(value) for name, value in (facts | identity).items()
        },
    )


def render_comparison(
    shown: Sequence[tables.Table],
    notes: Sequence[str],
    changed: Sequence[Mapping[str, Any]],
    first: Scores,
    second: Scores,
) -> str:
    positions = [first.dataset.positions[id_key(change["id"])] for change in changed]
    parts = first.part(positions), second.part(positions)
    panels = list(zip(*(map(Panels.of, judge(p), p.outcomes) for p in parts), strict=True))
    images = backdrops(first.dataset, positions, [one.marks + other.marks for one, other in panels])
    entries = list(zip(changed, images, panels, strict=True))
    return _render(
        "comparison.html", title="Comparison", tables=shown, notes=notes, entries=entries
    )


def _render(template: str, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"tally": tally, "public_name": public_name, "labelled": labelled}
    html = environment.get_template(template).render(values)
    return html.encode(errors="replace").decode()  # a file's name need not be valid Unicode


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_in_words(each)}" for name, each in value.items())
    return "; ".join(map(_in_words, value)) if isinstance(value, list) else str(value)


class Square(NamedTuple):
    row: int
    column: int
    number: int
    share: float  # of its row


class Matrix(NamedTuple):
    """Rows are annotated classes and columns predicted ones. The last of each is "none"."""

    names: list[str]
    squares: list[Square]
    left_out: int  # classes


def precision_curves(scores: Scores) -> list[tuple[str, float, list[np.ndarray]]]:
    """Titles, APs and precisions at IoU 0.5, 0.75 and 0.95: the mean, then the weakest classes."""
    curves = {name: c.overall for name, c in scores.curves.items() if c.overall.min() >= 0}
    if not curves:
        return []
    weakest = sorted(curves, key=lambda name: curves[name].mean())[:CLASS_CURVES]
    classes = [(name or "phrases", curves[name]) for name in weakest if len(curves) > 1]
    shown = [("all", np.mean(list(curves.values()), axis=0)), *classes]
    return [(name, curve.mean(), list(curve[[0, coco.AP75, -1]])) for name, curve in shown]


def score_lines(curve: ScoreCurve) -> list[np.ndarray]:
    """F1, precision and recall at the least scores 0, 0.01, ..., as far as any prediction stays."""
    kept = np.searchsorted(-curve.scores, -np.linspace(0, 1, 101), side="right")
    return [values[kept[kept > 0] - 1] for values in (curve.f1, curve.precision, curve.recall)]


def matrix(confusion: Confusion, classes: tuple[str, ...]) -> Matrix:
    """Of the classes with the most mistakes, in the dataset's order. Unknown labels follow."""
    mistakes: Counter[str] = Counter()
    totals: Counter[str | None] = Counter()
    for pair, count in confusion.items():
        totals[pair[0]] += count
        for name in pair:
            if name is not None:
                mistakes[name] += count * (pair[0] != pair[1])
    kept = dict(mistakes.most_common(MATRIX_CLASSES))
    names = [name for name in dict.fromkeys((*classes, *kept)) if name in kept]
    index = {name: at for at, name in enumerate((*names, None))}
    squares = [
        Square(index[annotated], index[predicted], count, count / totals[annotated])
        for (annotated, predicted), count in confusion.items()
        if annotated in index and predicted in index
    ]
    return Matrix([*names, "(none)"], squares, len(mistakes) - len(names))


def confused_pairs(confusion: Confusion) -> tables.Table:
    rows = [
        [f"{annotated} → {predicted}", f"{count:,}"]
        for (annotated, predicted), count in confusion.most_common()
        if annotated != predicted and None not in (annotated, predicted)
    ]
    return tables.Table(["annotated → predicted", "boxes"], rows[:CONFUSED_PAIRS])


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
    for at in sorted(range(len(marks)), key=lambda at: marks[at].verdict in _UNREMARKABLE)[
        :_MOST_LABELS
    ]:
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


class Gallery:
    """The images with mistakes that the report shows, and the filters that they answer to.

    The filters are CSS rules. A mark has a tag for each choice of class and kind of error that it
    fits, and an image has the tags of its mistakes.
    """

    def __init__(self, diagnosis: Diagnosis) -> None:
        scores, judgements = diagnosis.scores, diagnosis.judgements
        mistakes = [list(_mistakes(judgement)) for judgement in judgements]
        positions = _chosen(mistakes)
        panels = [Panels.of(judgements[at], scores.outcomes[at]) for at in positions]
        images = backdrops(scores.dataset, positions, [each.marks for each in panels])
        self.entries = list(zip(images, panels, strict=True))
        self.mistaken = sum(map(bool, mistakes))
        wrong = [mark for each in panels for mark in _wrong(each)]
        names = sorted(
            {name for mark in wrong for name, _ in mark.subjects if name}, key=str.casefold
        )
        self.classes = {name: f"c{number}" for number, name in enumerate(names)}
        self.kinds = [kind for kind in MISTAKES if any(mark.verdict == kind for mark in wrong)]
        self.choices = sorted({choice for mark in wrong for choice in self._choices(mark)})

    def mark_tags(self, *marks: Mark) -> str:
        choices = {choice for mark in marks for choice in self._choices(mark)}
        return " ".join(f"{name}-{kind}" for name, kind in sorted(choices))

    def image_tags(self, panels: Panels) -> str:
        return self.mark_tags(*_wrong(panels))

    def _choices(self, mark: Mark) -> Iterator[tuple[str, str]]:
        for name, verdict in mark.subjects:
            tags = ANY, self.classes.get(name or "", ANY)  # phrases and unknown labels have none
            yield from product(tags, (ANY, verdict if verdict in MISTAKES else ANY))


def tally(panels: Panels) -> str:
    counts = Counter(mark.verdict for mark in _wrong(panels))
    return ", ".join(f"{counts[kind]} {kind}" for kind in MISTAKES if counts[kind]) or "no mistakes"


def _wrong(panels: Panels) -> list[Mark]:
    return [mark for mark in panels.marks if mark.verdict in MISTAKES]


def _mistakes(judgement: Judgement) -> Iterable[Mistake]:
    return ((e.class_name, e.verdict) for side in judgement for e in side if e.verdict in MISTAKES)


def _chosen(mistakes: Sequence[Sequence[Mistake]]) -> list[int]:
    """The worst images, and then an example of each class's each kind of error. Worst first."""
    ranked = sorted((at for at, own in enumerate(mistakes) if own), key=lambda a: -len(mistakes[a]))
    examples: dict[Mistake, int] = {}
    for position in ranked:
        for mistake in mistakes[position]:
            examples.setdefault(mistake, position)
    commonest = [mistake for mistake, _ in Counter(chain(*mistakes)).most_common()]
    by_class = defaultdict(list)
    for mistake in commonest:
        by_class[mistake[0]].append(mistake)
    # If not all fit, each kind gets an example, and each class one before any gets two.
    each_kind = {mistake[1]: mistake for mistake in reversed(commonest)}.values()
    chosen = set(ranked[:WORST_IMAGES])
    shown = {mistake for position in chosen for mistake in mistakes[position]}
    for mistake in filter(None, chain(each_kind, *zip_longest(*by_class.values()))):
        if mistake not in shown and len(chosen) < MOST_IMAGES:
            chosen.add(examples[mistake])
            shown.update(mistakes[examples[mistake]])
    return [position for position in ranked if position in chosen]
