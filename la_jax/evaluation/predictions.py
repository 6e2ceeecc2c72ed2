"""Predictions made elsewhere: detect's lines, COCO results, the paper's JSONL, or a run's."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from la_jax.data import fields
from la_jax.data.dataset import Dataset, Sample
from la_jax.data.fields import Findings, Invalid
from la_jax.data.formats.paper import paper_file_name, paper_sample
from la_jax.data.text_files import Records, read_records
from la_jax.errors import DatasetError
from la_jax.evaluation.outcomes import Answer, Outcome, Prediction, prediction_of, unanswered_in
from la_jax.evaluation.results_file import read_results
from la_jax.files.paths import public_name
from la_jax.processing.frames import frame_name

_REMEDY = "Mend those, or give the annotations that the predictions were made for."
_NO_LINE = Outcome(error="The predictions have no line for it.")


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
        found = read_results(records, dataset, problems)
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
    by_end = defaultdict(list)
    for name in dataset.pictures:
        for end in _ends(name):
            by_end[end].append(name)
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
            names = _fitting(path, by_end) or _fitting(fields.file_name(path, "path"), by_end)
            if len(names) != 1:
                raise Invalid("no annotated image, or more than one, has this path")
            if len(dataset.pictures[names[0]]) > 1:
                raise Invalid("the image has several questions, and the line does not say which")
            if chosen.setdefault(names[0], (path, place, record))[0] != path:
                raise Invalid("another line with another path fits the same image")
            chosen[names[0]] = path, place, record
    found = {}
    for name, (_, place, record) in chosen.items():
        with problems.at(place):
            (position,) = dataset.pictures[name]
            found[position] = _detected(record, dataset.samples[position])
    return found


def _fitting(path: str, by_end: dict[str, list[str]]) -> list[str]:
    ends = _ends(path)
    end = next((end for end in ends if end in by_end), "")
    # One must be the other's end: trip/a.png is not home/a.png.
    names = [name for name in by_end.get(end, ()) if end in (ends[0], _ends(name)[0])]
    return [name for name in names if _ends(name)[0] == end] or names


def _ends(path: str) -> list[str]:
    """Longest first."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))] or [path]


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
    by_question = dataset.layout == "paper" or len(dataset.pictures) < len(dataset)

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


def _answers(record: dict[str, Any], name: str) -> tuple[Answer, ...]:
    """The model's own words, if the line has them, for the report to show."""
    texts = [record.get(key) for key in ("question", name, "stop_reason")]
    if not isinstance(texts[1], str):
        return ()
    return (Answer(*(fields.verbatim(t, name) if isinstance(t, str) else "" for t in texts)),)
