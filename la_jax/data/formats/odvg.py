"""Grounding DINO's ODVG: a line for each image, with classes or with a caption's phrases."""

from functools import lru_cache
from typing import Any

from la_jax.data import fields
from la_jax.data.classes import Names, classes_of, given_names, name_of, nearby_names
from la_jax.data.context import ReadContext
from la_jax.data.dataset import Dataset, Id, Sample, Target
from la_jax.data.fields import Invalid, Record
from la_jax.data.text_files import Records, has_key
from la_jax.errors import DatasetError
from la_jax.prompts import label_key

_key = lru_cache(2**12)(label_key)  # asked for each box, about the same few names


def is_odvg(records: Records) -> bool:
    return has_key(records, "grounding", "detection")


def read_odvg(records: Records, context: ReadContext) -> Dataset:
    samples, labels = [], _Labels(records, context)
    for number, (place, record) in enumerate(records, 1):
        with context.left_out.at(place):
            line = fields.mapping(record, "the record")
            samples.append(_sample(number, line, labels, context, place))
    classes = classes_of(samples, labels.names.values())  # with those that never occur
    for number_in_map, name in labels.names.items():
        labels.numbers.setdefault(label_key(name), number_in_map)
    ids = [labels.numbers[key] for key in map(label_key, classes) if key in labels.numbers]
    # Keep the file's own class numbers, if they tell its classes apart.
    categories: Names = dict(enumerate(classes, 1))
    if len(set(ids)) == len(classes):
        categories = dict(zip(ids, classes, strict=True))
    return Dataset(tuple(samples), "odvg", classes, categories, images=context.folder)


class _Labels:
    """An instance has a `category`, or else a `label` that a label map names."""

    def __init__(self, records: Records, context: ReadContext) -> None:
        self.numbers: dict[str, Id] = {}
        self.names: Names = {}
        instances = [each for _, record in records for each in _instances(record)]
        numbered = {str(each.get("label")) for each in instances if not _is_named(each)}
        named = {str(e.get("label")): e["category"] for e in instances if numbered and _is_named(e)}
        self._elsewhere = named  # what the file calls a number on other lines
        if any(label.isdecimal() for label in numbered - named.keys()):
            try:
                self.names = given_names(context) or nearby_names(context, [context.path.parent])
            except DatasetError:
                if not named or context.class_names:
                    raise  # otherwise only a few instances lack a name, and are left out

    def of(self, instance: Record) -> str:
        number = instance.get("label")
        name = instance.get("category")
        if not _is_named(instance) and number is not None:
            name = self._elsewhere.get(str(number))
            if name is None and self.names:
                name = name_of(number, self.names)
            elif name is None and isinstance(fields.key(number, "label"), str):
                name = number
        label = fields.label(name, "category")
        if number is not None:
            self.numbers.setdefault(_key(label), fields.key(number, "label"))
        return label


def _is_named(instance: Record) -> bool:
    return instance.get("category") not in (None, "")


def _instances(record: Any) -> list[Record]:
    try:
        detection = fields.mapping(fields.mapping(record, "").get("detection"), "")
        return [e for e in fields.sequence(detection.get("instances"), "") if isinstance(e, dict)]
    except Invalid:
        return []


def _sample(
    number: int, record: Record, labels: _Labels, context: ReadContext, place: str
) -> Sample:
    detection = record.get("detection") is not None
    part, entries = ("detection", "instances") if detection else ("grounding", "regions")
    name, size = fields.file_name(record.get("filename"), "filename"), context.size(record, place)
    box_format = context.boxes_are("xyxy")
    truth: dict[str, list[Target]] = {}
    spellings: dict[str, str] = {}
    doubtful = set()
    for value in fields.sequence(fields.mapping(record.get(part), part).get(entries), entries):
        try:
            entry = fields.mapping(value, f"one of {entries}")
            label = labels.of(entry) if detection else fields.label(entry.get("phrase"), "phrase")
        except Invalid as error:
            context.left_out.add(str(error), place)
            continue
        label = spellings.setdefault(_key(label), label)
        targets, boxes = truth.setdefault(label, []), entry.get("bbox")
        is_several = isinstance(boxes, list) and all(isinstance(box, list) for box in boxes)
        for box in boxes if is_several and boxes is not None else [boxes]:
            try:
                targets.append(Target(context.box(box, box_format, place)))
            except Invalid as error:
                context.left_out.add(str(error), place)
                doubtful.add(label)
    kept = {label: tuple(found) for label, found in truth.items() if found or label not in doubtful}
    return Sample(
        id=number,
        file_name=name,
        task="detect" if detection else "phrases",
        labels=tuple(kept),
        truth=kept,
        size=size,
        task_name="object_detection" if detection else "phrase_grounding",
        doubtful=frozenset(doubtful),
    )
