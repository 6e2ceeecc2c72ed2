"""COCO's layout and its relatives: instances, LVIS, and MDETR's captions."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from la_jax.data.dataset import Dataset, Id, Sample, Target, Task
from la_jax.data.finding import Finder
from la_jax.data.readers import fields
from la_jax.data.readers.coco_target import read_target
from la_jax.data.readers.fields import Findings, Invalid
from la_jax.data.readers.reading import MODEL_LABELLED, Reading
from la_jax.files.paths import public_name
from la_jax.prompts import label_key

Record = dict[str, Any]


@dataclass
class _Image:
    record: Record
    annotations: list[tuple[str, Record, Target]] = field(default_factory=list)  # with its place
    left_out: list[Record] = field(default_factory=list)


def read_coco(document: Record, reading: Reading) -> Dataset:
    info = document["info"] if isinstance(document.get("info"), dict) else {}
    if info.get("model_labelled") is True:
        labeller = repr(public_name(str(info.get("model", "unnamed"))))
        reading.notes.add(MODEL_LABELLED, labeller)
    # It takes a photo's size from the stored pixels, but its boxes from the browser's view.
    reading.drawn_upright = "labelstudio" in label_key(str(info.get("contributor")))
    images = _join(document, reading)
    if any(_is_grounded_caption(image) for image in images):
        return _read_captions(images, reading)
    return _read_instances(document, images, reading)


def _table(document: Record, name: str, kind: str, reading: Reading) -> list[tuple[str, Record]]:
    """The records of one of the file's three lists, each with a name for messages."""
    rows = []
    with reading.problems.at("the top level"):
        for number, record in enumerate(fields.sequence(document.get(name), name), 1):
            if isinstance(record, dict):
                place = f"{kind} {record['id']}" if "id" in record else f"{kind} number {number}"
                rows.append((place, record))
            else:
                reading.left_out.add("an entry is not a JSON object", f"{kind} number {number}")
    return rows


def _by_id(rows: list[tuple[str, Record]], reading: Reading) -> dict[Id, Record]:
    records: dict[Id, Record] = {}
    for place, record in rows:
        with reading.left_out.at(place):
            first = records.setdefault(fields.key(record.get("id")), record)
            if first is not record:
                # If the two differ, nobody can tell which an annotation means.
                findings = reading.repaired if first == record else reading.problems
                findings.add("id is used twice", place)
    return records


def _join(document: Record, reading: Reading) -> list[_Image]:
    records = _by_id(_table(document, "images", "image", reading), reading)
    images = {key: _Image(record) for key, record in records.items()}
    box_format = reading.boxes_are("xywh")
    for place, record in _table(document, "annotations", "annotation", reading):
        image = None
        try:  # not `Findings.at`, which costs seconds over a million annotations
            image = images.get(fields.key(record.get("image_id"), "image_id"))
            if image is None:
                raise Invalid("image_id names no image")
            target = read_target(record, box_format, reading, place)
            image.annotations.append((place, record, target))
        except Invalid as error:
            reading.left_out.add(str(error), place)
            if image:
                image.left_out.append(record)
    return list(images.values())


def _sample(
    record: Record, task: Task, truth: dict[str, list[Target]], reading: Reading, **more: Any
) -> Sample:
    url = record.get("coco_url")
    url_name = ""
    if isinstance(url, str) and url.strip():
        url_name = "/".join(
            fields.file_name(unquote(url.partition("?")[0]), "coco_url").split("/")[-2:]
        )
    name = fields.file_name(record.get("file_name") or url_name or None, "file_name")
    if not url_name and ("%" in name or "?d=" in name):  # Label Studio names an image by its URL
        url_name = unquote(name.rpartition("?d=")[2]).replace("\\", "/").replace("\0", "")
    if record.get("exact_file_name") is True and isinstance(record.get("file_name"), str):
        name = record["file_name"]  # our own export, of a name with a backslash or stray bytes
    return Sample(
        id=fields.identifier(record["id"], "id"),
        file_name=name,
        task=task,
        labels=tuple(truth),
        truth={label: tuple(targets) for label, targets in truth.items()},
        size=reading.size(record, f"image {record['id']}"),
        url_name=url_name,
        **more,
    )


def _read_instances(document: Record, images: list[_Image], reading: Reading) -> Dataset:
    records = _by_id(_table(document, "categories", "category", reading), reading)
    names = _class_names(records, reading.problems, reading.notes)
    by_text = {str(key): name for key, name in names.items()}
    rank = {name: position for position, name in enumerate(dict.fromkeys(names.values()))}

    def named(image: Record, name: str) -> frozenset[str]:
        keys = (fields.key(value, name) for value in fields.optional_sequence(image, name))
        return frozenset(names[key] for key in keys if key in names)

    samples = []
    used: Counter[Id] = Counter()
    for image in images:
        truth: dict[str, list[Target]] = {}
        for place, record, target in image.annotations:
            try:
                key = fields.key(record.get("category_id"), "category_id")
                if key not in names:
                    raise Invalid("category_id names no category")
                truth.setdefault(names[key], []).append(target)
                used[key] += 1
            except Invalid as error:
                reading.left_out.add(str(error), place)
        doubtful = (by_text.get(str(record.get("category_id"))) for record in image.left_out)
        with reading.left_out.at(f"image {image.record['id']}"):
            unanswered = frozenset(map(str, fields.optional_sequence(image.record, "unanswered")))
            unanswered -= truth.keys()  # someone has labelled them since
            sample = _sample(
                image.record,
                "detect",
                {name: truth[name] for name in sorted(truth, key=rank.__getitem__)},
                reading,
                absent=named(image.record, "neg_category_ids"),
                incomplete=named(image.record, "not_exhaustive_category_ids") | unanswered,
                doubtful=frozenset(filter(None, doubtful)) | unanswered,
                cut_short=image.record.get("cut_short") is True,
            )
            samples.append(sample)

    # Roboflow starts with a parent of all classes, others with a background: neither is real.
    dummies = {label_key(str(record.get("supercategory"))) for record in records.values()}
    dummies.add("background")
    first = next(iter(names), None)
    dummy = first if first in (0, -1) and label_key(names[first]) in dummies else None
    real = [key for key in names if used[key] or key != dummy]
    # Of two categories with one name, results go under the one that has annotations.
    classes = {names[key] for key in real}
    in_use = {names[key] for key in used}
    kept = [key for key in names if used[key] or names[key] not in in_use]
    return Dataset(
        tuple(samples),
        "lvis" if any("neg_category_ids" in image.record for image in images) else "coco",
        classes=tuple(name for name in rank if name in classes),
        categories={fields.identifier(records[key]["id"], "id"): names[key] for key in kept},
        unasked=frozenset(names[key] for key in kept if records[key].get("unasked") is True),
        images=reading.images or _images_folder(reading.path, samples),
        frequencies={
            names[key]: records[key]["frequency"]
            for key in kept
            if records[key].get("frequency") in ("r", "c", "f")
        },
    )


def _images_folder(path: Path, samples: list[Sample]) -> Path:
    """For annotations/instances_val.json, COCO has val/, and CVAT has images/val/ or images/."""
    home, split = path.absolute().parent, path.stem.rpartition("_")[2]
    if home.name.lower() != "annotations":
        return path.parent
    usual = [home.parent / name for name in (split, f"images/{split}", "images")]
    if (found := next(filter(os.path.isdir, usual), None)) is None:
        return path.parent
    finder = Finder(home)
    is_beside = any(finder.match(sample.file_name, sample.url_name) for sample in samples[:100])
    return path.parent if is_beside else found


def _class_names(records: dict[Id, Record], problems: Findings, notes: Findings) -> dict[Id, str]:
    names: dict[Id, str] = {}
    spellings: dict[str, str] = {}
    for key, record in records.items():
        names[key] = ""  # so that a bad name is reported once, and not for each annotation
        with problems.at(f"category {key}"):
            name = fields.label(record.get("name"), "name")
            if label_key(name) in spellings:
                notes.add("Categories with the same name count as one class", name)
            names[key] = spellings.setdefault(label_key(name), name)
    return names


def _is_grounded_caption(image: _Image) -> bool:
    return "caption" in image.record and (
        _is_refcoco(image) or any("tokens_positive" in a for _, a, _ in image.annotations)
    )


def _is_refcoco(image: _Image) -> bool:
    return str(image.record.get("dataset_name")).lower().startswith("refcoco")


def _read_captions(images: list[_Image], reading: Reading) -> Dataset:
    """An entry of `images` is an expression (RefCOCO), or a sentence of phrases (Flickr30k)."""
    has_phrases = any(
        "tokens_positive_eval" in image.record
        or "flickr" in str(image.record.get("dataset_name")).lower()
        or len({str(record.get("tokens_positive")) for _, record, _ in image.annotations}) > 1
        for image in images
        if not _is_refcoco(image)
    )
    samples = []
    for image in images:
        if image.left_out and not image.annotations:
            continue  # nothing is left to find
        with reading.left_out.at(f"image {image.record['id']}"):
            caption = fields.label(image.record.get("caption"), "caption")
            name = fields.verbatim(image.record.get("dataset_name") or "", "dataset_name")
            if has_phrases and not _is_refcoco(image):
                truth = _phrases(image, reading.left_out)
                names = {"task_name": "phrase_grounding", "dataset_name": name}
                samples.append(_sample(image.record, "phrases", truth, reading, **names))
            else:
                truth = {caption: [target for _, _, target in image.annotations]}
                names = {"task_name": "referring_object_detection", "dataset_name": name}
                samples.append(_sample(image.record, "refer", truth, reading, **names))
    return Dataset(tuple(samples), "mdetr", images=reading.folder)


def _phrases(image: _Image, left_out: Findings) -> dict[str, list[Target]]:
    caption = str(image.record["caption"])  # as saved, since spans count its characters
    truth: dict[str, list[Target]] = {}
    spellings: dict[str, str] = {}
    for place, record, target in image.annotations:
        with left_out.at(place):
            spans = fields.sequence(record.get("tokens_positive"), "tokens_positive")
            pieces = []
            for start, end in sorted(fields.numbers(s, "a span", (2,)) for s in spans):
                if not 0 <= start <= end <= len(caption):
                    raise Invalid("tokens_positive reaches outside the caption")
                pieces.append(caption[int(start) : int(end)])
            phrase = fields.label(" ".join(pieces), "the phrase of tokens_positive")
            truth.setdefault(spellings.setdefault(label_key(phrase), phrase), []).append(target)
    return truth
