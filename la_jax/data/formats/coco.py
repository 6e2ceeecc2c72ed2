"""COCO's JSON. Its instances, LVIS and MDETR's captions are read, and detections are written."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from la_jax import __version__
from la_jax.data import fields
from la_jax.data.classes import SAME_NAME
from la_jax.data.context import MODEL_LABELLED, ROTATED, ReadContext
from la_jax.data.dataset import Box, Dataset, Id, Sample, Target, Task
from la_jax.data.fields import BoxFormat, Findings, Invalid, Record
from la_jax.data.formats.chat import is_chat
from la_jax.data.images import Finder
from la_jax.data.text_files import Records, document_of
from la_jax.files.paths import public_name
from la_jax.prompts import label_key


@dataclass
class _Image:
    record: Record
    annotations: list[tuple[str, Record, Target]] = field(default_factory=list)  # with its place
    left_out: list[Record] = field(default_factory=list)


def is_coco(records: Records) -> bool:
    document = document_of(records)
    return "annotations" in document or ("images" in document and not is_chat(records))


def read_coco(records: Records, context: ReadContext) -> Dataset:
    document = document_of(records)
    info = document["info"] if isinstance(document.get("info"), dict) else {}
    if info.get("model_labelled") is True:
        labeller = repr(public_name(str(info.get("model", "unnamed"))))
        context.notes.add(MODEL_LABELLED, labeller)
    # It takes a photo's size from the stored pixels, but its boxes from the browser's view.
    context.drawn_upright = "labelstudio" in label_key(str(info.get("contributor")))
    images = _join(document, context)
    if any(_is_grounded_caption(image) for image in images):
        return _read_captions(images, context)
    return _read_instances(document, images, context)


def _join(document: Record, context: ReadContext) -> list[_Image]:
    records = _by_id(_table(document, "images", "image", context), context)
    images = {key: _Image(record) for key, record in records.items()}
    box_format = context.boxes_are("xywh")
    for place, record in _table(document, "annotations", "annotation", context):
        image = None
        try:  # not `Findings.at`, which costs seconds over a million annotations
            image = images.get(fields.key(record.get("image_id"), "image_id"))
            if image is None:
                raise Invalid("image_id names no image")
            target = read_target(record, box_format, context, place)
            image.annotations.append((place, record, target))
        except Invalid as error:
            context.left_out.add(str(error), place)
            if image:
                image.left_out.append(record)
    return list(images.values())


def _table(
    document: Record, name: str, kind: str, context: ReadContext
) -> list[tuple[str, Record]]:
    """The records of one of the file's three lists, each with a name for messages."""
    rows = []
    with context.problems.at("the top level"):
        for number, record in enumerate(fields.sequence(document.get(name), name), 1):
            if isinstance(record, dict):
                place = f"{kind} {record['id']}" if "id" in record else f"{kind} number {number}"
                rows.append((place, record))
            else:
                context.left_out.add("an entry is not a JSON object", f"{kind} number {number}")
    return rows


def _by_id(rows: list[tuple[str, Record]], context: ReadContext) -> dict[Id, Record]:
    records: dict[Id, Record] = {}
    for place, record in rows:
        with context.left_out.at(place):
            first = records.setdefault(fields.key(record.get("id")), record)
            if first is not record:
                # If the two differ, nobody can tell which an annotation means.
                findings = context.repaired if first == record else context.problems
                findings.add("id is used twice", place)
    return records


def read_target(record: Record, box_format: BoxFormat, context: ReadContext, place: str) -> Target:
    """One annotation's box, after any repair and rotation."""
    crowd = "iscrowd" in record and fields.flag(record["iscrowd"], "iscrowd")
    outline = record.get("segmentation")
    box = written = context.box(record.get("bbox"), box_format, place, outline=outline)
    if (
        outline
        and not fields.has_area(box)
        and not context.strict
        and (around := fields.outline_bounds(outline))
    ):
        box = around
        context.repaired.add("bbox has no area, but the outline has", place)
    elif "attributes" in record or "rotation" in record:
        box = _turned(record, box, context, place)
    if record.get("angle"):
        context.notes.add("A box's angle was ignored, since tools differ in its unit", place)
    area, number = 0.0, None
    try:
        number = None if record.get("id") is None else fields.key(record["id"])
        area = fields.number(record.get("area") or 0, "area")
    except Invalid as error:  # the box does without either
        context.repaired.add(str(error), place)
    # 0 and -1 stand for "unknown", not for a small object.
    known_area = area if area > 0 else None
    return Target(box, crowd, known_area, id=number, as_written=None if box is written else written)


def _turned(record: Record, box: Box, context: ReadContext, place: str) -> Box:
    """CVAT writes the box before its rotation about the centre, and the angle in degrees."""
    attributes = record["attributes"] if isinstance(record.get("attributes"), dict) else {}
    try:
        degrees = fields.number(attributes.get("rotation") or record.get("rotation") or 0, "")
    except Invalid:
        context.notes.add("A rotation that is not a number was ignored", place)
        return box
    if not degrees % 180:
        return box
    context.notes.add(ROTATED, place)
    outline = record.get("segmentation")
    around = fields.outline_bounds(outline)
    # An outline is already turned, unless it only repeats the box's four corners.
    if around and not _are_corners(outline, box):
        return around
    return fields.rotated_bounds(box, degrees)


def _are_corners(outline: Any, box: Box) -> bool:
    corners = outline[0] if isinstance(outline, list) and len(outline) == 1 else outline
    if not isinstance(corners, list) or len(corners) != 8:
        return False
    sides = (box[at % 2 :: 2] for at in range(8))
    return all(
        min(abs(float(v) - edge) for edge in edges) < 0.5
        for v, edges in zip(corners, sides, strict=True)
    )


def _sample(
    record: Record, task: Task, truth: dict[str, list[Target]], context: ReadContext, **more: Any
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
        size=context.size(record, f"image {record['id']}"),
        url_name=url_name,
        **more,
    )


# Instances: COCO and LVIS.


def _read_instances(document: Record, images: list[_Image], context: ReadContext) -> Dataset:
    records = _by_id(_table(document, "categories", "category", context), context)
    names = _class_names(records, context)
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
                context.left_out.add(str(error), place)
        doubtful = (by_text.get(str(record.get("category_id"))) for record in image.left_out)
        with context.left_out.at(f"image {image.record['id']}"):
            unanswered = frozenset(map(str, fields.optional_sequence(image.record, "unanswered")))
            unanswered -= truth.keys()  # someone has labelled them since
            sample = _sample(
                image.record,
                "detect",
                {name: truth[name] for name in sorted(truth, key=rank.__getitem__)},
                context,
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
        images=context.images or _images_folder(context.path, samples),
        frequencies={
            names[key]: records[key]["frequency"]
            for key in kept
            if records[key].get("frequency") in ("r", "c", "f")
        },
    )


def _class_names(records: dict[Id, Record], context: ReadContext) -> dict[Id, str]:
    names: dict[Id, str] = {}
    spellings: dict[str, str] = {}
    for key, record in records.items():
        names[key] = ""  # so that a bad name is reported once, and not for each annotation
        with context.problems.at(f"category {key}"):
            name = fields.label(record.get("name"), "name")
            if label_key(name) in spellings:
                context.notes.add(SAME_NAME, name)
            names[key] = spellings.setdefault(label_key(name), name)
    return names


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


# Captions: MDETR.


def _is_grounded_caption(image: _Image) -> bool:
    return "caption" in image.record and (
        _is_refcoco(image) or any("tokens_positive" in a for _, a, _ in image.annotations)
    )


def _is_refcoco(image: _Image) -> bool:
    return str(image.record.get("dataset_name")).lower().startswith("refcoco")


def _read_captions(images: list[_Image], context: ReadContext) -> Dataset:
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
        with context.left_out.at(f"image {image.record['id']}"):
            caption = fields.label(image.record.get("caption"), "caption")
            name = fields.verbatim(image.record.get("dataset_name") or "", "dataset_name")
            if has_phrases and not _is_refcoco(image):
                truth = _phrases(image, context.left_out)
                names = {"task_name": "phrase_grounding", "dataset_name": name}
                samples.append(_sample(image.record, "phrases", truth, context, **names))
            else:
                truth = {caption: [target for _, _, target in image.annotations]}
                names = {"task_name": "referring_object_detection", "dataset_name": name}
                samples.append(_sample(image.record, "refer", truth, context, **names))
    return Dataset(tuple(samples), "mdetr", images=context.folder)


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


# Writing.


def write_coco(
    path: Path,
    found: Iterable[tuple[str, Record]],
    classes: Sequence[str],
    model: str,
    complete: bool,
) -> tuple[int, int]:
    """`found` has each image's name and `detect` record. Count the images, and points left out."""
    categories: dict[str, Record] = {}
    images: list[str] = []  # as JSON, which takes a fraction of the memory
    annotations: list[str] = []
    cut_short = points = 0

    def category_id(name: str, unasked: bool = False) -> int:
        if name not in categories:
            mark = {"unasked": True} if unasked else {}
            categories[name] = {"id": len(categories) + 1, "name": name, "supercategory": ""} | mark
        return categories[name]["id"]

    for name in classes:
        category_id(name)
    for image_id, (name, record) in enumerate(found, 1):  # pycocotools takes an id of 0 for none
        images.append(json.dumps(image := _image_entry(image_id, name, record)))
        cut_short, points = cut_short + ("cut_short" in image), points + len(record["points"])
        for box in record["detections"]:
            ids = {"id": len(annotations) + 1, "image_id": image_id}
            ids["category_id"] = category_id(
                box["label"] or "unlabelled", box.get("unasked", False)
            )
            annotations.append(json.dumps(ids | _annotation_entry(box)))
    info = {
        "description": "Model-labelled by la-jax. Not checked by a person.",
        "version": __version__,
        "model_labelled": True,
        "model": model,
        "complete": complete,
        "cut_short_images": cut_short,
    }
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"info": {json.dumps(info)}, "licenses": []')
        lists = {
            "images": images,
            "annotations": annotations,
            "categories": map(json.dumps, categories.values()),
        }
        for key, items in lists.items():
            file.write(f', "{key}": [')
            file.writelines(f"{', ' * bool(place)}{item}" for place, item in enumerate(items))
            file.write("]")
        file.write("}\n")
    return len(images), points


def _image_entry(image_id: int, name: str, record: Record) -> Record:
    image = {"id": image_id, "file_name": name}
    image |= {side: record["image"][side] for side in ("width", "height")}
    image |= {key: record[key] for key in ("frame", "time") if key in record}
    if record["stop_reason"] == "length":
        image["cut_short"] = True
    if "unanswered" in record:
        image["unanswered"] = record["unanswered"]
    if fields.file_name(name, "") != name:  # our reader would take a backslash for a slash
        image["exact_file_name"] = True
    return image


def _annotation_entry(box: Record) -> Record:
    left, top, right, bottom = box["box"]
    width, height = round(right - left, 3), round(bottom - top, 3)
    place = {"bbox": [left, top, width, height], "area": round(width * height, 3)}
    return place | {"segmentation": [], "iscrowd": 0, "score": box["score"]}
