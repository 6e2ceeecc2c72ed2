"""A COCO results list, which may name its images by id, by file name or by the name's stem."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from la_jax.data import fields
from la_jax.data.dataset import EXPRESSION_TASKS, Dataset, Id
from la_jax.data.fields import Findings, Invalid
from la_jax.data.text_files import Records
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.evaluation.scorers.matching import boxes_on_objects
from la_jax.prompts import label_key

_BY_NAME = "Predictions were joined on the file's name, though their image_id is another image's id"
_EVIDENCE = 2000  # boxes
_SCORE_KEYS = "score", "confidence", "conf"


class _Entry(NamedTuple):
    place: str
    record: dict[str, Any]
    image_id: Id
    box: Prediction


def unknown_category(key: Id) -> str:
    """The label of a box whose category the dataset lacks."""
    return f"(category {key})"


def read_results(records: Records, dataset: Dataset, problems: Findings) -> dict[int, Outcome]:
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
    find = cache(_Names(dataset).find)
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


class _Names:
    """The samples by every end of their image's path, with its suffix and without."""

    def __init__(self, dataset: Dataset) -> None:
        self._positions: dict[str, set[int]] = defaultdict(set)
        self._whole_names: dict[str, set[int]] = defaultdict(set)
        for position, sample in enumerate(dataset.samples):
            for name in filter(None, (sample.file_name, sample.url_name)):
                for spelling in name, name.removesuffix(PurePosixPath(name).suffix):
                    ends = list(_ends(spelling))
                    self._whole_names[ends[0]].add(position)
                    for end in ends:
                        self._positions[end].add(position)

    def find(self, name: str) -> int | None:
        """One name must be the other's end: trip/a.png is not home/a.png."""
        whole, *ends = _ends(fields.verbatim(name, "a name").replace("\\", "/"))
        tries = self._whole_names.get(whole), self._positions.get(whole)
        fitting = next(filter(None, (*tries, *map(self._whole_names.get, ends))), ())
        return next(iter(fitting)) if len(fitting) == 1 else None


def _ends(name: str) -> Iterator[str]:
    """Longest first. Exporters turn a stem such as 0042 into the number 42."""
    parts = [part for part in name.casefold().split("/") if part not in ("", ".")] or [""]
    if parts[-1].isdecimal():
        parts[-1] = parts[-1].lstrip("0") or "0"
    return ("/".join(parts[start:]) for start in range(len(parts)))
