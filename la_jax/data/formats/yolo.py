"""Ultralytics' YOLO layout, read and written: data.yaml, and a file of labels for each image."""

import contextlib
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from PIL import Image

from la_jax.data import fields
from la_jax.data.classes import (
    AnnotatedImage,
    Names,
    as_names,
    class_dataset,
    given_names,
    name_of,
    nearby_names,
)
from la_jax.data.context import MODEL_LABELLED, ReadContext, UnknownFormat, is_split_name
from la_jax.data.dataset import Box, Dataset, Size, Target
from la_jax.data.fields import Invalid, Record
from la_jax.data.images import Finder, parts_of, read_header
from la_jax.data.text_files import YAML_SUFFIXES, parse_yaml, read_lines, read_text
from la_jax.errors import DatasetError, ImageError
from la_jax.files import clear_leftovers
from la_jax.processing.folders import SUFFIXES, find_images
from la_jax.processing.images import Frame
from la_jax.runs.ledger import Ledger, same_origin, set_aside

_UNKNOWN_SIZE = 1000, 1000  # of a missing image, whose objects still count as misses
_FARTHEST = 1.5  # a fraction of a side; more than this is in pixels
_NOT_LABELS = ("classes.txt", "labels.txt", "train.txt", "val.txt", "valid.txt", "test.txt")
_NOTHING = ("", "null", "~", "None")
_COPIED = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}
_MARK = "# Model-labelled by la-jax"
_HEADER = f"{_MARK}. Not checked by a person.\ntrain: images/train\nval: images/train\n"


def is_yolo(path: Path, start: bytes) -> bool:
    return path.suffix.lower() in (*YAML_SUFFIXES, ".txt")


def read_yolo(context: ReadContext) -> Dataset:
    is_config = context.path.suffix.lower() in YAML_SUFFIXES
    return _read_config(context) if is_config else read_yolo_labels(context)


def _read_config(context: ReadContext) -> Dataset:
    path = context.path
    config = parse_yaml(text := read_text(path), path)
    if not isinstance(config, dict):
        raise UnknownFormat
    if text.startswith(_MARK):
        context.notes.add(MODEL_LABELLED, "la-jax detect")
    images, root = _split_images(config, context)
    names = given_names(context)
    if names is None and config.get("names"):
        names = as_names(config["names"], path)
    # Images that are kept elsewhere leave their labels beside data.yaml.
    spare = [path.parent / "labels" / str(context.split), path.parent / "labels"]
    labels = {image: _label_file(image, root, spare) for image in images}
    names = names or nearby_names(context, [path.parent])
    return _read(labels, root, names, context, has_keypoints="kpt_shape" in config)


def read_yolo_labels(context: ReadContext) -> Dataset:
    """Without data.yaml: a folder of label files, one such file, or a list of images."""
    path = context.path.absolute()
    folder = path if path.is_dir() else path.parent
    labels: dict[Path, Path | None]
    if not path.is_dir() and (images := _listed_images(path)):
        root = Path(os.path.commonpath([image.parent for image in images]))
        labels = {image: _label_file(image, root, []) for image in images}
    elif not has_yolo_labels(path):
        raise UnknownFormat
    else:
        root = context.images or _counterpart(folder, "labels", "images") or folder
        if folder.name != root.name and (root / folder.name).is_dir():  # labels/val, in images/
            root = root / folder.name
        root = root.absolute()
        if path.is_dir():
            labels = {
                image: _first_with(image, [folder / image.parent.relative_to(root)])
                for image in _images_in(root)
            }
        else:
            match = Finder(root).match(path.stem)
            labels = {match.path if match else root / path.stem: path}
            context.notes.add("One image's labels were read; for all, give their folder", path.name)
    names = given_names(context) or nearby_names(context, [folder, *folder.parents[:2]])
    return _read(labels, root, names, context)


def _read(
    labels: dict[Path, Path | None],
    root: Path,
    names: Names,
    context: ReadContext,
    has_keypoints: bool = False,
) -> Dataset:
    if not any(labels.values()):
        raise DatasetError(
            f"No image in {root} has a label file: put those in a folder named labels, beside "
            "the one named images."
        )
    is_elsewhere = context.images and not root.resolve().is_relative_to(context.images.resolve())
    folder = context.images if context.images and is_elsewhere else root
    if not has_keypoints and (has_keypoints := _show_keypoints(filter(None, labels.values()))):
        context.notes.add("Lines are read as a box and its keypoints", context.path.name)
    finder, images = Finder(folder), []
    for path, label_file in labels.items():
        name = path.relative_to(root).as_posix()
        match = finder.match(name)
        header = match and read_header(match.path)
        # Ultralytics applies EXIF rotation, so its fractions are those of the upright image.
        is_stored = context.orientation == "stored"
        size = (header.stored if is_stored else header.upright) if header else _UNKNOWN_SIZE
        images.append(AnnotatedImage(name, size, orientation="stored" if is_stored else "upright"))
        if label_file:
            _add_objects(images[-1], size, label_file, names, context, has_keypoints)
        else:
            context.notes.add("Images without a label file count as having no objects", name)
    if len(labels) > 1:
        _note_spare_labels(set(filter(None, labels.values())), context)
    return class_dataset(images, names, folder, context)


# Label files.


def has_yolo_labels(path: Path) -> bool:
    return any(map(_looks_like_labels, _label_files(path) if path.is_dir() else [path]))


def _add_objects(
    image: AnnotatedImage,
    size: Size,
    path: Path,
    names: Names,
    context: ReadContext,
    has_keypoints: bool,
) -> None:
    seen = set()
    for number, line in enumerate(read_lines(path), 1):
        if not (words := _words(line)):
            continue
        place = f"{path.name} line {number}"
        with context.left_out.at(place):
            first, *values = (fields.number(word, "a value") for word in words)
            name = name_of(first, names)
            if (first, *values) in seen:
                context.repaired.add("a line repeats an earlier one", place)
                continue
            seen.add((first, *values))
            try:
                x1, y1, x2, y2 = _box(values[:4] if has_keypoints else values, context, place)
            except Invalid:
                image.doubtful.add(name)
                raise
            box = x1 * size[0], y1 * size[1], x2 * size[0], y2 * size[1]
            left, top, right, bottom = (round(value, 6) for value in box)
            image.objects.append((name, Target((left, top, right, bottom))))


def _words(line: str) -> list[str]:
    """Commas separate values if nothing else does. Otherwise they are decimal points."""
    words = line.partition("#")[0].replace(";", " ").split()
    if len(words) < 5:
        return " ".join(words).replace(",", " ").split()
    return [word.rstrip(",").replace(",", ".") for word in words]


def _box(values: list[float], context: ReadContext, place: str) -> Box:
    """In fractions of the sides, from a centre and a size, or from a polygon's corners."""
    is_polygon = len(values) >= 6 and len(values) % 2 == 0
    if not is_polygon and len(values) not in (4, 5):
        raise Invalid("a line is neither a box nor a polygon")
    if max(map(abs, values if is_polygon else values[:4])) > _FARTHEST:
        raise Invalid("a line's values are not fractions of the image's sides")
    if is_polygon:
        return fields.bounds(values[::2], values[1::2])
    x, y, width, height, *more = values
    corner = [x - width / 2, y - height / 2, width, height]
    box = context.box(corner, "xywh", place, "a box")
    if more:
        context.repaired.add("a line ends in a score or a track's number", place)
    return box


def _label_file(image: Path, root: Path, spare: list[Path]) -> Path | None:
    """Where ultralytics looks, then beside the image as Darknet does, then in `spare`."""
    below = image.parent.relative_to(root)
    usual = _counterpart(image.parent, "images", "labels")
    return _first_with(image, [usual, image.parent, *(folder / below for folder in spare)])


def _first_with(image: Path, folders: list[Path | None]) -> Path | None:
    files = (folder / f"{image.stem}.txt" for folder in folders if folder)
    return next((file for file in files if os.path.isfile(file)), None)  # noqa: PTH113


def _label_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.glob("[!.]*.txt"))
        if path.name not in _NOT_LABELS and not path.name.lower().startswith("readme")
    ]


def _looks_like_labels(path: Path) -> bool:
    words = _words(next(filter(_words, read_lines(path)), ""))
    return len(words) >= 5 and words[0].replace(".", "").isdecimal()


def _show_keypoints(paths: Iterable[Path]) -> bool:
    """Whether each line has a box and then as many triples as the others, of x, y and 0, 1 or 2."""
    counts = set()
    for words in (_words(line) for path in paths for line in read_lines(path)):
        if words:
            counts.add(len(words))
            flags = [re.fullmatch(r"[012](\.0*)?", word) for word in words[7::3]]
            if len(counts) > 1 or len(words) % 3 != 2 or not flags or not all(flags):
                return False
    return bool(counts)


def _note_spare_labels(used: set[Path], context: ReadContext) -> None:
    for folder in sorted({path.parent for path in used}):
        for path in _label_files(folder):
            if path not in used:
                context.notes.add(
                    "Label files with no image in this split were not read", path.name
                )


# Where the images are, also after the dataset has moved to another machine.


def _split_images(config: Record, context: ReadContext) -> tuple[list[Path], Path]:
    """The images of the chosen split, and the folder that holds them all."""
    splits = {
        name: value
        for name, value in config.items()
        if (is_split_name(name) or name == context.split) and value and value not in _NOTHING
    }
    if not splits:
        raise UnknownFormat
    split = context.choose_split(splits)
    entries = splits[split] if isinstance(splits[split], list) else [splits[split]]
    home, stated = context.path.absolute().parent, config.get("path", "")
    if not all(isinstance(entry, str) for entry in (*entries, stated)):
        raise DatasetError(f"In {context.path}, {split} or path is not a path: mend it.")
    stated = stated.replace("\\", "/")
    bases = [home / stated, home, home.parent / stated]

    images: list[Path] = []
    folders = []
    for entry in dict.fromkeys(entries):
        place = _locate(entry, bases, home) or _given_folder(context, split)
        if place is None:
            raise DatasetError(
                f"{context.path} has its {split} images in {entry!r}, which is not there: mend "
                "that path, or give their folder with --images."
            )
        found = _images_in(place) if place.is_dir() else _listed_images(place, bases)
        folders += [place] if place.is_dir() else [image.parent for image in found]
        images += found
    if not images:
        raise DatasetError(f"{context.path} lists no images in {split}: give another --split.")
    return list(dict.fromkeys(images)), Path(os.path.commonpath(folders))


def _images_in(folder: Path) -> list[Path]:
    try:
        return find_images([folder]) if folder.is_dir() else []
    except ImageError as error:
        raise DatasetError(f"{folder} holds no images: give their folder with --images.") from error


def _listed_images(path: Path, bases: Sequence[Path] = ()) -> list[Path]:
    """The images that a text file names, one to a line. A missing one stays in the list."""
    lines = [line.strip('"').replace("\\", "/") for line in read_lines(path)]
    home = path.parent

    @cache
    def located(folder: str) -> Path:
        return _locate(folder, [home, *bases], home) or home.joinpath(*parts_of(folder))

    named = (Path(line) for line in dict.fromkeys(lines))
    return [located(str(p.parent)) / p.name for p in named if p.suffix.lower() in SUFFIXES]


def _counterpart(folder: Path, name: str, other: str) -> Path | None:
    """With the last folder called `name` replaced, as in images/val and labels/val."""
    parts = list(folder.parts)
    for at in reversed(range(len(parts))):
        if parts[at].lower() == name:
            parts[at] = other.title() if parts[at].istitle() else other
            return Path(*parts)
    return None


def _locate(entry: str, bases: Sequence[Path], home: Path) -> Path | None:
    """As written, or else under `home` without the exporting machine's leading folders."""
    entry = entry.replace("\\", "/")
    parts = parts_of(entry)[-32:]
    # Without the folder that names its split, a path could lead to another split's images.
    last = max((at for at, part in enumerate(parts) if is_split_name(part)), default=len(parts) - 1)
    tails = (home.joinpath(*parts[start:]) for start in range(last + 1))
    for place in (*(base / entry for base in bases), *tails):
        if os.path.exists(place):  # noqa: PTH110 (Path.exists raises on an overlong name)
            return Path(os.path.normpath(place))
    return None


def _given_folder(context: ReadContext, split: str) -> Path | None:
    """That of --images, unless it holds other splits and not this one."""
    if context.images is None:
        return None
    folder = context.images.absolute()
    if (folder / split).is_dir():
        return folder / split
    has_others = any(is_split_name(path.name) for path in folder.glob("*/"))
    return folder if folder.is_dir() and not has_others else None


# Writing.


class YoloExport:
    """Images must be added in the same order in every run: it fixes their names and class ids."""

    def __init__(self, folder: Path, classes: Sequence[str], settings: str) -> None:
        self.folder, self._ledger, self._settings = folder, Ledger(folder), settings
        self._ids = {name: number for number, name in enumerate(classes)}
        self.left_out: list[str] = []
        self._stems: dict[str, str] = {}  # by the image's name
        self._taken: set[str] = set()
        self._written: set[Path] = set()
        self._described: int | None = None  # how many classes data.yaml has
        for part in "images", "labels":
            clear_leftovers(folder / part / "train")
        clear_leftovers(folder, ["data.yaml"])

    def lacks_image(self, name: str, record: Record, note: str) -> bool:
        return _is_whole(record) and self._exported_image(name, note) is None

    def add(self, name: str, record: Record, frame: Frame | None, note: str) -> None:
        """`frame` may be None unless the export `lacks_image`."""
        labels = self.folder / "labels" / "train" / f"{self._stem(name)}.txt"
        image = self._exported_image(name, note)
        if not (image or _is_whole(record)):
            self.left_out.append(name)
            return
        if frame and not image:
            image = self._export_image(name, frame, note)
        text = "".join(self._label(box, record["image"]) for box in record["detections"])
        self._write(labels, text, note)
        self._written |= {labels, image or labels}
        if self._described != len(self._ids):
            self._describe()

    def set_aside_others(self) -> None:
        """What we wrote for other inputs would otherwise be trained on, with wrong class ids."""
        for path in (self.folder / name for name in self._ledger.names()):
            if path.parent.name == "train" and path not in self._written and path.exists():
                set_aside(path, "belongs to none of these images")

    def _label(self, box: Record, size: Record) -> str:
        number = self._ids.setdefault(box["label"] or "unlabelled", len(self._ids))
        x1, y1, x2, y2 = (
            value / size[side]
            for value, side in zip(box["box"], 2 * ("width", "height"), strict=True)
        )
        return f"{number} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"

    def _describe(self) -> None:
        # A JSON string is a YAML one, in which any label stays text.
        names = [
            f"  {n}: {_quoted(name)}\n" for name, n in (self._ids or {"unlabelled": 0}).items()
        ]
        self._write(
            self.folder / "data.yaml", "".join([_HEADER, "names:\n", *names]), self._settings
        )
        self._described = len(self._ids)

    def _write(self, path: Path, text: str, note: str) -> None:
        """A file that would be written as before is left alone, with any correction in it."""
        note = f"{note} {zlib.crc32(text.encode()):08x}"
        if self._ledger.note(path) != note or not path.exists():
            self._ledger.write_text(path, text, note, same_origin(note))

    def _exported_image(self, name: str, note: str) -> Path | None:
        options = (self._image_path(name, suffix) for suffix in (".jpg", ".jpeg", ".png"))
        return next((p for p in options if self._ledger.note(p) == note and p.exists()), None)

    def _export_image(self, name: str, frame: Frame, note: str) -> Path:
        """A copy and never a link, because ultralytics rewrites images that it finds fault with."""
        original = Path(frame.path or "")
        is_plain = frame.number is None and _is_plain(original, frame.image)
        path = self._image_path(name, original.suffix.lower() if is_plain else ".png")
        with self._ledger.replacing(path, note, same_origin(note)) as draft:
            if is_plain:
                shutil.copyfile(original, draft)
            else:
                frame.image.save(draft, "PNG", compress_level=1)
        return path

    def _image_path(self, name: str, suffix: str) -> Path:
        return self.folder / "images" / "train" / f"{self._stem(name)}{suffix}"

    def _stem(self, name: str) -> str:
        """An image and its labels are paired by stem, so stems must differ."""
        if name not in self._stems:
            flat = (
                os.fsencode(name.rpartition(".")[0] or name)
                .replace(b"/", b"_")
                .replace(b"\\", b"_")
            )
            stem = flat[-200:].decode(errors="ignore").lstrip(".") or "image"
            options = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            self._stems[name] = next(each for each in options if each.casefold() not in self._taken)
            self._taken.add(self._stems[name].casefold())
        return self._stems[name]


def _is_whole(record: Record) -> bool:
    """A label file cannot say that its list is unfinished: what it lacks is taught as absent."""
    return record["stop_reason"] != "length" and "unanswered" not in record


def _is_plain(path: Path, seen: Image.Image) -> bool:
    """Whether the file's pixels are, as they are stored, those that the model saw."""
    with contextlib.suppress(Exception):  # whatever is wrong with it, it is then written anew
        if path.is_file():
            with Image.open(path) as image:
                is_named_right = path.suffix.lower() in _COPIED.get(image.format or "", ())
                is_same = (
                    image.size == seen.size and image.convert("RGB").tobytes() == seen.tobytes()
                )
                return is_named_right and is_same
    return False


def _quoted(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(
        letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in escaped
    )
