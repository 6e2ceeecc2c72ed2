"""Predictions made elsewhere: detect's lines, COCO results, the paper's JSONL, or a run's."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar

from la_jax.data import fields
from la_jax.data.dataset import EXPRESSION_TASKS, Dataset, Id, Sample
from la_jax.data.fields import Findings, Invalid
from la_jax.data.formats.paper import paper_file_name, paper_sample
from la_jax.data.text_files import Records, read_records
from la_jax.errors import DatasetError
from la_jax.evaluation.outcomes import Outcome, Prediction, RawAnswer, prediction_of, unanswered_in
from la_jax.evaluation.scorers.matching import boxes_on_objects
from la_jax.files.paths import public_name
from la_jax.processing.frames import frame_name
from la_jax.prompts import label_key

Value = TypeVar("Value")

_REMEDY = "Mend those, or give the annotations that the predictions were made for."
_NO_LINE = Outcome(error="The predictions have no line for it.")

_BY_NAME = "Predictions were joined on the file's name, though their image_id is another image's id"
_EVIDENCE = 2000  # boxes
_SCORE_KEYS = "score", "confidence", "conf"


def read_predictions(path: Path, dataset: Dataset) -> list[Outcome]:
    """One outcome for each of the dataset's samples."""
    records, unmentioned = read_records(path), Outcome()  # a list of results omits empty answers
    keys = {key for _, record in records if isinstance(record, dict) for key in record}
    problems = Findings()
    if "extracted_predictions" in keys:
        found = _read_paper(records, dataset, problems)
    elif {"version", "predictions"} <= keys:
        found, unmentioned = _read_run(records, dataset, problems), _NO_LINE
    elif "image" in keys and keys & {"detections", "error"}:
        found, unmentioned = _read_detections(records, dataset, problems), _NO_LINE
    elif "image_id" in keys or not records:
        found = _read_results(records, dataset, problems)
    else:
        raise DatasetError(
            f"{path} holds no predictions: give a COCO results list (with image_id and bbox), "
            "the paper's JSONL (with extracted_predictions), detect's lines or a run's "
            "predictions.jsonl."
        )
    problems.refuse_any(path, _REMEDY)
    return [found.get(position, unmentioned) for position in range(len(dataset))]


def _read_run(records: Records, dataset: Dataset, problems: Findings) -> dict[int, Outcome]:
    found = {}
    for place, value in records:
        with problems.at(place):
            record = fields.mapping(value, "the record")
            outcome = Outcome.from_record(record)
            position = dataset.positions.get(fields.key(record.get("id")))
            if position is None:
                raise Invalid("id names no annotated image")
            name = dataset.samples[position].file_name
            if public_name(str(record.get("image"))) != public_name(name):
                raise Invalid("the annotations have another image under this id")
            found[position] = outcome
    return found


def _read_detections(records: Records, dataset: Dataset, problems: Findings) -> dict[int, Outcome]:
    """A line belongs to the annotated image whose name shares the longest end with its path."""
    find = _Names((name, name) for name in dataset.by_image).find
    chosen: dict[str, tuple[str, str, dict[str, Any]]] = {}  # by name: the path, place and line
    for place, value in records:
        with problems.at(place):
            record = fields.mapping(value, "the record")
            path = fields.mapping(record.get("image"), "image").get("path")
            if not isinstance(path, str):  # kept as it is: it may hold bytes that are not UTF-8
                raise Invalid("path is missing or not text")
            path = (
                frame_name(path, record["frame"]) if isinstance(record.get("frame"), int) else path
            )
            # As it is, or else as annotations' names are tidied, with backslashes as slashes.
            if not (name := find(path) or find(fields.file_name(path, "path"))):
                raise Invalid("no annotated image, or more than one, has this path")
            if len(dataset.by_image[name]) > 1:
                raise Invalid("the image has several questions, and the line does not say which")
            if chosen.setdefault(name, (path, place, record))[0] != path:
                raise Invalid("another line with another path fits the same image")
            chosen[name] = path, place, record
    found = {}
    for name, (_, place, record) in chosen.items():
        with problems.at(place):
            (position,) = dataset.by_image[name]
            found[position] = _detected(record, dataset.samples[position])
    return found


def _detected(record: dict[str, Any], sample: Sample) -> Outcome:
    if "error" in record:
        return Outcome(error=fields.text(record["error"], "error"))
    size = fields.size(record["image"])
    scale = (
        [a / b for a, b in zip(sample.size, size, strict=True)] if sample.size and size else [1, 1]
    )
    found = (
        prediction_of(each)
        for kind in ("detections", "points")
        for each in fields.optional_sequence(record, kind)
    )
    return Outcome(
        tuple(
            p._replace(place=tuple(x * scale[at % 2] for at, x in enumerate(p.place)))
            for p in found
        ),
        _answers(record, "answer"),
        unanswered=unanswered_in(record),
    )


def _read_paper(records: Records, dataset: Dataset, problems: Findings) -> dict[int, Outcome]:
    """These lines have no ids. They are joined on the image, and on the question if need be."""
    by_question = dataset.layout == "paper" or len(dataset.by_image) < len(dataset)

    def keys(name: str, sample: Sample | None) -> list[Hashable]:
        question = tuple(sample.truth) if sample and by_question else ()
        return [(name, question), (None, name.rpartition("/")[2], question)]

    candidates = defaultdict(list)
    for position, sample in enumerate(dataset.samples):
        for key in {*keys(sample.file_name, sample), *keys(sample.url_name, sample)}:
            candidates[key].append(position)
    found: dict[int, Outcome] = {}
    for place, value in records:
        with problems.at(place):
            record = fields.mapping(value, "the record")
            asked = paper_sample(0, record) if by_question else None
            full, base = keys(paper_file_name(record), asked)
            positions = candidates[full] or candidates[base]
            if len({dataset.samples[position].file_name for position in positions}) != 1:
                raise Invalid("no annotated image, or more than one, has this name and question")
            # Repeated lines go to identical samples in order; once those run out, the last wins.
            position = next((p for p in positions if p not in found), positions[-1])
            found[position] = _paper_outcome(record)
    return found


def _paper_outcome(record: dict[str, Any]) -> Outcome:
    extracted = fields.mapping(record.get("extracted_predictions"), "extracted_predictions")
    return Outcome(
        tuple(
            Prediction(fields.verbatim(label, "a label"), fields.numbers(item, "a place", (2, 4)))
            for label, items in extracted.items()
            for item in fields.sequence(items, "an entry of extracted_predictions")
        ),
        _answers(record, "raw_response"),
    )


def _answers(record: dict[str, Any], name: str) -> tuple[RawAnswer, ...]:
    """The model's own words, if the line has them, for the report to show."""
    texts = [record.get(key) for key in ("question", name, "stop_reason")]
    if not isinstance(texts[1], str):
        return ()
    return (RawAnswer(*(fields.verbatim(t, name) if isinstance(t, str) else "" for t in texts)),)


class _Entry(NamedTuple):
    place: str
    record: dict[str, Any]
    image_id: Id
    box: Prediction


def unknown_category(key: Id) -> str:
    """The label of a box whose category the dataset lacks."""
    return f"(category {key})"


def _read_results(records: Records, dataset: Dataset, problems: Findings) -> dict[int, Outcome]:
    """A COCO results list may name its images by id, by file name or by the name's stem."""
    entries = []
    for place, value in records:
        with problems.at(place):
            record = fields.mapping(value, "the record")
            key = fields.key(record.get("image_id"), "image_id")
            box = fields.xywh(record.get("bbox"), "bbox")
            written = next((record[name] for name in _SCORE_KEYS if name in record), 1)
            score = fields.number(written, "score")
            entries.append(_Entry(place, record, key, Prediction("", box, score)))

    names = {fields.key(key): name for key, name in dataset.categories.items()}
    by_name = {label_key(name): name for name in dataset.classes}
    found, contested = defaultdict(list), set()
    for entry, position in zip(entries, _positions(entries, dataset), strict=True):
        with problems.at(entry.place):
            if position is None:
                raise Invalid("image_id names no annotated image")
            task = dataset.samples[position].task
            if task == "detect":
                key = fields.key(entry.record.get("category_id"), "category_id")
                named = by_name.get(label_key(key)) if isinstance(key, str) else None
                label = names.get(key) or named or unknown_category(key)
            else:
                unlabelled = "" if task in EXPRESSION_TASKS else None
                label = fields.verbatim(entry.record.get("phrase", unlabelled), "phrase")
            found[position].append(Prediction(label, *entry.box[1:]))
            if dataset.positions.get(entry.image_id, position) != position:
                contested.add(position)
    return {
        position: Outcome(tuple(boxes), notes=(_BY_NAME,) * (position in contested))
        for position, boxes in found.items()
    }


def _positions(entries: Sequence[_Entry], dataset: Dataset) -> list[int | None]:
    """The whole file is read one way, since the stem of 2.png is also some image's id."""
    by_id = [dataset.positions.get(entry.image_id) for entry in entries]
    names = _Names(
        (_loosely(spelling), position)
        for position, sample in enumerate(dataset.samples)
        for name in filter(None, (sample.file_name, sample.url_name))
        for spelling in (name, name.removesuffix(PurePosixPath(name).suffix))
    )

    @cache
    def find(name: str) -> int | None:
        return names.find(_loosely(fields.verbatim(name, "a name").replace("\\", "/")))

    given = [entry.record.get("file_name") for entry in entries]
    by_file = [find(name) if isinstance(name, str) else None for name in given]
    if None not in by_file:
        return by_file
    by_name = [find(str(entry.image_id)) for entry in entries]
    if None in by_id or None in by_name or by_id == by_name:
        return min(by_id, by_name, key=lambda positions: positions.count(None))
    differing = [at for at in range(len(entries)) if by_id[at] != by_name[at]][:_EVIDENCE]

    def fit(positions: Sequence[Any]) -> int:
        targets = ((at, dataset.samples[positions[at]].targets) for at in differing)
        return sum(boxes_on_objects([entries[at].box], found) for at, found in targets)

    return by_name if fit(by_name) > 2 * fit(by_id) else by_id


def _loosely(name: str) -> str:
    """Exporters change a name's case, and turn a stem such as 0042 into the number 42."""
    return re.sub(r"(^|/)0+(?=\d+$)", r"\1", name.casefold())


class _Names(Generic[Value]):
    """Finds what a path stands for. One of two names must be the other's end: trip/a.png is not
    home/a.png. The longest shared end wins."""

    def __init__(self, named: Iterable[tuple[str, Value]]) -> None:
        self._by_name: dict[str, set[Value]] = defaultdict(set)
        self._by_end: dict[str, set[Value]] = defaultdict(set)
        for name, value in named:
            self._by_name[(ends := _ends(name))[0]].add(value)
            for end in ends:
                self._by_end[end].add(value)

    def find(self, path: str) -> Value | None:
        """None unless exactly one fits."""
        whole, *ends = _ends(path)
        tries = self._by_name.get(whole), self._by_end.get(whole), *map(self._by_name.get, ends)
        fitting = next(filter(None, tries), ())
        return next(iter(fitting)) if len(fitting) == 1 else None


def _ends(path: str) -> list[str]:
    """Longest first."""
    parts = [part for part in path.split("/") if part not in ("", ".")] or [""]
    return ["/".join(parts[start:]) for start in range(len(parts))]
