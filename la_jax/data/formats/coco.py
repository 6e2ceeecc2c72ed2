"""COCO's JSON. Its instances, LVIS and MDETR's captions are read, and instances are written."""

import itertools
import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

from la_jax import __version__
from la_jax.data import fields
from la_jax.data.classes import SAME_NAME
from la_jax.data.context import ROTATED, ReadContext
from la_jax.data.dataset import Box, Dataset, Id, Sample, Target, Task, boxes_digest, id_key
from la_jax.data.fields import BoxFormat, Findings, Invalid, Record
from la_jax.data.formats.chat import is_chat
from la_jax.data.images import Finder, read_header
from la_jax.data.text_files import Records, document_of, read_records
from la_jax.data.writer import DocumentWriter, Labels, NewImage, digest_of, dump_list
from la_jax.errors import DatasetError
from la_jax.files import is_stream
from la_jax.files.digests import file_digest
from la_jax.files.paths import found_from, seen_from
from la_jax.prompts import label_key
from la_jax.runs.history import SUFFIX, History, facts_of, rows_of

log = logging.getLogger("la_jax.data")

OURS = "la_jax"  # the key under which the file carries its own history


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
    # It takes a photo's size from the stored pixels, but its boxes from the browser's view.
    context.drawn_upright = "labelstudio" in label_key(str(info.get("contributor")))
    images = _join(document, context)
    if any(_is_grounded_caption(image) for image in images):
        return _read_captions(images, context)
    history = read_history(context.path, document)
    context.rows = history.rows
    dataset = _read_instances(document, images, context)
    if not history.rows and info.get("model_labelled") is True:  # which stands for every image
        marked = (replace(s, model_labelled=s.model_labelled is not False) for s in dataset.samples)
        dataset = replace(dataset, samples=tuple(marked))
    return _located(dataset, history, context)


def history_file(path: Path) -> Path:
    return path.with_name(path.name + SUFFIX)


def read_history(path: Path, document: Record) -> History:
    """The file's own copy is the true one. The other outlasts tools that drop unknown keys."""
    history = History(history_file(path)).read()
    if isinstance(own := document.get(OURS), dict) and isinstance(own.get("rows"), list):
        history.facts = facts_of(own, path)
        rows = {row.name: row for row in rows_of(own["rows"])}
        history.rows = {k: row for k, row in history.rows.items() if k in rows or not row.exact}
        for row in rows.values():
            history.add(row)
    return history


def _located(dataset: Dataset, history: History, context: ReadContext) -> Dataset:
    """Where `detect` found the images. Its frames, and later inputs, may be outside that folder."""
    if not isinstance(way := history.facts.get("images"), str):
        return dataset
    folder = found_from(context.path.parent, way)

    def located(sample: Sample) -> Sample:
        row = history.rows.get(name := sample.file_name)
        if not (row and (name.startswith("../") or row.copy)):
            return sample
        paths = [Path(os.path.normpath(each / name)) for each in (context.images, folder) if each]
        return replace(sample, path=next(filter(os.path.isfile, paths), paths[0]))

    is_there = any(os.path.isfile(folder / s.file_name) for s in dataset.samples)  # noqa: PTH113
    images = folder if is_there and not context.images else dataset.images
    return replace(dataset, samples=tuple(map(located, dataset.samples)), images=images)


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
    as_written = None if box is written else written
    return Target(box, crowd, known_area, None, number, as_written, score=fields.score(record))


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
            mark = image.record.get("model_labelled")
            sample = _sample(
                image.record,
                "detect",
                {name: truth[name] for name in sorted(truth, key=rank.__getitem__)},
                context,
                absent=named(image.record, "neg_category_ids"),
                incomplete=named(image.record, "not_exhaustive_category_ids") | unanswered,
                doubtful=frozenset(filter(None, doubtful)) | unanswered,
                cut_short=image.record.get("cut_short") is True,
                model_labelled=mark if isinstance(mark, bool) else None,
            )
            samples.append(sample)

    dummy = _placeholder(records)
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
        images=context.images or images_folder(context.path, samples),
        frequencies={
            names[key]: records[key]["frequency"]
            for key in kept
            if records[key].get("frequency") in ("r", "c", "f")
        },
    )


def _placeholder(categories: dict[Id, Record]) -> Id | None:
    """Roboflow starts with a parent of all classes, others with a background: neither is real."""
    dummies = {label_key(str(each.get("supercategory"))) for each in categories.values()}
    if (first := next(iter(categories), None)) not in (0, -1):
        return None
    return (
        first if label_key(str(categories[first].get("name"))) in {*dummies, "background"} else None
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


def images_folder(path: Path, samples: Sequence[Sample] = ()) -> Path:
    """Beside the file, or where the format's tools have them.

    For annotations/instances_val.json, COCO has val/, and CVAT has images/val/ or images/.
    FiftyOne has data/ beside its file, and Label Studio images/.
    """
    home, split = path.absolute().parent, path.stem.rpartition("_")[2]
    usual = [home / "data", home / "images"]
    if home.name.lower() == "annotations":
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

_NOT_CONTENT = ("id", "image_id", "file_name", "exact_file_name", "category_id")
_TRIED = 12  # images, to tell whether a folder is the dataset's


class CocoWriter(DocumentWriter):
    """Names are relative to one folder of images, which stays the same as the dataset grows."""

    def __init__(
        self, path: Path, classes: Sequence[str], restart: bool = False, copies: Path | None = None
    ) -> None:
        """With `copies`, the images are copied to that folder. Otherwise call `find_images`."""
        self.document, is_file = path, not is_stream(path)
        folder = path.parent if is_file else Path()
        self.images, self._copies = copies or folder, bool(copies)
        self._ways: dict[Path, str] = {}
        self._has_followed = False
        super().__init__(path, folder, history_file(path) if is_file else None, classes, restart)

    def find_images(self, inputs: Path | None, given: Path | None) -> None:
        """`inputs` holds all the input images, unless they are all frames. `given` is --images."""
        way, usual = self.history.facts.get("images"), images_folder(self.path)
        stated = [found_from(self.folder, way)] if isinstance(way, str) else []
        stated = [given] if given else stated
        near = [inputs.resolve(), *inputs.resolve().parents] if inputs else []
        below = (sorted(folder.glob("[!.]*/"))[:50] for folder in (self.folder, *near[:1]))
        options = [*stated, usual, *near, self.folder, *itertools.chain(*below)]
        names = list(self.entries)
        tried = names[:: len(names) // _TRIED + 1]
        scores = {
            folder: sum(self._fits(name, folder / name, folder in stated) for name in tried)
            for folder in dict.fromkeys(stated if given else options)
        }
        best = max(scores, key=scores.__getitem__)
        if (
            scores[best]
            and best not in stated
            and not any(r.image for r in self.history.rows.values())
        ):
            best = self._guess([f for f in scores if scores[f] == scores[best]], tried)
        self.images = (best if scores[best] else [*stated, inputs or self.folder][0]).resolve()
        # A folder that a tool laid out holds its own images.
        is_laid_out = usual != self.path.parent or self.path.name == "_annotations.coco.json"
        has_own = is_laid_out and self.images == usual.resolve() and scores[best] > 0
        self._copies = self.history.facts.setdefault("copies", has_own) is True
        self.history.facts["images"] = seen_from(self.folder, self.images)
        self._is_outdated |= bool(way and scores[best]) and self.history.facts["images"] != way

    def _guess(self, folders: list[Path], names: list[str]) -> Path:
        """One camera gives the same names and sizes every day."""
        counts = {f: sum(os.path.isfile(f / name) for name in self.entries) for f in folders}  # noqa: PTH113
        first, *others = (f for f in folders if counts[f] == max(counts.values()))
        for other in others:
            pairs = ((first / name, other / name) for name in names)
            if any(
                file_digest(a) != file_digest(b) for a, b in pairs if a.is_file() and b.is_file()
            ):
                raise DatasetError(
                    f"The images of {self.path} may be those in {first} or those in {other}: "
                    "give their folder with --images."
                )
        log.warning(
            "Taking the images of %s to be those in %s, by their names and sizes.", self.path, first
        )
        return first

    def _fits(self, name: str, file: Path, is_stated: bool) -> bool:
        """Whether the file is that entry's image, and not another of the same name."""
        if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            return False
        row, entry = self.history.rows.get(name), self.entries[name]
        if is_stated or (row and row.copy):
            return True
        if row and row.image:
            return file_digest(file).startswith(row.image)
        sides, header = {entry.get("width"), entry.get("height")}, read_header(file)
        return bool(header and (set(header.upright) == sides or not all(sides)))

    def file_of(self, name: str) -> Path:
        return Path(os.path.normpath(self.images / name))

    def content(self, name: str) -> Any:
        image = self.entries[name]
        annotations = [
            _content_of(each) | {"class": self._names.get(_key(each, "category_id"))}
            for each in self._annotations.get(_key(image, "id"), ())
        ]
        return {"model_labelled": True} | _content_of(image) | {"annotations": annotations}

    def render(self, labels: Labels) -> Any:
        self._unasked |= labels.unasked
        annotations = []
        for name, target in labels.objects:
            left, top, right, bottom = (round(value, 3) for value in target.box)
            width, height = round(right - left, 3), round(bottom - top, 3)
            area = target.area or round(width * height, 3)
            place = {"bbox": [left, top, width, height], "area": area, "segmentation": []}
            more = {"iscrowd": int(target.crowd), "class": self.spelling(name)}
            annotations.append(
                place | more | ({} if target.score is None else {"score": target.score})
            )
        image = {"width": labels.size[0], "height": labels.size[1], **labels.marks}
        return image | {"model_labelled": labels.by_model, "annotations": annotations}

    def boxes_now(self, name: str) -> str:
        """The digest of an entry's rounded boxes. Empty if they cannot be read."""
        image = self.entries[name]
        with suppress(Invalid):
            boxes = [
                (self._names.get(_key(a, "category_id"), ""), fields.xywh(a.get("bbox"), "bbox"))
                for a in self._annotations.get(_key(image, "id"), ())
            ]
            return boxes_digest(boxes, fields.size(image) or (1, 1))
        return ""

    def save(self, complete: bool = True) -> None:
        self._is_outdated |= bool(self.entries) and self.info.get("complete") == (not complete)
        super().save(complete)

    def remark(self) -> str:
        added = (self._found[offer] for offer, how in self.outcomes.items() if how == "added")
        outside = (name for name in added if name.startswith("../"))
        if name := next((each for each in outside if not self.history.rows[each].copy), None):
            return (
                f"{self.path} names its images from one folder, so new ones start as {name} does. "
                "For a tool that refuses such names, gather them with la-jax dataset."
            )
        return ""

    @property
    def info(self) -> Record:
        return info if isinstance(info := self._file.get("info"), dict) else {}

    def _clear(self) -> None:
        self._unasked: set[str] = set()
        description = "Begun by la-jax. Each image says whether it is model-labelled."
        info = {"description": description, "version": __version__}
        self._index(
            {"info": info, "licenses": [], "images": [], "annotations": [], "categories": []}
        )

    def _load(self) -> None:
        if self._exists:
            self._parse()
            self.history = read_history(self.path, self._file)
            for other in self.folder.glob(f"instances_*.json{SUFFIX}"):  # the other splits
                if self.path.name.startswith("instances_") and other != self.history.path:
                    self._elsewhere |= {row.image for row in History(other).read().rows.values()}
            marked = (str(c.get("name")) for c in self._file["categories"] if c.get("unasked"))
            if made_up := list(dict.fromkeys([*self.history.facts.get("made_up", ()), *marked])):
                self.history.facts["made_up"] = made_up

    def _parse(self) -> None:
        document = document_of(read_records(self.path))
        document |= {name: [] for name in ("annotations", "categories") if name not in document}
        try:
            for name in "images", "annotations", "categories":
                for record in fields.sequence(document.get(name), name):
                    fields.mapping(record, f"one of the {name}")
        except Invalid as error:
            raise DatasetError(
                f"{self.path} is not a COCO file ({error}): name another, or give --restart, "
                "which keeps it as a backup."
            ) from error
        self._index(document)

    def _index(self, document: Record) -> None:
        self._file, self._annotations = document, defaultdict[Any, list[Record]](list)
        self.entries = {str(image.get("file_name")): image for image in document["images"]}
        for annotation in document["annotations"]:
            self._annotations[_key(annotation, "image_id")].append(annotation)
        categories = {_key(each, "id"): each for each in document["categories"]}
        self._names = {key: str(each.get("name")) for key, each in categories.items()}
        used = {_key(each, "category_id") for each in document["annotations"]}
        dummy = _placeholder(categories)
        real = [key for key in categories if key in used or key != dummy]
        self.declared = list(dict.fromkeys(self._names[key] for key in real))
        # Of two categories with one name, the one that is in use.
        ranked = sorted(real, key=used.__contains__)
        self._category_ids = {self._names[key]: categories[key].get("id") for key in ranked}
        self._replaced: set[int] = set()  # annotations, by identity
        self._last_ids = {
            name: max(
                [0, *(key for each in document[name] if type(key := _key(each, "id")) is int)]
            )
            for name in ("images", "annotations", "categories")
        }

    def _new_id(self, table: str) -> int:
        """Never that of an image which was removed. pycocotools takes an id of 0 for none."""
        last = self.history.facts.setdefault("last_ids", {})
        last[table] = self._last_ids[table] = max(self._last_ids[table], last.get(table, 0)) + 1
        return self._last_ids[table]

    def _category_id(self, name: str) -> Any:
        for each in () if name in self._category_ids else (*self.declared, name):
            if each not in self._category_ids:
                key = self._category_ids[each] = self._new_id("categories")
                self._names[key], mark = each, {"unasked": True} if each in self._unasked else {}
                self._file["categories"].append(
                    {"id": key, "name": each, "supercategory": ""} | mark
                )
        return self._category_ids[name]

    def _write(self, name: str, content: Any, image: NewImage) -> None:
        if name not in self.entries:
            self.entries[name] = {"id": self._new_id("images")}
            self._file["images"].append(self.entries[name])
        entry = self.entries[name]
        key, image_id = _key(entry, "id"), entry.get("id")
        entry.clear()
        entry |= {"id": image_id} | _named(name) | content
        del entry["annotations"]
        old, self._annotations[key] = self._annotations[key], []
        same = {(str(a.get("category_id")), digest_of(_content_of(a))): a for a in old}
        self._replaced.update(map(id, old))
        for each in map(dict, content["annotations"]):
            ids = {"image_id": image_id, "category_id": self._category_id(each.pop("class"))}
            if same and (annotation := same.pop((str(ids["category_id"]), digest_of(each)), None)):
                self._replaced.remove(id(annotation))  # a box that stays keeps its id
            else:
                annotation = {"id": self._new_id("annotations")} | ids | each
                self._file["annotations"].append(annotation)
            self._annotations[key].append(annotation)

    def _dump(self, file: TextIO, complete: bool) -> None:
        for name in self.declared:
            self._category_id(name)
        document, rows = self._file, self.history.rows
        document["annotations"] = [
            a for a in document["annotations"] if id(a) not in self._replaced
        ]
        self._replaced = set()
        is_model_labelled, images = False, document["images"]
        for name, image in self.entries.items():
            if name in rows and rows[name].boxes and image.get("model_labelled") is not False:
                if self.boxes_now(name) == rows[name].boxes:
                    is_model_labelled = True
                elif "model_labelled" in image:
                    image["model_labelled"] = False
        if isinstance(info := document.setdefault("info", {}), dict):
            info["model_labelled"] = is_model_labelled
            info |= {"model": self.model} if self.model else {}
            info |= {"complete": complete}
            info["cut_short_images"] = sum("cut_short" in image for image in images)
        document.pop(OURS, None)
        for place, (key, value) in enumerate(document.items()):
            file.write(f"{',' if place else '{'}\n{json.dumps(key)}: ")
            if isinstance(value, list):
                dump_list(file, value)
            else:
                file.write(json.dumps(value))
        file.write(f',\n"{OURS}": {json.dumps(self.history.header())[:-1]}, "rows": ')
        dump_list(file, (row.to_dict() for row in rows.values()))
        file.write("}\n}\n")

    def _parts(self) -> Iterable[Path]:
        return [self.path, history_file(self.path)] if self._exists else []

    def _place_in_backup(self, part: Path, backup: Path) -> Path:
        return backup if part == self.path else history_file(backup)

    def _name_in_place(self, image: NewImage) -> str | None:
        if image.frame is not None or (self._copies and not self._holds(image.path.parent)):
            return None
        return self._way_to(image.path.parent) + image.path.name

    def _holds(self, folder: Path) -> bool:
        return not self._way_to(folder).startswith("../")

    def _way_to(self, folder: Path) -> str:
        """Links below the images' folder are known by their own names."""
        if folder not in self._ways:
            whole = Path(os.path.abspath(folder))  # noqa: PTH100
            same = (each for each in (whole, *whole.parents) if each.resolve() == self.images)
            above = next(same, None)
            way = (
                whole.relative_to(above) if above else os.path.relpath(whole.resolve(), self.images)
            )
            self._ways[folder] = "" if str(way) == "." else f"{Path(way).as_posix()}/"
        return self._ways[folder]

    def _name_of_copy(self, image: NewImage, file_name: str, content: Any) -> str | None:
        frames = self.folder / f"{self.path.stem}-frames"
        return file_name if self._copies else self._way_to(frames) + file_name

    def _follow_moves(self, image: NewImage) -> None:
        """Entries follow images that were moved or renamed: all at once, since names may swap."""
        rows = self.history.rows
        row = rows.get(self._name_in_place(image) or "")
        is_suspect = (
            row.image not in ("", image.key) if row else image.key in self._rows_by_image[1]
        )
        if self._has_followed or not is_suspect or self._present_status() != self._status:
            return
        self._has_followed = True
        keys = {name: each.key for each in self.offers() if (name := self._name_in_place(each))}
        free = defaultdict(list)
        for name, key in keys.items():
            if not (name in rows and rows[name].image == key):
                free[key].append(name)
        moves: dict[str, str] = {}
        for name in self.entries:
            if (row := rows.get(name)) and not row.copy and free[row.image]:
                is_gone = (
                    keys[name] != row.image if name in keys else not self.file_of(name).exists()
                )
                moves |= {name: free[row.image].pop(0)} if is_gone else {}
        while blocked := [
            k for k, new in moves.items() if new in self.entries and new not in moves
        ]:
            moves = {old: new for old, new in moves.items() if old not in blocked}
        moved = [(new, self.entries.pop(old), rows.pop(old)) for old, new in moves.items()]
        for name, entry, row in moved:
            entry.pop("exact_file_name", None)
            entry |= _named(name)
            self.entries[name] = entry
            self._keep_out(name)
            self.history.add(row._replace(name=name, source=name.rpartition("/")[2]))
        self._is_outdated |= bool(moves)
        vars(self).pop("_rows_by_image", None)


def _content_of(record: Record) -> Record:
    return {key: value for key, value in record.items() if key not in _NOT_CONTENT}


def _key(record: Record, name: str) -> Any:
    value = record.get(name)
    return value if type(value) is int else id_key(str(value).removesuffix(".0"))


def _named(name: str) -> Record:
    """Our reader would otherwise take a backslash for a slash."""
    return {"file_name": name} | (
        {"exact_file_name": True} if fields.file_name(name, "") != name else {}
    )
