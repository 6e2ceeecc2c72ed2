"""Label Studio's tasks: its JSON export is read, and tasks with predictions are written."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, unquote, urlsplit
from xml.sax.saxutils import quoteattr

from la_jax.data import fields
from la_jax.data.classes import AnnotatedImage, as_names, class_dataset, given_names
from la_jax.data.context import ROTATED, ReadContext
from la_jax.data.dataset import Box, Dataset, Size, Target
from la_jax.data.fields import Invalid, Record
from la_jax.data.formats.voc import parse_xml
from la_jax.data.images import Finder, read_header
from la_jax.data.text_files import Records, read_records, read_text
from la_jax.data.writer import DocumentWriter, Labels, NewImage, dump_list
from la_jax.errors import DatasetError
from la_jax.processing.folders import SUFFIXES
from la_jax.prompts import label_key
from la_jax.runs import history

TASKS, CONFIG = "tasks.json", "label_config.xml"

_LOCAL_FILES = "/data/local-files/?d="
_UNKNOWN_SIZE = 1000, 1000  # of a missing image
_NEW_CONFIG = """<View>
  <Image name="image" value="$image" zoom="true"/>
  <RectangleLabels name="label" toName="image">
  </RectangleLabels>
</View>
"""


def region(label: str, box: Sequence[float], size: Size, control: str, image: str) -> Record:
    """A box as Label Studio has it. `control` and `image` are names in the label config."""
    x1, y1, x2, y2 = (
        min(max(100 * v / side, 0), 100) for v, side in zip(box, 2 * size, strict=True)
    )
    place = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}
    value = {name: round(value, 8) for name, value in place.items()}
    return {
        "from_name": control,
        "to_name": image,
        "type": "rectanglelabels",
        "original_width": size[0],
        "original_height": size[1],
        "image_rotation": 0,
        "value": value | {"rotation": 0, "rectanglelabels": [label]},
    }


def is_label_studio(records: Records) -> bool:
    return any(
        isinstance(task, dict)
        and isinstance(task.get("data"), dict)
        and not {"annotations", "predictions"}.isdisjoint(task)
        for _, task in records
    )


def read_label_studio(records: Records, context: ReadContext) -> Dataset:
    """A task's latest annotation, or else its latest prediction."""
    folder, context.drawn_upright = context.path.parent, True
    context.read_history(folder / history.NAME)
    tasks = [(place, task) for place, task in records if isinstance(task, dict)]
    if splits := dict.fromkeys(filter(None, (_split(task) for _, task in tasks))):
        chosen = context.choose_split(splits)
        tasks = [(place, task) for place, task in tasks if (_split(task) or "train") == chosen]
    finder, images = Finder(context.folder), []
    for place, task in tasks:
        with context.left_out.at(place):
            name, annotation = _image_name(task), _latest(task, "annotations")
            if not (source := annotation or _latest(task, "predictions")):
                context.notes.add("Tasks that nobody has labelled were not read", name)
                continue
            regions = [fields.mapping(each, "a region") for each in source["result"]]
            size = next(filter(None, (_size(each) for each in regions)), None)
            if size is None:
                header = (match := finder.match(name)) and read_header(match.path)
                size = header.upright if header else _UNKNOWN_SIZE
            image = AnnotatedImage(name, size, orientation="upright", model_labelled=not annotation)
            image.take_marks(None if annotation else task.get("meta"))
            for each in regions:
                with context.left_out.at(place):
                    _add_region(image, each, size, context, place)
            images.append(image)
    listed = _classes_in(folder / CONFIG)
    names = given_names(context) or (as_names(listed, folder / CONFIG) if listed else None)
    return class_dataset(images, names, context.folder, context)


def _split(task: Record) -> str:
    split = task["data"].get("split") if isinstance(task.get("data"), dict) else None
    return split if isinstance(split, str) else ""


def _latest(task: Record, kind: str) -> Record | None:
    """An export may give only the ids of predictions."""
    whole = [each for each in fields.optional_sequence(task, kind) if isinstance(each, dict)]
    done = [e for e in whole if isinstance(e.get("result"), list) and not e.get("was_cancelled")]
    return max(reversed(done), key=lambda each: str(each.get("updated_at", "")), default=None)


def _image_name(task: Record) -> str:
    data = fields.mapping(task.get("data"), "data")
    texts = [value for value in data.values() if isinstance(value, str)]
    images = (text for text in texts if os.path.splitext(text)[1].lower() in SUFFIXES)  # noqa: PTH122
    url = fields.text(data.get("image") or next(images, None), "the image of a task")
    with suppress(ValueError):
        url = url.rpartition("?d=")[2] if "?d=" in url else urlsplit(url).path
    return fields.file_name(unquote(url).replace("\0", "").lstrip("/"), "the image of a task")


def _size(region: Record) -> Size | None:
    return fields.size({side: region.get(f"original_{side}") for side in ("width", "height")})


def _add_region(
    image: AnnotatedImage, region: Record, size: Size, context: ReadContext, place: str
) -> None:
    value = region["value"] if isinstance(region.get("value"), dict) else {}
    names = value.get("rectanglelabels") or value.get("polygonlabels") or value.get("labels")
    if not names or not ("height" in value or "points" in value):
        return  # a choice, a text, a relation or a keypoint
    across, down = size[0] / 100, size[1] / 100
    if "points" in value:
        x1, y1, x2, y2 = fields.bounds_of_points(value["points"])
        box = x1 * across, y1 * down, x2 * across, y2 * down
    else:
        x, y, w, h = (fields.number(value.get(k), k) for k in ("x", "y", "width", "height"))
        degrees = fields.number(value.get("rotation") or 0, "rotation")
        box = _turned_about_corner(x * across, y * down, w * across, h * down, degrees)
        if degrees % 90:
            context.notes.add(ROTATED, place)
    left, top, right, bottom = (round(each, 5) for each in box)
    target = Target((left, top, right, bottom), score=fields.score(region))
    image.objects += [
        (fields.label(n, "a label"), target) for n in fields.sequence(names, "labels")
    ]


def _turned_about_corner(x: float, y: float, width: float, height: float, degrees: float) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    sides = [(a, b) for a in (0, width) for b in (0, height)]
    return fields.bounds_of_points(
        [[x + a * cos - b * sin, y + a * sin + b * cos] for a, b in sides]
    )


def _classes_in(config: Path) -> list[str]:
    if not config.is_file():
        return []
    try:
        labels = parse_xml(config).iterfind(".//RectangleLabels//Label")
    except Invalid as error:
        raise DatasetError(f"{config} is not well-formed XML: mend it.") from error
    return [name for each in labels if (name := each.get("alias") or each.get("value"))]


class LabelStudioWriter(DocumentWriter):
    """A folder with tasks.json, its label config, and images/ for Label Studio's local files."""

    def __init__(self, path: Path, classes: Sequence[str], restart: bool = False) -> None:
        """`path` is the folder, or the file of tasks in it."""
        self.document = path if path.suffix.lower() == ".json" else path / TASKS
        folder = self.document.parent
        self.config = folder / CONFIG
        super().__init__(path, folder, folder / history.NAME, classes, restart)

    def content(self, name: str) -> Any:
        task = self.entries[name]
        return {key: value for key, value in task.items() if key != "data"}

    def render(self, labels: Labels) -> Any:
        regions = [
            {"id": f"box{number}"}
            | region(self.spelling(name), target.box, labels.size, "label", "image")
            | ({} if target.score is None else {"score": target.score})
            for number, (name, target) in enumerate(labels.objects, 1)
            if not target.crowd or target.difficult
        ]
        if not labels.by_model:
            return {"annotations": [{"result": regions}]}
        prediction = {"model_version": self.model or "la-jax", "score": labels.confidence}
        marks = {"meta": labels.marks} if labels.marks else {}
        return {"predictions": [prediction | {"result": regions}], **marks}

    def _clear(self) -> None:
        self._tasks: list[Record] = []
        self.entries, self.declared = {}, []

    def _load(self) -> None:
        if self._exists:
            self._parse()
            self.history.read()

    def _parse(self) -> None:
        self._tasks = [task for _, task in read_records(self.document)]
        try:
            self.entries = {_image_name(fields.mapping(t, "a task")): t for t in self._tasks}
            used = dict.fromkeys(name for task in self._tasks for name in _labels_of(task))
        except Invalid as error:
            raise DatasetError(
                f"{self.document} is not Label Studio's tasks ({error}): name another place, or "
                "give --restart, which keeps it as a backup."
            ) from error
        listed = _classes_in(self.config)
        known = set(map(label_key, listed))
        self.declared = [*listed, *(name for name in used if label_key(name) not in known)]

    def _name_of_copy(self, image: NewImage, file_name: str, content: Any) -> str | None:
        return f"images/{file_name}"

    def _write(self, name: str, content: Any, image: NewImage) -> None:
        if name not in self.entries:
            data = {"image": _LOCAL_FILES + quote(name)} | (
                {"split": image.split} if image.split else {}
            )
            self.entries[name] = {"data": data}
            self._tasks.append(self.entries[name])
        task = self.entries[name]
        data = task["data"]
        task.clear()
        task |= {"data": data} | content

    def _dump(self, file: TextIO, complete: bool) -> None:
        known = set(map(label_key, _classes_in(self.config)))
        if missing := [name for name in self.declared if label_key(name) not in known]:
            text = read_text(self.config) if self.config.is_file() else _NEW_CONFIG
            start, end, rest = text.partition("</RectangleLabels>")
            lines = "".join(f"  <Label value={quoteattr(_for_xml(name))}/>\n  " for name in missing)
            self._write_text(self.config, start + lines * bool(end) + end + rest)
        dump_list(file, self._tasks)
        file.write("\n")

    def _parts(self) -> Iterable[Path]:
        parts = [self.document, self.config, self.folder / history.NAME]
        return [*self._earlier_copies(), *parts] if self._exists else []


def _labels_of(task: Record) -> Iterator[str]:
    for each in filter(None, (_latest(task, "annotations") or _latest(task, "predictions"),)):
        for found in each["result"]:
            value = fields.mapping(found, "a region").get("value")
            if isinstance(value, dict):
                yield from map(str, fields.optional_sequence(value, "rectanglelabels"))


def _for_xml(name: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in name)
