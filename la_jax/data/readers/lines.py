"""The layouts with one record to a line: Grounding DINO's ODVG, and the paper's."""

from typing import Any

from la_jax.data.dataset import CLASS_TASKS, Dataset, Id, Sample, Target, Task
from la_jax.data.masks import Mask
from la_jax.data.readers import fields
from la_jax.data.readers.fields import Findings, Invalid
from la_jax.data.readers.json_file import Records
from la_jax.prompts import label_key

Record = dict[str, Any]

REFERRING = "referring_object_detection"
_TASKS: dict[str, Task] = {
    REFERRING: "refer",
    "pointing": "point",
    "pointing_referring": "point_refer",
}
_TEXT_SETS = ("totaltext", "sroie", "ic15", "hiertext")
_FILE_KEYS = ("image_path", "file_name", "img_filename", "image_name")


def is_odvg(record: Record) -> bool:
    return "grounding" in record or "detection" in record


def is_paper(record: Record) -> bool:
    return "gt" in record or "instruction" in record


def read_odvg(records: Records, problems: Findings) -> Dataset:
    samples = []
    numbers: dict[str, Id] = {}
    for number, (place, record) in enumerate(records, 1):
        with problems.at(place):
            samples.append(_odvg_sample(number, fields.mapping(record, "the record"), numbers))
    classes = _classes(samples)
    ids = [numbers.get(label_key(name)) for name in classes]
    # Keep the file's own class numbers, if they tell its classes apart.
    if None in ids or len(set(ids)) < len(ids):
        return Dataset(tuple(samples), "odvg", classes, dict(enumerate(classes, 1)))
    return Dataset(tuple(samples), "odvg", classes, {numbers[label_key(c)]: c for c in classes})


def read_paper(records: Records, problems: Findings) -> Dataset:
    samples = []
    for number, (place, record) in enumerate(records, 1):
        with problems.at(place):
            samples.append(paper_sample(number, fields.mapping(record, "the record")))
    classes = _classes(samples)
    return Dataset(tuple(samples), "paper", classes, dict(enumerate(classes, 1)))


def _classes(samples: list[Sample]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for sample in samples:
        if sample.task in CLASS_TASKS:
            for label in (*sample.labels, *sample.truth):
                spellings.setdefault(label_key(label), label)
    return tuple(spellings.values())


def _odvg_sample(number: int, record: Record, class_numbers: dict[str, Id]) -> Sample:
    detection = record.get("detection") is not None
    part, entries, name = (
        ("detection", "instances", "category") if detection else ("grounding", "regions", "phrase")
    )
    truth: dict[str, list[Target]] = {}
    spellings: dict[str, str] = {}
    for entry in fields.sequence(fields.mapping(record.get(part), part).get(entries), entries):
        label = fields.label(fields.mapping(entry, f"one of {entries}").get(name), name)
        if detection and entry.get("label") is not None:
            class_numbers.setdefault(label_key(label), fields.key(entry["label"], "label"))
        boxes = fields.sequence(entry.get("bbox"), "bbox")
        targets = truth.setdefault(spellings.setdefault(label_key(label), label), [])
        for box in boxes if all(isinstance(box, list) for box in boxes) else [boxes]:
            targets.append(Target(fields.xyxy(box, "bbox")))
    return Sample(
        id=number,
        file_name=fields.file_name(record.get("filename"), "filename"),
        task="detect" if detection else "phrases",
        labels=tuple(truth),
        truth={label: tuple(targets) for label, targets in truth.items()},
        size=fields.size(record),
        task_name="object_detection" if detection else "phrase_grounding",
    )


def paper_file_name(record: Record) -> str:
    return fields.file_name(_first(record, *_FILE_KEYS), "image_path")


def paper_sample(number: int, record: Record) -> Sample:
    """An input record, or a prediction record, which repeats the truth."""
    if "instruction" in record or "image_name" in record:
        return _gui_sample(number, record)
    task_name = fields.text(record.get("task_name") or REFERRING, "task_name").lower()
    dataset_name = fields.verbatim(record.get("dataset_name") or "", "dataset_name").strip()
    task = _TASKS.get(task_name, "text" if dataset_name.lower() in _TEXT_SETS else "detect")
    found = fields.mapping(record.get("gt"), "gt")
    if "gt_mask" in found:
        found = fields.mapping(found["gt_mask"], "gt_mask")
    truth: dict[str, tuple[Target, ...]] = {}
    for label, items in found.items():
        targets = tuple(_target(item, task) for item in fields.sequence(items, "an entry of gt"))
        fields.label(label, "a label of gt")
        label = fields.verbatim(label, "a label of gt")  # the paper's scorers count every space
        truth[label] = truth.get(label, ()) + targets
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
    )


def _gui_sample(number: int, record: Record) -> Sample:
    # A prediction record needs no instruction, since nothing is left to ask.
    unasked = "target" if "extracted_predictions" in record else None
    instruction = fields.label(record.get("instruction") or unasked, "instruction")
    breakdown = _first(record, "data_source", "group"), _first(record, "data_type", "ui_type")
    box = fields.xyxy(_first(record, "gt", "answer", "bbox"), "the target box")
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


def _target(item: Any, task: Task) -> Target:
    if not isinstance(item, dict) or task not in ("point", "point_refer"):
        return Target(fields.xyxy(item, "a box of gt"))
    height, width = fields.numbers(item.get("size"), "a mask's size", (2,))
    try:
        mask = Mask.decode(int(height), int(width), item.get("counts", ""))
    except (ValueError, TypeError, OverflowError) as error:
        raise Invalid("a mask is empty, or its counts do not match its size") from error
    return Target(mask.box(), mask=mask)
