"""LabelMe's JSON, which X-AnyLabeling uses too: a file of shapes beside each image."""

import base64
import json
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any

from la_jax.data import fields
from la_jax.data.classes import AnnotatedImage, as_names, class_dataset, given_names
from la_jax.data.context import ROTATED, ReadContext, is_split_name
from la_jax.data.dataset import Box, Dataset, Target
from la_jax.data.fields import Invalid, Record
from la_jax.data.images import Finder
from la_jax.data.text_files import Records, document_of, read_lines, read_records
from la_jax.data.writer import Labels, NewImage, Writer, files_below
from la_jax.errors import DatasetError
from la_jax.files import atomic, cache_folder
from la_jax.prompts import label_key
from la_jax.runs import history

CLASSES = "labels.txt"  # for `labelme --labels`
_NO_CLASSES = ("", "__ignore__", "_background_")
_SHOWN = (".jpg", ".jpeg", ".png", ".bmp", ".webp")  # by both tools
_VERSION = "5.8.1"  # of LabelMe, whose layout this is


def is_labelme(records: Records) -> bool:
    return isinstance(document_of(records).get("shapes"), list)


def is_labelme_folder(folder: Path) -> bool:
    for _, name in zip(range(20), files_below(folder, ".json"), strict=False):
        with (folder / name).open("rb") as file:
            if b'"shapes"' in file.read(4096).replace(b"\0", b""):
                return True
    return False


def read_labelme_file(records: Records, context: ReadContext) -> Dataset:
    context.notes.add("One image's labels were read; for all, give their folder", context.path.name)
    return _read(context.path.parent, [context.path.name], context)


def read_labelme(context: ReadContext) -> Dataset:
    return _read(context.path, files_below(context.path, ".json"), context)


def _read(folder: Path, names: Iterable[str], context: ReadContext) -> Dataset:
    context.drawn_upright = True
    top, prefix = folder, ""
    if is_split_name(folder.name) and not (folder / history.NAME).exists():
        top, prefix = folder.parent, f"{folder.name}/"
    rows = context.read_history(top / history.NAME).rows
    context.rows = {k.removeprefix(prefix): row for k, row in rows.items() if k.startswith(prefix)}
    finder, images = Finder(context.images or folder), []
    for name in names:
        with context.left_out.at(name):
            if (document := _parse(folder / name)) is None:
                raise Invalid("a file is not JSON")
            if "shapes" not in document:
                continue
            size = {side: document.get(f"image{side.title()}") for side in ("width", "height")}
            image = AnnotatedImage(_image_name(name, document, finder), context.size(size, name))
            image.orientation, image.model_labelled = "upright", _is_unchecked(document)
            image.take_marks(document if image.model_labelled else None)
            for number, shape in enumerate(fields.sequence(document["shapes"], "shapes"), 1):
                with context.left_out.at(place := f"{name} shape {number}"):
                    _add_shape(image, fields.mapping(shape, "a shape"), context, place)
            if isinstance(data := document.get("imageData"), str) and not finder.match(
                image.file_name
            ):
                image.path = _unpacked(data)
            images.append(image)
    listed = _classes_in(folder) or _classes_in(top)
    classes = given_names(context) or (as_names(listed, folder / CLASSES) if listed else None)
    return class_dataset(images, classes, context.images or folder, context)


def _parse(path: Path | str) -> Record | None:
    with suppress(OSError, ValueError, RecursionError), open(path, "rb", 0) as file:  # noqa: PTH123
        return document_of([("", json.loads(file.read()))])  # several times as fast
    with suppress(DatasetError):
        return document_of(read_records(Path(path)))
    return None


def _classes_in(folder: Path) -> list[str]:
    lines = read_lines(folder / CLASSES) if (folder / CLASSES).is_file() else []
    return [line for line in lines if line not in _NO_CLASSES]


def _image_name(name: str, document: Record, finder: Finder) -> str:
    """Renaming files leaves imagePath stale, so an image named like the JSON file comes first."""
    written, stem = document.get("imagePath"), name.rpartition(".")[0]
    if isinstance(written, str) and written.rpartition(".")[0] == stem.rpartition("/")[2]:
        return f"{stem}.{written.rpartition('.')[2]}"
    own = PurePosixPath(name).with_suffix("")
    written = PurePosixPath(fields.file_name(document.get("imagePath") or own.name, "imagePath"))
    if written.stem != own.name and (match := finder.match(str(own))):
        return str(own.parent / match.path.name)
    return os.path.normpath(own.parent / written).replace(os.sep, "/")


def _is_unchecked(document: Record) -> bool | None:
    """By our flag, which LabelMe shows as a box to tick, or by X-AnyLabeling's own mark."""
    flags = document["flags"] if isinstance(document.get("flags"), dict) else {}
    if flags.get("checked") is True or document.get("checked") is True:
        return False
    return True if flags.get("checked") is False else None


def _add_shape(image: AnnotatedImage, shape: Record, context: ReadContext, place: str) -> None:
    name, kind = fields.label(shape.get("label"), "label"), shape.get("shape_type") or "polygon"
    if kind in ("point", "points", "line", "linestrip") or name in _NO_CLASSES:
        context.notes.add("Points and lines are no boxes, and were skipped", place)
        return
    try:
        box = _circle(shape) if kind == "circle" else fields.bounds_of_points(shape.get("points"))
    except Invalid:
        image.doubtful.add(name)
        raise
    if kind in ("rotation", "oriented_rectangle"):
        context.notes.add(ROTATED, place)
    flags = shape["flags"] if isinstance(shape.get("flags"), dict) else {}
    difficult = shape.get("difficult") is True
    crowd = difficult or flags.get("iscrowd") is True
    image.objects.append((name, Target(box, crowd, difficult=difficult, score=fields.score(shape))))


def _circle(shape: Record) -> Box:
    points = [fields.numbers(p, "a point", (2,)) for p in fields.optional_sequence(shape, "points")]
    if len(points) != 2:
        raise Invalid("a circle is not a centre and a point on it")
    (x, y), radius = points[0], math.dist(*points)
    return x - radius, y - radius, x + radius, y + radius


def _unpacked(data: str) -> Path:
    """An image that is only inside its JSON file."""
    try:
        content = base64.b64decode(data)
    except ValueError as error:
        raise Invalid("imageData is not Base64") from error
    path = cache_folder() / "datasets" / "labelme" / sha256(content).hexdigest()
    if not path.exists():
        with atomic(path) as draft:
            draft.write_bytes(content)
    return path


class LabelMeWriter(Writer):
    """An image that is in the folder gets its file beside it. Any other is copied there first."""

    def __init__(self, folder: Path, classes: Sequence[str], restart: bool = False) -> None:
        super().__init__(folder, folder, folder / history.NAME, classes, restart)

    def content(self, name: str) -> Any:
        document = _parse(self.folder / self.entries[name])
        return document and {k: v for k, v in document.items() if k != "imagePath"}

    def render(self, labels: Labels) -> Any:
        shapes = [
            {
                "label": self.spelling(name),
                "points": [
                    [round(v, 3) for v in each] for each in (target.box[:2], target.box[2:])
                ],
                "group_id": None,
                "description": "",
                "shape_type": "rectangle",
                "flags": {"iscrowd": True} if target.crowd and not target.difficult else {},
                **({"difficult": True} if target.difficult else {}),
                **({} if target.score is None else {"score": target.score}),
            }
            for name, target in labels.objects
        ]
        flags = {"checked": False} if labels.by_model else {}
        size = {"imageHeight": labels.size[1], "imageWidth": labels.size[0]}
        document = {"version": _VERSION, "flags": flags, "shapes": shapes, "imageData": None}
        return document | size | labels.marks

    def _clear(self) -> None:
        self.entries, self.declared, self._has_list = {}, [], False
        self._has_splits, self._ways = False, dict[Path, Path | None]()

    def _load(self) -> None:
        self.history.read()
        used: dict[str, None] = {}
        for name, image, document in self._label_files():
            if os.path.lexists(f"{self.folder}/{image}") or image not in self.history.rows:
                self.entries[image] = name
            shapes = (each for each in document.get("shapes", ()) if isinstance(each, dict))
            used |= dict.fromkeys(str(shape.get("label")) for shape in shapes)
        listed = _classes_in(self.folder)
        self._has_list = bool(listed)
        self._has_splits = any(name.startswith("train/") for name in self.entries)
        known = {*map(label_key, listed), *map(label_key, _NO_CLASSES)}
        self.declared = [*listed, *(name for name in used if label_key(name) not in known)]

    def _label_files(self) -> Iterable[tuple[str, str, Record]]:
        """Each with the name of its image. One that is damaged is its owner's to mend."""
        finder = Finder(self.folder)
        for name in files_below(self.folder, ".json"):
            document = _parse(f"{self.folder}/{name}")
            if document is None and (match := finder.match(name.rpartition(".")[0])):
                yield name, match.path.relative_to(self.folder).as_posix(), {}
            elif document and isinstance(document.get("shapes"), list):
                with suppress(Invalid):
                    yield name, _image_name(name, document, finder), document

    def _has_classes(self, theirs: set[str], asked: set[str]) -> bool:
        """Without a list, a class that no image shows yet cannot be known."""
        return theirs == asked or (not self._has_list and theirs <= asked)

    def _begin(self) -> None:
        listed = set(map(label_key, _classes_in(self.folder)))
        if missing := [name for name in self.classes if label_key(name) not in listed]:
            file = self.folder / CLASSES
            lines = [*filter(None, read_lines(file) if file.is_file() else ()), *missing]
            self._write_text(file, "".join(f"{' '.join(line.split())}\n" for line in lines))

    def _name_in_place(self, image: NewImage) -> str | None:
        if image.frame is not None or image.is_altered or image.path.suffix.lower() not in _SHOWN:
            return None
        if (path := image.path).parent not in self._ways:  # the folder may be given by a link
            whole = Path(os.path.abspath(path.parent))  # noqa: PTH100
            same = (
                each for each in (whole, *whole.parents) if each.resolve() == self.folder.resolve()
            )
            self._ways[path.parent] = next((whole.relative_to(each) for each in same), None)
        if (way := self._ways[path.parent]) is None:
            return None
        name = (way / path.name).as_posix()
        is_anothers = name not in self.entries and os.path.lexists(path.with_suffix(".json"))
        return None if is_anothers and (self._has_begun or not self._backup_reason) else name

    def _name_of_copy(self, image: NewImage, file_name: str, content: Any) -> str | None:
        split = image.split or ("train" if self._has_splits else "")
        name = f"{split}/{file_name}".lstrip("/")
        return None if os.path.lexists((self.folder / name).with_suffix(".json")) else name

    def _write(self, name: str, content: Any, image: NewImage) -> None:
        if name in self.entries and self.content(name) == content:
            return
        self._copy(name, image)
        file = self.entries.get(name) or str(PurePosixPath(name).with_suffix(".json"))
        document = content | {"imagePath": PurePosixPath(name).name}
        self._write_text(self.folder / file, json.dumps(document, indent=2) + "\n")
        self.entries[name] = file

    def _parts(self) -> Iterable[Path]:
        names = [name for name, _, _ in self._label_files()]
        files = [self.folder / name for name in (*names, CLASSES, history.NAME)]
        return [*self._earlier_copies(), *files]
