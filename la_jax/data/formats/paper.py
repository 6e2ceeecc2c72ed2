"""The paper's JSONL, with one record to a line."""

from pathlib import Path
from typing import Any

from la_jax.data import fields
from la_jax.data.classes import classes_of
from la_jax.data.context import ReadContext
from la_jax.data.dataset import Dataset, Id, Sample, Target, Task
from la_jax.data.fields import BoxFormat, Invalid, Record
from la_jax.data.text_files import Records, has_key

REFERRING = "referring_object_detection"

_TASKS: dict[str, Task] = {
    REFERRING: "refer",
    "pointing": "point",
    "pointing_referring": "point_refer",
}
_TEXT_SETS = ("totaltext", "sroie", "ic15", "hiertext")
_FILE_KEYS = ("image_path", "file_name", "img_filename", "image_name")


def is_paper(records: Records) -> bool:
    return has_key(records, "gt", "instruction")


def read_paper(records: Records, context: ReadContext) -> Dataset:
    samples = []
    for number, (place, record) in enumerate(records, 1):
        with context.left_out.at(place):
            samples.append(_sample(number, fields.mapping(record, "the record"), context, place))
    classes = classes_of(samples)
    categories: dict[Id, str] = dict(enumerate(classes, 1))
    return Dataset(tuple(samples), "paper", classes, categories, images=context.folder)


def paper_file_name(record: Record) -> str:
    return fields.file_name(_first(record, *_FILE_KEYS), "image_path")


def paper_sample(number: int, record: Record) -> Sample:
    """An input record, or a prediction record, which repeats the truth."""
    return _sample(number, record, ReadContext(Path()), "")


def _sample(number: int, record: Record, context: ReadContext, place: str) -> Sample:
    if "instruction" in record or "image_name" in record:
        return _gui_sample(number, record, context, place)
    task_name = fields.text(record.get("task_name") or REFERRING, "task_name").lower()
    dataset_name = fields.verbatim(record.get("dataset_name") or "", "dataset_name").strip()
    task = _TASKS.get(task_name, "text" if dataset_name.lower() in _TEXT_SETS else "detect")
    found = fields.mapping(record.get("gt"), "gt")
    if "gt_mask" in found:
        found = fields.mapping(found["gt_mask"], "gt_mask")
    truth: dict[str, tuple[Target, ...]] = {}
    doubtful, box_format = set(), context.boxes_are("xyxy")
    for label, items in found.items():
        fields.label(label, "a label of gt")
        label = fields.verbatim(label, "a label of gt")  # the paper's scorers count every space
        targets = []
        for item in fields.sequence(items, "an entry of gt"):
            try:
                targets.append(_target(item, task, box_format, context, place))
            except Invalid as error:
                context.left_out.add(str(error), place)
                doubtful.add(label)
        truth[label] = truth.get(label, ()) + tuple(targets)
    categories = record.get("categories")
    if isinstance(categories, str):
        categories = [categories]
    asked = truth if categories is None else fields.sequence(categories, "categories")
    return Sample(
        id=number,
        file_name=paper_file_name(record),
        task=task,
        labels=tuple(fields.label(label, "one of categories") for label in asked),
        truth=truth,
        task_name=task_name,
        dataset_name=dataset_name,
        doubtful=frozenset(doubtful),
    )


def _gui_sample(number: int, record: Record, context: ReadContext, place: str) -> Sample:
    # A prediction record needs no instruction, since nothing is left to ask.
    unasked = "target" if "extracted_predictions" in record else None
    instruction = fields.label(record.get("instruction") or unasked, "instruction")
    breakdown = _first(record, "data_source", "group"), _first(record, "data_type", "ui_type")
    written = _first(record, "gt", "answer", "bbox")
    box = context.box(written, context.boxes_are("xyxy"), place, "the target box")
    return Sample(
        id=number,
        file_name=paper_file_name(record),
        task="gui",
        labels=(instruction,),
        truth={instruction: (Target(box),)},
        task_name="gui",
        dataset_name="_".join(fields.text(part, "data_type") for part in breakdown if part),
    )


def _first(record: Record, *keys: str) -> Any:
    return next((record[key] for key in keys if record.get(key)), None)


def _target(
    item: Any, task: Task, box_format: BoxFormat, context: ReadContext, place: str
) -> Target:
    if not isinstance(item, dict) or task not in ("point", "point_refer"):
        return Target(context.box(item, box_format, place, "a box of gt"))
    mask = fields.mask(item)
    return Target(mask.box(), mask=mask)
